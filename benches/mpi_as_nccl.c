// Gives an MPI the part of NCCL's interface that `ringfence bench --library` times, so that both
// run in one loop with one check. It serves sums of floats in host memory, under mpirun.
#include <mpi.h>
#include <stddef.h>
#include <string.h>

enum { OK = 0, REFUSED = 5, SUM = 0, FLOAT = 7 };
typedef struct { char bytes[128]; } UniqueId;
static int rank;

int ncclGetVersion(int *version) { return *version = 0, OK; }
int ncclGetUniqueId(UniqueId *id) { return memset(id, 0, sizeof *id), OK; }
int ncclCommDestroy(void *comm) { return MPI_Finalize(); }
int ncclCommGetAsyncError(void *comm, int *state) { return *state = OK; }
const char *ncclGetLastError(void *comm) { return "only sums of floats are passed on to MPI"; }

int ncclCommInitRank(void **comm, int ranks, UniqueId id, int own) {
  *comm = &rank;
  return MPI_Init(NULL, NULL) || MPI_Comm_rank(MPI_COMM_WORLD, &rank) || rank != own ? REFUSED : OK;
}

int ncclAllReduce(float *in, float *out, size_t count, int type, int op, void *comm, void *stream) {
  if (type != FLOAT || op != SUM) return REFUSED;
  return MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int ncclReduceScatter(float *in, float *out, size_t count, int type, int op, void *comm, void *stream) {
  if (type != FLOAT || op != SUM) return REFUSED;
  if (out != in + rank * count)
    return MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  // In place, MPI leaves the result in the first block.
  int code = MPI_Reduce_scatter_block(MPI_IN_PLACE, in, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  return memmove(out, in, count * sizeof *in), code;
}

int ncclAllGather(float *in, float *out, size_t count, int type, void *comm, void *stream) {
  if (type != FLOAT) return REFUSED;
  void *from = in == out + rank * count ? MPI_IN_PLACE : in;
  return MPI_Allgather(from, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
}

int ncclAlltoAll(float *in, float *out, size_t count, int type, void *comm, void *stream) {
  if (type != FLOAT) return REFUSED;
  return MPI_Alltoall(in == out ? MPI_IN_PLACE : in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
}

int ncclBroadcast(float *in, float *out, size_t count, int type, int root, void *comm, void *stream) {
  if (type != FLOAT) return REFUSED;
  if (rank == root && in != out) memcpy(out, in, count * sizeof *in);
  return MPI_Bcast(out, count, MPI_FLOAT, root, MPI_COMM_WORLD);
}

#define REFUSE(name) int name(void) { return REFUSED; }
REFUSE(ncclReduce) REFUSE(ncclSend) REFUSE(ncclRecv) REFUSE(ncclGroupStart) REFUSE(ncclGroupEnd)
REFUSE(ncclRedOpCreatePreMulSum) REFUSE(ncclRedOpDestroy)
