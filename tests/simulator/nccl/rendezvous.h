// How the ranks of a new communicator find each other.
#pragma once
#include "nccl/communicator.h"

namespace simulator {
// Opens every socket. Only an abort ends the wait for a rank that never comes, even if that rank is dead.
ncclResult_t rendezvous(ncclComm_t comm);
}  // namespace simulator
