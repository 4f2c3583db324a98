// An NCCL communicator, whose ranks are joined by Unix sockets.
#pragma once
#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace simulator {
// Each pair of ranks has one socket for each lane, so that the host's bytes never mix with a kernel's.
enum Lane {
  BOOTSTRAP,     // The host, as it makes, splits or first uses the communicator.
  CONNECT_UP,    // The host, before the first message from the lower rank to the higher.
  CONNECT_DOWN,  // The host, before the first message the other way.
  COLLECTIVES,
  MESSAGES,
  LANE_COUNT,
};
}  // namespace simulator

// Never freed: torch may still ask an aborted communicator for its error.
struct ncclComm {
  std::string id;
  int rank, size, device;
  // By lane and peer.
  std::vector<int> sockets[simulator::LANE_COUNT];

  int splits = 0;
  bool has_connected_collectives = false;
  // Pairs of sender and receiver.
  std::set<std::pair<int, int>> connections;

  std::atomic<ncclResult_t> async_error = ncclSuccess;
  // By an abort or a revoke.
  std::atomic<bool> is_stopped = false;
  // By a test. Nothing is sent or received any more.
  std::atomic<bool> is_broken = false;
  // The host calls and the kernels that need the sockets.
  std::atomic<int> users = 0;
  std::atomic<int> launched_kernels = 0, ended_kernels = 0;
};

namespace simulator {
// Keeps an abort from closing the communicator's sockets.
class Use {
 public:
  explicit Use(ncclComm_t comm) : comm_(comm) { ++comm_->users; }
  Use(const Use&) = delete;
  ~Use() { --comm_->users; }

 private:
  ncclComm_t comm_;
};

// What a call returns if its wait on the host has ended without the peer.
inline ncclResult_t interruption_of(ncclComm_t comm) { return comm->is_stopped ? ncclInternalError : ncclRemoteError; }
}  // namespace simulator
