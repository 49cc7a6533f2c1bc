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

__shared__ Collective call;
__shared__ Hello hellos[MAX_RANKS];
// As it was before this call.
__shared__ Progress before;
// How many meetings this block has had with each peer. Only that peer's thread touches a count.
__shared__ u64 meetings[MAX_RANKS];

inline Inbox *inbox(u32 owner, u32 sender) {
  return (Inbox *)(call.team.arenas[owner] + call.inboxes) + blockIdx.x * call.team.ranks + sender;
}

// For the pass that has this many of the call's passes before it.
inline u64 work_area(u32 rank, u32 pass) {
  u64 half = (before.passes + pass) % 2 * (call.stripe / 2);
  return call.team.arenas[rank] + call.work + blockIdx.x * call.stripe + half;
}

// Run by the thread whose index is the peer's rank.
inline bool signal_and_wait(u32 peer) {
  const Team &team = call.team;
  u64 count = ++meetings[peer];
  if (peer == team.rank) return true;
  store_release(&inbox(peer, team.rank)->meetings, count, team.system);
  auto during = [] { return Activity{before.calls + 1, {call.call[0], call.call[1], call.call[2]}}; };
  return wait_for(team, &inbox(team.rank, peer)->meetings, count, peer, during, call.offered);
}

inline bool meet() {
  __syncthreads();
  return __syncthreads_and(threadIdx.x >= call.team.ranks || signal_and_wait(threadIdx.x));
}

__noinline__ void object() {
  const Team &team = call.team;
  bool same = true;
  u32 sender = 0;
#pragma unroll 1
  for (u32 rank = 0; rank < team.ranks; rank++) {
    for (u32 i = 0; i < 3; i++) same &= hellos[rank].call[i] == call.call[i];
    if (hellos[rank].bytes != call.peers[rank].side.output_bytes) sender = rank;
  }
  u64 sent = hellos[sender].bytes, expected = call.peers[sender].side.output_bytes;
  if (same) describe_lengths(hellos[0].call, call.call[0], sender, sent, expected);
  quarrel(team.watch, same ? LENGTHS : CALLS, before.calls + 1, hellos[0].call,
          same ? 1 : team.ranks, sizeof(Hello) / sizeof(u64));
  give_up(team, call.offered);
}

// The first meeting. True if every rank made the same call.
inline bool greet() {
  const Team &team = call.team;
  u32 peer = threadIdx.x, turn = before.calls % 2;
  bool arrived = true, agrees = true;
  if (peer < team.ranks) {
    const auto &own = call.peers[peer];
    Hello hello = {{call.call[0], call.call[1], call.call[2]}, own.offer.input, own.offer.output,
                   own.side.input_bytes, call.program.chunk_bytes << 1 | call.offered};
    if (peer != team.rank) inbox(peer, team.rank)->hellos[turn] = hello;
    arrived = signal_and_wait(peer);
    if (peer != team.rank) hello = inbox(team.rank, peer)->hellos[turn];
    hellos[peer] = hello;
    for (u32 i = 0; i < 3; i++) agrees &= hello.call[i] == call.call[i];
    agrees &= !call.varied || hello.bytes == own.side.output_bytes;
  }
  if (__syncthreads_and(arrived && agrees)) return true;
  if (__syncthreads_and(arrived) && peer == 0) object();
  return false;
}

// The tuned one-shot's first half: this block's tile of what the peers will read.
inline void stage() {
  u32 tile = call.one_shot_tile, column = blockIdx.x * tile, staged = call.route.staged;
  // Where there are several chunks, a warp takes each.
  bool several = __popc(staged) > 1;
  u32 chunk = several ? threadIdx.x / WARP : __ffs(staged) - 1;
#pragma unroll 1
  for (; chunk < MAX_RANKS && staged >> chunk; chunk += WARPS) {
    if ((staged >> chunk & 1) == 0) continue;
    const Side &side = call.peers[chunk].side;
    u32 threads = several ? WARP : THREADS;
    copy(side.input + column, work_area(call.team.rank, 0) + chunk * tile,
         left_of(side.input_bytes, column, tile), (threadIdx.x & (threads - 1)) * sizeof(Vector),
         threads * sizeof(Vector));
  }
  __syncthreads();
}

