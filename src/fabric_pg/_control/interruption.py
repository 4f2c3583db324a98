"""Ctrl+C in the waits that are not ours, and the second Ctrl+C."""

import math
import signal
import time
from collections.abc import Callable

from fabric_pg import _compat
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.program import is_interactive
from fabric_pg._control.signals import ARRIVALS, Handler, set_native_handler
from fabric_pg._errors import PeerFailedError

_UNHANDLED_SECONDS = 0.1
# A Ctrl+C that a healthy job has outlived for this long was caught, and the next is a first one again.
_CAUGHT_SECONDS = 10.0


class Interruption:
    """A duty of the monitor. Its handler stands in for Python's own, to learn when the program has been told."""

    def __init__(self, job: Job, request_stop: Callable[[], None] | None) -> None:
        """With `request_stop`, that is all that the first Ctrl+C does."""
        self._job = job
        self._request_stop = request_stop
        self._was_handled = False
        self._handled_at = math.inf
        self._handled = self._arrived()
        self._unhandled_since: float | None = None
        self._is_armed = False
        self._native_handler: int | None = None
        self._handler = Handler(signal.SIGINT, self._handle)

    def __call__(self, now: float) -> None:
        job, arrived = self._job, self._arrived()
        if not self._handler.is_current:
            self._handled = arrived
        if arrived <= self._handled:
            self._unhandled_since = None
        elif self._unhandled_since is None:
            self._unhandled_since = now
        is_deaf = self._unhandled_since is not None and now - self._unhandled_since >= _UNHANDLED_SECONDS
        if is_deaf and job.failure is None and self._request_stop is None:
            self._free_the_program()
        if job.failure is None and self._request_stop is None and time.monotonic() > self._handled_at + _CAUGHT_SECONDS:
            self._was_handled = False
        is_ending = self._was_handled and (job.failure is not None or self._request_stop is not None)
        if (is_deaf or is_ending) and not is_interactive():
            self._arm()
        else:
            self._disarm()

    def close(self) -> None:
        """Call it once the monitor has stopped."""
        self._disarm()
        self._handler.cancel()

    @staticmethod
    def _arrived() -> int:
        return ARRIVALS.counts()[signal.SIGINT]

    def _handle(self) -> None:
        self._handled_at = time.monotonic()
        is_first, self._was_handled, self._handled = not self._was_handled, True, self._arrived()
        if self._request_stop is None or not is_first:
            raise KeyboardInterrupt
        self._request_stop()

    def _free_the_program(self) -> None:
        """Once the abort has ended its call, Python raises the `KeyboardInterrupt`."""
        job = self._job
        may_wait_unseen = not _compat.HAS_GLOO_RECORDER and job.program.may_await_work()
        if job.program.is_in_torch_distributed() or may_wait_unseen or job.torch_calls.hold_the_program():
            message = f"{job.roster.describe([job.rank])} got a KeyboardInterrupt at {job.program.line()}."
            job.fail(Cause(PeerFailedError, message, (job.rank,), is_interruption=True))

    def _arm(self) -> None:
        """The system's default action ends the process whatever its threads do, and though a Trainer ignores it."""
        previous = set_native_handler(signal.SIGINT, None)
        if previous is not None or not self._is_armed:
            self._native_handler = previous
        self._is_armed = True

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            if (newer := set_native_handler(signal.SIGINT, self._native_handler)) is not None:
                set_native_handler(signal.SIGINT, newer)
