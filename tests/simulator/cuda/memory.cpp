#include "cuda/memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/device.h"
#include "cuda/streams.h"

using namespace simulator;

namespace {
constexpr size_t PAGE = 4096;
// The arena has two halves of this size: the device addresses, which cannot be accessed, and then their bytes.
constexpr size_t HALF = size_t(1) << 38;

struct Block {
  size_t size;
  int device;
};

std::mutex mutex;
std::atomic<char*> arena;
// Addresses are never used again, so a kernel that outlives its tensor harms nobody else.
size_t used = 0;
// Device memory and pinned memory, by address. Never destroyed, since streams still run while the process exits.
auto& blocks = *new std::map<const char*, Block>;

char* map_arena() {
  void* start = mmap(nullptr, 2 * HALF, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  char* addresses = static_cast<char*>(start);
  return mprotect(addresses + HALF, HALF, PROT_READ | PROT_WRITE) == 0 ? addresses : nullptr;
}

// Its size is 0 for pageable memory.
Block block_around(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  std::lock_guard lock(mutex);
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return {0, HOST};
  auto [start, block] = *std::prev(next);
  return address < start + block.size ? block : Block{0, HOST};
}
}  // namespace

namespace simulator {
char* backing_of(const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  char* start = arena;
  return start && address >= start && address < start + HALF ? address + HALF : address;
}

int device_of(const void* pointer) { return block_around(pointer).device; }
bool is_pageable(const void* pointer) { return block_around(pointer).size == 0; }
}  // namespace simulator

extern "C" {
cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (cudaError_t error = sticky_error()) return error;
  open_context();
  size = (size + PAGE - 1) / PAGE * PAGE;
  std::lock_guard lock(mutex);
  if (!arena) arena = map_arena();
  if (!arena || size > DEVICE_MEMORY || used + size > HALF) return report(cudaErrorMemoryAllocation);
  *pointer = arena + used;
  blocks[arena + used] = {size, current_device()};
  used += size;
  return cudaSuccess;
}

// As on a GPU, freeing waits for every stream of the device.
cudaError_t cudaFree(void* pointer) {
  if (!pointer) {
    open_context();
    return sticky_error();
  }
  Block block = block_around(pointer);
  drain_device(block.device);
  madvise(backing_of(pointer), block.size, MADV_DONTNEED);
  return sticky_error();
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  open_context();
  *available = DEVICE_MEMORY;
  *total = DEVICE_MEMORY;
  return sticky_error();
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  open_context();
  std::lock_guard lock(mutex);
  blocks[static_cast<char*>(pointer)] = {size, HOST};
  return sticky_error();
}

cudaError_t cudaHostUnregister(void* pointer) {
  std::lock_guard lock(mutex);
  blocks.erase(static_cast<char*>(pointer));
  return sticky_error();
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  if (cudaError_t error = sticky_error()) return error;
  if (posix_memalign(pointer, PAGE, size) != 0) return report(cudaErrorMemoryAllocation);
  return cudaHostRegister(*pointer, size, flags);
}

cudaError_t cudaFreeHost(void* pointer) {
  drain_device(current_device());
  cudaHostUnregister(pointer);
  free(pointer);
  return sticky_error();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {.type = cudaMemoryTypeDevice, .device = device_of(pointer)};
  if (attributes->device == HOST) {
    attributes->type = is_pageable(pointer) ? cudaMemoryTypeUnregistered : cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

// The host may reuse pageable memory as soon as this returns, so a source is staged and a target is waited for.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  if (cudaError_t error = sticky_error()) return error;
  char* to = backing_of(target);
  const char* from = backing_of(source);
  if (is_pageable(source)) {
    enqueue(stream, [to, staged = std::vector(from, from + size)] { memcpy(to, staged.data(), staged.size()); });
  } else {
    enqueue(stream, [=] { memmove(to, from, size); });
  }
  if (is_pageable(target)) drain(stream);
  return sticky_error();
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(target, source, size, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  if (cudaError_t error = sticky_error()) return error;
  enqueue(stream, [=] { memset(backing_of(target), value, size); });
  return cudaSuccess;
}
}
