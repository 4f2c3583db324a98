"""The thread that enforces a rank's deadlines."""

import threading
from collections.abc import Callable, Sequence

from fabric_pg._control.heartbeat import Heartbeat, Responder, longest_harmless_pause
from fabric_pg._control.inspector import StallInspector
from fabric_pg._control.plane import ControlPlane
from fabric_pg._process import clock
from fabric_pg._process.clock import PauseDetector
from fabric_pg._process.logs import logging_errors
from fabric_pg._process.threads import Task

_WAKE_SECONDS = 0.15

# Runs at every tick, also after a failure, and gets the running time.
Check = Callable[[float], None]


class Watchdog:
    """Ages the pending calls, starts inquiries into the slow ones, and runs its other checks.

    It never waits for the store. It only schedules the heartbeat on the store worker.
    """

    def __init__(
        self,
        control: ControlPlane,
        heartbeat_timeout: float | None,
        inspector: StallInspector,
        checks: Sequence[Check] = (),
        responders: Sequence[Responder] = (),
    ) -> None:
        assert control.worker is not None
        self._control = control
        self._inspector = inspector
        self._checks = checks
        self._timer = PauseDetector(longest_harmless_pause(heartbeat_timeout))
        self._stopped = threading.Event()
        self.heartbeat = heartbeat = Heartbeat(control, heartbeat_timeout, self._timer, responders)
        # The ranks start together. If they are staggered, one of them sees an alarm soon.
        control.worker.repeat(heartbeat.tick, heartbeat.interval, heartbeat.interval * control.rank / control.size)
        self._thread = Task("watchdog", self._run)

    @property
    def may_have_been_missed(self) -> bool:
        """Whether the peers may have given up on this rank while it was paused."""
        return (self._timer.has_uncounted_pause and not self._stopped.is_set()) or self.heartbeat.is_unconfirmed

    def stop(self, seconds: float) -> None:
        self._stopped.set()
        self._thread.poll(seconds)
        self._inspector.join(seconds)

    def _run(self) -> None:
        while not clock.wait_for(self._stopped, _WAKE_SECONDS):
            self._tick(self._timer.tick())
        # It counts a pause that has only just ended.
        self._timer.tick()

    def _tick(self, elapsed: float) -> None:
        if not self._control.has_failed:
            with logging_errors("look at the pending calls"):
                now = clock.now()
                for op in self._control.tracker.tracked():
                    op.advance(max(min(elapsed, now - op.started), 0))
                self._inspector.inspect(self._timer.running_time)
            with logging_errors("check that the store answers"):
                self.heartbeat.check_store()
        for check in self._checks:
            with logging_errors("watch the signals and the main thread"):
                check(self._timer.running_time)
