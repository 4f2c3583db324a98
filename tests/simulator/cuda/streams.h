// CUDA streams. Each runs its kernels on a thread of its own, so the host runs ahead as it does of a GPU.
#pragma once
#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

namespace simulator {
using Kernel = std::function<void()>;

// A point in a stream: it is reached when that many kernels have ended.
struct Position {
  cudaStream_t stream = nullptr;
  size_t kernels = 0;
};

// After a device-side assert the kernel is destroyed without being run.
void enqueue(cudaStream_t stream, Kernel kernel);

Position end_of(cudaStream_t stream);
bool is_reached(Position position);
void wait_for(Position position);

inline bool is_idle(cudaStream_t stream) { return is_reached(end_of(stream)); }
inline void drain(cudaStream_t stream) { wait_for(end_of(stream)); }
void drain_device(int device);

// For the calls that block the host on a real GPU too. The simulator has some waits of its own, which do not count.
void count_host_wait();
}  // namespace simulator
