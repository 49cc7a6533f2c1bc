// Every rank's part of a collective in one kernel, which never waits for another. The ranks share
// a GPU that runs one process at a time, and their streams stand at gates meanwhile.
#pragma once
#include "program.cuh"
#include "wait.cuh"

// A gate holds the call's ticket, unless a failure forced it open or a rank replays another graph.
inline bool gates_agree(const Solo &solo) {
  __shared__ u64 seen[MAX_RANKS][3];
  u32 rank = threadIdx.x;
  u64 word = rank < solo.gates ? load_relaxed(solo.ready + rank) : solo.ticket;
  if (__syncthreads_and(word == solo.ticket)) return true;
  if (rank < solo.gates) seen[rank][0] = word, seen[rank][1] = seen[rank][2] = 0;
  if (__syncthreads_and(word >> 32 == 0) && rank == 0)
    quarrel(solo.watch, REPLAYS, solo.ticket, seen[0], solo.gates, 3);
  return false;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) solo(const __grid_constant__ Solo solo) {
  __shared__ Arithmetic arithmetic;
  if (threadIdx.x == THREADS - 1) arithmetic = solo.arithmetic;
  if (!gates_agree(solo)) return;

  if (solo.steps > 0) {
    auto shape_of = [&](u32 index) {
      Step step = solo.batch[index];
      return Shape{step.sources, step.destinations, Extra(step.extra), step.bytes, step.first};
    };
    auto extent_of = [&](const Shape &shape, u32 index) {
      return Extent{solo.operands[shape.detail + index], shape.bytes};
    };
    run_moves(solo.steps, solo.longest, this_grid(), &arithmetic, shape_of, extent_of);
    return;
  }
  auto caller_block = [&](Place place) {
    Extent first = side_extent(solo.sides[place.rank], place.space);
    return Extent{first.address + place.block * solo.strides[place.rank], first.bytes};
  };
  run_program(
      solo.program, &arithmetic, caller_block, [&](u32) { return solo.work + blockIdx.x * solo.stripe; },
      [] { return __syncthreads(), true; }, [] { __syncthreads(); });
}
