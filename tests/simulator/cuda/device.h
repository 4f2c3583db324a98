// The simulated GPUs: which there are, which of them have a context, and their errors.
#pragma once
#include <cuda_runtime_api.h>

#include <cstddef>

namespace simulator {
constexpr int INSTALLED_DEVICES = 4;
constexpr size_t DEVICE_MEMORY = size_t(16) << 30;

int current_device();
void open_context();
bool has_context(int device);

// Keeps `error` for cudaGetLastError, and returns it.
cudaError_t report(cudaError_t error);

// A device-side assert. From now on no kernel of this process runs, and `sticky_error` is cudaErrorAssert.
void fail_device(const char* reason);
cudaError_t sticky_error();
}  // namespace simulator
