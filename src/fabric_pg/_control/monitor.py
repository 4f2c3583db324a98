"""The thread that keeps time for a rank. It never waits for the store, which has a thread of its own."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from fabric_pg._control.inquiry import Inquiries
from fabric_pg._control.job import SUSPENDED_SECONDS, Job
from fabric_pg._control.pulse import Pulse
from fabric_pg._threads import Task

_TICK = 0.15
# A longer gap between two ticks means that the process was suspended.
_LONGEST_TICK = 0.4

# Runs at every tick, also after a failure, and is told the monitor's time.
Duty = Callable[[float], None]


class Monitor:
    def __init__(
        self, job: Job, heartbeat_timeout: float | None, warn_after: float | None, duties: Sequence[Duty] = ()
    ) -> None:
        assert job.line is not None
        self._job = job
        self._duties = duties
        self._heartbeat_timeout = heartbeat_timeout or math.inf
        self._woke_at = 0.0
        # Seconds for which this process has been running. A job that was suspended has missed no deadline.
        self._awake = 0.0
        self.pulse = Pulse(job, heartbeat_timeout, lambda: self._awake)
        self._inquiries = Inquiries(job, warn_after)
        self._stopped = threading.Event()
        job.line.repeat(self.pulse.visit, self.pulse.interval)
        self._thread = Task("monitor", self._run)

    def stop(self, seconds: float) -> None:
        self._stopped.set()
        self._thread.poll(seconds)
        self._inquiries.join(seconds)

    def _run(self) -> None:
        before = time.monotonic()
        while True:
            is_stopped, now = self._stopped.wait(_TICK), time.monotonic()
            self._note_gap(now - before)
            if is_stopped:
                return
            elapsed, before = min(now - before, _LONGEST_TICK), now
            try:
                self._tick(now, elapsed)
            except BaseException as error:
                # Without a monitor no deadline would ever pass.
                self._job.fail_with(error)

    def _note_gap(self, seconds: float) -> None:
        job = self._job
        if seconds > max(min(SUSPENDED_SECONDS, self._heartbeat_timeout / 2), _LONGEST_TICK):
            job.was_away, self._woke_at = True, self._awake
        elif job.failure is None and self._awake - self._woke_at > 2 * (self._heartbeat_timeout + 10 * job.tick):
            job.was_away = False

    def _tick(self, now: float, elapsed: float) -> None:
        self._awake += elapsed
        if self._job.failure is None:
            for wait in self._job.ledger.waits():
                wait.advance(max(min(elapsed, now - wait.started), 0))
            self._inquiries.consider(self._awake)
            self.pulse.check_store()
        for duty in self._duties:
            duty(self._awake)
