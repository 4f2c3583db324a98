"""The processes that Lightning's `ddp` launcher starts from the first rank of a host.

Its observer thread kills all ranks within 5 s of a child's failure, in the middle of their clean-up.
"""

import atexit
import contextlib
import math
import subprocess
import threading
from typing import Any

import psutil

from fabric_pg._attach.attachable import Attachable
from fabric_pg._control.process_exit import set_the_exit_code
from fabric_pg._threads import Deadline


def supervise(launcher: Any, collective: Attachable, grace: float) -> None:
    """Call it before the job opens: exit hooks run in reverse, and the job's must come first."""
    children = getattr(launcher, "procs", [])
    for thread in threading.enumerate():
        is_observer = children and getattr(thread, "_child_processes", None) is children
        if is_observer and hasattr(thread, "_run") and not isinstance(thread._run, _PatientRound):
            thread._run = _PatientRound(thread._run, children, collective, grace)


class _PatientRound:
    """One round of the observer, which returns whether it is done."""

    def __init__(
        self, original: Any, children: list[subprocess.Popen[bytes]], collective: Attachable, grace: float
    ) -> None:
        self._original = original
        self._children = children
        self._grace = grace
        self._patience: Deadline | None = None
        self._collective = collective
        atexit.register(self._end_children)

    def __call__(self) -> bool:
        codes = [child.poll() for child in self._members()]
        if not any(codes) or self._collective._recovery_timeouts:
            self._patience = None
            return None not in codes and not any(codes)
        self._patience = self._patience or Deadline(self._grace)
        # A rank that knows of the failure is on its way out. One that does not may hang in the user's code.
        job = self._collective._job()
        if (job is not None and job.is_reported) or self._patience.remaining:
            return False
        return bool(self._original())

    def _members(self) -> list[subprocess.Popen[bytes]]:
        """The children that no recovery has left behind. The launcher has started them in the order of their ids."""
        if (lineage := self._collective._lineage) is None:
            return self._children
        members = set(lineage.members)
        return [child for peer, child in enumerate(self._children, lineage.own_id + 1) if peer in members]

    def _end_children(self) -> None:
        """A frozen or hanging child would outlive a failed job, and keep its GPU."""
        job, lineage, members = self._collective._job(), self._collective._lineage, self._members()
        spared = []
        if lineage is not None and lineage.is_left_out:
            # They may be going on, and whoever has started the job waits for this process alone.
            if _code_of_the_last(members) == 0:
                set_the_exit_code(0)
        elif job is not None and (job.failure or job.later_failure):
            Deadline(self._grace).poll_until(lambda: all(child.poll() is not None for child in members))
        else:
            spared = members
        for child in self._children:
            if child not in spared:
                child.kill()


def _code_of_the_last(children: list[subprocess.Popen[bytes]]) -> int | None:
    """Waits for all but the frozen ones. Those that were lost have ended before those that went on."""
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
