#include "nccl/rendezvous.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>

#include "nccl/transfers.h"

namespace simulator {
namespace {
// How much of its messages a sender gets rid of before their receive runs. Linux doubles the number.
constexpr int MESSAGE_BUFFER = 32 << 10;

struct Greeting {
  int rank, lane;
};

// In Linux's abstract namespace, so that a killed rank leaves no file behind.
struct Address : sockaddr_un {
  Address(ncclComm_t comm, int rank) : sockaddr_un{AF_UNIX} {
    snprintf(sun_path + 1, sizeof sun_path - 1, "simulated-nccl-%zx-%d", std::hash<std::string>()(comm->id), rank);
  }
  const sockaddr* generic() const { return reinterpret_cast<const sockaddr*>(this); }
};

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

void call_lower_ranks(ncclComm_t comm) {
  for (int peer = 0; peer < comm->rank; ++peer) {
    Address address(comm, peer);
    for (int lane = 0; lane < LANE_COUNT; ++lane) {
      int socket = comm->sockets[lane][peer] = new_socket();
      while (connect(socket, address.generic(), sizeof address) != 0 && !comm->is_stopped) usleep(1000);
      Greeting greeting = {comm->rank, lane};
      send(socket, &greeting, sizeof greeting, MSG_NOSIGNAL);
    }
  }
}

void accept_higher_ranks(ncclComm_t comm, int listener) {
  int missing = LANE_COUNT * (comm->size - 1 - comm->rank);
  while (missing > 0 && !comm->is_stopped) {
    pollfd caller = {listener, POLLIN};
    if (poll(&caller, 1, POLL_MILLISECONDS) < 1) continue;
    int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Greeting greeting;
    if (recv(socket, &greeting, sizeof greeting, MSG_WAITALL) != sizeof greeting) {
      close(socket);
      continue;
    }
    comm->sockets[greeting.lane][greeting.rank] = socket;
    --missing;
  }
}
}  // namespace

ncclResult_t rendezvous(ncclComm_t comm) {
  for (auto& lane : comm->sockets) lane.assign(comm->size, -1);
  int listener = new_socket();
  Address own(comm, comm->rank);
  if (bind(listener, own.generic(), sizeof own) != 0 || listen(listener, SOMAXCONN) != 0) {
    close(listener);
    return ncclSystemError;
  }
  call_lower_ranks(comm);
  accept_higher_ranks(comm, listener);
  close(listener);
  for (int socket : comm->sockets[MESSAGES]) {
    if (socket >= 0) setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &MESSAGE_BUFFER, sizeof MESSAGE_BUFFER);
  }
  // A barrier: no rank returns before all are connected.
  std::vector<char> tokens(comm->size);
  return !comm->is_stopped && all_gather(comm, BOOTSTRAP, tokens.data(), 1) ? ncclSuccess : interruption_of(comm);
}
}  // namespace simulator
