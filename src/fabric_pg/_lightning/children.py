"""Supervises the processes that Lightning's `ddp` launcher starts from the first rank of a host.

The launcher's observer thread kills all ranks within 5 s of a child's failure, in the middle of their clean-up.
"""

import atexit
import contextlib
import math
import subprocess
import threading
from typing import Any

import psutil

from fabric_pg._lightning.hook import internal
from fabric_pg._patches.table import Patch, look_up
from fabric_pg._process.clock import Deadline
from fabric_pg._process.exit import set_exit_code
from fabric_pg._runtime import runs

_LAUNCHER = "strategies.launchers.subprocess_script"


def supervise_children(owner: Any, launcher: Any, grace: float) -> None:
    """Call it before the job opens: exit hooks run in reverse, and the job's must come first."""
    if not isinstance(launcher, internal(owner, f"{_LAUNCHER}._SubprocessScriptLauncher")):
        return
    children = look_up("lightning", launcher, "procs")
    observer_class = internal(owner, f"{_LAUNCHER}._ChildProcessObserver", in_fabric=True)
    for thread in threading.enumerate():
        if isinstance(thread, observer_class) and look_up("lightning", thread, "_child_processes") is children:
            original = look_up("lightning", thread, Patch.OBSERVER.attribute)
            if children and not isinstance(original, _PatientRound):
                Patch.OBSERVER.install(thread, _PatientRound(original, children, grace))


class _PatientRound:
    """One round of the observer, which returns whether it is done.

    Only the first run of a process starts children, and it is the latest run that says how they are doing.
    """

    def __init__(self, original: Any, children: list[subprocess.Popen[bytes]], grace: float) -> None:
        self._original = original
        self._children = children
        self._grace = grace
        self._patience: Deadline | None = None
        atexit.register(self._end_children)

    def __call__(self) -> bool:
        codes = [child.poll() for child in self._members()]
        if not any(codes) or runs.latest_runtime().recovery_timeout is not None:
            self._patience = None
            return None not in codes and not any(codes)
        self._patience = self._patience or Deadline(self._grace)
        # A rank that knows of the failure is on its way out. One that does not may hang in the user's code.
        if runs.latest_runtime().has_raised or self._patience.remaining:
            return False
        return bool(self._original())

    def _members(self) -> list[subprocess.Popen[bytes]]:
        """The children that no recovery has left behind. The launcher has started them in the order of their ids."""
        if (membership := runs.latest_runtime().membership) is None:
            return self._children
        members = set(membership.members)
        return [child for peer, child in enumerate(self._children, membership.own_id + 1) if peer in members]

    def _end_children(self) -> None:
        """A frozen or hanging child would outlive a failed job, and keep its GPU."""
        runtime, members = runs.latest_runtime(), self._members()
        spared = []
        if runtime.membership is not None and runtime.membership.is_left_out:
            # They may be continuing, and whoever has started the job waits for this process alone.
            if _code_of_the_last(members) == 0:
                set_exit_code(0)
        elif runtime.has_failed_anywhere:
            Deadline(self._grace).poll_until(lambda: all(child.poll() is not None for child in members))
        else:
            spared = members
        if runtime.membership is not None:
            # A spare has been told that the job is over.
            idle = [child for child in self._children if child not in members]
            Deadline(self._grace).poll_until(
                lambda: all(child.poll() is not None or _is_frozen(child) for child in idle)
            )
        for child in self._children:
            if child not in spared:
                child.kill()


def _code_of_the_last(children: list[subprocess.Popen[bytes]]) -> int | None:
    """Waits for all but the frozen ones. Those that were lost have ended before those that continued."""
    code, running = None, list(children)

    def are_done() -> bool:
        nonlocal code
        if ended := [child for child in running if child.poll() is not None]:
            code = min((child.returncode for child in ended), key=abs)
            running[:] = [child for child in running if child not in ended]
        return all(map(_is_frozen, running))

    Deadline(math.inf).poll_until(are_done)
    return code


def _is_frozen(child: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    return False
