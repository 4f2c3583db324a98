"""The ranks of one generation as a commit sees them, and the exchanges between them."""

import functools
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fabric_pg._comm.atomicity import all_or_nothing
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.fence import StepFence
from fabric_pg._control.plane import SLICE
from fabric_pg._control.waiting import FailOnError
from fabric_pg._ops import byte_strings, in_place
from fabric_pg._process.threads import Task
from fabric_pg._state.partners import choose_partners
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import Call

# Smaller tensors travel together.
_SMALL_BYTES = 1 << 18


class Peers:
    """Each call begins on the world, where a rank that makes another is found out. The data has a group of its own."""

    def __init__(
        self,
        world: Communicator,
        open_private: Callable[[], Communicator],
        fence: StepFence,
        generation: int,
        seats: list[int],
        rows: Sequence[Sequence[int]],
    ) -> None:
        """`seats` has that of each rank, and `rows` the seats of each row of the mesh."""
        self.control, self.fence, self.generation, self.seats = world.control, fence, generation, seats
        self.rank, self.size, self.seat = world.members.index, world.members.size, seats[world.members.index]
        # By seat, its row and its place in that row.
        self.places = {seat: (row, column) for row, listed in enumerate(rows) for column, seat in enumerate(listed)}
        self._world = world
        self._open_private = open_private
        # The world itself until `connect`.
        self._private = world
        self._pending: Task[None] | None = None

    @functools.cached_property
    def partners(self) -> list[int]:
        """The rank that keeps a copy for each rank."""
        ids = self.control.processes.ids
        hosts = [(ids[rank].host, ids[rank].boot_id) for rank in range(self.size)]
        return choose_partners(hosts, [self.places[seat][0] for seat in self.seats])

    def connect(self) -> None:
        """Every rank calls this, before anything that is not on the world."""
        if self._private is self._world and self.size > 1:
            self._private = self._open_private()

    def gather(self, op: str, value: Any, is_private: bool = False) -> list[Any]:
        """That of every rank."""
        if self.size == 1:
            self._world.require_usable()
            return [value]
        comm, data = self._private if is_private else self._world, bytearray(pickle.dumps(value))
        return list(map(pickle.loads, comm.run(lambda: byte_strings.from_all(comm.members, Call(op), data), None)))

    def swap_objects(self, op: str, objects: Mapping[int, Any]) -> dict[int, Any]:
        """With ranks that do the same."""
        sent = {
            rank: torch.frombuffer(bytearray(pickle.dumps(one)), dtype=torch.uint8) for rank, one in objects.items()
        }
        lengths = {rank: torch.zeros(1, dtype=torch.int64, device="cpu") for rank in objects}
        own_lengths = {rank: torch.tensor([len(data)], device="cpu") for rank, data in sent.items()}
        _exchange(self._private, op, own_lengths, lengths)
        received = {rank: sent[rank].new_empty(int(length)) for rank, length in lengths.items()}
        _exchange(self._private, op, sent, received)
        return {rank: pickle.loads(data.numpy().data) for rank, data in received.items()}

    def transfer(self, op: str, sends: Mapping[int, list[Tensor]], receives: Mapping[int, list[Tensor]]) -> None:
        """Both sides list the same shapes in the same order. In rounds, so that few copies exist at a time."""
        outgoing = {rank: _messages(tensors) for rank, tensors in sends.items()}
        incoming = {rank: _messages(tensors) for rank, tensors in receives.items()}
        for turn in range(max(map(len, itertools.chain(outgoing.values(), incoming.values())), default=0)):
            given = {rank: _joined(messages[turn]) for rank, messages in outgoing.items() if turn < len(messages)}
            due = {rank: messages[turn] for rank, messages in incoming.items() if turn < len(messages)}
            taken = {rank: _joined(parts) for rank, parts in due.items()}
            _exchange(self._private, op, given, taken)
            for rank, parts in due.items():
                if len(parts) > 1:
                    for part, values in zip(parts, taken[rank].split(list(map(len, parts))), strict=True):
                        part.copy_(values)

    def run_beside(self, function: Callable[[], None]) -> None:
        """On a thread, until `settle`. An exception fails the job."""

        def run() -> None:
            with FailOnError(self.control):
                function()

        self._pending = Task("commit", run)

    def settle(self) -> None:
        """Wait for that thread, which a failure ends."""
        while self._pending is not None and not self._pending.poll(SLICE):
            pass
        self._pending = None


def _messages(tensors: list[Tensor]) -> list[list[Tensor]]:
    flat = [as_bytes(tensor.view(-1)) for tensor in tensors if tensor.numel()]
    small = [one for one in flat if len(one) < _SMALL_BYTES]
    return ([small] if small else []) + [[one] for one in flat if len(one) >= _SMALL_BYTES]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@all_or_nothing(lambda comm: comm, is_p2p=True)
def _exchange(comm: Communicator, op: str, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
    def prepare() -> list[Any]:
        outgoing = [in_place.send(comm, tensor, None, rank, 0) for rank, tensor in sends.items()]
        return [*(in_place.recv(comm, tensor, None, rank, 0) for rank, tensor in receives.items()), *outgoing]

    comm.start_messages(op, prepare, None, None).wait()
