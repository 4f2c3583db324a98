"""Runs a group's calls one at a time, in the order in which they were made."""

import threading
from collections import deque
from typing import Any

from fabric_pg._process.threads import Outcome
from fabric_pg._process.workers import run_on_worker


class CallQueue:
    """A queue of calls. If it is idle, a blocking call runs on the caller's thread, and needs no worker."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._queue: deque[Outcome[Any]] = deque()
        self._busy = False
        self._worker: Outcome[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._busy

    def acquire_if_idle(self) -> bool:
        """Call it with the lock held. If it returns True, the caller runs its call and then calls `release`."""
        was_busy, self._busy = self._busy, True
        return not was_busy

    def release(self) -> None:
        with self.lock:
            self._busy = bool(self._queue)
            if self._busy:
                self._worker = run_on_worker("calls", self._drain)

    def queue(self, turn: Outcome[Any]) -> None:
        with self.lock:
            self._queue.append(turn)
            if not self._busy:
                self.release()

    def join(self, seconds: float) -> None:
        if self._worker is not None:
            self._worker.poll(seconds)

    def _drain(self) -> None:
        while True:
            with self.lock:
                if not self._queue:
                    self._busy = False
                    return
                turn = self._queue.popleft()
            turn.run()
