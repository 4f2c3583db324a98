"""Decides after an exception whether to try again, and recovers for it. For `restartable` and `max_restarts`."""

import contextlib
import logging
from collections.abc import Iterator

from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._errors import CollectiveError
from fabric_pg._process import clock
from fabric_pg._process.logs import log
from fabric_pg._runtime.recovery import RECOVERY_TIMEOUT, Recovery
from fabric_pg._runtime.runs import recover_and_restart
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._text import plural


class Retry:
    """The restarts of one call of a function, or of one fit."""

    def __init__(self, runtime: Runtime, limit: int, min_ranks: int = 1, timeout: float = RECOVERY_TIMEOUT) -> None:
        self._runtime = runtime
        self._limit = limit
        self._min_ranks = min_ranks
        self._timeout = timeout
        # The groups that an attempt creates end with it.
        self._groups = {*runtime.groups.declared, *runtime.groups.comms}
        self._failed_at = 0.0
        self._recovery: Recovery | None = None
        # The job's failure, if the last exception was only its symptom.
        self.cause: CollectiveError | None = None
        # Whether the last restart was made to take in spares.
        self.was_planned = False
        self.is_exhausted = False

    @contextlib.contextmanager
    def attempts(self) -> Iterator[None]:
        """Around all of them. A process that joined later would begin at the first, so none does."""
        runtime = self._runtime
        try:
            with runtime.expecting_recovery(self._timeout), runtime.restarts.automatic():
                yield
        finally:
            runtime.leave_run()

    def recover_from(self, error: Exception, is_in_place: bool = False) -> bool:
        """Call it while handling `error`. Returns whether to try again."""
        runtime, self.cause = self._runtime, None
        if not runtime.can_recover:
            return False
        failure = runtime.current.control.failure
        self.cause = runtime.current.fail_because_of(error) if runtime.is_open else None
        failure.mark_delivered()
        if failure.cause is None or failure.cause.is_final:
            return False
        self._failed_at, self.was_planned = failure.time, failure.cause.is_planned
        if not self.was_planned:
            self.is_exhausted = runtime.restarts.count >= self._limit
            if self.is_exhausted:
                return False
            runtime.restarts.add()
        self._recovery = recover_and_restart(runtime, self._min_ranks, self._timeout, self._groups, True, is_in_place)
        return self._recovery is not None

    def log_restart(self) -> None:
        recovery, seconds, self.cause = self._recovery, clock.now() - self._failed_at, None
        assert recovery is not None
        level = logging.WARNING if recovery.rank == self._runtime.restarts.first_survivor else logging.INFO
        ranks = f"{recovery.world_size} {plural('rank', recovery.world_size)}"
        if self.was_planned:
            log.log(level, "The job has grown to %s, in %.2f s.", ranks, seconds)
            return
        log.log(
            level,
            "Restart %d of %d after %.2f s, on %s, having lost %s: %s: %s",
            self._runtime.restarts.count,
            self._limit,
            seconds,
            ranks,
            name_ranks(recovery.lost) if recovery.lost else "none",
            type(recovery.cause).__name__,
            str(recovery.cause).partition("\n")[0],
        )

    def wait_for_all(self, place: str) -> None:
        """A rank that was still launching, or had returned, could not take part in a restart."""
        if self._runtime.can_wait_for_all:
            self._runtime.wait_for_all(place)
