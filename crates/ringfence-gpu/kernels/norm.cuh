// The residual add and RMSNorm that follow a sum, bit for bit those of `ringfence-reduce`.
//
// A block takes a row at a time. It waits for no other block, and for no other rank. A thread holds
// *quads*: four columns in a row, which belong to four of its own partial sums.
#pragma once
#include "element.cuh"

constexpr u32 QUAD = 4, OWN_QUADS = PARTIAL_SUMS / QUAD / THREADS;

struct alignas(16) Floats {
  float at[QUAD];
};

// A quad that one access moves. A row's time is that of its instructions, so these are kept few.
template <class T> struct AlignedQuad {
  static constexpr u32 WORDS = sizeof(typename T::Raw);
  // A thread's registers hold this many, twice.
  static constexpr u32 HELD = 16 / WORDS;
  u32 words[WORDS];

  static u32 element_bytes(Family) { return WORDS; }
  void load(u64 address, u32, Family) { load_words(address, words); }
  void store(u64 address, u32, Family) const { store_words(address, words); }
  float get(u32 i) const { return T::widen(words[i * WORDS / QUAD] >> i * WORDS % 4 * 8, 0); }

  void set(Floats exact, Family) {
    for (u32 i = 0; i < WORDS; i++) {
      if constexpr (WORDS == QUAD)
        words[i] = T::narrow(exact.at[i], 0);
      else
        words[i] = T::narrow_pair(exact.at[2 * i], exact.at[2 * i + 1]);
    }
  }
};

// A quad of any type and at any address. The row may have fewer columns `left`.
struct RaggedQuad {
  static constexpr u32 HELD = 1;
  Floats values;

  static u32 element_bytes(Family family) { return family == FLOAT32 ? 4 : 2; }
  float get(u32 i) const { return values.at[i]; }

  void load(u64 address, u32 left, Family family) {
    for (u32 i = 0; i < QUAD; i++)
      if (i < left) values.at[i] = load_element(address, i, family);
  }

  void store(u64 address, u32 left, Family family) const {
    for (u32 i = 0; i < QUAD; i++)
      if (i < left) store_element(address, i, family, values.at[i]);
  }

  void set(Floats exact, Family family) {
    for (u32 i = 0; i < QUAD; i++)
      values.at[i] = with_float_type(family, [&](auto type) { return type.widen(type.narrow(exact.at[i], 0), 0); });
  }
};

// As much of a row as the threads can hold, from column `first`. Past the row's end it holds zeros.
template <class Quad> struct Tile {
  static constexpr u32 TURNS = Quad::HELD < OWN_QUADS ? OWN_QUADS : Quad::HELD;
  static constexpr u32 TURN = THREADS * QUAD, COLUMNS = TURNS * TURN;
  Quad quads[TURNS];

  // Turns go in fours, so that there are few branches.
  template <class Visit> static void each_turn(const Norm &job, u32 first, Visit visit) {
#pragma unroll
    for (u32 turn = 0; turn < TURNS; turn++) {
      if (turn % 4 == 0 && turn > 0 && turn * TURN >= job.length - first) break;
      visit(turn);
    }
  }

  template <class Visit> static void each_address(const Norm &job, u64 row, u32 first, Visit visit) {
    u32 size = Quad::element_bytes(job.family), own = threadIdx.x * QUAD;
    int left = least(job.length - first, COLUMNS) - own;
    u64 start = row + u64(first) * size + own * size;
    each_turn(job, first, [&](u32 turn) {
      if (left > int(turn * TURN)) visit(turn, start + turn * TURN * size, left - turn * TURN);
    });
  }

  void load(const Norm &job, u64 row, u32 first) {
    *this = {};
    each_address(job, row, first, [&](u32 turn, u64 at, u32 left) { quads[turn].load(at, left, job.family); });
  }

  // Replaces each element with what `apply` makes of it and of `other`'s, and stores that in `row`.
  template <class Apply> void combine(const Norm &job, const Tile &other, u64 row, u32 first, Apply apply) {
    each_turn(job, first, [&](u32 turn) {
      Floats exact;
      for (u32 i = 0; i < QUAD; i++) exact.at[i] = apply(quads[turn].get(i), other.quads[turn].get(i));
      quads[turn].set(exact, job.family);
    });
    each_address(job, row, first, [&](u32 turn, u64 at, u32 left) { quads[turn].store(at, left, job.family); });
  }
};

