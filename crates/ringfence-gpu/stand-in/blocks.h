// Runs the kernels' own source on the CPU: a block is a thread, and its threads are fibers.
// It checks their logic and their waiting, but not their memory ordering.
#pragma once
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#define STAND_IN
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__ static
#define __shared__ static thread_local
#include "../kernels/abi.cuh"

constexpr u32 THREADS = 64, EXCHANGE_THREADS = 32, QUICK_SPINS = 1;

struct Index {
  u32 x, y;
};
static thread_local Index threadIdx, blockIdx, gridDim;

struct Barrier {
  u32 arrived = 0, openings = 0;
  bool all = true, verdict = true;
};

struct Fiber {
  jmp_buf paused;
  // It cannot go on until this barrier has opened more often.
  Barrier *barrier = nullptr;
  u32 openings = 0;
  bool started = false, finished = false;
};

struct Block {
  const std::function<void()> &kernel;
  std::vector<Fiber> fibers;
  jmp_buf scheduler;
  Barrier whole, warps[THREADS / 32];
  bool napped = false;
};
static thread_local Block *running;

// Not swapcontext, whose system call for the signal mask would be a third of the tests' time.
static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void yield() { jump(running->fibers[threadIdx.x].paused, running->scheduler); }

// Runs the current fiber until it first yields.
static void start_fiber(char *stack, size_t bytes) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = bytes, context.uc_link = nullptr;
  makecontext(&context, [] { running->kernel(), running->fibers[threadIdx.x].finished = true, yield(); }, 0);
  if (!_setjmp(running->scheduler)) setcontext(&context);
}

static bool vote(Barrier &barrier, u32 voters, bool yes) {
  barrier.all &= yes;
  if (++barrier.arrived == voters) {
    barrier = {0, barrier.openings + 1, true, barrier.all};
  } else {
    Fiber &fiber = running->fibers[threadIdx.x];
    fiber.barrier = &barrier, fiber.openings = barrier.openings;
    yield();
  }
  return barrier.verdict;
}

static void run_block(const std::function<void()> &kernel, u32 threads, Index index, Index grid) {
  constexpr size_t STACK = 32 << 10;
  std::unique_ptr<char[]> stacks(new char[threads * STACK]);
  Block block = {kernel, std::vector<Fiber>(threads)};
  running = &block, blockIdx = index, gridDim = grid;
  for (u32 left = threads; left > 0;) {
    bool moved = block.napped = false;
    for (u32 i = 0; i < threads; i++) {
      Fiber &fiber = block.fibers[i];
      if (fiber.finished || (fiber.barrier && fiber.barrier->openings == fiber.openings)) continue;
      threadIdx.x = i, fiber.barrier = nullptr, moved = true;
      if (std::exchange(fiber.started, true)) jump(block.scheduler, fiber.paused);
      else start_fiber(&stacks[i * STACK], STACK);
      left -= fiber.finished;
    }
    // The threads did not all come to the same barrier.
    if (!moved) abort();
    if (block.napped) usleep(50);
  }
}

// The part of a GPU that no block of this process holds. A block keeps its share until it ends.
struct Room {
  std::mutex mutex;
  std::condition_variable changed;
  double taken = 0;

  void take(double share) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return taken + share < 1.000001; });
    taken += share, changed.notify_all();
  }
};

static void run_grid(const std::function<void()> &kernel, u32 threads, Index grid, Room &room, double share) {
  auto run = [&](u32 i) { run_block(kernel, threads, {i % grid.x, i / grid.x}, grid), room.take(-share); };
  std::vector<std::thread> others;
  u32 last = grid.x * grid.y - 1;
  for (u32 i = 0; i < last; i++) room.take(share), others.emplace_back(run, i);
  room.take(share), run(last);
  for (std::thread &thread : others) thread.join();
}

template <class To, class From> static To bits_of(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

static bool __syncthreads_and(bool yes) { return vote(running->whole, running->fibers.size(), yes); }
static void __syncthreads() { __syncthreads_and(true); }
static bool __all_sync(u32, bool yes) { return vote(running->warps[threadIdx.x / 32], 32, yes); }
static void __syncwarp() { __all_sync(~0u, true); }
static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
static u32 atomicInc(u32 *address, u32 last) {
  u32 old = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(address, &old, old < last ? old + 1 : 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return old;
}
static int __popc(u32 bits) { return __builtin_popcount(bits); }
static int __ffs(u32 bits) { return __builtin_ffs(bits); }
static int __clz(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
static u64 __ldg(const u64 *address) { return *address; }
static u64 atomicExch(u64 *address, u64 value) { return __atomic_exchange_n(address, value, __ATOMIC_RELAXED); }
static float __uint_as_float(u32 bits) { return bits_of<float>(bits); }
static u32 __float_as_uint(float value) { return bits_of<u32>(value); }
static double __longlong_as_double(u64 bits) { return bits_of<double>(bits); }
static u64 __double_as_longlong(double value) { return bits_of<u64>(value); }
static float __fadd_rn(float a, float b) { return a + b; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fdiv_rn(float a, float b) { return a / b; }
static float __fsqrt_rn(float a) { return __builtin_sqrtf(a); }
static double __dadd_rn(double a, double b) { return a + b; }
static double __dmul_rn(double a, double b) { return a * b; }
static double __ddiv_rn(double a, double b) { return a / b; }

// A GPU faults on a misaligned vector.
static Vector &vector_at(u64 address) {
  if (address % sizeof(Vector)) abort();
  return *(Vector *)address;
}
static Vector load_vector(u64 address) { return vector_at(address); }
static void store_vector(u64 address, Vector vector) { vector_at(address) = vector; }
static void *pair_at(u64 address) { return address % 8 ? abort(), nullptr : (void *)address; }
static void load_words(u64 address, u32 (&words)[2]) { memcpy(words, pair_at(address), 8); }
static void store_words(u64 address, const u32 (&words)[2]) { memcpy(pair_at(address), words, 8); }
static u64 load_acquire(const u64 *address, bool) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
static u64 load_relaxed(const u64 *address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }
static void store_release(u64 *address, u64 value, bool) { __atomic_store_n(address, value, __ATOMIC_RELEASE); }
static void store_relaxed(u64 *address, u64 value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }
static Line load_line(const Line *line) { return {load_acquire(&line->low, true), load_acquire(&line->high, true)}; }
static void store_line(Line *to, Line line) { store_release(&to->low, line.low, true), store_release(&to->high, line.high, true); }
static void increment_release(u64 *address) { __atomic_fetch_add(address, 1, __ATOMIC_RELEASE); }
static u64 nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
static void await_previous_kernel() {}
static void admit_next_kernel() {}
static void end_loads() {}
static void back_off() { running->napped = true, yield(); }
static float half_to_float(u16 half) { return bits_of<_Float16>(half); }
static u16 float_to_half(float value) { return bits_of<u16>(_Float16(value)); }
static u32 quickest_bfloat16_pair(u32 pair, float, float) { return pair; }
static u32 greatest_in_warp(u32 value) {
  static thread_local u32 values[THREADS / 32][32];
  u32(&warp)[32] = values[threadIdx.x / 32];
  __syncwarp(), warp[threadIdx.x % 32] = value, __syncwarp();
  return *std::max_element(warp, warp + 32);
}

#include "../kernels/kernels.cu"
