// A stand-in for libcuda.so.1, so that the GPU code is tested on machines that have none.
// Device memory is a memfd that ends at a guard page, and a stream is a thread.
//
//   c++ -std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -shared -fPIC -pthread
//       -Wl,-soname,libcuda.so.1 driver.cpp -o DIR/libcuda.so.1; export LD_LIBRARY_PATH=DIR
//
// STAND_IN_GPUS=N       how many GPUs there are; 1 by default
// STAND_IN_MPS=1        claims to run under MPS
// STAND_IN_NO_IPC=1     refuses to map another process's memory
// STAND_IN_SM=NN        the compute capability; 90 by default
// STAND_IN_PEERS=0011   a character for each GPU; only GPUs with the same one reach each other
// STAND_IN_STALE=1      maps other GPUs' memory, but loses writes to it and reads what it held before
// STAND_IN_SMS=N        multiprocessors; 6 by default. A process's blocks wait until they fit on them
// STAND_IN_GRID=N       refuses to launch more blocks than this
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "blocks.h"

namespace {
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_CONTEXT = 201, CANNOT_MAP = 205, NO_PEER_ACCESS = 217, NOT_FOUND = 500, NOT_READY = 600 };
constexpr size_t PAGE = 64 << 10, ALIGNMENT = 256, CAPACITY = 8ull << 30;
using Task = std::function<void()>;
struct Event;
// A captured graph. A node becomes a task when the graph is launched.
struct Recording {
  std::vector<std::function<Task()>> nodes;
  std::vector<Event *> recorded;
  u64 id;
  bool ended = false;
};
using Lock = std::unique_lock<std::mutex>;

int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int multiprocessors() { return setting("STAND_IN_SMS", 6); }

bool reaches(size_t from, size_t to) {
  std::string groups = getenv("STAND_IN_PEERS") ?: "";
  return std::max(from, to) >= groups.size() || groups[from] == groups[to];
}

struct Stream {
  std::mutex mutex;
  std::condition_variable changed;
  // The running task is still at the front.
  std::deque<Task> tasks;
  bool served = false;
  std::shared_ptr<Recording> capture;

  int push(Task task) {
    Lock lock(mutex);
    if (is_open(capture)) return capture->nodes.push_back([task] { return task; }), OK;
    tasks.push_back(task);
    if (!served) served = true, std::thread([this] { serve(); }).detach();
    return changed.notify_all(), OK;
  }

  static bool is_open(const std::shared_ptr<Recording> &capture) { return capture && !capture->ended; }

  void serve() {
    Lock lock(mutex);
    while (changed.wait_for(lock, std::chrono::milliseconds(50), [&] { return !tasks.empty(); })) {
      Task &task = tasks.front();
      lock.unlock(), task(), lock.lock();
      tasks.pop_front(), changed.notify_all();
    }
    served = false;
  }

  int synchronize() {
    Lock lock(mutex);
    return changed.wait(lock, [&] { return tasks.empty(); }), OK;
  }
};

struct Event {
  std::shared_ptr<std::atomic<bool>> passed;
  std::shared_ptr<Recording> capture;

  // Waits for the last record so far.
  Task wait() const {
    return [passed = passed] {
      while (passed && !*passed) usleep(50);
    };
  }
};

struct Allocation {
  u64 id, bytes;
  // -1 for pinned host memory, and for another process's.
  int file, device;
  bool on_host;
  // Of another process's: a descriptor whose shared lock tells the owner that it is still mapped.
  int lock = -1;
};

struct IpcHandle {
  u64 process, file, bytes, device, unused[4];
};

struct MemoryOp {
  u64 operation, address, value, flags, unused[2];
};

struct Kernel {
  // `resident` is how many of its blocks fit on a multiprocessor, as its launch bounds say.
  u32 threads, resident;
  Task (*bind)(const void *argument);
};

template <class Argument, void (*kernel)(Argument)> Task bind(const void *argument) {
  return [copy = *(const Argument *)argument] { kernel(copy); };
}

void run_collective(Collective argument) { collective(argument, argument.start); }

// Never destroyed, since streams may outlive `main`.
std::mutex &mutex = *new std::mutex;
auto &allocations = *new std::map<u64, Allocation>;
auto &streams = *new std::vector<Stream *>{new Stream};
// Freed by their owner, but not yet by every process that has mapped them.
auto &freed = *new std::vector<Allocation>;
u64 allocated, last_id;
// The GPU's ordinal plus one.
thread_local u64 context;

