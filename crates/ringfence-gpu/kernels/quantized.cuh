// A move in the 8-bit format, bit for bit `QuantizedMove` of `ringfence-reduce`, which documents it.
//
// A warp takes a group at a time. All operands are this rank's own memory.
#pragma once
#include "element.cuh"

constexpr u32 LANE_VALUES = QUANTIZED_GROUP / WARP;
constexpr float STEPS = 126;
constexpr int INFINITE_CODE = 127, NAN_CODE = -128;

struct Group {
  float scale;
  signed char codes[QUANTIZED_GROUP];
};

// One lane's part of a group. Its values lie a warp apart.
struct Lane {
  float scale, values[LANE_VALUES];
  int codes[LANE_VALUES];

  template <class Visit> static void each(Visit visit) {
#pragma unroll
    for (u32 i = 0; i < LANE_VALUES; i++) visit(i, i * WARP + threadIdx.x % WARP);
  }

  void decode() {
    each([&](u32 i, u32) {
      float steps = codes[i], special = codes[i] == NAN_CODE ? 0 : steps;
      bool is_finite = codes[i] > -INFINITE_CODE && codes[i] < INFINITE_CODE;
      values[i] = is_finite ? __fmul_rn(__fmul_rn(steps, 1 / STEPS), scale) : __fmul_rn(special, __uint_as_float(INFINITE_BITS));
    });
  }

  void round(const float (&exact)[LANE_VALUES], float (&lost)[LANE_VALUES]) {
    constexpr float ROUNDER = 3 << 22;
    auto magnitude = [&](u32 i) { return __float_as_uint(exact[i]) << 1 >> 1; };
    u32 largest = 0;
    each([&](u32 i, u32) { largest = greatest(largest, magnitude(i) < INFINITE_BITS ? magnitude(i) : 0); });
    scale = __uint_as_float(greatest_in_warp(largest));
    each([&](u32 i, u32) {
      float steps = __fmul_rn(__fdiv_rn(exact[i], scale == 0 ? 1 : scale), STEPS);
      float rounded = __fadd_rn(least(greatest(steps, -STEPS - 1), STEPS + 1), ROUNDER);
      codes[i] = magnitude(i) > INFINITE_BITS ? NAN_CODE : (signed char)__float_as_uint(rounded);
    });
    decode();
    each([&](u32 i, u32) { lost[i] = __fadd_rn(lost[i], magnitude(i) < INFINITE_BITS ? __fadd_rn(exact[i], -values[i]) : 0); });
  }
};

inline void move_group(const Quantized &job, u64 index) {
  auto each_element = [&](auto visit) {
    Lane::each([&](u32 i, u32 place) {
      if (u64 at = index * QUANTIZED_GROUP + place; at < job.count) visit(i, at);
    });
  };
  float total[LANE_VALUES] = {}, lost[LANE_VALUES] = {};
  Lane lane;
#pragma unroll 1
  for (u32 source = 0; source < job.sources; source++) {
    if (source == job.exact) {
      float exact[LANE_VALUES] = {};
      each_element([&](u32 i, u64 at) { exact[i] = load_element(job.operands[source], at, job.family); });
      lane.round(exact, lost);
    } else {
      const Group &group = ((const Group *)job.operands[source])[index];
      lane.scale = group.scale;
      Lane::each([&](u32 i, u32 place) { lane.codes[i] = group.codes[place]; });
      lane.decode();
    }
    Lane::each([&](u32 i, u32) { total[i] = __fadd_rn(total[i], lane.values[i]); });
  }
  if (job.sources > 1) lane.round(total, lost);
  if (job.keeps_errors) each_element([&](u32 i, u64 at) { store_element(job.operands[job.exact], at, job.family, lost[i]); });
  if (job.exact == job.sources)
    return each_element([&](u32 i, u64 at) { store_element(job.operands[job.exact], at, job.family, lane.values[i]); });
  Group &group = ((Group *)job.operands[job.sources])[index];
  if (threadIdx.x % WARP == 0) group.scale = lane.scale;
  Lane::each([&](u32 i, u32 place) { group.codes[place] = lane.codes[i]; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 6) move_quantized(const __grid_constant__ Quantized job) {
#pragma unroll 1
  for (u64 index = blockIdx.x * WARPS + threadIdx.x / WARP; index * QUANTIZED_GROUP < job.count; index += gridDim.x * WARPS)
    move_group(job, index);
  __syncthreads();
  if (threadIdx.x == 0 && job.finished) increment_release(job.finished);
}