// The tuned moves, on the peers' own buffers or on what they staged. They are one fold, or one
// copy from each rank. A set of ranks is a run of consecutive ones.
inline void run_route() {
  const Route &route = call.route;
  auto column = [] { return blockIdx.x * call.one_shot_tile; };
  auto shape_of = [&](u32 index) {
    u64 bytes = route.pulls ? call.peers[index].side.output_bytes : call.fold_bytes;
    if (call.one_shot_tile) bytes = left_of(bytes, column(), call.one_shot_tile);
    if (route.pulls) return Shape{1, 1, PLAIN, bytes, index};
    return Shape{u32(__popc(route.sources)), u32(__popc(route.destinations)),
                 call.arithmetic.divisor ? DIVIDE : PLAIN, bytes, u32(__ffs(route.sources) - 1)};
  };
  auto extent_of = [&](const Shape &shape, u32 index) {
    u32 source = shape.detail + index;
    u32 destination = __ffs(route.destinations) - 1 + index - shape.sources;
    u64 address;
    if (index >= shape.sources)
      address = column() + (route.pulls ? call.peers[shape.detail].side.output : hellos[destination].output);
    else if (call.one_shot_tile && source != call.team.rank)
      address = work_area(source, 0) + route.slot * call.one_shot_tile;
    else
      address = column() + hellos[source].input;
    return Extent{address, shape.bytes};
  };
  u32 tile = call.one_shot_tile, moves = route.pulls ? call.team.ranks : route.sources != 0;
  u64 longest = tile ? tile : route.pulls ? call.program.chunk_bytes : call.fold_bytes;
  run_moves(moves, longest, tile ? this_block() : this_grid(), &call.arithmetic, shape_of, extent_of);
}

// Returns the number of passes.
__noinline__ u32 run_general() {
  Program program = call.program;
#pragma unroll 1
  for (u32 rank = 0; rank < call.team.ranks; rank++)
    program.chunk_bytes = greatest(program.chunk_bytes, hellos[rank].longest_and_offered >> 1);
  u32 passes = 0;
  run_program(
      program, &call.arithmetic,
      [](Place place) { return side_extent(call.peers[place.block].side, place.space); },
      [&](u32 rank) { return work_area(rank, passes); }, [] { return meet(); }, [&] { passes++; });
  return passes;
}

inline bool all_offered() {
  u32 peer = threadIdx.x % WARP;
  return __all_sync(WHOLE_WARP, peer >= call.team.ranks || hellos[peer].longest_and_offered & 1);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collective(const __grid_constant__ Collective argument) {
  bool poisoned = false;
  if (threadIdx.x < WARP) {
    Progress progress = argument.team.watch.local->blocks[blockIdx.x];
    if (threadIdx.x == 0) before = progress;
    meetings[threadIdx.x] = progress.meetings;
  } else if (threadIdx.x == WARP) {
    poisoned = load_relaxed(poison(argument.team, argument.team.rank));
  }
  copy_argument(call, argument, THREADS);

  u32 passes = 0;
  if (__syncthreads_and(!poisoned)) {
    if (call.one_shot_tile) stage();
    if (greet()) {
      if (call.one_shot_tile || all_offered()) {
        run_route();
        passes = call.one_shot_tile != 0;
        if (passes == 0) meet();
      } else {
        passes = run_general();
      }
    }
  }
  if (threadIdx.x == 0)
    call.team.watch.local->blocks[blockIdx.x] = {before.calls + 1, meetings[0], before.passes + passes};
  finish(call.team, 0);
}
