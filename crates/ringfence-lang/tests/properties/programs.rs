//! Random programs that are valid by construction.

use fastrand::Rng;
use ringfence_lang::{Header, Location, Options, Program, Transfer};
use ringfence_plan::msccl::{Protocol, Runtime};

pub struct Author<'a> {
    rng: &'a mut Rng,
    pub program: Program,
    pub options: Options,
    pub ranks: i32,
    pub lengths: [i32; 2],
    scratch: u32,
    /// Whether transfers name their channels, and whether a block serves both ways to its peer.
    names_channels: bool,
    duplex: bool,
}

fn input(rank: i32, index: i32) -> Location {
    Location { rank, buffer: Location::INPUT, index }
}

pub fn output(rank: i32, index: i32) -> Location {
    Location { rank, buffer: Location::OUTPUT, index }
}

impl<'a> Author<'a> {
    fn new(rng: &'a mut Rng, coll: &str, spans_ranks: [bool; 2]) -> Self {
        let (ranks, share) =
            (rng.i32(2..=5), rng.i32(1..=if spans_ranks == [false; 2] { 10 } else { 4 }));
        let lengths = spans_ranks.map(|spans| if spans { ranks * share } else { share });
        let header = Header {
            name: "random".to_owned(),
            coll: coll.to_owned(),
            in_place: rng.bool(),
            root: None,
            ranks: ranks as u32,
            lengths: lengths.map(|length| length as u32),
            site: 1,
        };
        let options = Options {
            protocol: rng.choice([Protocol::Simple, Protocol::Simple, Protocol::Ll]).unwrap(),
            instances: rng.u32(1..=3),
            interleaved: rng.bool(),
            manual: rng.u32(..3) == 0,
            fusion: rng.u32(..8) > 0,
            runtime: match coll {
                "custom" => Some(Runtime::Msccl).filter(|_| rng.bool()),
                _ => Runtime::ALL.get(rng.usize(..6)).copied(),
            },
        };
        let mut program = Program::new(header, &[]).unwrap();
        let scratch = program.add_scratch("scratch");
        let (names_channels, duplex) = (rng.bool(), rng.bool());
        Self { rng, program, options, ranks, lengths, scratch, names_channels, duplex }
    }

    /// False where the recorder refuses it.
    fn try_transfer(
        &mut self,
        reduces: bool,
        source: Location,
        destination: Location,
        size: i32,
    ) -> bool {
        let channel = self.names_channels.then(|| self.rng.u32(..3));
        let block = |peer, end| {
            Some(100 * channel.unwrap_or(0) as i32 + 2 * peer + if self.duplex { 0 } else { end })
        };
        let blocks = [block(destination.rank, 0), block(source.rank, 1)];
        let transfer = Transfer { reduces, source, destination, size, blocks, channel, site: 2 };
        self.program.record(transfer, [self.program.now(); 2]).is_ok()
    }

    fn transfer(
        &mut self,
        reduces: bool,
        source: Location,
        destination: Location,
        size: i32,
    ) -> Location {
        assert!(self.try_transfer(reduces, source, destination, size));
        destination
    }

    fn stash(&mut self, source: Location, rank: i32, size: i32) -> Location {
        let index = self.program.length(rank, self.scratch) as i32;
        self.transfer(false, source, Location { rank, buffer: self.scratch, index }, size)
    }

