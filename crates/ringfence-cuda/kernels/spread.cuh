// Spreads moves over warps.
#pragma once
#include "move.cuh"

// A move as its caller describes it.
struct Shape {
  u32 sources, destinations;
  Extra extra;
  u64 bytes, detail;
};

// Where an operand starts, and how long it is.
struct Extent {
  u64 address, bytes;
};

// Each warp's operands, sources first.
__shared__ Operand warp_operands[WARPS][2 * MAX_RANKS];

// The warps that share some work, and which of them this is.
struct Crew {
  u32 warp, warps;
};

inline Crew this_block() { return {threadIdx.x / WARP, WARPS}; }
inline Crew this_grid() {
  return {blockIdx.x * WARPS + threadIdx.x / WARP, gridDim.x * WARPS};
}

// Runs independent moves. Short ones run side by side. Long ones take turns window by window, so
// that ranks which read the same source meet in the L2 cache.
template <class ShapeOf, class ExtentOf>
inline void run_moves(u32 moves, u64 longest, Crew crew, const Arithmetic *arithmetic,
                                 ShapeOf shape_of, ExtentOf extent_of) {
  u64 rows = divide_up(longest, ROW);
  u32 share = least<u64>(moves == 1 || rows * moves <= crew.warps ? rows : divide_up(rows, 4), crew.warps);
  u32 stride = share * ROW, window = 2 * ROWS_IN_FLIGHT * stride;
  Operand *operands = warp_operands[threadIdx.x / WARP];
#pragma unroll 1
  for (u64 start = 0; start < longest; start += window) {
#pragma unroll 1
    for (u32 item = crew.warp; item < moves * share; item += crew.warps) {
      u32 move = moves == 1 ? 0 : item / share, skipped = (item - move * share) * ROW;
      Shape shape = shape_of(move);
      u32 bytes = left_of(shape.bytes, start + skipped, window - skipped);
      if (bytes == 0) continue;
      bool regular = true;
      __syncwarp();
#pragma unroll 1
      for (u32 i = threadIdx.x % WARP; i < shape.sources + shape.destinations; i += WARP) {
        Extent extent = extent_of(shape, i);
        Operand operand = {extent.address + start + skipped, left_of(extent.bytes, start + skipped, bytes)};
        regular &= operand.address % 16 == 0 && operand.bytes == bytes;
        operands[i] = operand;
      }
      __syncwarp();
      move_piece(operands, {shape.sources, shape.destinations, bytes, stride},
                 __all_sync(WHOLE_WARP, regular), shape.extra, arithmetic);
    }
  }
}
