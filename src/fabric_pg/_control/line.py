"""The one thread that talks to the store. With the store's host frozen, a request blocks past any timeout."""

import functools
import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

from torch.distributed import DistNetworkError

from fabric_pg._control.board import Board
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._limits import shortage_behind
from fabric_pg._threads import Outcome, Task

T = TypeVar("T")


class Line:
    """Runs requests in order. Once the store has gone it calls `on_lost`, and every result is None.

    Any other exception is the outcome of its request alone.
    """

    def __init__(
        self, connect: Callable[[], Board], on_lost: Callable[[str], None], on_own_error: Callable[[Exception], None]
    ) -> None:
        self._connect: Callable[[], Board] | None = connect
        self._board: Board | None = None
        self._has_hung_up = False
        self._on_lost = on_lost
        self._on_own_error = on_own_error
        # Unlike `Queue`, safe to use from a signal handler.
        self._requests: queue.SimpleQueue[Outcome[Any] | None] = queue.SimpleQueue()
        self._routine: tuple[Callable[[Board], None], float] | None = None
        self._due = 0.0
        self._thread = Task("store", self._serve)

    def submit(self, request: Callable[[Board], T]) -> Outcome[T | None]:
        outcome = Outcome(functools.partial(self._run, request))
        self._requests.put(outcome)
        return outcome

    def repeat(self, request: Callable[[Board], None], seconds: float, delay: float) -> None:
        """Make this request after `delay`, and then again after each pause, however many others are waiting."""
        self._due = time.monotonic() + delay
        self._routine = (request, seconds)
        self.submit(lambda board: None)

    def submit_last(self, request: Callable[[Board], None]) -> None:
        """For the request that tells the store's host that it may go. Later ones are not sent."""

        def run_and_hang_up(board: Board) -> None:
            request(board)
            self._has_hung_up = True

        self.submit(run_and_hang_up)

    def close(self, seconds: float) -> Board | None:
        """Finish the requests made so far, and hand over the connection if it still works."""
        self._requests.put(None)
        has_ended = self._thread.poll(seconds)
        board, self._connect, self._board = self._board, None, None
        return board if has_ended else None

    def _serve(self) -> None:
        while True:
            if self._routine is not None and time.monotonic() >= self._due:
                with logging_errors("look into the job's store"):
                    self._run(self._routine[0])
                self._due = time.monotonic() + self._routine[1]
            try:
                outcome = self._requests.get(timeout=self._routine and max(self._due - time.monotonic(), 0))
            except queue.Empty:
                continue
            if outcome is None:
                self._routine = None
                return
            outcome.run()

    def _run(self, request: Callable[[Board], T]) -> T | None:
        if self._connect is not None:
            self._open()
        if (board := self._board) is None or self._has_hung_up:
            return None
        try:
            return request(board)
        except (RuntimeError, OSError) as error:
            if not isinstance(error, DistNetworkError) and _answers(board):
                raise
            self._lose(error)
        return None

    def _open(self) -> None:
        connect, self._connect = self._connect, None
        assert connect is not None
        try:
            self._board = connect()
        except Exception as error:
            if isinstance(error, RuntimeError | OSError) and shortage_behind(error) is None:
                self._lose(error)
            else:
                self._on_own_error(error)

    def _lose(self, error: Exception) -> None:
        self._board = None
        self._on_lost(str(error).partition("\n")[0])


def _answers(board: Board) -> bool:
    """Stores raise plain errors too, so only asking once more tells whose an error was."""
    try:
        board.alarms()
    except (RuntimeError, OSError):
        return False
    return True
