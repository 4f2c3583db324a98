"""The one clock behind every deadline, timeout and heartbeat. Tests can replace it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

# From here a job is large, and must spare its store.
MANY_RANKS = 64


class Clock:
    """The system's monotonic clock."""

    def now(self) -> float:
        return time.monotonic()

    def real_seconds(self, seconds: float) -> float:
        """How long a thread must block for `seconds` to pass on this clock."""
        return seconds


_clock = Clock()


@contextlib.contextmanager
def replaced_by(clock: Clock) -> Iterator[None]:
    global _clock
    previous, _clock = _clock, clock
    try:
        yield
    finally:
        _clock = previous


def now() -> float:
    return _clock.now()


def real_seconds(seconds: float) -> float:
    return _clock.real_seconds(seconds)


def sleep(seconds: float) -> None:
    time.sleep(_clock.real_seconds(seconds))


def wait_for(event: threading.Event, seconds: float) -> bool:
    return event.wait(_clock.real_seconds(seconds))


class Deadline:
    """A point in time, `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._end = now() + seconds

    @property
    def remaining(self) -> float:
        return min(max(self._end - now(), 0.0), threading.TIMEOUT_MAX)

    def poll_until(self, condition: Callable[[], bool], ranks: int = 1) -> bool:
        """Check `condition` with exponential backoff until it holds or time is up. Returns its last value.

        If many `ranks` ask the store alike, or the question is about so many, it pauses for longer.
        """
        scale = max(ranks / MANY_RANKS, 1)
        pause = 0.0002 * scale
        while not condition():
            if not self.remaining:
                return False
            sleep(min(pause, self.remaining))
            pause = min(pause * 2, 0.02 * scale)
        return True


class PauseDetector:
    """A stopwatch that stands still while the process is paused, as by SIGSTOP or a debugger.

    Its owner calls `tick` several times a second. A job that was paused as a whole has then missed no deadline.
    """

    # A longer gap between two ticks means that the process was not running.
    LONGEST_TICK = 0.4

    def __init__(self, shortest_pause: float = math.inf) -> None:
        """Gaps of over `shortest_pause` are counted in `pauses`."""
        self.running_time = 0.0
        self.pauses = 0
        self._shortest_pause = max(shortest_pause, self.LONGEST_TICK)
        self._ticked_at = now()
        self._lock = threading.Lock()

    def tick(self) -> float:
        """Returns the running time since the last tick."""
        with self._lock:
            moment = now()
            gap = moment - self._ticked_at
            if gap > self._shortest_pause:
                self.pauses += 1
            elapsed, self._ticked_at = min(gap, self.LONGEST_TICK), moment
            self.running_time += elapsed
            return elapsed

    @property
    def has_uncounted_pause(self) -> bool:
        """True between the end of a pause and the next tick."""
        return now() - self._ticked_at > self._shortest_pause
