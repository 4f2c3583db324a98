"""A rank's wires to the others. All groups share them, so a further group needs no further socket or thread."""

import os
import struct
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, TypeVar

from fabric_pg._c10d.backends import Backend
from fabric_pg._errors import nested_call_error
from fabric_pg._transports.gloo.wire import GlooWire
from fabric_pg._transports.p2p.wire import Bell, ThreadBell, Wire
from fabric_pg._transports.shm import native
from fabric_pg._transports.shm.wire import ShmWire

T = TypeVar("T")

# Of every frame: its kind, a tag, its channel, a number and a digest. Data behind it is aligned for any dtype.
HEADER = struct.Struct("=B3xIQQQ")
# Up to here a caller looks at Gloo's buffers itself, which is sooner than a thread could tell it.
_LOOKING_SECONDS = 0.005
# After this it naps between looks, to leave the processor to the ranks that it waits for.
_YIELDING_SECONDS, _NAP_SECONDS = 0.0003, 1e-5


class Awaited(Protocol):
    """What a thread waits for in a mailbox."""

    @property
    def peers(self) -> Collection[int]:
        """The global ranks from which it may come."""

    def is_ready(self) -> bool: ...


class Mailbox:
    """Whichever thread waits takes the frames from all wires, and hands them to `deliver`."""

    def __init__(
        self,
        dial: Callable[[int], None],
        deliver: Callable[[int, bytearray], None],
        link: "native.Link | None",
        neighbours: Mapping[int, int],
    ) -> None:
        """`dial` begins to connect to a rank. `neighbours` has the place in `link` of each rank that shares it."""
        self._dial = dial
        self._deliver = deliver
        self._link = link
        self._bell: Bell = ThreadBell()
        self._wires: dict[int, Wire] = {}
        self._remote: dict[int, GlooWire] = {}
        if link is not None:
            self._bell = pipes = native.Pipes(link)
            self._wires = {rank: ShmWire(pipes, member, rank) for rank, member in neighbours.items()}
        self._lock = threading.RLock()
        self._is_busy = False
        self.is_closed = False

    def under_lock(self, function: Callable[..., T], *arguments: Any) -> T:
        """For all that changes a wire or a channel. Ctrl+C could come between the methods of a context manager."""
        with self._lock:
            if self._is_busy:
                raise nested_call_error()
            try:
                self._is_busy = True
                return function(*arguments)
            finally:
                self._is_busy = False

    def ranks(self) -> list[int]:
        return list(self._wires)

    def find(self, rank: int) -> Wire | None:
        return self._wires.get(rank)

    def problem_of(self, wire: Wire) -> str:
        """What has come before the connection broke still counts, and another thread may be delivering it."""
        return wire.problem if wire.problem and not (wire.has_news() or self._is_busy) else ""

    def wire_to(self, rank: int) -> Wire:
        """Call it under the lock. The first call for a rank on another host begins to connect."""
        if (wire := self._wires.get(rank)) is None:
            wire = self._add_remote(rank)
            try:
                self._dial(rank)
            except Exception as error:
                wire.fail(str(error))
                raise
        return wire

    def connect_to(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            self.under_lock(self.wire_to, rank)

    def connect(self, rank: int, backend: Backend | str) -> None:
        """Call it under the lock, with a backend of the two ranks, or with why there is none."""
        wire = self._remote.get(rank) or self._add_remote(rank)
        if isinstance(backend, str):
            wire.fail(backend)
        elif not self.is_closed:
            wire.connect(backend)
        self._bell.ring()

    def wait(self, awaited: Awaited, seconds: float, is_urgent: bool = True) -> bool:
        """Returns whether it is ready. An urgent wait spends a moment of processor time to end sooner."""
        bell, start = self._bell, None
        while True:
            seen = bell.rings()
            self.drain()
            if awaited.is_ready():
                return True
            now = time.monotonic()
            start = start or now
            if now - start >= seconds or self.is_closed:
                break
            if not self._remote or self._watch(awaited, now - start if is_urgent else _LOOKING_SECONDS):
                bell.await_ring(seen, start + seconds - now)
        for wire in self._wires_of(awaited):
            self.under_lock(wire.check)
        return awaited.is_ready()

    def drain(self) -> None:
        """Take the frames that are there."""
        for rank, wire in self._wires.items():
            # Another thread may have just taken what this one waits for.
            if wire.has_news() or self._is_busy:
                self.under_lock(self._drain, rank, wire)

    def stop(self) -> None:
        """End this rank's waits. No frame is delivered from here on."""
        self.is_closed = True
        self._bell.ring()

    def abort(self) -> None:
        """End the peers' waits too."""
        self.stop()
        if self._link is not None:
            self._link.leave()
        for wire in list(self._remote.values()):
            wire.abort()

    def close(self) -> None:
        self.stop()
        with self._lock:
            for wire in self._remote.values():
                wire.close()
            if self._link is not None:
                self._link.close()

    def _add_remote(self, rank: int) -> GlooWire:
        wire = self._remote[rank] = GlooWire(self._bell.ring)
        # A copy, since `drain` goes through them without the lock.
        self._wires = {**self._wires, rank: wire}
        return wire

    def _wires_of(self, awaited: Awaited) -> list[Wire]:
        return [wire for rank in awaited.peers if (wire := self._wires.get(rank)) is not None]

    def _drain(self, rank: int, wire: Wire) -> None:
        while not self.is_closed and (frame := wire.receive()) is not None:
            self._deliver(rank, frame)

    def _watch(self, awaited: Awaited, waited: float) -> bool:
        """Returns whether the bell will ring for it. Otherwise, look again."""
        if not (silent := [wire for wire in self._wires_of(awaited) if not wire.will_ring()]):
            return True
        if waited < _YIELDING_SECONDS:
            os.sched_yield()
        elif waited < _LOOKING_SECONDS:
            time.sleep(_NAP_SECONDS)
        else:
            for wire in silent:
                self.under_lock(wire.watch)
        return False