Stream *stream_of(u64 handle) {
  Lock lock(mutex);
  return handle <= 2 ? streams[0] : (Stream *)handle;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t free_bytes() {
  Lock lock(mutex);
  auto is_unmapped = [](const Allocation &old) {
    return flock(old.file, LOCK_EX | LOCK_NB) == 0 && (close(old.file), allocated -= old.bytes, true);
  };
  freed.erase(std::remove_if(freed.begin(), freed.end(), is_unmapped), freed.end());
  return CAPACITY - allocated;
}

int map(u64 *address, Allocation allocation, int file) {
  size_t length = round_up(allocation.bytes, PAGE);
  char *start = (char *)mmap(nullptr, length + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mmap(start, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != start) return OUT_OF_MEMORY;
  *address = u64(start) + length - round_up(allocation.bytes, ALIGNMENT);
  Lock lock(mutex);
  allocation.id = ++last_id;
  allocated += allocation.file >= 0 ? allocation.bytes : 0;
  return allocations[*address] = allocation, OK;
}

int allocate(u64 *address, size_t bytes, bool on_host) {
  if (!context) return INVALID_CONTEXT;
  if (bytes > free_bytes()) return OUT_OF_MEMORY;
  int file = memfd_create("stand-in", MFD_CLOEXEC);
  if (ftruncate(file, round_up(bytes, PAGE))) return OUT_OF_MEMORY;
  int status = map(address, {0, bytes, on_host ? -1 : file, int(context - 1), on_host}, file);
  if (status == OK) memset((void *)*address, 0xcd, std::min<size_t>(bytes, 1 << 20));
  if (on_host) close(file);
  return status;
}

// Like the real driver, it first waits for every stream.
int release(u64 address) {
  Lock lock(mutex);
  std::vector<Stream *> all = streams;
  lock.unlock();
  for (Stream *stream : all) stream->synchronize();
  lock.lock();
  auto found = allocations.extract(address);
  if (!found) return INVALID_VALUE;
  size_t bytes = found.mapped().bytes, length = round_up(bytes, PAGE);
  munmap((char *)address + round_up(bytes, ALIGNMENT) - length, length + PAGE);
  if (found.mapped().file >= 0) freed.push_back(found.mapped());
  if (found.mapped().lock >= 0) close(found.mapped().lock);
  return lock.unlock(), free_bytes(), OK;
}

std::pair<u64, Allocation> find(u64 address) {
  Lock lock(mutex);
  auto after = allocations.upper_bound(address);
  if (after != allocations.begin() && address - (--after)->first < after->second.bytes) return *after;
  return {};
}

int copy_bytes(u64 to, u64 from, size_t bytes, u64 stream) {
  return stream_of(stream)->push([=] { memmove((void *)to, (void *)from, bytes); });
}
}  // namespace

extern "C" {
int cuInit(u32) { return setting("STAND_IN_GPUS", 1) > 0 ? OK : NO_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = 12000, OK; }
int cuGetErrorString(int code, const char **text) { return *text = code == OUT_OF_MEMORY ? "out of memory" : "refused", OK; }
int cuDeviceGetCount(int *count) { return *count = setting("STAND_IN_GPUS", 1), OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char *name, int length, int) { return strncpy(name, "Stand-in GPU", length), OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 1 + device, 16), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int sm = setting("STAND_IN_SM", 90);
  std::map<int, int> known = {{33, 0xf0 + device}, {16, multiprocessors()}, {75, sm / 10}, {76, sm % 10}, {133, setting("STAND_IN_MPS", 0)}};
  return *value = known[attribute], OK;
}
int cuDevicePrimaryCtxRetain(u64 *handle, int device) { return *handle = device + 1, OK; }
int cuCtxGetCurrent(u64 *handle) { return *handle = context, OK; }
int cuCtxSetCurrent(u64 handle) { return context = handle, OK; }
int cuCtxGetDevice(int *device) { return *device = context - 1, context ? OK : INVALID_CONTEXT; }
int cuCtxEnablePeerAccess(u64 peer, u32) { return reaches(context - 1, peer - 1) ? OK : NO_PEER_ACCESS; }

int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = free_bytes(), *total = CAPACITY, OK; }
int cuMemAlloc_v2(u64 *address, size_t bytes) { return allocate(address, bytes, false); }
int cuMemHostAlloc(u64 *address, size_t bytes, u32) { return allocate(address, bytes, true); }
int cuMemFree_v2(u64 address) { return release(address); }
int cuMemFreeHost(u64 address) { return release(address); }
int cuMemHostRegister_v2(u64, size_t, u32) { return context ? OK : INVALID_CONTEXT; }
int cuMemHostUnregister(u64) { return OK; }
int cuMemHostGetDevicePointer_v2(u64 *device, u64 host, u32) { return *device = host, OK; }
int cuMemGetAddressRange_v2(u64 *base, size_t *bytes, u64 address) {
  auto [start, allocation] = find(address);
  return *base = start, *bytes = allocation.bytes, start ? OK : NOT_FOUND;
}
int cuPointerGetAttributes(u32 count, const int *names, void **values, u64 address) {
  auto [base, found] = find(address);
  std::map<int, u64> known = {{2, found.on_host ? 1 : 2}, {7, found.id}, {9, found.device},
                              {10, found.file >= 0},      {11, base},    {12, found.bytes}};
  for (u32 i = 0; i < count; i++) *(u64 *)values[i] = base ? known[names[i]] : 0;
  return OK;
}
int cuMemcpyAsync(u64 to, u64 from, size_t bytes, u64 stream) { return copy_bytes(to, from, bytes, stream); }
// Only rows that follow each other, between unified addresses.
int cuMemcpy2DAsync_v2(const u64 *copy, u64 stream) {
  u64 width = copy[14];
  if (copy[2] != 4 || copy[9] != 4 || copy[6] != width || copy[13] != width) return INVALID_VALUE;
  return copy_bytes(copy[11], copy[4], width * copy[15], stream);
}
int cuMemsetD8Async(u64 to, u8 value, size_t bytes, u64 stream) {
  return stream_of(stream)->push([=] { memset((void *)to, value, bytes); });
}

