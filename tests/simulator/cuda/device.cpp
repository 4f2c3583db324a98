#include "cuda/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <string_view>
#include <utility>

using namespace simulator;

namespace {
thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> contexts[INSTALLED_DEVICES];
std::atomic<bool> has_failed;

int visible_devices() {
  const char* variable = getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return INSTALLED_DEVICES;
  std::string_view list = variable;
  if (list.empty() || list.starts_with('-')) return 0;
  return std::min<int>(std::ranges::count(list, ',') + 1, INSTALLED_DEVICES);
}

// This library is loaded before torch, and can replace its operators only once they are there.
void replace_operators() {
  static std::once_flag once;
  std::call_once(once, [] {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(&replace_operators), &library);
    auto path = std::filesystem::path(library.dli_fname).replace_filename("operators.so");
    if (dlopen(path.c_str(), RTLD_NOW)) return;
    fprintf(stderr, "GPU simulator: %s\n", dlerror());
    abort();
  });
}
}  // namespace

namespace simulator {
int current_device() { return device_of_thread; }
void open_context() { contexts[device_of_thread] = true; }
bool has_context(int device) { return contexts[device]; }

cudaError_t report(cudaError_t error) { return last_error = error; }

void fail_device(const char* reason) {
  fprintf(stderr, "GPU simulator: device-side assert: %s\n", reason);
  has_failed = true;
}

cudaError_t sticky_error() { return has_failed ? cudaErrorAssert : cudaSuccess; }
}  // namespace simulator

extern "C" {
cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  // torch calls this before its first operator on a GPU.
  replace_operators();
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return report(cudaErrorInvalidDevice);
  device_of_thread = device;
  // So it is since CUDA 12, and that is how most contexts on another rank's GPU come about.
  open_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[0] = device + 1;
  properties->pciBusID = device + 1;
  properties->totalGlobalMem = DEVICE_MEMORY;
  // The rest is an H100's.
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return has_failed ? cudaErrorAssert : last_error; }
cudaError_t cudaGetLastError() { return has_failed ? cudaErrorAssert : std::exchange(last_error, cudaSuccess); }
}
