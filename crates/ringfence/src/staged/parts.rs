//! Cuts a call on device memory into calls on host memory, and the copies around them.

use crate::raw::{Blocks, CallKind, Premultiply, Request, Span};

/// What one part moves, in all its blocks. While one is on the network, the next is being copied.
const PART_BYTES: usize = 8 << 20;
const LEAST_BLOCK_BYTES: usize = 64 << 10;
const ALIGNMENT: usize = 64;

#[derive(Clone, Copy)]
pub struct Transfer {
    pub device: usize,
    pub host: usize,
    pub bytes: usize,
}

pub struct Part {
    pub request: Request,
    pub downloads: Vec<Transfer>,
    pub uploads: Vec<Transfer>,
}

/// Lays parts out in host memory, one after another.
pub struct Cutter {
    pub rank: usize,
    pub ranks: usize,
    /// The next free address.
    pub next: usize,
}

impl Cutter {
    /// `count` is the call's: the length of its longest block.
    pub fn cut(&mut self, request: &Request, count: usize) -> Vec<Part> {
        if request.kind.is_point_to_point() || request.kind == CallKind::AllToAllV {
            return vec![self.part(request, 0, usize::MAX)];
        }
        let blocks = if request.kind.has_blocks() { self.ranks } else { 1 };
        let length = (PART_BYTES / blocks).max(LEAST_BLOCK_BYTES) / request.dtype.size();
        (0..count.max(1)).step_by(length).map(|first| self.part(request, first, length)).collect()
    }

    fn reserve(&mut self, device: usize, bytes: usize) -> Transfer {
        let host = self.next;
        self.next += bytes.next_multiple_of(ALIGNMENT);
        Transfer { device, host, bytes }
    }

    /// Up to `length` elements of each block, from `first`.
    fn part(&mut self, request: &Request, first: usize, length: usize) -> Part {
        let (size, ranks, (input_blocked, output_blocked)) =
            (request.dtype.size(), self.ranks, request.blocked_sides());
        let (has_input, has_output) = (request.has_input(self.rank), request.has_output(self.rank));
        let mut side = |buffer: &Blocks, is_blocked, is_used: bool| -> Vec<Transfer> {
            let blocks = if is_blocked { ranks } else { 1 };
            let each = |index| {
                let block = buffer.block(index, blocks, request.dtype);
                self.reserve(
                    block.address + first * size,
                    block.count.saturating_sub(first).min(length) * size,
                )
            };
            (0..blocks * usize::from(is_used)).map(each).collect()
        };
        let mut downloads = side(&request.input, input_blocked, has_input);
        let uploads = match downloads[..] {
            [input] if has_output && !input_blocked && !output_blocked => {
                vec![Transfer { device: request.output.first().address + first * size, ..input }]
            }
            _ => side(&request.output, output_blocked, has_output),
        };
        let on_host = |transfers: &[Transfer], is_blocked| {
            let mut spans = transfers
                .iter()
                .map(|piece| Span { address: piece.host, count: piece.bytes / size });
            match is_blocked && !transfers.is_empty() {
                true => Blocks::Listed(spans.collect()),
                false => spans.next().map_or(Blocks::None, Blocks::Whole),
            }
        };
        let (input, output) =
            (on_host(&downloads, input_blocked), on_host(&uploads, output_blocked));
        let mut premultiply = request.premultiply.filter(|_| request.kind.reduces());
        if let Some(Premultiply::At(address)) = &mut premultiply {
            let factor = self.reserve(*address, size);
            *address = factor.host;
            downloads.push(factor);
        }
        Part { request: Request { input, output, premultiply, ..*request }, downloads, uploads }
    }
}
