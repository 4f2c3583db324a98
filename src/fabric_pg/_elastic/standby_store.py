"""A standby store from both sides: the leader that has opened it, and the survivors that find it."""

import contextlib
import functools
import json
import socket
import threading
import uuid
from datetime import timedelta
from typing import Literal, NamedTuple

from torch.distributed import Store, TCPStore

from fabric_pg._c10d.stores import serve_store
from fabric_pg._diagnosis.messages import consecutive_runs
from fabric_pg._elastic.quorum import Ballot
from fabric_pg._network.ports import Address, listen
from fabric_pg._process import clock
from fabric_pg._process.threads import Task

_CONNECT_SECONDS = 1.0
_STORE_SECONDS = 30.0


class Refusal(NamedTuple):
    """Why the job does not continue."""

    reason: Literal["stop", "leader unsure", "no quorum", "too few", "misfit"]
    # The ids of the members that are missing.
    lost: list[int]
    # The leader's id, `min_ranks`, or the error of the mesh.
    detail: int | str = ""


class Notice(NamedTuple):
    """All that a leader has to say."""

    # The last generation that it knows, and the ids of its members.
    generation: int
    members: frozenset[int]
    # Of that generation's store, if the leader hosts it.
    port: int | None = None
    # The key for ballots, while it takes them.
    ballot_key: str | None = None
    refusal: Refusal | None = None


class Leader:
    """Serves a standby store, in which it posts its notice and receives ballots."""

    def __init__(self, address: Address, token: str) -> None:
        self._listener = listen(address)
        self._store: Store | None = serve_store(self._listener.dup(), _STORE_SECONDS)
        self._token = token
        self.notice = Notice(0, frozenset())

    def announce(self, notice: Notice) -> None:
        assert self._store is not None
        self.notice = notice
        self._store.set(self._token, json.dumps([notice.generation, _pack(notice.members), *notice[2:]]))

    def take_ballots(self, notice: Notice) -> None:
        assert self._store is not None
        self._store.set(key := uuid.uuid4().hex, "")
        self.announce(notice._replace(ballot_key=key))

    def ballots(self) -> dict[int, Ballot]:
        """The latest of each rank."""
        assert self._store is not None
        lines = self._store.get(str(self.notice.ballot_key)).splitlines()
        return {
            peer: Ballot(generation, list(map(_unpack, memberships)), *rest)
            for peer, generation, memberships, *rest in map(json.loads, lines)
        }

    def count_readers_of_refusal(self) -> int:
        assert self._store is not None
        return self._store.add(f"{self._token}/refused", 0)

    def close(self) -> None:
        self._store = None
        # Forked children, such as DataLoader workers, would keep it listening.
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


class Follower:
    """A thread that keeps trying one rank's standby store, reads its notice, and submits this rank's ballot."""

    def __init__(self, address: Address, token: str, own_id: int, pause: float) -> None:
        self.notice: Notice | None = None
        self.heard_at = clock.now()
        # Whether the store has gone while it took ballots.
        self.is_lost = False
        self._ballot: Ballot | None = None
        self._address = address
        self._token = token
        self._own_id = own_id
        self._pause = pause
        self._stopped = threading.Event()
        self.task = Task("election", self._run)

    def vote(self, ballot: Ballot | None) -> None:
        self._ballot = ballot

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            with contextlib.suppress(OSError, RuntimeError):
                self._follow(connect_to_store(self._address))
                return
            # If it took no ballots, it may be left from the last recovery, and be closed by a rank that joins this one.
            self.is_lost |= self.notice is not None and self.notice.ballot_key is not None
            self.notice = None
            clock.wait_for(self._stopped, self._pause)

    def _follow(self, store: Store) -> None:
        submitted: object = None
        while not self._stopped.is_set():
            if self.notice is not None or store.check([self._token]):
                generation, members, port, key, refusal = json.loads(store.get(self._token))
                if refusal is not None:
                    store.add(f"{self._token}/refused", 1)
                    self.notice = Notice(generation, _unpack(members), port, key, Refusal(*refusal))
                    return
                self.notice, self.heard_at = Notice(generation, _unpack(members), port, key), clock.now()
                if key and (ballot := self._ballot) and submitted != (key, ballot):
                    line = [self._own_id, ballot.generation, list(map(_pack, ballot.memberships)), *ballot[2:]]
                    store.append(key, json.dumps(line) + "\n")  # type: ignore[attr-defined]
                    submitted = (key, ballot)
            clock.wait_for(self._stopped, self._pause)


def connect_to_store(address: Address) -> TCPStore:
    """May block for as long as the store's host is frozen."""
    # The port may close just after it was tried, so only a second attempt is patient.
    with contextlib.suppress(RuntimeError):
        return _connect_within(address, _CONNECT_SECONDS)
    return _connect_within(address, _STORE_SECONDS)


def _connect_within(address: Address, seconds: float) -> TCPStore:
    # torch's client would retry a closed port by itself, loudly, and until its timeout.
    socket.create_connection(address, _CONNECT_SECONDS).close()
    store = TCPStore(*address, timeout=timedelta(seconds=seconds))
    store.set_timeout(timedelta(seconds=_STORE_SECONDS))
    return store


def _pack(ids: frozenset[int]) -> str:
    """As ranges, so that the ballots of a large job stay small."""
    return json.dumps([(run.start, run.stop) for run in consecutive_runs(ids)])


@functools.lru_cache(maxsize=16)
def _unpack(text: str) -> frozenset[int]:
    return frozenset(id_ for start, stop in json.loads(text) for id_ in range(start, stop))
