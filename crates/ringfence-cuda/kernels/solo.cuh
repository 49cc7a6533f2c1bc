// Every rank's part of a collective in one kernel, which never waits for another. The ranks share
// a GPU that runs one process at a time, and their streams stand at gates meanwhile.
#pragma once
#include "program.cuh"
#include "wait.cuh"

__shared__ Solo job;

// A gate holds the call's ticket, unless a failure forced it open or a rank replays another graph.
inline bool gates_agree() {
  __shared__ u64 seen[MAX_RANKS][3];
  u32 rank = threadIdx.x;
  u64 word = rank < job.gates ? load_relaxed(job.ready + rank) : job.ticket;
  if (__syncthreads_and(word == job.ticket)) return true;
  if (rank < job.gates) seen[rank][0] = word, seen[rank][1] = seen[rank][2] = 0;
  if (__syncthreads_and(word >> 32 == 0) && rank == 0)
    quarrel(job.watch, REPLAYS, job.ticket, seen[0], job.gates, 3);
  return false;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) solo(const __grid_constant__ Solo argument) {
  copy_argument(job, argument, THREADS);
  __syncthreads();
  if (!gates_agree()) return;

  if (job.steps > 0) {
    auto shape_of = [&](u32 index) {
      Step step = job.batch[index];
      return Shape{step.sources, step.destinations, Extra(step.extra), step.bytes, step.first};
    };
    auto extent_of = [&](const Shape &shape, u32 index) {
      return Extent{job.operands[shape.detail + index], shape.bytes};
    };
    run_moves(job.steps, job.longest, this_grid(job.watch.local), &job.arithmetic, shape_of, extent_of);
    return;
  }
  auto caller_block = [&](Place place) {
    Extent first = side_extent(job.sides[place.rank], place.space);
    return Extent{first.address + place.block * job.strides[place.rank], first.bytes};
  };
  run_program(
      job.program, &job.arithmetic, caller_block, [&](u32) { return job.work + blockIdx.x * job.stripe; },
      [] { return __syncthreads(), true; }, [] { __syncthreads(); });
}