__shared__ Floats partial_sums[PARTIAL_SUMS / QUAD];
__shared__ float thread_sums[THREADS], warp_sums[THREADS];

// Of `COUNT` terms that lie `step` apart: the upper half is added to the lower until one is left.
template <u32 COUNT> inline float sum_by_halves(const float *terms, u32 step) {
  if constexpr (COUNT == 1)
    return *terms;
  else
    return __fadd_rn(sum_by_halves<COUNT / 2>(terms, 2 * step), sum_by_halves<COUNT / 2>(terms + step, 2 * step));
}

// From `partial_sums`, for every thread.
inline float scale_of_row(const Norm &job) {
  __syncthreads();
  thread_sums[threadIdx.x] = sum_by_halves<PARTIAL_SUMS / THREADS>((const float *)partial_sums + threadIdx.x, THREADS);
  __syncthreads();
  warp_sums[threadIdx.x] = sum_by_halves<WARPS>(thread_sums + threadIdx.x % WARP, WARP);
  __syncwarp();
  float mean = __fdiv_rn(sum_by_halves<WARP>(warp_sums + threadIdx.x / WARP * WARP, 1), job.length);
  return __fdiv_rn(1, __fsqrt_rn(__fadd_rn(mean, job.epsilon)));
}

// A row of one tile is read only once.
template <class Quad> inline void normalize_row(const Norm &job, u64 sums, u64 residual) {
  Tile<Quad> added, other;
  Floats squares[OWN_QUADS] = {};
  u32 first = 0;
#pragma unroll 1
  for (;; first += added.COLUMNS) {
    added.load(job, residual, first);
    await_previous_kernel();
    other.load(job, sums, first);
    added.combine(job, other, residual, first, [](float old, float sum) { return __fadd_rn(sum, old); });
    added.each_turn(job, first, [&](u32 turn) {
      for (u32 i = 0; i < QUAD; i++) {
        float value = added.quads[turn].get(i), &total = squares[turn % OWN_QUADS].at[i];
        total = __fadd_rn(total, __fmul_rn(value, value));
      }
    });
    if (job.length - first <= added.COLUMNS) break;
  }
  other.load(job, job.weight, first);
  for (u32 i = 0; i < OWN_QUADS; i++) partial_sums[i * THREADS + threadIdx.x] = squares[i];
  float scale = scale_of_row(job);
#pragma unroll 1
  for (;;) {
    added.combine(job, other, sums, first, [&](float value, float weight) { return __fmul_rn(__fmul_rn(value, scale), weight); });
    if (first == 0) break;
    first -= added.COLUMNS;
    added.load(job, residual, first), other.load(job, job.weight, first);
  }
}

// It may start while the sum's kernel runs, which leaves the residual alone.
extern "C" __global__ void __launch_bounds__(THREADS, 4) normalize_rows(const __grid_constant__ Norm job) {
  admit_next_kernel();
  u32 element_bytes = RaggedQuad::element_bytes(job.family);
  u64 row_bytes = u64(job.length) * element_bytes;
  bool is_aligned = ((job.sums | job.residual | job.weight | row_bytes) & (QUAD * element_bytes - 1)) == 0;
#pragma unroll 1
  for (u64 row = blockIdx.x; row < job.rows; row += gridDim.x) {
    u64 sums = job.sums + row * row_bytes, residual = job.residual + row * row_bytes;
    if (is_aligned)
      with_float_type(job.family, [&](auto type) { normalize_row<AlignedQuad<decltype(type)>>(job, sums, residual); });
    else
      normalize_row<RaggedQuad>(job, sums, residual);
  }
  // A kernel that ended early would let its successors pass the sum.
  if (job.rows == 0) await_previous_kernel();
}
