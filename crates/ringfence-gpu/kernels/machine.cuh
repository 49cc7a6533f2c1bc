// All that is written in PTX. The tests' stand-in driver supplies these for the CPU.
#pragma once
#include "abi.cuh"

#ifndef STAND_IN
// A block takes half of a multiprocessor's registers, which leaves room for compute or for a
// second communicator.
constexpr u32 THREADS = MAX_THREADS, EXCHANGE_THREADS = 128;
constexpr u32 QUICK_SPINS = 1024;

// Data is read once, so it bypasses L1.
inline Vector load_vector(u64 address) {
  Vector v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(address)
               : "memory");
  return v;
}

inline void store_vector(u64 address, Vector v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.words[0]),
               "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

inline void load_words(u64 address, u32 (&words)[2]) {
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address) : "memory");
}

inline void store_words(u64 address, const u32 (&words)[2]) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]) : "memory");
}

// `system` is set wherever the other end may be another GPU or the host.
inline u64 load_acquire(const u64 *address, bool system) {
  u64 value;
  if (system)
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  else
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

inline void store_release(u64 *address, u64 value, bool system) {
  if (system)
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
  else
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

inline u64 load_relaxed(const u64 *address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

inline void store_relaxed(u64 *address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Each half is atomic.
inline Line load_line(const Line *address) {
  Line line;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(line.low), "=l"(line.high)
               : "l"(address)
               : "memory");
  return line;
}

inline void store_line(Line *address, Line line) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(line.low),
               "l"(line.high)
               : "memory");
}

inline void increment_release(u64 *address) {
  asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(address) : "memory");
}

inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Without it the assembler starts on the first loads' values before it has issued the last, and so
// waits for memory twice.
inline void end_loads() { __syncwarp(__activemask()); }

inline void back_off() { asm volatile("nanosleep.u32 200;"); }

// From sm_90 on a kernel may start before its predecessor has ended, which hides the launch. There
// the host removes these comment marks. Before the first of them a kernel writes nothing, and reads
// nothing that its predecessor may write.
inline void await_previous_kernel() { asm volatile("//sm_90 griddepcontrol.wait;" ::: "memory"); }
inline void admit_next_kernel() { asm volatile("//sm_90 griddepcontrol.launch_dependents;"); }

inline float half_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

inline u16 float_to_half(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// From sm_90 on one instruction replaces `pair`, and the assembler drops the code that made it.
inline u32 quickest_bfloat16_pair(u32 pair, float low, float high) {
  asm("//sm_90 cvt.rn.bf16x2.f32 %0, %1, %2;" : "+r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline u32 greatest_in_warp(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}
#endif

constexpr u32 WARPS = THREADS / WARP, WHOLE_WARP = ~0u;

inline void load_words(u64 address, u32 (&words)[4]) {
  Vector vector = load_vector(address);
  for (u32 i = 0; i < 4; i++) words[i] = vector.words[i];
}

inline void store_words(u64 address, const u32 (&words)[4]) {
  store_vector(address, {words[0], words[1], words[2], words[3]});
}

template <class T> inline T least(T a, T b) { return a < b ? a : b; }
template <class T> inline T greatest(T a, T b) { return a < b ? b : a; }
inline u64 divide_up(u64 a, u64 b) { return (a + b - 1) / b; }
inline u64 round_to_vector(u64 bytes) { return (bytes + 15) & ~15ull; }

// How much of `bytes` lies past `offset`, up to `most`.
inline u32 left_of(u64 bytes, u64 offset, u32 most) {
  return bytes > offset ? least<u64>(bytes - offset, most) : 0;
}

// Kernels work from a copy of their argument in shared memory. Read in place, each field would be
// a trip to L2 after every acquire, and its address would take registers across every call.
template <class T> inline void copy_argument(T &copy, const T &argument, u32 threads) {
#pragma unroll
  for (u32 first = 0; first < sizeof(T) / sizeof(u64); first += threads)
    if (u32 i = first + threadIdx.x; i < sizeof(T) / sizeof(u64)) ((u64 *)&copy)[i] = ((const u64 *)&argument)[i];
}
