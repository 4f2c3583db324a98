"""Keeps time during a recovery, and knows whether this rank can confirm that another has died."""

import math
import threading

from fabric_pg._process import clock
from fabric_pg._process.clock import PauseDetector
from fabric_pg._process.threads import Task


class RecoveryClock:
    """Lasts for one call of `recover`.

    A rank that was paused, suspected or late cannot confirm that another has died. A generation may have formed
    without it meanwhile, and a process that is gone may have continued in that, and finished.
    """

    def __init__(self, longest_harmless_pause: float) -> None:
        self._timer = PauseDetector(longest_harmless_pause)
        self._certain_until = math.inf
        self._earlier_pauses = 0
        self._stopped = threading.Event()
        self._task = Task("recovery-clock", self._run)

    def doubt_from(self, moment: float) -> None:
        self._certain_until = min(self._certain_until, moment)

    def renew(self) -> None:
        """For a spare that has got a seat."""
        self._certain_until, self._earlier_pauses = math.inf, self._timer.pauses

    @property
    def can_confirm_deaths(self) -> bool:
        """Once it is false, it stays so until `renew`."""
        self._timer.tick()
        return self._timer.pauses == self._earlier_pauses and clock.now() < self._certain_until

    @property
    def running_time(self) -> float:
        self._timer.tick()
        return self._timer.running_time

    def stop(self) -> None:
        self._stopped.set()
        self._task.poll(1)

    def _run(self) -> None:
        while not clock.wait_for(self._stopped, PauseDetector.LONGEST_TICK / 8):
            self._timer.tick()
