"""SIGTERM in a program that has no handler for it.

Launchers send it to the survivors the moment that one rank has ended. By default that would end them before they
have raised the cause or run a `finally` block.
"""

import contextlib
import signal
from collections.abc import Callable

from fabric_pg._control.plane import ControlPlane
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.signals import SIGNAL_COUNTER, SignalHandler, die_of_signal
from fabric_pg._process.threads import Task

_LOOK_SECONDS = 1.0


class SigtermHandler:
    """Tells the peers, and then ends the process: at once in a healthy job, and after `grace` in a failed one."""

    def __init__(self, control: ControlPlane, grace: float, last_resort: Callable[[], None]) -> None:
        self._control = control
        self._last_resort = last_resort
        self._grace = grace
        self._after_close: Deadline | None = None
        self._seen = SIGNAL_COUNTER.counts()[signal.SIGTERM]
        self._was_current = True
        self._ending: Task[None] | None = None
        self._handler = SignalHandler(signal.SIGTERM, self._begin)

    def check(self, now: float) -> None:
        """Runs on the watchdog."""
        seen, self._seen = self._seen, SIGNAL_COUNTER.counts()[signal.SIGTERM]
        was_current, self._was_current = self._was_current, self._handler.is_current
        if was_current and self._seen > max(seen, SIGNAL_COUNTER.claimed[signal.SIGTERM]):
            self._begin()

    def close(self, keep_grace: bool) -> None:
        """With `keep_grace`, clean-up code that runs after the job has closed is safe for a while too."""
        if not self._control.has_failed and self._ending is not None:
            die_of_signal(signal.SIGTERM)
        self._after_close = Deadline(self._grace)
        if not (keep_grace and self._control.has_failed):
            self._handler.cancel()

    def end_grace_period(self) -> None:
        self._handler.cancel()

    def _begin(self) -> None:
        # Otherwise the signal is for a handler that was installed after ours.
        if self._handler.is_current and self._ending is None:
            self._ending = Task("sigterm", self._end, may_run_inline=True)

    def _end(self) -> None:
        control = self._control
        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            control.request(control.poll_failure, Deadline(_LOOK_SECONDS))
        if not control.has_failed:
            control.fail(Cause(Reason.SIGTERM, (control.rank,)))
            control.await_record(_LOOK_SECONDS)
        else:
            clock.sleep((self._after_close or Deadline(self._grace)).remaining)
            # It counts from a little later, and a stuck rank must not die without a word.
            self._last_resort()
        die_of_signal(signal.SIGTERM)
