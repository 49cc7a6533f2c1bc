//! Writes halves as steps, with the dependencies that they need, and replicates the result.

use ringfence_plan::msccl::{Algo, Block, Dependency, Gpu, Instruction, Kind, Operand};
use ringfence_plan::{Address, Buffer};
use rustc_hash::FxHashMap;

use super::Options;
use super::instances::Instances;
use super::memory::Memory;
use super::ops::{Half, Ops};
use super::routes::{Route, Routes};
use crate::Program;

/// A block of one instance. Its dependencies count blocks over all ranks.
pub(super) struct BlockSteps {
    route: Route,
    steps: Vec<Instruction>,
}

pub(super) struct Emitter<'a> {
    ops: &'a Ops,
    pub routes: Routes,
    steps: Vec<Vec<Instruction>>,
    /// Each finished half's index in its block.
    index_of: Vec<Option<u32>>,
    /// For a block and another, the latest step of the other that the block has waited for.
    awaited: FxHashMap<(u32, u32), u32>,
    /// Each rank's block for local ops that touch no message.
    spare_blocks: FxHashMap<u32, usize>,
    needs: Vec<(u32, u32)>,
}

const NOP: Instruction = Instruction {
    kind: Kind::Nop,
    source: Operand { buffer: Buffer::Input, offset: -1 },
    destination: Operand { buffer: Buffer::Output, offset: -1 },
    count: 0,
    dependency: None,
    reports: false,
    block: 0,
    at: 0,
};

impl<'a> Emitter<'a> {
    pub fn new(ops: &'a Ops, routes: Routes) -> Self {
        Self {
            ops,
            steps: vec![Vec::new(); routes.blocks.len()],
            routes,
            index_of: vec![None; 2 * ops.len()],
            awaited: FxHashMap::default(),
            spare_blocks: FxHashMap::default(),
            needs: Vec::new(),
        }
    }

    pub fn is_done(&self, half: Half) -> bool {
        self.index_of[half].is_some()
    }

    pub fn block(&self, half: Half) -> usize {
        self.routes.block(half).expect("only a local op that has not run lacks a block")
    }

    pub fn local(&mut self, half: Half) {
        if self.routes.block(half).is_none() {
            let block = self.choose_block(half);
            self.routes.assign(half, block);
        }
        let op = self.ops.op(half);
        self.push(
            half,
            if op.reduces { Kind::Reduce } else { Kind::Copy },
            op.source,
            op.destination,
        );
    }

    /// A step's first dependency is free and each other costs a `nop`. So a local op joins the
    /// step that needs it, unless it has two blocks to wait for itself. Then it joins the one that
    /// received its data, which spreads a long sum over the blocks of its terms.
    fn choose_block(&mut self, half: Half) -> usize {
        let mut earlier = self.ops.before(half);
        let latest = earlier.clone().max_by_key(|before| before % 2).map(|h| self.block(h));
        let waits_for_two = earlier.any(|before| Some(self.block(before)) != latest);
        let later = self.ops.after(half).find_map(|after| self.routes.block(after));
        later.filter(|_| !waits_for_two).or(latest).unwrap_or_else(|| {
            let rank = self.ops.rank(half);
            *self.spare_blocks.entry(rank).or_insert_with(|| {
                self.steps.push(Vec::new());
                self.routes.add_block(rank, 0)
            })
        })
    }

    pub fn send(&mut self, send: Half) {
        let source = self.ops.op(send).source;
        self.push(send, Kind::Send, source, source);
    }

    pub fn receive(&mut self, receive: Half, forward: Option<Half>) {
        let op = self.ops.op(receive);
        let kind = match (op.reduces, forward) {
            (false, None) => Kind::Receive,
            (false, Some(_)) => Kind::ReceiveCopySend,
            (true, None) => Kind::ReceiveReduceCopy,
            (true, Some(_)) if self.ops.has_one_reader(receive) => Kind::ReceiveReduceSend,
            (true, Some(_)) => Kind::ReceiveReduceCopySend,
        };
        self.push(receive, kind, op.destination, op.destination);
        if let Some(send) = forward {
            self.index_of[send] = self.index_of[receive];
        }
    }

