"""Whether the members of a group share memory. They prove it by attaching to one file."""

import contextlib
import os
import secrets
import stat
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._network import transports
from fabric_pg._network.options import NetworkOptions
from fabric_pg._transports.shm import WHY_MISSING, native

FOLDER = "/dev/shm"


class ShmPreference(NamedTuple):
    """What one member says as a group opens. Travels as JSON."""

    is_required: bool
    # Why this member will not use shared memory.
    objection: str
    # The first member's names the file.
    token: str

    @classmethod
    def of(cls, options: NetworkOptions) -> "ShmPreference":
        return cls(options.transport == transports.SHM, why_no_shm(options), secrets.token_hex(16))


def why_no_shm(options: NetworkOptions) -> str:
    if options.transport not in ("auto", transports.SHM):
        return f"`transport` is {options.transport!r}"
    if options.transport == "auto" and os.environ.get(transports.VARIABLE, "").strip():
        return f"{transports.VARIABLE} is set"
    return WHY_MISSING


def connect(
    rank: int,
    preferences: Mapping[int, ShmPreference],
    is_one_machine: bool,
    exchange: Callable[[Any], Mapping[int, Any]],
) -> "native.Link | str":
    """A link on every member, or on every member why there is none. `wishes` is by global rank, in group order."""
    ranks = list(preferences)
    if objections := _list({peer: preference.objection for peer, preference in preferences.items()}):
        return objections
    if not is_one_machine:
        return "its members are on several hosts"
    if len(ranks) > native.MOST_MEMBERS:
        return f"it has over {native.MOST_MEMBERS} members"
    path = os.path.join(FOLDER, f"fabric_pg-{bytes.fromhex(preferences[ranks[0]].token).hex()}")
    with contextlib.ExitStack() as unless_proven:
        try:
            link, problem = None, ""
            try:
                link = _attach(path, ranks.index(rank), len(ranks))
                unless_proven.callback(link.close)
            except OSError as error:
                problem = f"cannot use {FOLDER}: {error.strerror}"
            notes = exchange([problem, sorted(os.sched_getaffinity(0))])
        finally:
            # Every member does this, so that the name goes as long as one of them lives.
            with contextlib.suppress(OSError):
                os.unlink(path)
        if problems := _list({peer: note[0] for peer, note in notes.items()}):
            return problems
        assert link is not None
        # If one member misses another, then every member misses one.
        if not link.is_complete():
            return f"its members do not see the same {FOLDER}"
        if len({core for note in notes.values() for core in note[1]}) >= len(ranks):
            link.allow_spinning()
        unless_proven.pop_all()
        return link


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
