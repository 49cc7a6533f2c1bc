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
  // A counter, zero between uses, from which a whole grid draws its pieces.
  u32 *tickets;
};

inline Crew this_block() { return {threadIdx.x / WARP, WARPS, nullptr}; }
inline Crew this_grid(Local *local) {
  return {blockIdx.x * WARPS + threadIdx.x / WARP, gridDim.x * WARPS, &local->tickets};
}

// Runs independent moves side by side, in pieces.
//
// A grid takes its pieces in order, as its warps come free. With fixed shares the warps drift
// apart, and over a gigabyte they come to touch more pages at once than the TLB holds.
template <class ShapeOf, class ExtentOf>
inline void run_moves(u32 moves, u64 longest, Crew crew, const Arithmetic *arithmetic,
                      ShapeOf shape_of, ExtentOf extent_of) {
  constexpr u32 SHORTEST_PIECE = 9, LONGEST_PIECE = 13;
  static_assert(1 << SHORTEST_PIECE == ROW);
  u32 shift = SHORTEST_PIECE;
  while (shift < LONGEST_PIECE && u64(crew.warps) << shift < longest * moves) shift++;
  u32 pieces = ((longest + (1 << shift) - 1) >> shift) * moves;
  bool draws = crew.tickets && pieces > 2 * crew.warps;
  Operand *operands = warp_operands[threadIdx.x / WARP];
#pragma unroll 1
  for (u32 piece = crew.warp; piece < pieces;) {
    // Each piece draws one ticket, so the counter wraps to zero with the last.
    u32 ticket = draws && threadIdx.x % WARP == 0 ? atomicInc(crew.tickets, pieces - 1) : piece;
    u32 column = moves == 1 ? piece : piece / moves;
    u64 start = u64(column) << shift;
    Shape shape = shape_of(piece - column * moves);
    if (u32 bytes = left_of(shape.bytes, start, 1 << shift)) {
      bool regular = true;
#pragma unroll 1
      for (u32 i = threadIdx.x % WARP; i < shape.sources + shape.destinations; i += WARP) {
        Extent extent = extent_of(shape, i);
        Operand operand = {extent.address + start, left_of(extent.bytes, start, bytes)};
        regular &= operand.address % 16 == 0 && operand.bytes == bytes;
        operands[i] = operand;
      }
      __syncwarp();
      move_piece(operands, {shape.sources, shape.destinations, bytes},
                 __all_sync(WHOLE_WARP, regular), shape.extra, arithmetic);
      __syncwarp();
    }
    piece = crew.warps + __shfl_sync(WHOLE_WARP, ticket, 0);
  }
}
