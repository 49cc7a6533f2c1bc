/* Collectives, messages, groups and operators on host pointers. */
#include "harness.h"

enum { MOST = 20011 };
static int in[RANKS * MOST], out[RANKS * MOST];

static int value(int of, int at) { return (of + 1) * (at % 1009) + of; }
static int total(int at) { return value(0, at) + value(1, at) + value(2, at); }

static int *fresh(int *buffer, int count) {
  memset(out, 0xff, sizeof out);
  FOR(i, count) buffer[i] = value(rank, i);
  return buffer;
}

static void collectives_of(int n, int in_place, int root, ncclComm_t comm) {
  int *whole = in_place ? out : in, *own = out + rank * n, is_root = rank == root;
  int *share_in = in_place ? own : in, *share_out = in_place ? own : out;

  OK(ncclAllReduce(fresh(whole, n), out, n, ncclInt, ncclSum, comm, NULL));
  FOR(i, n) CHECK(out[i] == total(i));
  OK(ncclReduce(fresh(whole, n), is_root ? out : NULL, n, ncclInt, ncclMax, root, comm, NULL));
  FOR(i, n * is_root) CHECK(out[i] == value(2, i));
  fresh(whole, n);
  OK(ncclBroadcast(is_root ? whole : NULL, out, n, ncclInt, root, comm, NULL));
  FOR(i, n) CHECK(out[i] == value(root, i));
  OK(ncclBcast(fresh(out, n), n, ncclInt, root, comm, NULL));
  FOR(i, n) CHECK(out[i] == value(root, i));

  OK(ncclAllGather(fresh(share_in, n), out, n, ncclInt, comm, NULL));
  FOR(i, RANKS * n) CHECK(out[i] == value(i / n, i % n));
  OK(ncclGather(fresh(share_in, n), is_root ? out : NULL, n, ncclInt, root, comm, NULL));
  FOR(i, RANKS * n * is_root) CHECK(out[i] == value(i / n, i % n));

  OK(ncclReduceScatter(fresh(whole, RANKS * n), share_out, n, ncclInt, ncclSum, comm, NULL));
  FOR(i, n) CHECK(share_out[i] == total(rank * n + i));
  fresh(whole, RANKS * n);
  OK(ncclScatter(is_root ? whole : NULL, share_out, n, ncclInt, root, comm, NULL));
  FOR(i, n) CHECK(share_out[i] == value(root, rank * n + i));
  OK(ncclAlltoAll(fresh(whole, RANKS * n), out, n, ncclInt, comm, NULL));
  FOR(i, RANKS * n) CHECK(out[i] == value(i / n, rank * n + i % n));
}

static void collectives(void) {
  ncclComm_t comm = join();
  const int counts[] = {0, 1, 7, MOST};
  FOR(i, 4) FOR(in_place, 2) collectives_of(counts[i], in_place, i % RANKS, comm);
  OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL));

  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  OK(ncclReduceConfig(fresh(in, 5), out, 5, ncclInt, ncclSum, 2, comm, NULL, &config));
  CHECK(rank != 2 || out[4] == total(4));
  OK(ncclAllGatherConfig(fresh(in, 5), out, 5, ncclInt, comm, NULL, NULL));
  CHECK(out[14] == value(2, 4));
  OK(ncclCommDestroy(comm));
}

static void groups(void) {
  ncclComm_t comm = join();
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
  OK(ncclGroupStart());
  OK(ncclGroupEnd());

  /* Every receive comes before its send, each rank is its own peer too, and pairs keep order. */
  int first[RANKS], mine = 100 + rank, sum = rank;
  fresh(in, RANKS * MOST);
  OK(ncclGroupStart());
  FOR(peer, RANKS) {
    OK(ncclGroupStart());
    OK(ncclRecv(first + peer, 1, ncclInt, peer, comm, NULL));
    OK(ncclRecv(out + peer * MOST, MOST, ncclInt, peer, comm, NULL));
    OK(ncclGroupEnd());
  }
  OK(ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL));
  FOR(peer, RANKS) {
    OK(ncclSend(&mine, 1, ncclInt, peer, comm, NULL));
    OK(ncclSend(in + peer * MOST, MOST, ncclInt, peer, comm, NULL));
  }
  CHECK(sum == rank);
  OK(ncclGroupEnd());
  CHECK(sum == 3);
  FOR(peer, RANKS) CHECK(first[peer] == 100 + peer);
  FOR(i, RANKS * MOST) CHECK(out[i] == value(i / MOST, rank * MOST + i % MOST));

  if (rank == 0) OK(ncclSend(&mine, 1, ncclInt, 2, comm, NULL));
  if (rank == 2) CHECK(ncclRecv(&mine, 1, ncclInt, 0, comm, NULL) == ncclSuccess && mine == 100);
  OK(ncclCommDestroy(comm));
}