    /// Starts and sizes that cover `length` chunks.
    fn pieces(&mut self, length: i32) -> Vec<(i32, i32)> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        while start < length {
            let size = self.rng.i32(1..=length - start).min(self.rng.i32(1..=12));
            pieces.push((start, size));
            start += size;
        }
        pieces
    }

    /// The ranks from `first`: round the ring, or shuffled.
    fn tour(&mut self, first: i32) -> Vec<i32> {
        let mut ranks: Vec<_> = (0..self.ranks).map(|step| (first + step) % self.ranks).collect();
        if self.rng.u32(..3) == 0 {
            self.rng.shuffle(&mut ranks[1..]);
        }
        ranks
    }

    /// The index of a parent among the first `count` ranks of a tour: often a chain, else a tree.
    fn parent(&mut self, count: usize) -> usize {
        if self.rng.u32(..4) > 0 { count - 1 } else { self.rng.usize(..count) }
    }

    fn sum_at(&mut self, root: i32, index: i32, size: i32) -> Location {
        let tour = self.tour(root);
        for child in (1..tour.len()).rev() {
            let (mut source, parent) = (input(tour[child], index), tour[self.parent(child)]);
            if self.rng.u32(..4) == 0 {
                source = self.stash(source, parent, size);
            }
            self.transfer(true, source, input(parent, index), size);
        }
        input(root, index)
    }

    fn spread(&mut self, source: Location, index: i32, size: i32) {
        let tour = self.tour(source.rank);
        self.transfer(false, source, output(source.rank, index), size);
        for child in 1..tour.len() {
            let parent = tour[self.parent(child)];
            self.transfer(false, output(parent, index), output(tour[child], index), size);
        }
    }

    pub fn standard(rng: &'a mut Rng) -> Self {
        let writers = [Self::all_reduce, Self::reduce_scatter, Self::all_gather, Self::all_to_all];
        writers[rng.usize(..4)](rng)
    }

    fn all_reduce(rng: &'a mut Rng) -> Self {
        let mut author = Self::new(rng, "allreduce", [false, false]);
        for (index, size) in author.pieces(author.lengths[0]) {
            let root = author.rng.i32(0..author.ranks);
            let sum = author.sum_at(root, index, size);
            for (offset, size) in author.pieces(size) {
                author.spread(Location { index: index + offset, ..sum }, index + offset, size);
            }
        }
        author
    }

    fn reduce_scatter(rng: &'a mut Rng) -> Self {
        let mut author = Self::new(rng, "reducescatter", [true, false]);
        for rank in 0..author.ranks {
            for (index, size) in author.pieces(author.lengths[1]) {
                let sum = author.sum_at(rank, rank * author.lengths[1] + index, size);
                author.transfer(false, sum, output(rank, index), size);
            }
        }
        author
    }

    fn all_gather(rng: &'a mut Rng) -> Self {
        let mut author = Self::new(rng, "allgather", [false, true]);
        let [share, whole] = author.lengths;
        let hub = author.rng.bool();
        for rank in 0..author.ranks {
            for (index, size) in author.pieces(share) {
                match hub {
                    true => {
                        _ = author.transfer(
                            false,
                            input(rank, index),
                            output(0, rank * share + index),
                            size,
                        )
                    }
                    false => author.spread(input(rank, index), rank * share + index, size),
                }
            }
        }
        // These pieces cross the ranks' shares.
        for (index, size) in author.pieces(if hub { whole } else { 0 }) {
            author.spread(output(0, index), index, size);
        }
        author
    }

    fn all_to_all(rng: &'a mut Rng) -> Self {
        let mut author = Self::new(rng, "alltoall", [true, true]);
        let (ranks, share) = (author.ranks, author.lengths[0] / author.ranks);
        let mut deliveries = Vec::new();
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            for (index, size) in author.pieces(share) {
                let via = author.rng.i32(0..ranks);
                let stashed = author.stash(input(from, to * share + index), via, size);
                deliveries.push((stashed, output(to, from * share + index), size));
            }
        }
        author.rng.shuffle(&mut deliveries);
        for (stashed, destination, size) in deliveries {
            author.transfer(false, stashed, destination, size);
        }
        author
    }

    /// Any transfers at all, which overwrite and reuse chunks freely.
    pub fn custom(rng: &'a mut Rng) -> Self {
        let mut author = Self::new(rng, "custom", [false, false]);
        let (mut last, mut size) = (input(0, 0), 1);
        for _ in 0..author.rng.u32(1..80) {
            let mut anywhere = || Location {
                rank: author.rng.i32(0..author.ranks),
                buffer: author.rng.u32(..=author.scratch),
                index: author.rng.i32(0..author.lengths[0]),
            };
            let (fresh, destination) = (anywhere(), anywhere());
            if author.rng.u32(..3) == 0 {
                (last, size) = (fresh, author.rng.i32(1..=4));
            }
            let reduces = author.rng.u32(..4) == 0;
            if author.try_transfer(reduces, last, destination, size) {
                last = destination;
            }
        }
        author
    }
}
