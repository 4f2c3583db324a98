#include "nccl/communicator.h"

#include <unistd.h>

#include <algorithm>
#include <compare>
#include <cstdio>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "cuda/device.h"
#include "cuda/streams.h"
#include "nccl/rendezvous.h"
#include "nccl/transfers.h"

using namespace simulator;

namespace {
std::mutex mutex;
auto& communicators = *new std::vector<ncclComm_t>;

ncclResult_t create(ncclComm_t* result, const std::string& id, int rank, int size, bool is_blocking) {
  if (sticky_error()) return ncclUnhandledCudaError;
  open_context();
  ncclComm_t comm = new ncclComm{.id = id, .rank = rank, .size = size, .device = current_device()};
  auto use = std::make_unique<Use>(comm);
  {
    std::lock_guard lock(mutex);
    communicators.push_back(comm);
  }
  *result = comm;
  if (is_blocking) return rendezvous(comm);
  comm->async_error = ncclInProgress;
  std::thread([comm, use = std::move(use)] { comm->async_error = rendezvous(comm); }).detach();
  return ncclInProgress;
}

void wait_until_unused(ncclComm_t comm) {
  while (comm->users > 0) usleep(1000);
}

// What a rank has passed to ncclCommSplit. The ranks of one color are numbered in this order.
struct SplitRequest {
  int color, key, rank;
  auto operator<=>(const SplitRequest&) const = default;
};
}  // namespace

extern "C" {
// As when a network card fails: the communicators of this process report an error, and their kernels wait.
void simulator_fail_nccl() {
  std::lock_guard lock(mutex);
  for (ncclComm_t comm : communicators) {
    comm->is_broken = true;
    comm->async_error = ncclSystemError;
  }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return create(comm, id.internal, rank, size, !config || config->blocking != 0);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t*) {
  SplitRequest own = {color, key, comm->rank};
  std::vector requests(comm->size, own);
  {
    Use use(comm);
    if (!all_gather(comm, BOOTSTRAP, reinterpret_cast<char*>(requests.data()), sizeof own)) {
      return interruption_of(comm);
    }
  }
  ++comm->splits;
  *child = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  std::erase_if(requests, [&](auto& request) { return request.color != color; });
  int rank = std::ranges::count_if(requests, [&](auto& request) { return request < own; });
  std::string id = comm->id + "/" + std::to_string(comm->splits) + "/" + std::to_string(color);
  return create(child, id, rank, requests.size(), true);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  wait_until_unused(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  wait_until_unused(comm);
  // NCCL frees device memory here. That waits for every kernel of the GPU, another communicator's too.
  drain_device(comm->device);
  for (auto& lane : comm->sockets) {
    for (int& socket : lane) close(std::exchange(socket, -1));
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->is_stopped = true;
  return ncclCommDestroy(comm);
}

// An abort that frees nothing, and so waits only for the communicator's own kernels.
ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  comm->is_stopped = true;
  wait_until_unused(comm);
  comm->async_error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->async_error;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return "(the GPU simulator keeps no details)"; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
}
