// NCCL's data types and reductions.
#pragma once
#include <nccl.h>

#include <cstddef>

namespace simulator {
size_t size_of(ncclDataType_t type);

// The 8-bit floats can be moved, but not reduced.
bool is_reducible(ncclDataType_t type);

// `pieces` has `count` elements from each of `ranks` ranks, one after the other.
void reduce(const char* pieces, int ranks, size_t count, ncclDataType_t type, ncclRedOp_t op, char* output);
}  // namespace simulator
