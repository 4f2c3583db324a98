// CUDA events. Each is the position that its stream had when it was last recorded.
#include <chrono>
#include <memory>
#include <mutex>

#include "cuda/device.h"
#include "cuda/streams.h"

using namespace simulator;
using Clock = std::chrono::steady_clock;

namespace {
struct Record {
  Position position;
  std::shared_ptr<Clock::time_point> time;
};
}  // namespace

struct CUevent_st {
  bool has_timing;
  // One thread may record the event while another queries it.
  std::mutex mutex;
  Record record;

  Record last_record() {
    std::lock_guard lock(mutex);
    return record;
  }
};

extern "C" {
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  open_context();
  *event = new CUevent_st{.has_timing = !(flags & cudaEventDisableTiming)};
  return sticky_error();
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return sticky_error();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (cudaError_t error = sticky_error()) return error;
  Record record;
  if (event->has_timing) {
    record.time = std::make_shared<Clock::time_point>();
    enqueue(stream, [time = record.time] { *time = Clock::now(); });
  }
  record.position = end_of(stream);
  std::lock_guard lock(event->mutex);
  event->record = record;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  // In this order, since a position is also reached by dropping kernels after an assert.
  bool is_done = is_reached(event->last_record().position);
  if (cudaError_t error = sticky_error()) return error;
  return is_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count_host_wait();
  wait_for(event->last_record().position);
  return sticky_error();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (cudaError_t error = sticky_error()) return error;
  Position position = event->last_record().position;
  if (!is_reached(position)) enqueue(stream, [position] { wait_for(position); });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (cudaEvent_t event : {start, end}) {
    if (cudaError_t error = cudaEventQuery(event)) return report(error);
    if (!event->last_record().time) return report(cudaErrorInvalidResourceHandle);
  }
  auto elapsed = *end->last_record().time - *start->last_record().time;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}
}
