"""Which ranks share memory. Those that see the same folder prove it by attaching to one file."""

import contextlib
import functools
import hashlib
import os
import secrets
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._network import transports
from fabric_pg._network.options import NetworkOptions
from fabric_pg._process.processes import ProcessTable
from fabric_pg._transports.shm import WHY_MISSING, native

FOLDER = "/dev/shm"
# Of one segment. A rank without the C module must sort the others alike.
MOST_MEMBERS = 256
_NOT_THE_SAME = f"its members do not see the same {FOLDER}"

# An all-gather of JSON values, by global rank.
Exchange = Callable[[Any], Mapping[int, Any]]


class ShmPreference(NamedTuple):
    """What one rank says as the job opens. Travels as JSON."""

    is_required: bool
    # Why this rank will not use shared memory.
    objection: str
    # Equal, on one machine, for the ranks that could open each other's files.
    folder: str

    @classmethod
    def of(cls, options: NetworkOptions) -> "ShmPreference":
        objection, folder = why_no_shm(options), ""
        try:
            folder = "" if objection else f"{(facts := os.stat(FOLDER)).st_dev} {facts.st_ino} {os.geteuid()}"
        except OSError as error:
            objection = f"cannot use {FOLDER}: {error.strerror}"
        return cls(options.transport == transports.SHM, objection, folder)


def why_no_shm(options: NetworkOptions) -> str:
    if options.transport not in ("auto", transports.SHM):
        return f"`transport` is {options.transport!r}"
    if options.transport == "auto" and os.environ.get(transports.VARIABLE, "").strip():
        return f"{transports.VARIABLE} is set"
    return WHY_MISSING


class SharedMemory:
    """Sorts a job's ranks into *hosts*: sets that share memory. A rank that shares none is a host of its own."""

    def __init__(
        self, rank: int, preferences: Mapping[int, ShmPreference], processes: ProcessTable, token: str
    ) -> None:
        """`token` is a secret of the job's, from which its files get their names."""
        self._rank = rank
        self._preferences = preferences
        self._processes = processes
        self._token = token
        self._obstacles = {peer: it.objection for peer, it in preferences.items() if it.objection}
        self._may_spin = False
        # By rank, a value that is equal on one host.
        self._hosts: dict[int, object] = {}
        seen = Counter[object]()
        for peer, preference in sorted(preferences.items()):
            place = (processes.machine_of(peer), preference.folder)
            self._hosts[peer] = peer if preference.objection else (place, seen[place] // MOST_MEMBERS)
            seen[place] += 1

    def connect_hosts(self, exchange: Exchange) -> "tuple[native.Link | None, dict[int, int]]":
        """Every rank calls this once. Returns the link for its host's messages, and each other rank's place in that."""
        if len(set(self._hosts.values())) == len(self._hosts):
            return None, {}
        local = [peer for peer, host in self._hosts.items() if host == self._hosts[self._rank]]
        with self._attaching("messages", local) as (link, problem):
            cores = exchange(f"{sum(1 << core for core in os.sched_getaffinity(0)):x}" if link else "0")
        # If one member misses another, then every member misses one.
        problems = exchange(problem or ("" if link is None or link.is_complete() else _NOT_THE_SAME))
        self._obstacles |= {peer: text for peer, text in problems.items() if text}
        spoilt = {self._hosts[peer] for peer, text in problems.items() if text}
        self._hosts = {peer: peer if host in spoilt else host for peer, host in self._hosts.items()}
        if link is None or self._hosts[self._rank] == self._rank:
            return None, {}
        usable_cores = functools.reduce(int.__or__, (int(cores[peer], 16) for peer in local))
        self._may_spin = usable_cores.bit_count() >= len(local)
        if self._may_spin:
            link.allow_spinning()
        return link, {peer: place for place, peer in enumerate(local) if peer != self._rank}

    def hosts_of(self, ranks: Sequence[int]) -> list[list[int]]:
        """By their indices in `ranks`, in order."""
        hosts = defaultdict(list)
        for index, rank in enumerate(ranks):
            hosts[self._hosts[rank]].append(index)
        return list(hosts.values())

    def is_required_by(self, ranks: Iterable[int]) -> bool:
        return any(self._preferences[rank].is_required for rank in ranks)

    def why_not(self, ranks: Sequence[int]) -> str:
        """Empty if they are on one host."""
        obstacles = {rank: self._obstacles[rank] for rank in ranks if rank in self._obstacles}
        if obstacles:
            return _list({rank: text for rank, text in obstacles.items() if text != _NOT_THE_SAME}) or _NOT_THE_SAME
        if len({self._hosts[rank] for rank in ranks}) <= 1:
            return ""
        if len({self._processes.machine_of(rank) for rank in ranks}) > 1:
            return "its members are on several hosts"
        if len({self._preferences[rank].folder for rank in ranks}) > 1:
            return _NOT_THE_SAME
        return f"its host has over {MOST_MEMBERS} ranks"

    def attach(self, key: str, local: Sequence[int], exchange: Exchange) -> "tuple[native.Link | None, str]":
        """All members of a group call this. Returns a link among those of each host, or on all why there is none."""
        with self._attaching(key, local) as (link, problem):
            problem = _list(exchange(problem))
        if link is not None and problem:
            link.close()
        elif link is not None and self._may_spin:
            link.allow_spinning()
        return None if problem else link, problem

    @contextlib.contextmanager
    def _attaching(self, key: str, local: Sequence[int]) -> "Iterator[tuple[native.Link | None, str]]":
        """The block must wait for the others. A rank that is alone needs no link."""
        name = hashlib.sha256(f"{self._token} {key} {local[0]}".encode()).hexdigest()[:32]
        path, link, problem = os.path.join(FOLDER, f"fabric_pg-{name}"), None, ""
        try:
            try:
                link = _attach(path, local.index(self._rank), len(local)) if len(local) > 1 else None
            except OSError as error:
                problem = f"cannot use {FOLDER}: {error.strerror}"
            yield link, problem
        except BaseException:
            if link is not None:
                link.close()
            raise
        finally:
            # Every member does this, so that the name goes as long as one of them lives.
            with contextlib.suppress(OSError):
                os.unlink(path)


def try_folder() -> str:
    """Why a group of two could not open here, if it could not."""
    path = os.path.join(FOLDER, f"fabric_pg-{secrets.token_hex(16)}")
    try:
        for member in range(2):
            _attach(path, member, 2).close()
    except OSError as error:
        return f"{FOLDER} cannot be used: {error.strerror}"
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
    return ""


def _attach(path: str, member: int, size: int) -> "native.Link":
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
    try:
        facts = os.fstat(file)
        if facts.st_uid != os.geteuid() or facts.st_mode & 0o077 or not stat.S_ISREG(facts.st_mode):
            raise PermissionError(0, "the file is not private to this user")
        os.ftruncate(file, size * native.REGION_BYTES)
        # A page that finds no room when it is first touched raises SIGBUS. This also puts it near its writer.
        os.posix_fallocate(file, member * native.REGION_BYTES, native.REGION_BYTES)
        return native.Link(file, member, size)
    finally:
        os.close(file)


def _list(reasons: Mapping[int, str]) -> str:
    texts = dict.fromkeys(filter(None, reasons.values()))
    return "; ".join(f"on {name_ranks(rank for rank in reasons if reasons[rank] == text)}, {text}" for text in texts)