static void operators(void) {
  ncclComm_t comm = join();
  const ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg};
  const double results[] = {9, 24, 4, 2, 3};
  FOR(i, 5) {
    double x = rank + 2;
    OK(ncclAllReduce(&x, &x, 1, ncclDouble, ops[i], comm, NULL));
    CHECK(x == results[i]);
  }

  /* Three times 2 * -0.5, or for integers 2 * -1, in each type's bits. */
  const struct {
    ncclDataType_t type;
    uint64_t input, factor, result;
  } sums[] = {
      {ncclInt8, 2, 0xff, 0xfa},
      {ncclInt32, 2, 0xffffffff, 0xfffffffa},
      {ncclUint64, 2, -1, -6},
      {ncclFloat8e4m3, 0x40, 0xb0, 0xc4},
      {ncclFloat8e5m2, 0x40, 0xb8, 0xc2},
      {ncclHalf, 0x4000, 0xb800, 0xc200},
      {ncclBfloat16, 0x4000, 0xbf00, 0xc040},
      {ncclFloat, 0x40000000, 0xbf000000, 0xc0400000},
  };
  FOR(i, 8) FOR(immediate, 2) {
    uint64_t x = sums[i].input, factor = immediate ? sums[i].factor : 0;
    ncclRedOp_t op;
    OK(ncclRedOpCreatePreMulSum(&op, &factor, sums[i].type, immediate, comm));
    OK(ncclGroupStart());
    OK(ncclAllReduce(&x, &x, 1, sums[i].type, op, comm, NULL));
    OK(ncclRedOpDestroy(op, comm));
    factor = immediate ? 0 : sums[i].factor;
    OK(ncclGroupEnd());
    CHECK(x == sums[i].result);
    FAILS(ncclRedOpDestroy(op, comm), ncclInvalidArgument, "no pre-multiplied sum");
  }
  OK(ncclCommDestroy(comm));
}

static void memory(void) {
  ncclComm_t comm = join();
  void *buffer, *handle;
  int device;
  OK(ncclMemAlloc(&buffer, sizeof in));
  OK(ncclCommRegister(comm, buffer, sizeof in, &handle));
  OK(ncclCommCuDevice(comm, &device));
  if (access("/dev/nvidiactl", F_OK)) {
    OK(ncclAllReduce(fresh(buffer, MOST), buffer, MOST, ncclInt, ncclSum, comm, NULL));
    FOR(i, MOST) CHECK(((int *)buffer)[i] == total(i));
  }
  CHECK(device == -1);
  OK(ncclCommDeregister(comm, handle));
  OK(ncclMemFree(buffer));
  FAILS(ncclMemFree(buffer), ncclInvalidArgument, "freed");
  OK(ncclMemFree(NULL));
  CHECK(ncclMemAlloc(&buffer, SIZE_MAX - 1) != ncclSuccess && !buffer);
  OK(ncclCommDestroy(comm));
}

static _Thread_local int allocations;
extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }

/* Alone, since a call that must sleep for a late peer may allocate. */
static void warm_calls(void) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, 1, id, 0));
  CHECK(allocations > 0);
  FOR(round, 2) {
    allocations = 0;
    OK(ncclAllReduce(in, in, 4, ncclInt, ncclSum, comm, NULL));
    OK(ncclAllGather(in, out, 4, ncclInt, comm, NULL));
    OK(ncclReduceScatter(in, out, 4, ncclInt, ncclSum, comm, NULL));
    OK(ncclAlltoAll(in, out, 4, ncclInt, comm, NULL));
    OK(ncclBroadcast(in, in, 4, ncclInt, 0, comm, NULL));
  }
  CHECK(allocations == 0);
  OK(ncclCommDestroy(comm));
}

int main(int argc, char **argv) {
  const Scenario all[] = {
      {"collectives", collectives, RANKS}, {"groups", groups, RANKS},
      {"operators", operators, RANKS},     {"memory", memory, RANKS},
      {"warm_calls", warm_calls, 1},       {0},
  };
  return run_scenario(all, argv[argc - 1]);
}
