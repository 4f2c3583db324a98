"""The processes that Lightning's `ddp` launcher starts from the first rank of a host.

Its observer thread kills all ranks within 5 s of a child's failure, in the middle of their clean-up.
"""

import atexit
import subprocess
import threading
from typing import Any

from fabric_pg._attach.hook import Attachable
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
        codes = [child.poll() for child in self._children]
        if not any(codes):
            return None not in codes
        self._patience = self._patience or Deadline(self._grace)
        # A rank that knows of the failure is on its way out. One that does not may hang in the user's code.
        job = self._collective._job()
        if (job is not None and job.is_reported) or self._patience.remaining:
            return False
        return bool(self._original())

    def _end_children(self) -> None:
        """A frozen or hanging child would outlive a failed job, and keep its GPU."""
        if (job := self._collective._job()) is not None and (job.failure or job.later_failure):
            Deadline(self._grace).poll_until(lambda: all(child.poll() is not None for child in self._children))
            for child in self._children:
                child.kill()
