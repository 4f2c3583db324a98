"""The process behind each rank."""

import contextlib
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from fabric_pg._control.cause import name_ranks
from fabric_pg._control.diagnostics import log_once


class Identity(NamedTuple):
    host: str
    pid: int
    # Equal where pids mean the same process. Containers can share a host name and not their pids.
    pid_space: str
    # Tells apart machines of one name, such as clones of an image.
    boot: str = ""

    @classmethod
    def of_this_process(cls) -> "Identity":
        return cls(socket.gethostname(), os.getpid(), namespace("pid"), _boot_id())


def namespace(kind: str) -> str:
    """Equal in the processes that share a Linux namespace of this kind, or elsewhere a host."""
    with contextlib.suppress(OSError):
        return (_boot_id() or socket.gethostname()) + os.readlink(f"/proc/self/ns/{kind}")
    return socket.gethostname()


def _boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


class Roster:
    def __init__(self, rank: int, identities: Mapping[int, Identity]) -> None:
        self._identities = identities
        self._rank = rank
        self._own = own = identities[rank]
        self._pids = {
            peer: other.pid
            for peer, other in sorted(identities.items())
            if other.pid_space == own.pid_space and other.pid != own.pid
        }
        self._processes: dict[int, psutil.Process] = {}
        # Those that are still worth watching.
        self.neighbours = list(self._pids)

    def renumbered(self, kept: Sequence[int]) -> "Roster":
        return Roster(kept.index(self._rank), {rank: self._identities[peer] for rank, peer in enumerate(kept)})

    def on_this_host(self) -> tuple[int, ...]:
        own = (self._own.host, self._own.boot)
        return tuple(rank for rank, other in sorted(self._identities.items()) if (other.host, other.boot) == own)

    def are_on_one_machine(self, ranks: Iterable[int]) -> bool:
        """Containers count as their machine."""
        return len({self._identities[rank].boot or self._identities[rank].host for rank in ranks}) == 1

    def hosts(self) -> dict[int, str]:
        return {rank: identity.host for rank, identity in self._identities.items()}

    def ended(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose process is gone. Only neighbours can be seen."""
        return [rank for rank in ranks if rank in self._pids and self._has_ended(self._pids[rank])]

    def _has_ended(self, pid: int) -> bool:
        try:
            if pid not in self._processes:
                self._processes[pid] = psutil.Process(pid)
            # The first also sees whether the pid has gone to another process.
            process = self._processes[pid]
            return not process.is_running() or process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        except psutil.NoSuchProcess:
            return True
        except (psutil.AccessDenied, OSError):
            # This process may be out of descriptors for a moment.
            return False
        except Exception as error:
            # The heartbeat still tells.
            log_once("look at the process of another rank", error)
            return False

    def describe(self, ranks: Iterable[int]) -> str:
        """'rank 2 (host a, pid 7)'."""
        ranks = sorted(ranks)
        if len(ranks) > 4 or not all(rank in self._identities for rank in ranks):
            return name_ranks(ranks)
        known = self._identities
        return ", ".join(f"rank {rank} (host {known[rank].host}, pid {known[rank].pid})" for rank in ranks)
