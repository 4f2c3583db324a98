"""SIGTERM in a program that has no handler for it.

Launchers send it to the survivors the moment that one rank has ended. By default that would end them before they
have raised the cause or run a `finally` block.
"""

import contextlib
import signal
import time
from collections.abc import Callable

from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.signals import ARRIVALS, Handler, die_of
from fabric_pg._errors import CollectiveError, GroupClosedError, PeerFailedError
from fabric_pg._threads import Deadline, Task

_LOOK_SECONDS = 1.0


class Termination:
    """A duty of the monitor. The process still ends: at once in a healthy job, and after `grace` in a failed one."""

    def __init__(self, job: Job, grace: float, last_resort: Callable[[], None]) -> None:
        self._job = job
        self._last_resort = last_resort
        self._grace = grace
        self._after_close: Deadline | None = None
        self._seen = ARRIVALS.counts()[signal.SIGTERM]
        self._was_current = True
        self._ending: Task[None] | None = None
        self._handler = Handler(signal.SIGTERM, self._begin)

    def __call__(self, now: float) -> None:
        seen, self._seen = self._seen, ARRIVALS.counts()[signal.SIGTERM]
        was_current, self._was_current = self._was_current, self._handler.is_current
        if was_current and self._seen > max(seen, ARRIVALS.claimed[signal.SIGTERM]):
            self._begin()

    def close(self, keep_grace: bool) -> None:
        """With `keep_grace`, clean-up code that runs after the job has closed is safe for a while too."""
        if self._job.failure is None and self._ending is not None:
            die_of(signal.SIGTERM)
        self._after_close = Deadline(self._grace)
        if not (keep_grace and self._job.failure is not None):
            self._handler.cancel()

    def stop_grace(self) -> None:
        self._handler.cancel()

    def _begin(self) -> None:
        # Otherwise the signal is for a handler that was installed after ours.
        if self._handler.is_current and self._ending is None:
            self._ending = Task("termination", self._end, may_run_inline=True)

    def _end(self) -> None:
        job = self._job
        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            job.ask(job.look_for_failure, Deadline(_LOOK_SECONDS))
        if job.failure is None:
            message = f"{job.roster.describe([job.rank])} was ended by SIGTERM. To stop in order, see `stop_signals`."
            job.fail(Cause(PeerFailedError, message, (job.rank,), is_loss=True))
        else:
            time.sleep((self._after_close or Deadline(self._grace)).remaining)
            # It counts from a little later, and a stuck rank must not die without a word.
            self._last_resort()
        die_of(signal.SIGTERM)
