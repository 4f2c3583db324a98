#include "cuda/streams.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "cuda/device.h"

using namespace simulator;

struct CUstream_st {
  int device = current_device();
  std::deque<Kernel> waiting;
  size_t enqueued = 0, ended = 0;
  bool has_thread = false;
  std::condition_variable has_work, has_advanced;
};

namespace {
// An idle stream ends its thread, which a test would otherwise take for a leak.
constexpr std::chrono::milliseconds IDLE_TIME(100);

// Guards every stream.
std::mutex mutex;
// Never destroyed, since streams still run while the process exits.
auto& streams = *new std::vector<cudaStream_t>;
cudaStream_t default_streams[INSTALLED_DEVICES];
std::atomic<long> host_waits;

cudaStream_t new_stream() {
  open_context();
  return streams.emplace_back(new CUstream_st);
}

// The handles 0, cudaStreamLegacy and cudaStreamPerThread all stand for the current device's default stream.
cudaStream_t resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  cudaStream_t& default_stream = default_streams[current_device()];
  if (!default_stream) default_stream = new_stream();
  return default_stream;
}

void run_kernels(cudaStream_t stream) {
  pthread_setname_np(pthread_self(), "gpu-stream");
  cudaSetDevice(stream->device);
  std::unique_lock lock(mutex);
  while (stream->has_work.wait_for(lock, IDLE_TIME, [&] { return !stream->waiting.empty(); })) {
    Kernel kernel = std::move(stream->waiting.front());
    stream->waiting.pop_front();
    lock.unlock();
    if (!sticky_error()) kernel();
    // What it has captured may take locks as it is destroyed.
    kernel = nullptr;
    lock.lock();
    ++stream->ended;
    stream->has_advanced.notify_all();
  }
  stream->has_thread = false;
}
}  // namespace

namespace simulator {
void enqueue(cudaStream_t stream, Kernel kernel) {
  std::lock_guard lock(mutex);
  stream = resolve(stream);
  stream->waiting.push_back(std::move(kernel));
  ++stream->enqueued;
  if (!stream->has_thread) std::thread(run_kernels, stream).detach();
  stream->has_thread = true;
  stream->has_work.notify_one();
}

Position end_of(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  stream = resolve(stream);
  return {stream, stream->enqueued};
}

bool is_reached(Position position) {
  std::lock_guard lock(mutex);
  return !position.stream || position.stream->ended >= position.kernels;
}

void wait_for(Position position) {
  if (!position.stream) return;
  std::unique_lock lock(mutex);
  position.stream->has_advanced.wait(lock, [&] { return position.stream->ended >= position.kernels; });
}

void drain_device(int device) {
  std::unique_lock lock(mutex);
  auto existing = streams;
  lock.unlock();
  for (cudaStream_t stream : existing) {
    if (stream->device == device) drain(stream);
  }
}

void count_host_wait() { ++host_waits; }
}  // namespace simulator

extern "C" {
long simulator_host_waits() { return host_waits; }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  std::lock_guard lock(mutex);
  *stream = new_stream();
  return sticky_error();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return sticky_error(); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return sticky_error();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  // In this order, since a stream also becomes idle by dropping its kernels after an assert.
  bool is_done = is_idle(stream);
  if (cudaError_t error = sticky_error()) return error;
  return is_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count_host_wait();
  drain(stream);
  return sticky_error();
}

cudaError_t cudaDeviceSynchronize() {
  open_context();
  count_host_wait();
  drain_device(current_device());
  return sticky_error();
}

// CUDA graphs are not simulated, so no stream is ever capturing.
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return sticky_error();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
}
