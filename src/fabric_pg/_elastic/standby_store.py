"""A standby store from both sides: the leader that has opened it, and the survivors and spares that find it."""

import contextlib
import functools
import itertools
import json
import socket
import threading
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Literal, NamedTuple

from torch.distributed import Store, TCPStore

from fabric_pg._c10d.stores import serve_store
from fabric_pg._control.rank_lists import pack_ranks, unpack_ranks
from fabric_pg._elastic.membership import Member, Membership
from fabric_pg._elastic.quorum import Ballot
from fabric_pg._elastic.seating import Seats
from fabric_pg._network.ports import Address, listen
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task

_CONNECT_SECONDS = 1.0
_STORE_SECONDS = 30.0
# How many ranks one follows at a time, and for how long.
_WINDOW = 8
_TURN_SECONDS = 1.0
_STOP_SECONDS = 0.03
_STALE_SECONDS = 0.25


class Refusal(NamedTuple):
    """Why the job does not continue."""

    reason: Literal["stop", "leader unsure", "no quorum", "too few", "misfit", "finished", "failed"]
    # The ids of the members that are missing.
    lost: list[int]
    # The leader's id, `min_ranks`, the error of the mesh, or the job's failure.
    detail: int | str = ""

    @property
    def is_dismissal(self) -> bool:
        """Whether it is meant for the spares alone."""
        return self.reason in ("finished", "failed")


class Notice(NamedTuple):
    """All that a leader has to say."""

    # The last generation that it knows.
    generation: int
    seats: Seats
    spares: list[int]
    latecomers: dict[int, Member]
    # Of that generation's store, if the leader has decided on it or is its rank 0.
    port: int | None = None
    # The key for ballots, while it takes them.
    ballot_key: str | None = None
    refusal: Refusal | None = None

    @classmethod
    def of(cls, membership: Membership, port: int | None = None) -> "Notice":
        return cls(membership.generation, membership.seats, sorted(membership.spares), membership.latecomers, port)

    def encode(self) -> str:
        return json.dumps([self.generation, _pack_seats(self.seats), *self[2:]])

    @classmethod
    @functools.lru_cache(maxsize=4)
    def decode(cls, text: bytes) -> "Notice":
        generation, runs, spares, latecomers, port, key, refusal = json.loads(text)
        seats = [None if start is None else start + step for start, length in runs for step in range(length)]
        members = {int(id_): Member.decode(member) for id_, member in latecomers.items()}
        return cls(generation, seats, spares, members, port, key, refusal and Refusal(*refusal))


def adopt(membership: Membership, notice: Notice) -> None:
    membership.meet(notice.latecomers)
    membership.adopt(notice.generation, notice.seats, notice.spares)


class NextStore:
    """The port on which this process would serve the next generation's store. Its ballot names it."""

    def __init__(self, own: Address) -> None:
        # It listens already, since a rank that hears the decision sooner connects at once.
        self._listener = listen(own._replace(port=0))
        self.port: int = self._listener.getsockname()[1]

    def for_generation(self, membership: Membership, notice: Notice, timeout: float) -> Store | Address:
        """The store on the new rank 0, and else its address."""
        assert notice.port is not None
        if membership.members[0] == membership.own_id and notice.port == self.port:
            return serve_store(self._listener, timeout)
        return Address(membership.known[membership.members[0]].address.host, notice.port)

    def close(self) -> None:
        self._listener.close()


