// Moving bytes between the ranks of a communicator. As in NCCL, nothing checks that the two sides agree.
#pragma once
#include "nccl/communicator.h"

namespace simulator {
// How soon a wait notices an abort.
constexpr int POLL_MILLISECONDS = 5;

enum Direction { SEND, RECEIVE };

struct Transfer {
  Direction direction;
  int peer;
  char* data;
  size_t size;
};

// Runs the transfers together, but in order for each peer and direction. Returns whether all have ended.
//
// It waits for a missing or dead peer until the communicator is stopped. It then sends what the sockets take, and
// receives nothing more, so the peers of an aborted rank may end with wrong data too.
bool exchange(ncclComm_t comm, Lane lane, std::vector<Transfer> transfers);

// `pieces` has `size` bytes for each rank, and this rank's are filled in.
bool all_gather(ncclComm_t comm, Lane lane, char* pieces, size_t size);
}  // namespace simulator
