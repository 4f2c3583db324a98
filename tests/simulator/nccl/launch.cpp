#include "nccl/launch.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>

#include "cuda/device.h"
#include "cuda/memory.h"

using namespace simulator;

namespace {
// One kernel: a collective, or else all messages that a group has on one communicator.
struct Launch {
  ncclComm_t comm;
  cudaStream_t stream;
  Kernel collective;
  std::vector<Transfer> messages;
};

thread_local std::vector<Launch> group;
thread_local int group_depth = 0;

// A communicator's kernels run in the order of their launches, whatever their streams.
class Turn {
 public:
  explicit Turn(ncclComm_t comm) : use_(comm), comm_(comm), number_(comm->launched_kernels++) {}

  // Also for a kernel that an assert has kept from running.
  ~Turn() {
    ++comm_->ended_kernels;
    comm_->ended_kernels.notify_all();
  }

  void wait() const {
    for (int ended = comm_->ended_kernels; ended < number_; ended = comm_->ended_kernels) {
      comm_->ended_kernels.wait(ended);
    }
  }

 private:
  Use use_;
  ncclComm_t comm_;
  int number_;
};

// Two hosts connect by sending each other one byte.
struct Handshake {
  ncclComm_t comm;
  Lane lane;
  int peer;

  bool pass(Direction direction) const {
    char token = 0;
    return exchange(comm, lane, {{direction, peer, &token, 1}});
  }
};

// NCCL connects all ranks at the first collective, and a sender to a receiver at the first message between them.
void add_handshakes(const Launch& launch, std::vector<Handshake>& handshakes) {
  ncclComm_t comm = launch.comm;
  if (launch.collective && !std::exchange(comm->has_connected_collectives, true)) {
    for (int peer = 0; peer < comm->size; ++peer) {
      if (peer != comm->rank) handshakes.push_back({comm, BOOTSTRAP, peer});
    }
  }
  for (const Transfer& message : launch.messages) {
    int sender = message.direction == SEND ? comm->rank : message.peer;
    int receiver = message.direction == SEND ? message.peer : comm->rank;
    if (sender != receiver && comm->connections.emplace(sender, receiver).second) {
      handshakes.push_back({comm, sender < receiver ? CONNECT_UP : CONNECT_DOWN, message.peer});
    }
  }
}

// Blocks the host until the peers have come too.
ncclResult_t connect(const std::vector<Launch>& launches) {
  std::vector<Handshake> handshakes;
  for (const Launch& launch : launches) add_handshakes(launch, handshakes);
  // All bytes go out before any is waited for, so the order of the calls in a group does not matter.
  for (Direction direction : {SEND, RECEIVE}) {
    for (const Handshake& handshake : handshakes) {
      if (handshake.pass(direction)) continue;
      return sticky_error() ? ncclUnhandledCudaError : interruption_of(handshake.comm);
    }
  }
  return ncclSuccess;
}

void run_messages(ncclComm_t comm, const std::vector<Transfer>& messages) {
  std::vector<Transfer> remote, to_self, from_self;
  for (const Transfer& message : messages) {
    auto& local = message.direction == SEND ? to_self : from_self;
    (message.peer == comm->rank ? local : remote).push_back(message);
  }
  for (size_t index = 0; index < std::min(to_self.size(), from_self.size()); ++index) {
    memmove(from_self[index].data, to_self[index].data, std::min(to_self[index].size, from_self[index].size));
  }
  exchange(comm, MESSAGES, remote);
}

ncclResult_t launch_unless_grouped() {
  if (group_depth > 0) return ncclSuccess;
  std::vector<Launch> launches = std::exchange(group, {});
  std::deque<Use> uses;
  for (const Launch& launch : launches) {
    uses.emplace_back(launch.comm);
    if (launch.comm->is_stopped) return ncclInvalidUsage;
    if (sticky_error()) return ncclUnhandledCudaError;
  }
  if (ncclResult_t error = connect(launches)) return error;
  for (const Launch& launch : launches) {
    enqueue(launch.stream, [launch, turn = std::make_shared<Turn>(launch.comm)] {
      turn->wait();
      if (launch.collective) launch.collective();
      run_messages(launch.comm, launch.messages);
    });
  }
  return ncclSuccess;
}
}  // namespace

namespace simulator {
ncclResult_t launch_collective(ncclComm_t comm, cudaStream_t stream, std::initializer_list<const void*> buffers,
                               Kernel kernel) {
  for (const void* buffer : buffers) {
    if (buffer && device_of(buffer) != comm->device) return ncclInvalidArgument;
  }
  group.push_back({comm, stream, std::move(kernel)});
  return launch_unless_grouped();
}

ncclResult_t launch_message(ncclComm_t comm, cudaStream_t stream, Direction direction, int peer, const void* buffer,
                            size_t size) {
  if (peer < 0 || peer >= comm->size || (size > 0 && device_of(buffer) != comm->device)) return ncclInvalidArgument;
  auto launch = std::ranges::find_if(group, [&](auto& other) { return other.comm == comm && !other.collective; });
  if (launch == group.end()) launch = group.insert(group.end(), {comm, stream});
  launch->messages.push_back({direction, peer, backing_of(buffer), size});
  return launch_unless_grouped();
}
}  // namespace simulator

extern "C" {
ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  --group_depth;
  return launch_unless_grouped();
}
}
