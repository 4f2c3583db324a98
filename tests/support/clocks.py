"""Clocks to put in place of the package's."""

from fabric_pg._process.clock import Clock


class ManualClock(Clock):
    """It moves only when told to."""

    def __init__(self):
        self.time = 0.0

    def now(self):
        return self.time


class FastClock(Clock):
    """For a test that would otherwise sit out one of the package's fixed waits."""

    def __init__(self, speed):
        self._speed, self._start = speed, super().now()

    def now(self):
        return self._start + (super().now() - self._start) * self._speed

    def real_seconds(self, seconds):
        return seconds / self._speed