    fn push(&mut self, half: Half, kind: Kind, source: Address, destination: Address) {
        let block = self.block(half);
        let mut needs = std::mem::take(&mut self.needs);
        needs.extend(
            self.ops.before(half).filter_map(|h| Some((self.block(h) as u32, self.index_of[h]?))),
        );
        // Latest first, since waiting for a step covers its block's earlier ones.
        needs.sort_unstable_by_key(|&(other, step)| (other, std::cmp::Reverse(step)));
        let mut dependency = None;
        for (other, step) in needs.drain(..).filter(|&(other, _)| other as usize != block) {
            let known = self.awaited.entry((block as u32, other)).or_default();
            if *known <= step {
                *known = step + 1;
                self.steps[other as usize][step as usize].reports = true;
                let extra = dependency.replace(Dependency { block: other, step });
                self.steps[block].extend(extra.map(|_| Instruction { dependency: extra, ..NOP }));
            }
        }
        self.needs = needs;
        let operand = |Address { buffer, chunk, .. }| Operand { buffer, offset: chunk as i32 };
        let (source, destination, count) =
            (operand(source), operand(destination), self.ops.op(half).size);
        self.index_of[half] = Some(self.steps[block].len() as u32);
        self.steps[block].push(Instruction { kind, source, destination, count, dependency, ..NOP });
    }

    pub fn finish(self) -> Vec<BlockSteps> {
        let blocks = self.routes.blocks.into_iter().zip(self.steps);
        blocks.map(|(route, steps)| BlockSteps { route, steps }).collect()
    }
}

/// Each instance gets its own blocks, channels and scratch.
pub(super) fn replicate(
    program: &Program,
    options: &Options,
    instances: &Instances,
    memory: &Memory,
    blocks: &[BlockSteps],
) -> Algo {
    let (header, count) = (&program.header, options.instances);
    let channels = blocks.iter().map(|block| block.route.channel + 1).max().unwrap_or(1);
    let mut by_rank = vec![Vec::new(); header.ranks as usize];
    let mut ids = Vec::with_capacity(blocks.len());
    for block in blocks {
        let own = &mut by_rank[block.route.rank as usize];
        ids.push(own.len() as u32 * count);
        own.push(block);
    }
    let mut algo = Algo {
        name: Some(header.name.clone()),
        coll: header.coll.clone(),
        protocol: options.protocol,
        channels: channels.saturating_mul(count),
        chunks: header.lengths[0].max(header.lengths[1]) * count,
        in_place: header.in_place,
        out_of_place: Some(!header.in_place),
        min_bytes: Some(0),
        max_bytes: Some(0),
        gpus: Vec::new(),
        blocks: Vec::new(),
        steps: Vec::with_capacity(blocks.iter().map(|b| b.steps.len() * count as usize).sum()),
        at: 0,
    };
    for ((rank, own), &scratch) in (0..).zip(by_rank).zip(&memory.scratch_chunks) {
        let (first_block, lengths) =
            (algo.blocks.len(), [header.lengths[0], header.lengths[1], scratch]);
        let mut declared = [0; 3];
        for (id, (block, instance)) in
            (0..).zip(own.iter().flat_map(|b| (0..count).map(move |i| (b, i))))
        {
            let mut place = |operand: Operand| {
                let (buffer, Ok(chunk)) = (operand.buffer as usize, u32::try_from(operand.offset))
                else {
                    return operand;
                };
                declared[buffer] = lengths[buffer] * count;
                let chunk = match operand.buffer {
                    Buffer::Scratch => instance * scratch + chunk,
                    _ => instances.place(buffer, chunk, instance),
                };
                Operand { offset: chunk as i32, ..operand }
            };
            let start = algo.steps.len();
            algo.steps.extend(block.steps.iter().map(|step| {
                Instruction {
                    source: place(step.source),
                    destination: place(step.destination),
                    dependency: step
                        .dependency
                        .map(|d| Dependency { block: ids[d.block as usize] + instance, ..d }),
                    block: algo.blocks.len() as u32,
                    ..*step
                }
            }));
            let Route { peers: [send, recv], channel, .. } = block.route;
            let channel = channels.saturating_mul(instance).saturating_add(channel);
            algo.blocks.push(Block {
                rank,
                id,
                send,
                recv,
                channel,
                steps: start..algo.steps.len(),
                at: 0,
            });
        }
        algo.gpus.push(Gpu { chunks: declared, blocks: first_block..algo.blocks.len(), at: 0 });
    }
    algo
}
