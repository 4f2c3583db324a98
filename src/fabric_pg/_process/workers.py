"""Threads that are used again. Starting one takes longer than a small exchange."""

import os
import queue
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from fabric_pg._process.threads import Outcome, Role, Task

T = TypeVar("T")

_IDLE_SECONDS = 1.0

# Whoever takes a worker out of here owes it a function or None. Each change is one atomic operation.
_idle: dict[Role, dict["_Worker", bool]] = defaultdict(dict)
os.register_at_fork(after_in_child=_idle.clear)


def run_on_worker(role: Role, function: Callable[[], T]) -> Outcome[T]:
    """Begins at once: on a thread of this role that is idle, or else on a new one."""
    outcome = Outcome(function)
    try:
        worker, _ = _idle[role].popitem()
    except KeyError:
        worker = _Worker(role)
    worker.inbox.put(outcome)
    return outcome


def dismiss_idle_workers() -> None:
    """At a job's end. Another job of this process starts new ones."""
    dismissed = [worker for idle in list(_idle.values()) for worker in list(idle) if idle.pop(worker, False)]
    for worker in dismissed:
        worker.inbox.put(None)
    for worker in dismissed:
        worker.task.poll(_IDLE_SECONDS)


class _Worker:
    """A thread that runs one function after another, and ends once it has had none for a while."""

    def __init__(self, role: Role) -> None:
        self.inbox: queue.SimpleQueue[Outcome[Any] | None] = queue.SimpleQueue()
        self._idle = _idle[role]
        self.task = Task(role, self._serve)

    def _serve(self) -> None:
        while True:
            try:
                outcome = self.inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.pop(self, False):
                    return
                continue
            if outcome is None:
                return
            outcome.run()
            del outcome
            self._idle[self] = True