int cuIpcGetMemHandle(IpcHandle *handle, u64 address) {
  auto [base, allocation] = find(address);
  *handle = {u64(getpid()), u64(allocation.file), allocation.bytes, u64(allocation.device)};
  return base == address && allocation.file >= 0 ? OK : INVALID_VALUE;
}
int cuIpcOpenMemHandle_v2(u64 *address, IpcHandle handle, u32) {
  if (!context || handle.process == u64(getpid())) return INVALID_CONTEXT;
  if (!reaches(context - 1, handle.device)) return NO_PEER_ACCESS;
  std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  int file = setting("STAND_IN_NO_IPC", 0) ? -1 : open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 || flock(file, LOCK_SH)) return CANNOT_MAP;
  if (setting("STAND_IN_STALE", 0) && handle.device != context - 1) {
    close(file), file = memfd_create("stale", MFD_CLOEXEC);
    if (ftruncate(file, round_up(handle.bytes, PAGE))) return OUT_OF_MEMORY;
  }
  return map(address, {0, handle.bytes, -1, int(context - 1), false, file}, file);
}
int cuIpcCloseMemHandle(u64 address) { return release(address); }

int cuStreamCreate(Stream **stream, u32) {
  Lock lock(mutex);
  return *stream = streams.emplace_back(new Stream), context ? OK : INVALID_CONTEXT;
}
int cuStreamDestroy_v2(u64) { return OK; }
int cuStreamSynchronize(u64 stream) { return stream_of(stream)->synchronize(); }
int cuStreamQuery(u64 handle) {
  Stream *stream = stream_of(handle);
  Lock lock(stream->mutex);
  return stream->tasks.empty() ? OK : NOT_READY;
}
int cuStreamBatchMemOp_v2(u64 stream, u32 count, const MemoryOp *first, u32) {
  auto has_flags = [](const MemoryOp &operation) { return operation.flags != 0; };
  if (count == 0 || count >= 256 || std::any_of(first, first + count, has_flags)) return INVALID_VALUE;
  return stream_of(stream)->push([operations = std::vector<MemoryOp>(first, first + count)] {
    for (auto [operation, address, value, flags, _] : operations) {
      if (operation == 2) __atomic_store_n((u32 *)address, value, __ATOMIC_RELEASE);
      if (operation == 5) store_release((u64 *)address, value, true);
      while (operation == 4 && load_acquire((u64 *)address, true) < value) usleep(50);
    }
  });
}

