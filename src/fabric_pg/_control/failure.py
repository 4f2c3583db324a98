"""A generation's first failure, as this rank knows it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from fabric_pg._control.tracker import OpTracker
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._errors import CollectiveError
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task


class FailureState:
    """Holds the first cause, starts the abort once, and remembers whether the program has been told.

    Any thread may use it, and so may a signal handler.
    """

    def __init__(self, tracker: OpTracker, on_failure: Callable[[], None], abort: Callable[[Cause], None]) -> None:
        """`on_failure` runs on the thread that sets the cause, and must not block. `abort` gets a thread of its own."""
        self.cause: Cause | None = None
        self.time = 0.0
        # Whether the program has got the failure as an exception, or has caused it knowingly.
        self.is_delivered = False
        # Fails the job at this rank's next call.
        self.deferred: Cause | None = None
        # A failure that the store's host has learnt of after its own orderly end.
        self.late_cause: Cause | None = None
        self._tracker = tracker
        self._callbacks: tuple[Callable[[], None], Callable[[Cause], None]] | None = (on_failure, abort)
        self._aborting: Task[None] | None = None
        self._lock = threading.RLock()

    @property
    def is_closed(self) -> bool:
        return self._callbacks is None

    def set(self, cause: Cause) -> bool:
        """Returns whether this is the first cause. Later ones, and those after `close`, are ignored."""
        with self._lock:
            if self.cause is not None or self._callbacks is None:
                return False
            on_failure, abort = self._callbacks
            self._tracker.block_all("failed")
            self.time = clock.now()
            self.cause = cause
            on_failure()
            self._aborting = Task("abort", lambda: abort(cause), may_run_inline=True)
        return True

    def defer(self, cause: Cause | None) -> None:
        """None takes it back."""
        self.deferred = cause
        if cause is None:
            self._tracker.unblock_all("deferred failure")
        else:
            self._tracker.block_all("deferred failure")

    def note_late(self, cause: Cause) -> None:
        self.late_cause = cause

    def mark_delivered(self) -> None:
        """From now on the program chooses its own exit code, and teardown does not raise or log the failure."""
        self.is_delivered = self.cause is not None

    @contextlib.contextmanager
    def delivering(self) -> Iterator[None]:
        """For a block whose `CollectiveError` goes to the program."""
        try:
            yield
        except CollectiveError:
            self.mark_delivered()
            raise

    def await_abort(self, deadline: Deadline) -> bool:
        """Returns whether the abort has ended in time, or there is none."""
        with self._lock:
            aborting = self._aborting
        return aborting is None or aborting.is_current or aborting.poll(deadline.remaining)

    def close(self) -> None:
        """From here on no failure concerns this rank."""
        with self._lock:
            self._callbacks = None
        self._tracker.block_all("closed")
