"""Whether this rank can be sure that no generation has formed without it.

Only then is the end of a peer's process a death. Otherwise the peer may have gone on, and have finished.
"""

import threading
import time

from typing_extensions import Self

from fabric_pg._threads import Task


class Witness:
    """It lasts for one call of `recover`. Once it is in doubt, it stays so."""

    def __init__(self, longest_pause: float) -> None:
        self._until = float("inf")
        self._longest_pause = longest_pause
        self._ticked_at = time.monotonic()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        # Seconds for which the process has been running since then.
        self._awake = 0.0
        self._task = Task("witness", self._run)

    def limit(self, until: float) -> None:
        with self._lock:
            self._until = min(self._until, until)

    @property
    def is_sure(self) -> bool:
        self.clock()
        return time.monotonic() < self._until

    def clock(self) -> float:
        """It stands still while the process is suspended."""
        with self._lock:
            before, self._ticked_at = self._ticked_at, time.monotonic()
            if self._ticked_at - before > self._longest_pause:
                self._until = 0.0
            else:
                self._awake += self._ticked_at - before
            return self._awake

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._task.poll(1)

    def _run(self) -> None:
        while not self._stopped.wait(self._longest_pause / 8):
            self.clock()
