// One rank's part of a collective, where the ranks' kernels run at the same time.
//
// Block b of each rank meets only block b of the others, and owns stripe b of each arena. Its
// counters live on the device, so a graph replays. The first meeting carries a hello: the call's
// fingerprint, and this rank's buffers at the addresses where that peer has mapped them.
//
// Passes alternate between the halves of the stripe. Each has a meeting, so when a half is
// written again, every peer has left the pass that last used it.
#pragma once
#include "program.cuh"
#include "wait.cuh"

__shared__ Hello hellos[MAX_RANKS];

struct Meetings {
  const Collective &call;
  Progress progress;

  Inbox *inbox(u32 owner, u32 sender) const {
    return (Inbox *)(call.team.arenas[owner] + call.inboxes) + blockIdx.x * call.team.ranks + sender;
  }

  u64 work_area(u32 rank) const {
    return call.team.arenas[rank] + call.work + blockIdx.x * call.stripe + progress.passes % 2 * (call.stripe / 2);
  }

  // Run by the thread whose index is the peer's rank.
  bool signal_and_wait(u32 peer) const {
    const Team &team = call.team;
    store_release(&inbox(peer, team.rank)->meetings, progress.meetings, team.system);
    Activity during = {progress.calls, {call.call[0], call.call[1], call.call[2]}};
    return wait_for(team, &inbox(team.rank, peer)->meetings, progress.meetings, peer, during, call.offered);
  }

  bool meet() {
    u32 peer = threadIdx.x;
    progress.meetings++;
    __syncthreads();
    return __syncthreads_and(peer >= call.team.ranks || peer == call.team.rank || signal_and_wait(peer));
  }

  // The first meeting. True if every rank made the same call.
  bool greet(bool poisoned) {
    const Team &team = call.team;
    u32 peer = threadIdx.x;
    bool arrived = true, same = true, fits = true;
    progress.calls++, progress.meetings++;
    if (peer < team.ranks) {
      const auto &own = call.peers[peer];
      Hello hello = {{call.call[0], call.call[1], call.call[2]}, own.offer.input, own.offer.output,
                     own.side.input_bytes, call.program.chunk_bytes << 1 | call.offered};
      arrived = !poisoned;
      if (arrived && peer != team.rank) {
        inbox(peer, team.rank)->hellos[progress.calls % 2] = hello;
        arrived = signal_and_wait(peer);
        hello = inbox(team.rank, peer)->hellos[progress.calls % 2];
      }
      hellos[peer] = hello;
      same = hello.call[0] == call.call[0] && hello.call[1] == call.call[1] && hello.call[2] == call.call[2];
      fits = !call.varied || hello.bytes == own.side.output_bytes;
    }
    if (__syncthreads_and(arrived && same && fits)) return true;
    if (__syncthreads_and(arrived) && peer == 0) object();
    return false;
  }

  void object() const {
    const Team &team = call.team;
    bool same = true;
    u32 sender = 0;
#pragma unroll 1
    for (u32 rank = 0; rank < team.ranks; rank++) {
      for (u32 i = 0; i < 3; i++) same &= hellos[rank].call[i] == call.call[i];
      if (hellos[rank].bytes != call.peers[rank].side.output_bytes) sender = rank;
    }
    if (same)
      describe_lengths(hellos[0].call, call.call[0], sender, hellos[sender].bytes, call.peers[sender].side.output_bytes);
    quarrel(team.watch, same ? LENGTHS : CALLS, progress.calls, hellos[0].call, same ? 1 : team.ranks,
            sizeof(Hello) / sizeof(u64));
    give_up(team, call.offered);
  }
};

