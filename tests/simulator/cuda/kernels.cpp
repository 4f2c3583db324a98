// Launches of compiled CUDA kernels. Only torch.cuda._sleep's can run: aten/ replaces the operators that launch others.
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cuda/device.h"
#include "cuda/streams.h"

using namespace simulator;

namespace {
// What stands between <<< and >>>. nvcc's code stores it here and asks for it again.
struct Configuration {
  dim3 grid, block;
  size_t shared_memory;
  void* stream;
};
thread_local Configuration configuration;

std::mutex mutex;
auto& names = *new std::unordered_map<const void*, const char*>;

const char* name_of(const void* kernel) {
  std::lock_guard lock(mutex);
  return names.contains(kernel) ? names[kernel] : "(unnamed)";
}
}  // namespace

extern "C" {
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  if (cudaError_t error = sticky_error()) return error;
  if (!strstr(name_of(kernel), "spin_kernel")) {
    fprintf(stderr, "GPU simulator: cannot run the CUDA kernel %.200s\n", name_of(kernel));
    return report(cudaErrorNotSupported);
  }
  // The argument counts clock cycles, and this GPU runs at 1 GHz.
  std::chrono::nanoseconds duration(*static_cast<int64_t*>(arguments[0]));
  enqueue(stream, [duration] { std::this_thread::sleep_for(duration); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  if (cudaError_t error = sticky_error()) return error;
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

// The rest is called only by the code that nvcc generates.
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_memory,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_memory, stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void* stream) {
  configuration = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_memory = configuration.shared_memory;
  *stream = configuration.stream;
  return cudaSuccess;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  std::lock_guard lock(mutex);
  names[kernel] = name;
}

void** __cudaRegisterFatBinary(void*) {
  static void* any_handle;
  return &any_handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
}
