"""The thread that keeps time for a rank. It never waits for the store, which has a thread of its own."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.inquiry import Inquiries
from fabric_pg._control.job import Job
from fabric_pg._control.pulse import Errand, Pulse
from fabric_pg._threads import Task

_WAKE_SECONDS = 0.15
# A longer gap between two ticks means that the process was suspended.
_LONGEST_TICK = 0.4
# The first two heartbeats that a rank reads after a pause may have been written during it.
_BEATS_AFTER_A_PAUSE = 3

# Runs at every tick, also after a failure, and is told the monitor's time.
Duty = Callable[[float], None]


def longest_harmless_pause(heartbeat_timeout: float | None) -> float:
    """After a longer one, the peers may have taken this rank for lost: by its heartbeat, or in a roll call."""
    return max(min(2.0, (heartbeat_timeout or math.inf) / 2), _LONGEST_TICK)


class Monitor:
    def __init__(
        self,
        job: Job,
        heartbeat_timeout: float | None,
        warn_after: float | None,
        duties: Sequence[Duty] = (),
        errands: Sequence[Errand] = (),
    ) -> None:
        assert job.line is not None
        self._job = job
        self._duties = duties
        self._longest_pause = longest_harmless_pause(heartbeat_timeout)
        # Seconds for which this process has been running. A job that was suspended has missed no deadline.
        self._awake = 0.0
        self.pulse = Pulse(job, heartbeat_timeout, lambda: self._awake, errands)
        self._inquiries = Inquiries(job, warn_after)
        self._stopped = threading.Event()
        self._ticked_at = time.monotonic()
        # The ranks start together. Taking turns, one of them sees an alarm soon.
        job.line.repeat(self.pulse.visit, self.pulse.interval, delay=self.pulse.interval * job.rank / job.size)
        self._thread = Task("monitor", self._run)

    @property
    def may_have_been_missed(self) -> bool:
        """Right also in the moment after a suspension, before the next tick."""
        has_paused = not self._stopped.is_set() and time.monotonic() - self._ticked_at > self._longest_pause
        return has_paused or self._job.beats_to_hear > 0

    def stop(self, seconds: float) -> None:
        self._stopped.set()
        self._thread.poll(seconds)
        self._inquiries.join(seconds)

    def _run(self) -> None:
        while True:
            is_stopped, now = self._stopped.wait(_WAKE_SECONDS), time.monotonic()
            if (pause := now - self._ticked_at) > self._longest_pause:
                self._job.beats_to_hear = _BEATS_AFTER_A_PAUSE
            if is_stopped:
                return
            elapsed, self._ticked_at = min(pause, _LONGEST_TICK), now
            self._tick(now, elapsed)

    def _tick(self, now: float, elapsed: float) -> None:
        self._awake += elapsed
        if self._job.failure is None:
            with logging_errors("look at the pending calls"):
                for wait in self._job.ledger.waits():
                    wait.advance(max(min(elapsed, now - wait.started), 0))
                self._inquiries.consider(self._awake)
            with logging_errors("check that the store answers"):
                self.pulse.check_store()
        for duty in self._duties:
            with logging_errors("watch the signals and the main thread"):
                duty(self._awake)