// The tuned one-shot's first half: this block's tile of what the peers will read.
inline void stage(const Meetings &meetings, const Arithmetic *arithmetic) {
  const Collective &call = meetings.call;
  u32 tile = call.one_shot_tile, column = blockIdx.x * tile;
  auto shape_of = [&](u32 chunk) {
    u32 bytes = call.route.staged >> chunk & 1 ? left_of(call.peers[chunk].side.input_bytes, column, tile) : 0;
    return Shape{1, 1, PLAIN, bytes, chunk};
  };
  auto extent_of = [&](const Shape &shape, u32 index) {
    u64 from = call.peers[shape.detail].side.input + column;
    return Extent{index == 0 ? from : meetings.work_area(call.team.rank) + shape.detail * tile, shape.bytes};
  };
  run_moves(32 - __clz(call.route.staged), tile, this_block(), arithmetic, shape_of, extent_of);
}

// The tuned moves, on the peers' own buffers or on what they staged. They are one fold, or one
// copy from each rank. A set of ranks is a run of consecutive ones.
inline void run_route(const Meetings &meetings, const Arithmetic *arithmetic) {
  const Collective &call = meetings.call;
  const Route &route = call.route;
  u32 tile = call.one_shot_tile, column = blockIdx.x * tile;
  u32 sources = __popc(route.sources), first_source = __ffs(route.sources) - 1;
  auto input = [&](u32 rank) {
    bool staged = tile && rank != call.team.rank;
    return staged ? meetings.work_area(rank) + route.slot * tile : hellos[rank].input + column;
  };
  auto shape_of = [&](u32 index) {
    u64 bytes = route.pulls ? call.peers[index].side.output_bytes : call.fold_bytes;
    if (tile) bytes = left_of(bytes, column, tile);
    if (route.pulls) return Shape{1, 1, PLAIN, bytes, index};
    return Shape{sources, u32(__popc(route.destinations)), arithmetic->divisor ? DIVIDE : PLAIN, bytes, first_source};
  };
  auto extent_of = [&](const Shape &shape, u32 index) {
    if (index < shape.sources) return Extent{input(shape.detail + index), shape.bytes};
    u64 output = route.pulls ? call.peers[shape.detail].side.output
                             : hellos[__ffs(route.destinations) - 1 + index - sources].output;
    return Extent{output + column, shape.bytes};
  };
  u64 longest = tile ? tile : route.pulls ? call.program.chunk_bytes : call.fold_bytes;
  u32 moves = route.pulls ? sources : least(sources, 1u);
  run_moves(moves, longest, tile ? this_block() : this_grid(), arithmetic, shape_of, extent_of);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) collective(const __grid_constant__ Collective call) {
  __shared__ Arithmetic arithmetic;
  const Team &team = call.team;
  Progress *saved = &team.watch.local->blocks[blockIdx.x];
  Meetings meetings = {call, *saved};
  bool poisoned = threadIdx.x < team.ranks && load_relaxed(poison(team, team.rank));
  if (threadIdx.x == THREADS - 1) arithmetic = call.arithmetic;
  if (call.one_shot_tile) {
    stage(meetings, &arithmetic);
    __syncthreads();
  }

  if (meetings.greet(poisoned)) {
    Program program = call.program;
    bool direct = !call.one_shot_tile;
#pragma unroll 1
    for (u32 rank = 0; rank < team.ranks && !call.one_shot_tile; rank++) {
      direct &= hellos[rank].longest_and_offered & 1;
      program.chunk_bytes = greatest(program.chunk_bytes, hellos[rank].longest_and_offered >> 1);
    }
    if (direct || call.one_shot_tile) {
      run_route(meetings, &arithmetic);
      if (direct)
        meetings.meet();
      else
        meetings.progress.passes++;
    } else {
      run_program(
          program, &arithmetic, [&](Place place) { return side_extent(call.peers[place.block].side, place.space); },
          [&](u32 rank) { return meetings.work_area(rank); }, [&] { return meetings.meet(); },
          [&] { meetings.progress.passes++; });
    }
  }
  if (threadIdx.x == 0) *saved = meetings.progress;
  finish(team, 0);
}