int cuEventCreate(Event **event, u32) { return *event = new Event, OK; }
int cuEventDestroy_v2(Event *event) { return delete event, OK; }
int cuEventRecord(Event *event, u64 handle) {
  Stream *stream = stream_of(handle);
  *event = {std::make_shared<std::atomic<bool>>(), Stream::is_open(stream->capture) ? stream->capture : nullptr};
  return stream->push([passed = event->passed] { *passed = true; });
}
int cuEventQuery(Event *event) { return !event->passed || *event->passed ? OK : NOT_READY; }
// A graph runs in the order of its capture, which respects every event.
int cuStreamWaitEvent(u64 handle, Event *event, u32 recorded_outside) {
  Stream *stream = stream_of(handle);
  if (recorded_outside && !Stream::is_open(stream->capture)) return INVALID_VALUE;
  if (recorded_outside) return stream->capture->nodes.push_back([event] { return event->wait(); }), OK;
  if (event->capture) return stream->capture = event->capture, OK;
  return stream->push(event->wait());
}

int cuThreadExchangeStreamCaptureMode(int *) { return OK; }
int cuStreamBeginCapture_v2(u64 stream, int) {
  static std::atomic<u64> captures;
  return stream_of(stream)->capture = std::make_shared<Recording>(Recording{{}, {}, ++captures}), OK;
}
int cuStreamGetCaptureInfo_v2(u64 stream, int *status, u64 *id, Recording **graph, u64, u64) {
  auto &capture = stream_of(stream)->capture;
  if (graph) *graph = capture.get();
  return *status = Stream::is_open(capture), *id = capture ? capture->id : 0, OK;
}
int cuStreamEndCapture(u64 stream, Recording **graph) {
  Recording &capture = *stream_of(stream)->capture;
  return capture.ended = true, *graph = new Recording(capture), OK;
}
// The event is recorded at the graph's end, which is after all that the node may come to depend on.
int cuGraphAddEventRecordNode(u64 *node, Recording *graph, u64, u64, Event *event) {
  return graph->recorded.push_back(event), *node = graph->recorded.size(), OK;
}
int cuGraphAddDependencies(Recording *, u64, u64, u64) { return OK; }
int cuGraphRemoveDependencies(Recording *, u64, u64, u64) { return OK; }
int cuGraphInstantiateWithFlags(Recording **executable, Recording *graph, u64) { return *executable = new Recording(*graph), OK; }
int cuGraphLaunch(Recording *executable, u64 stream) {
  for (auto &node : executable->nodes) stream_of(stream)->push(node());
  for (Event *event : executable->recorded) cuEventRecord(event, stream);
  return OK;
}
int cuGraphExecDestroy(Recording *executable) { return delete executable, OK; }
int cuGraphDestroy(Recording *graph) { return delete graph, OK; }

int cuModuleLoadData(u64 *module, const char *) { return *module = 1, OK; }
int cuModuleGetFunction(const Kernel **function, u64, const char *name) {
  static const auto &kernels = *new std::map<std::string, Kernel>{
      {"collective", {THREADS, 2, bind<Collective, run_collective>}},
      {"handoff", {THREADS, 4, bind<Handoff, handoff>}},
      {"find_not_finite", {THREADS, 4, bind<Finite, find_not_finite>}},
      {"normalize_rows", {THREADS, 4, bind<Norm, normalize_rows>}},
      {"move_quantized", {THREADS, 6, bind<Quantized, move_quantized>}},
      {"solo", {THREADS, 2, bind<Solo, solo>}},
      {"exchange", {EXCHANGE_THREADS, 5, bind<Exchange, exchange>}}};
  return kernels.count(name) ? (*function = &kernels.at(name), OK) : NOT_FOUND;
}
int cuFuncGetAttribute(int *value, int, const Kernel *function) { return *value = function->threads, OK; }
struct Launch {
  u32 grid[3], block[3], shared_bytes;
  u64 stream;
};
int cuLaunchKernelEx(const Launch *launch, const Kernel *function, void **arguments, u64) {
  u32 x = launch->grid[0], y = launch->grid[1], threads = launch->block[0];
  if (!context || x * y == 0 || x * y > u32(setting("STAND_IN_GRID", 1 << 30))) return INVALID_VALUE;
  static auto &gpus = *new std::array<Room, 64>;
  Room *room = &gpus[context - 1];
  double share = 1.0 / (multiprocessors() * function->resident);
  return stream_of(launch->stream)->push([=, kernel = function->bind(arguments[0])] { run_grid(kernel, threads, {x, y}, *room, share); });
}
}
