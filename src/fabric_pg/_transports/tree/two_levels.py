"""Large data in two levels: the members of a host combine in shared memory, and their leader talks to the others."""

import torch
from torch import Tensor

from fabric_pg._transports.gloo.mesh import LARGE_PIECE_BYTES, Mesh
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import Call, MultiStepTransfer, Request, Steps, Transfer, Transport
from fabric_pg._transports.tree.shape import Hosts

# While the leaders reduce one part, their hosts work on the parts before and after it.
_PART_BYTES = 4 << 20


class TwoLevels:
    """For the calls whose data a host needs or gives only once. In the others, a leader would only be a bottleneck."""

    def __init__(self, member: int, hosts: Hosts, local: Transport, leaders: Mesh) -> None:
        """`local` is the transport of this member's host. Only leaders use `leaders`."""
        self._hosts = hosts
        self._local = local
        self._leaders = leaders
        self._member = member
        self._host, self._place = self._locate(member)
        self._neighbours = range(len(hosts[self._host]))

    def takes(self, request: Request) -> bool:
        return request.kind in ("all_reduce", "reduce", "broadcast", "all_gather")

    def move(self, request: Request, seconds: float) -> Steps:
        if request.kind == "all_reduce":
            return self._all_reduce(request.receives[0], request.reduction, seconds)
        if request.kind == "reduce":
            return self._reduce(request, seconds)
        if request.kind == "broadcast":
            return self._broadcast(next(iter((request.sends or request.receives).values())), request.root, seconds)
        is_large = request.nbytes > LARGE_PIECE_BYTES * len(request.receives)
        return (self._broadcast_each_piece if is_large else self._all_gather)(request, seconds)

    def abort(self) -> None:
        self._local.abort()
        self._leaders.abort()

    def close(self) -> None:
        self._local.close()
        self._leaders.close()

    def _all_reduce(self, total: Tensor, op: str | None, seconds: float) -> Steps:
        earlier: tuple[Tensor, Transfer] | None = None
        for part in total.split(_PART_BYTES // total.element_size()):
            yield self._on_host(_reduction(part, op, 0, self._place, self._neighbours))
            if earlier is not None:
                yield earlier[1]
            everyone = dict.fromkeys(range(len(self._hosts)), part)
            between_hosts = self._among_leaders(Request("all_reduce", everyone, everyone, op), seconds)
            if earlier is not None:
                yield self._share_on_host(as_bytes(earlier[0]), 0)
            earlier = part, between_hosts
        assert earlier is not None
        yield earlier[1]
        yield self._share_on_host(as_bytes(earlier[0]), 0)

    def _reduce(self, request: Request, seconds: float) -> Steps:
        (host, place), own, op = self._locate(request.root), request.sends[request.root], request.reduction
        # Only the root's tensor may change.
        total = own.clone() if self._place == 0 and self._member != request.root else own
        yield self._on_host(_reduction(total, op, 0, self._place, self._neighbours))
        yield self._among_leaders(_reduction(total, op, host, self._host, range(len(self._hosts))), seconds)
        if host == self._host and place != 0:
            sends = {place: as_bytes(total)} if self._place == 0 else {}
            yield self._on_host(Request("scatter", sends, {0: as_bytes(own)} if self._place == place else {}))

    def _broadcast(self, data: Tensor, root: int, seconds: float) -> Steps:
        host, place = self._locate(root)
        if host == self._host:
            yield self._share_on_host(data, place)
        yield self._among_leaders(_broadcast(data, host, self._host, range(len(self._hosts))), seconds)
        if host != self._host:
            yield self._share_on_host(data, 0)

    def _broadcast_each_piece(self, request: Request, seconds: float) -> Steps:
        request.receives[self._member].copy_(request.sends[self._member])
        for member, piece in request.receives.items():
            if piece.numel():
                yield from self._broadcast(as_bytes(piece), member, seconds)

    def _all_gather(self, request: Request, seconds: float) -> Steps:
        """Through one buffer, in which the pieces of each host lie together."""
        lengths = [[request.receives[member].nbytes for member in host] for host in self._hosts]
        buffer = torch.empty(request.nbytes, dtype=torch.uint8, device="cpu")
        by_host = buffer.split(list(map(sum, lengths)))
        pieces = [part.split(of_host) for part, of_host in zip(by_host, lengths, strict=True)]
        targets = dict(enumerate(pieces[self._host])) if self._place == 0 else {}
        yield self._on_host(Request("gather", {0: as_bytes(request.sends[self._member])}, targets))
        sends = dict.fromkeys(range(len(self._hosts)), by_host[self._host])
        yield self._among_leaders(Request("all_gather", sends, dict(enumerate(by_host))), seconds)
        yield self._share_on_host(buffer, 0)
        for host, of_host in zip(self._hosts, pieces, strict=True):
            for member, piece in zip(host, of_host, strict=True):
                as_bytes(request.receives[member]).copy_(piece)

    def _share_on_host(self, data: Tensor, place: int) -> Transfer:
        return self._on_host(_broadcast(data, place, self._place, self._neighbours))

    def _on_host(self, request: Request) -> Transfer:
        return self._local.start(request, Call(request.kind), 0)

    def _among_leaders(self, request: Request, seconds: float) -> Transfer:
        return MultiStepTransfer(self._leaders.move(request, seconds) if self._place == 0 else iter(()))

    def _locate(self, member: int) -> tuple[int, int]:
        """Its host, and its place there."""
        return next((index, host.index(member)) for index, host in enumerate(self._hosts) if member in host)


def _reduction(data: Tensor, op: str | None, root: int, own: int, members: range) -> Request:
    return Request("reduce", {root: data}, dict.fromkeys(members, data) if own == root else {}, op, root)


def _broadcast(data: Tensor, root: int, own: int, members: range) -> Request:
    if own == root:
        return Request("broadcast", dict.fromkeys(members, data), root=root)
    return Request("broadcast", {}, {root: data}, root=root)
