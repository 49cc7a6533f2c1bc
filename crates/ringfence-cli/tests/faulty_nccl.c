/* An NCCL library whose all-reduce of floats makes one mistake, which the count chooses. */
#include <nccl.h>
#include <stdio.h>

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  size_t done = count == 9004 ? count - 1 : count;
  ncclResult_t code = ncclAllReduceConfig(in, out, done, type, op, comm, stream, NULL);
  if (count == 10 && in == out) puts("a log line, on stdout as NCCL's are");
  if (count == 9001) ((uint32_t *)out)[count - 1] ^= 1;
  if (count == 9002) ((uint32_t *)out)[count] = 0;
  if (count == 9003) ((uint32_t *)in)[0] ^= 1;
  return code;
}
