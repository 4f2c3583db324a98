"""The one thread that talks to the store. With the store's host frozen, a request blocks past any timeout."""

import functools
import queue
from collections.abc import Callable
from typing import Any, TypeVar

from fabric_pg._control.board import Board
from fabric_pg._threads import Outcome, Task

T = TypeVar("T")


class Line:
    """Runs requests in order. After the first error it calls `on_lost`, and every result is None."""

    def __init__(self, connect: Callable[[], Board], on_lost: Callable[[str], None]) -> None:
        self._connect: Callable[[], Board] | None = connect
        self._board: Board | None = None
        self._on_lost = on_lost
        # Unlike `Queue`, safe to use from a signal handler.
        self._requests: queue.SimpleQueue[Outcome[Any] | None] = queue.SimpleQueue()
        self._thread = Task("store", self._serve)

    def submit(self, request: Callable[[Board], T]) -> Outcome[T | None]:
        outcome = Outcome(functools.partial(self._run, request))
        self._requests.put(outcome)
        return outcome

    def submit_last(self, request: Callable[[Board], None]) -> None:
        """For the request that tells the store's host that it may go. Later ones are not sent."""

        def run_and_hang_up(board: Board) -> None:
            request(board)
            self._board = None

        self.submit(run_and_hang_up)

    def close(self, seconds: float) -> None:
        """Finish the requests made so far, and drop the connection."""
        self._requests.put(None)
        self._thread.poll(seconds)

    def _serve(self) -> None:
        while (outcome := self._requests.get()) is not None:
            outcome.run()
        self._connect = self._board = None

    def _run(self, request: Callable[[Board], T]) -> T | None:
        try:
            if self._connect is not None:
                connect, self._connect = self._connect, None
                self._board = connect()
            return None if self._board is None else request(self._board)
        except Exception as error:
            self._board = None
            self._on_lost(str(error).partition("\n")[0])
            return None
