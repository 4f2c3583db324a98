#include "nccl/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <mutex>
#include <vector>

#include "cuda/memory.h"

namespace {
struct Bfloat16 {
  uint16_t bits;

  // Rounds to the nearest, and to even on a tie.
  Bfloat16(float value = 0) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Calls `action<Stored, Computed>()` with the C++ types in which `type` is stored and computed.
template <class Action>
void with_types(ncclDataType_t type, Action action) {
  switch (type) {
    case ncclInt8: return action.template operator()<int8_t, int>();
    case ncclUint8: return action.template operator()<uint8_t, int>();
    case ncclInt32: return action.template operator()<int32_t, int32_t>();
    case ncclUint32: return action.template operator()<uint32_t, uint32_t>();
    case ncclInt64: return action.template operator()<int64_t, int64_t>();
    case ncclUint64: return action.template operator()<uint64_t, uint64_t>();
    case ncclFloat16: return action.template operator()<_Float16, float>();
    case ncclBfloat16: return action.template operator()<Bfloat16, float>();
    case ncclFloat32: return action.template operator()<float, float>();
    case ncclFloat64: return action.template operator()<double, double>();
    default: return;
  }
}

template <class Number>
Number combine(ncclRedOp_t op, Number left, Number right) {
  switch (op) {
    case ncclProd: return left * right;
    case ncclMax: return std::max(left, right);
    case ncclMin: return std::min(left, right);
    default: return left + right;
  }
}

std::mutex mutex;
// Those of the PreMulSum operations, which are numbered from ncclNumOps.
auto& factors = *new std::vector<double>;

double factor_of(ncclRedOp_t op) {
  std::lock_guard lock(mutex);
  return op < ncclNumOps ? 1 : factors[op - ncclNumOps];
}
}  // namespace

namespace simulator {
bool is_reducible(ncclDataType_t type) { return type != ncclFloat8e4m3 && type != ncclFloat8e5m2; }

size_t size_of(ncclDataType_t type) {
  size_t size = 1;
  with_types(type, [&]<class Stored, class Computed>() { size = sizeof(Stored); });
  return size;
}

void reduce(const char* pieces, int ranks, size_t count, ncclDataType_t type, ncclRedOp_t op, char* output) {
  double factor = factor_of(op);
  with_types(type, [&]<class Stored, class Computed>() {
    auto values = reinterpret_cast<const Stored*>(pieces);
    for (size_t index = 0; index < count; ++index) {
      Computed total = values[index];
      // Rounded after each rank, as between the hops of a ring.
      for (int rank = 1; rank < ranks; ++rank) {
        total = Stored(combine<Computed>(op, total, values[rank * count + index]));
      }
      if (op == ncclAvg) total /= ranks;
      if (factor != 1) total *= factor;
      reinterpret_cast<Stored*>(output)[index] = Stored(total);
    }
  });
}
}  // namespace simulator

extern "C" {
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type, ncclScalarResidence_t,
                                      ncclComm_t) {
  if (!simulator::is_reducible(type)) return ncclInvalidArgument;
  std::lock_guard lock(mutex);
  *op = ncclRedOp_t(ncclNumOps + factors.size());
  with_types(type, [&]<class Stored, class Computed>() {
    factors.push_back(Computed(*reinterpret_cast<Stored*>(simulator::backing_of(scalar))));
  });
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }
}
