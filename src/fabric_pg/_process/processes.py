"""The operating system's process behind each rank."""

import contextlib
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from fabric_pg._process.logs import log_once


class ProcessId(NamedTuple):
    """What identifies a process across hosts and containers. Travels as JSON."""

    host: str
    pid: int
    # Equal where pids mean the same process. Containers can share a host name and not their pids.
    pid_namespace: str
    # Tells apart machines of one name, such as clones of an image.
    boot_id: str = ""

    @classmethod
    def of_this_process(cls) -> "ProcessId":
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


class ProcessTable:
    """The processes of a job by rank, as one of them sees them. It can tell when one on its own host has exited."""

    def __init__(self, rank: int, ids: Mapping[int, ProcessId]) -> None:
        self.ids = ids
        self._rank = rank
        self._own = own = ids[rank]
        # By rank, the other processes that this one can see.
        self.local_pids = {
            peer: other.pid
            for peer, other in sorted(ids.items())
            if other.pid_namespace == own.pid_namespace and other.pid != own.pid
        }
        self._processes: dict[int, psutil.Process] = {}

    def renumbered(self, kept: Sequence[int]) -> "ProcessTable":
        return ProcessTable(kept.index(self._rank), {rank: self.ids[peer] for rank, peer in enumerate(kept)})

    def on_this_host(self) -> tuple[int, ...]:
        own = (self._own.host, self._own.boot_id)
        return tuple(rank for rank, other in sorted(self.ids.items()) if (other.host, other.boot_id) == own)

    def machine_of(self, rank: int) -> str:
        """Containers count as their machine."""
        return self.ids[rank].boot_id or self.ids[rank].host

    def hosts(self) -> dict[int, str]:
        return {rank: process.host for rank, process in self.ids.items()}

    def exited(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose process is on this host and is gone."""
        return [rank for rank in ranks if rank in self.local_pids and self._has_exited(self.local_pids[rank])]

    def _has_exited(self, pid: int) -> bool:
        try:
            if pid not in self._processes:
                self._processes[pid] = psutil.Process(pid)
            # `is_running` also notices a pid that has gone to another process.
            process = self._processes[pid]
            return not process.is_running() or process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        except psutil.NoSuchProcess:
            return True
        except (psutil.AccessDenied, OSError):
            # This process may be out of file descriptors for a moment.
            return False
        except Exception as error:
            # The heartbeat still detects a death.
            log_once("look at the process of another rank", error)
            return False
