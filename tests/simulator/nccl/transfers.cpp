#include "nccl/transfers.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string_view>

#include "cuda/device.h"

namespace simulator {
namespace {
// Over a network NCCL sees a dead peer's sockets close. Over NVLink there is nothing to see.
bool notices_dead_peers() {
  const char* link = getenv("SIMULATED_LINK");
  return !link || std::string_view(link) != "nvlink";
}

// Moves what it can without waiting. Returns false if the peer has closed the socket.
bool advance(int socket, Transfer& transfer) {
  ssize_t moved = transfer.direction == SEND ? send(socket, transfer.data, transfer.size, MSG_DONTWAIT | MSG_NOSIGNAL)
                                             : recv(socket, transfer.data, transfer.size, MSG_DONTWAIT);
  if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
  transfer.data += moved;
  transfer.size -= moved;
  return true;
}

bool has_ended(const Transfer& transfer) { return transfer.size == 0; }
}  // namespace

bool exchange(ncclComm_t comm, Lane lane, std::vector<Transfer> transfers) {
  std::set<int> dead_peers;
  while (true) {
    std::erase_if(transfers, has_ended);
    if (transfers.empty()) return true;
    // An assert ends the kernels that are already running too.
    if (sticky_error()) return false;
    bool is_stopped = comm->is_stopped;
    std::set<std::pair<int, Direction>> busy;
    std::vector<pollfd> awaited;
    for (Transfer& transfer : transfers) {
      bool is_next = busy.emplace(transfer.peer, transfer.direction).second;
      if (!is_next || comm->is_broken || dead_peers.contains(transfer.peer)) continue;
      if (is_stopped && transfer.direction == RECEIVE) continue;
      int socket = comm->sockets[lane][transfer.peer];
      if (advance(socket, transfer)) {
        awaited.push_back({socket, short(transfer.direction == SEND ? POLLOUT : POLLIN)});
        continue;
      }
      dead_peers.insert(transfer.peer);
      if (!is_stopped && notices_dead_peers()) comm->async_error = ncclRemoteError;
      // NCCL's bootstrap uses TCP, whatever links the GPUs.
      if (lane == BOOTSTRAP) return false;
    }
    if (is_stopped) return false;
    if (std::ranges::none_of(transfers, has_ended)) poll(awaited.data(), awaited.size(), POLL_MILLISECONDS);
  }
}

bool all_gather(ncclComm_t comm, Lane lane, char* pieces, size_t size) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank) continue;
    transfers.push_back({SEND, peer, pieces + comm->rank * size, size});
    transfers.push_back({RECEIVE, peer, pieces + peer * size, size});
  }
  return exchange(comm, lane, transfers);
}
}  // namespace simulator
