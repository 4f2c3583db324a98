// How NCCL's calls become kernels: at once, or together at the end of the enclosing ncclGroup.
#pragma once
#include <initializer_list>

#include "cuda/streams.h"
#include "nccl/transfers.h"

namespace simulator {
// `buffers` must be on the communicator's GPU, or null.
ncclResult_t launch_collective(ncclComm_t comm, cudaStream_t stream, std::initializer_list<const void*> buffers,
                               Kernel kernel);

ncclResult_t launch_message(ncclComm_t comm, cudaStream_t stream, Direction direction, int peer, const void* buffer,
                            size_t size);
}  // namespace simulator
