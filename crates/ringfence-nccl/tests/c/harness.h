/* Runs the scenario named on the command line in one process for each rank. */
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 3 };
static int rank;
static ncclUniqueId id;

#define CHECK(condition)                                                            \
  do {                                                                              \
    if (!(condition)) {                                                             \
      fprintf(stderr, "%s:%d: rank %d: %s\nlast error: %s\n", __FILE__, __LINE__, \
              rank, #condition, ncclGetLastError(NULL));                            \
      _exit(1);                                                                     \
    }                                                                               \
  } while (0)
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
#define FOR(index, end) for (int index = 0; index < (end); index++)

static inline ncclComm_t join(void) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, RANKS, id, rank));
  return comm;
}

static inline int sum_of(int own, ncclComm_t comm) {
  OK(ncclAllReduce(&own, &own, 1, ncclInt, ncclSum, comm, NULL));
  return own;
}

typedef struct {
  const char *name;
  void (*run)(void);
  int processes;
} Scenario;

static int run_scenario(const Scenario *scenario, const char *name) {
  while (scenario->name && strcmp(scenario->name, name)) scenario++;
  CHECK(scenario->name);
  OK(ncclGetUniqueId(&id));
  for (rank = 0; rank < scenario->processes; rank++)
    if (fork() == 0) {
      alarm(60);
      scenario->run();
      exit(0);
    }
  int status, failed = 0;
  while (wait(&status) > 0) failed |= status != 0;
  return failed;
}
