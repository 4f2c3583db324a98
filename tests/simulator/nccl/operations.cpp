// NCCL's collectives and point-to-point calls. A kernel that is aborted goes on to its end with the data that it has.
#include <algorithm>
#include <cstring>

#include "cuda/memory.h"
#include "nccl/arithmetic.h"
#include "nccl/launch.h"

using namespace simulator;

namespace {
constexpr int EVERY_RANK = -1;

// `input` has `count` elements for each rank. What never arrives counts as zeros, where a GPU would have stale data.
void reduce_scatter(ncclComm_t comm, char* input, char* output, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  size_t size = count * size_of(type);
  std::vector<char> pieces(comm->size * size);
  std::copy_n(input + comm->rank * size, size, pieces.data() + comm->rank * size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank) continue;
    transfers.push_back({SEND, peer, input + peer * size, size});
    transfers.push_back({RECEIVE, peer, pieces.data() + peer * size, size});
  }
  exchange(comm, COLLECTIVES, transfers);
  reduce(pieces.data(), comm->size, count, type, op, output);
}

ncclResult_t launch_reduction(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              int root, ncclComm_t comm, cudaStream_t stream) {
  if (!is_reducible(type)) return ncclInvalidArgument;
  return launch_collective(comm, stream, {input, output}, [=] {
    size_t size = count * size_of(type);
    size_t slice_count = (count + comm->size - 1) / comm->size;
    size_t slice_size = slice_count * size_of(type);
    std::vector<char> padded(comm->size * slice_size), result(padded.size());
    std::copy_n(backing_of(input), size, padded.data());
    reduce_scatter(comm, padded.data(), result.data() + comm->rank * slice_size, slice_count, type, op);
    all_gather(comm, COLLECTIVES, result.data(), slice_size);
    if (root == EVERY_RANK || root == comm->rank) std::copy_n(result.data(), size, backing_of(output));
  });
}
}  // namespace

extern "C" {
ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return launch_message(comm, stream, SEND, peer, buffer, count * size_of(type));
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return launch_message(comm, stream, RECEIVE, peer, buffer, count * size_of(type));
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return launch_reduction(input, output, count, type, op, EVERY_RANK, comm, stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return launch_reduction(input, output, count, type, op, root, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  if (!is_reducible(type)) return ncclInvalidArgument;
  return launch_collective(comm, stream, {input, output},
                           [=] { reduce_scatter(comm, backing_of(input), backing_of(output), count, type, op); });
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * size_of(type);
  return launch_collective(comm, stream, {input, output}, [=] {
    memmove(backing_of(output) + comm->rank * size, backing_of(input), size);
    all_gather(comm, COLLECTIVES, backing_of(output), size);
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * size_of(type);
  return launch_collective(comm, stream, {output}, [=] {
    std::vector<Transfer> transfers;
    if (comm->rank == root) {
      memmove(backing_of(output), backing_of(input), size);
      for (int peer = 0; peer < comm->size; ++peer) {
        if (peer != root) transfers.push_back({SEND, peer, backing_of(output), size});
      }
    } else {
      transfers.push_back({RECEIVE, root, backing_of(output), size});
    }
    exchange(comm, COLLECTIVES, transfers);
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// These two are groups of messages in NCCL too.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t size = count * size_of(type);
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; ++peer) {
    ncclSend(static_cast<const char*>(input) + peer * size, count, type, peer, comm, stream);
    ncclRecv(static_cast<char*>(output) + peer * size, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  size_t size = count * size_of(type);
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  if (comm->rank == root) {
    for (int peer = 0; peer < comm->size; ++peer) {
      ncclRecv(static_cast<char*>(output) + peer * size, count, type, peer, comm, stream);
    }
  }
  return ncclGroupEnd();
}
}
