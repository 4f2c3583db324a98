"""A standby store from both sides: the survivor that has opened it, and those that find it there."""

import contextlib
import json
import socket
import threading
import time
import uuid
from datetime import timedelta
from typing import Literal, NamedTuple

from torch.distributed import Store, TCPStore

from fabric_pg import _compat
from fabric_pg._network import standby
from fabric_pg._network.standby import Address
from fabric_pg._recovery.quorum import Ballot
from fabric_pg._threads import Task

_CONNECT_SECONDS = 1.0
_STORE_SECONDS = 30.0


class Refusal(NamedTuple):
    reason: Literal["stop", "too few", "misfit"]
    message: str
    lost: list[int]


class Notice(NamedTuple):
    """All that a chair has to say. Travels as JSON."""

    # The last generation that it knows, and the ids that are not in it.
    generation: int
    lost: list[int]
    # Of that generation's store, if the chair hosts it.
    port: int | None = None
    # Set while it takes ballots.
    meeting: str | None = None
    refusal: Refusal | None = None


class Chair:
    def __init__(self, address: Address, token: str) -> None:
        self._listener = standby.listen(address)
        self._store: Store | None = _compat.serve_store(self._listener.dup(), _STORE_SECONDS)
        self._token = token
        self.notice = Notice(0, [])

    def announce(self, notice: Notice) -> None:
        assert self._store is not None
        self.notice = notice
        self._store.set(self._token, json.dumps(notice))

    def open_meeting(self, notice: Notice) -> None:
        assert self._store is not None
        self._store.set(meeting := uuid.uuid4().hex, "")
        self.announce(notice._replace(meeting=meeting))

    def ballots(self) -> dict[int, Ballot]:
        """The latest of each rank."""
        assert self._store is not None
        lines = self._store.get(str(self.notice.meeting)).splitlines()
        return {peer: Ballot(*ballot) for peer, ballot in map(json.loads, lines)}

    def readers_of_refusal(self) -> int:
        assert self._store is not None
        return self._store.add(f"{self._token}/refused", 0)

    def close(self) -> None:
        self._store = None
        # Forked children, such as DataLoader workers, would keep it listening.
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


def connect(address: Address) -> TCPStore:
    """May block for as long as the store's host is frozen."""
    # The port may close just after it was tried, so patience is only for a second attempt.
    with contextlib.suppress(RuntimeError):
        return _connect_within(address, _CONNECT_SECONDS)
    return _connect_within(address, _STORE_SECONDS)


def _connect_within(address: Address, seconds: float) -> TCPStore:
    # torch's client would retry a closed port by itself, loudly, and until its timeout.
    socket.create_connection(address, _CONNECT_SECONDS).close()
    store = TCPStore(*address, timeout=timedelta(seconds=seconds))
    store.set_timeout(timedelta(seconds=_STORE_SECONDS))
    return store


class Contact:
    """Keeps looking for one rank's standby store, reads its notice, and hands in this rank's ballot."""

    def __init__(self, address: Address, token: str, own_id: int, pause: float) -> None:
        self.ballot: Ballot | None = None
        self.notice: Notice | None = None
        self.heard_at = time.monotonic()
        # Whether the store has gone while it took ballots.
        self.is_lost = False
        self._address = address
        self._token = token
        self._own_id = own_id
        self._pause = pause
        self._stopped = threading.Event()
        self.task = Task("standby", self._run)

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            with contextlib.suppress(OSError, RuntimeError):
                self._attend(connect(self._address))
                return
            # Without a meeting it may be left from the last recovery, and be closed by a rank that joins this one.
            self.is_lost |= self.notice is not None and self.notice.meeting is not None
            self.notice = None
            self._stopped.wait(self._pause)

    def _attend(self, store: Store) -> None:
        handed_in: object = None
        while not self._stopped.is_set():
            if self.notice is not None or store.check([self._token]):
                notice = Notice(*json.loads(store.get(self._token)))
                if notice.refusal is not None:
                    store.add(f"{self._token}/refused", 1)
                    self.notice = notice._replace(refusal=Refusal(*notice.refusal))
                    return
                self.notice, self.heard_at = notice, time.monotonic()
                if notice.meeting and self.ballot and handed_in != (entry := (notice.meeting, self.ballot)):
                    store.append(notice.meeting, json.dumps([self._own_id, entry[1]]) + "\n")  # type: ignore[attr-defined]
                    handed_in = entry
            self._stopped.wait(self._pause)