class Leader:
    """Serves a standby store, in which it posts its notice and receives ballots."""

    def __init__(self, address: Address, token: str) -> None:
        self._listener = listen(address)
        self._store: Store | None = serve_store(self._listener.dup(), _STORE_SECONDS)
        self._token = token
        self._store.set(f"{token}/spares", "")
        self.notice = Notice(0, [], [], {})

    def announce(self, notice: Notice) -> None:
        assert self._store is not None
        self.notice = notice
        self._store.set(self._token, notice.encode())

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

    def beats_of_spares(self) -> dict[int, int]:
        """For any thread. Each spare counts how often it has asked."""
        if (store := self._store) is None:
            return {}
        ids = set(map(int, store.get(f"{self._token}/spares").split()))
        return {id_: store.add(f"{self._token}/beats/{id_}", 0) for id_ in ids}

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

    def __init__(self, address: Address, token: str, own_id: int, pause: float, is_spare: bool) -> None:
        self.notice: Notice | None = None
        self.heard_at = clock.now()
        # Whether the store has gone while it took ballots.
        self.is_lost = False
        self._ballot: Ballot | None = None
        self._address = address
        self._token = token
        self._own_id = own_id
        self._pause = pause
        self._is_spare = is_spare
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
                notice = Notice.decode(store.get(self._token))
                if notice.refusal is not None and notice.refusal.is_dismissal and not self._is_spare:
                    notice = notice._replace(refusal=None)
                if notice.refusal is not None:
                    store.add(f"{self._token}/refused", 1)
                    self.notice = notice
                    return
                if self._is_spare and store.add(f"{self._token}/beats/{self._own_id}", 1) == 1:
                    store.append(f"{self._token}/spares", f"{self._own_id} ")  # type: ignore[attr-defined]
                self.notice, self.heard_at = notice, clock.now()
                if (key := notice.ballot_key) and (ballot := self._ballot) and submitted != (key, ballot):
                    line = [
                        self._own_id,
                        ballot.generation,
                        [pack_ranks(sorted(ids)) for ids in ballot.memberships],
                        *ballot[2:],
                    ]
                    store.append(key, json.dumps(line) + "\n")  # type: ignore[attr-defined]
                    submitted = (key, ballot)
            clock.wait_for(self._stopped, self._pause)


class Followers:
    """The standby stores that one process follows."""

    def __init__(self, membership: Membership, pause: float, is_spare: bool = False) -> None:
        self._membership = membership
        self._pause = pause
        self._is_spare = is_spare
        self._followers: dict[int, Follower] = {}

    def items(self) -> list[tuple[int, Follower]]:
        return sorted(self._followers.items())

    def follow(self, peers: list[int], waited: float, gets_vote: Callable[[int], bool], ballot: Ballot) -> None:
        """The first few all the time, and the rest in turns."""
        membership, rest = self._membership, peers[_WINDOW:]
        start = int(waited / _TURN_SECONDS) * _WINDOW % len(rest) if rest else 0
        chosen = [*peers[:_WINDOW], *(rest * 2)[start : start + _WINDOW]]
        self.close(but=[peer for peer in chosen if not self._is_stale(peer)])
        for peer in chosen:
            if peer not in self._followers:
                address, token = membership.known[peer].address, membership.charter.token
                self._followers[peer] = Follower(address, token, membership.own_id, self._pause, self._is_spare)
            self._followers[peer].vote(ballot if gets_vote(peer) else None)

    def _is_stale(self, peer: int) -> bool:
        """Forked children, such as DataLoader workers, keep the connection to a store open after it has closed."""
        follower = self._followers.get(peer)
        if follower is None or follower.notice is None or follower.notice.refusal is not None:
            return False
        # A survivor must see that a leader which takes ballots has frozen.
        may_be_over = self._is_spare or follower.notice.ballot_key is None
        return may_be_over and clock.now() - follower.heard_at > _STALE_SECONDS

    def close(self, but: Iterable[int] = ()) -> None:
        dropped = [self._followers.pop(peer) for peer in self._followers.keys() - set(but)]
        for follower in dropped:
            follower.stop()
        # One that waits for a frozen rank is left behind.
        deadline = Deadline(_STOP_SECONDS)
        for follower in dropped:
            follower.task.poll(deadline.remaining)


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


def _pack_seats(seats: Seats) -> list[tuple[int | None, int]]:
    """The start and the length of each run of consecutive ids, or of empty seats."""
    by_offset = itertools.groupby(enumerate(seats), lambda pair: None if pair[1] is None else pair[1] - pair[0])
    return [(run[0][1], len(run)) for run in (list(pairs) for _, pairs in by_offset)]


@functools.lru_cache(maxsize=16)
def _unpack(text: str) -> frozenset[int]:
    return frozenset(unpack_ranks(text))
