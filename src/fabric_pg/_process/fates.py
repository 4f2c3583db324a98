"""How the process of another rank on this host has ended. Only its parent is told, so there are three other ways."""

import contextlib
import faulthandler
import fcntl
import os
import re
import signal
import struct
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict

# `PIDFD_GET_INFO` with `PIDFD_INFO_EXIT`, and where they are in its 64 bytes. From Linux 6.15 on.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")
_MOST_HANDLES = 32
# Those that `faulthandler` catches, by the words that it writes.
_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}
_LONGEST_DUMP = 64_000


class Fate(TypedDict, total=False):
    """How a process has ended. It is empty if that is not known."""

    signal: str
    exit_code: int
    # Of the thread that crashed, outermost first.
    stack: list[str]


def describe_fate(fate: Fate) -> str:
    if "exit_code" in fate:
        return f"it exited with code {fate['exit_code']}"
    if (name := fate.get("signal")) is None:
        return ""
    if name == "SIGKILL":
        return "it was killed by SIGKILL, perhaps for lack of memory"
    if name in (number.name for number in _CRASHES.values()):
        return f"it crashed with {name} ({str(signal.strsignal(signal.Signals[name])).lower()})"
    return f"it was ended by {name}"


class Fates:
    """Asks the kernel, through a handle that outlasts the process or through its zombie, and reads its `CrashDump`."""

    def __init__(self) -> None:
        self._pids: Mapping[int, int] = {}
        self._handles: dict[int, int] = {}
        self._folder: Callable[[], Path | None] = lambda: None
        self._known: dict[int, Fate] = {}
        self._lock = threading.RLock()

    def watch(self, pids: Mapping[int, int], folder: Callable[[], Path | None]) -> None:
        """`pids` is by rank, and `folder` gives that of the crash dumps."""
        self._pids, self._folder = pids, folder
        with self._lock, contextlib.suppress(AttributeError, OSError):
            for rank in list(pids)[:_MOST_HANDLES]:
                self._handles[rank] = os.pidfd_open(pids[rank])

    def of(self, rank: int) -> Fate:
        """Empty for a process that lives, or is on another host."""
        if rank in self._pids and not self._known.get(rank):
            status = self._ask_handle(rank)
            status = _ask_zombie(self._pids[rank]) if status is None else status
            dump = _read_dump(dump_path(folder, rank)) if (folder := self._folder()) else Fate()
            self._known[rank] = dump if status is None else _with_stack(_from_status(status), dump)
        return self._known.get(rank, {})

    def close(self) -> None:
        with self._lock:
            while self._handles:
                os.close(self._handles.popitem()[1])

    def _ask_handle(self, rank: int) -> int | None:
        with self._lock, contextlib.suppress(KeyError, OSError):
            mask, status = _INFO.unpack(fcntl.ioctl(self._handles[rank], _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
            return int(status) if mask & _INFO_EXIT else None
        return None


def _ask_zombie(pid: int) -> int | None:
    """The status is there from the moment that the process begins to exit, before its sockets close."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, status = fields[0], int(fields[49])
        return status if state == b"Z" or (status and state not in b"Tt") else None
    return None


def _from_status(status: int) -> Fate:
    if not os.WIFSIGNALED(status):
        return Fate(exit_code=os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    return Fate(signal=signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}")


def _with_stack(fate: Fate, dump: Fate) -> Fate:
    return {**dump, **fate} if "signal" in fate else fate


def _read_dump(path: Path) -> Fate:
    with contextlib.suppress(OSError, StopIteration), path.open(errors="replace") as file:
        text = file.read(_LONGEST_DUMP)
        number = next(number for words, number in _CRASHES.items() if text.startswith(f"Fatal Python error: {words}"))
        frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', text, re.MULTILINE)
        return Fate(signal=number.name, stack=[f"{file}:{line} in {name}" for file, line, name in reversed(frames)])
    return Fate()


def dump_path(folder: Path, rank: int) -> Path:
    return folder / f"crash-{rank}.txt"


def crashes_in(folder: Path) -> dict[int, Fate]:
    """By rank."""
    ranks = sorted(int(number) for path in folder.glob("crash-*.txt") if (number := path.stem[6:]).isdecimal())
    return {rank: fate for rank in ranks if (fate := _read_dump(dump_path(folder, rank)))}


class CrashDump:
    """Has `faulthandler` write this process's crash to a file, unless the program has a handler of its own."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._has_enabled = False
        os.register_at_fork(after_in_child=lambda: self.stop_writing_to(self._descriptor))

    def write_to(self, descriptor: int) -> None:
        if self._has_enabled or not _is_segfault_caught():
            faulthandler.enable(descriptor, all_threads=False)
            self._descriptor, self._has_enabled = descriptor, True

    def stop_writing_to(self, descriptor: int | None) -> None:
        """It stays on, for stderr. Turning it off would also remove a handler that was installed since, as Java's."""
        if descriptor is not None and descriptor == self._descriptor:
            self._descriptor = None
            if faulthandler.is_enabled():
                faulthandler.enable(2, all_threads=False)


def _is_segfault_caught() -> bool:
    """Python knows only its own handlers. Without /proc we cannot tell, and keep out."""
    with contextlib.suppress(OSError):
        if mask := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            return bool(int(mask[1], 16) >> (signal.SIGSEGV - 1) & 1)
    return True


CRASH_DUMP = CrashDump()
