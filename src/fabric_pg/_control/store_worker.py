"""The one thread that talks to the store. If the store's host is frozen, a request blocks past any timeout."""

import functools
import queue
from collections.abc import Callable
from typing import Any, TypeVar

from torch.distributed import DistNetworkError

from fabric_pg._control.store import ControlStore
from fabric_pg._process import clock
from fabric_pg._process.limits import resource_limit_hit
from fabric_pg._process.logs import logging_errors
from fabric_pg._process.threads import Outcome, Task

T = TypeVar("T")


class StoreWorker:
    """A thread that runs store requests in order. Once the store has gone it calls `on_lost`, and every result is None.

    Any other exception is the outcome of its request alone.
    """

    def __init__(
        self,
        connect: Callable[[], ControlStore],
        on_lost: Callable[[str], None],
        on_own_error: Callable[[Exception], None],
    ) -> None:
        self._connect: Callable[[], ControlStore] | None = connect
        self._store: ControlStore | None = None
        self._is_finished = False
        self._on_lost = on_lost
        self._on_own_error = on_own_error
        # Unlike `Queue`, safe to use from a signal handler.
        self._requests: queue.SimpleQueue[Outcome[Any] | None] = queue.SimpleQueue()
        self._routine: tuple[Callable[[ControlStore], None], float] | None = None
        self._due = 0.0
        self._thread = Task("store", self._serve)

    def submit(self, request: Callable[[ControlStore], T]) -> Outcome[T | None]:
        outcome = Outcome(functools.partial(self._run, request))
        self._requests.put(outcome)
        return outcome

    def repeat(self, request: Callable[[ControlStore], None], seconds: float, delay: float) -> None:
        """Make this request after `delay`, and then again after each pause, however many others are waiting."""
        self._due = clock.now() + delay
        self._routine = (request, seconds)
        self.submit(lambda store: None)

    def submit_last(self, request: Callable[[ControlStore], None]) -> None:
        """For the request that tells the store's host that it may go. Later ones are not sent."""

        def run_and_finish(store: ControlStore) -> None:
            request(store)
            self._is_finished = True

        self.submit(run_and_finish)

    def close(self, seconds: float) -> ControlStore | None:
        """Finish the requests made so far, and hand over the connection if it still works."""
        self._requests.put(None)
        has_ended = self._thread.poll(seconds)
        store, self._connect, self._store = self._store, None, None
        return store if has_ended else None

    def _serve(self) -> None:
        while True:
            if self._routine is not None and clock.now() >= self._due:
                with logging_errors("poll the job's store"):
                    self._run(self._routine[0])
                self._due = clock.now() + self._routine[1]
            try:
                outcome = self._requests.get(
                    timeout=self._routine and clock.real_seconds(max(self._due - clock.now(), 0))
                )
            except queue.Empty:
                continue
            if outcome is None:
                self._routine = None
                return
            outcome.run()

    def _run(self, request: Callable[[ControlStore], T]) -> T | None:
        if self._connect is not None:
            self._open()
        if (store := self._store) is None or self._is_finished:
            return None
        try:
            return request(store)
        except (RuntimeError, OSError) as error:
            if not isinstance(error, DistNetworkError) and _answers(store):
                raise
            self._lose(error)
        return None

    def _open(self) -> None:
        connect, self._connect = self._connect, None
        assert connect is not None
        try:
            self._store = connect()
        except Exception as error:
            if isinstance(error, RuntimeError | OSError) and resource_limit_hit(error) is None:
                self._lose(error)
            else:
                self._on_own_error(error)

    def _lose(self, error: Exception) -> None:
        self._store = None
        self._on_lost(str(error).partition("\n")[0])


def _answers(store: ControlStore) -> bool:
    """Stores raise plain errors too, so only asking once more tells whose an error was."""
    try:
        store.alarms()
    except (RuntimeError, OSError):
        return False
    return True
