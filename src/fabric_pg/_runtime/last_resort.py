"""Ending a process that the abort could not free."""

import contextlib
import faulthandler
import os
import sys
from typing import NoReturn

from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._foreign.calls import ForeignCalls
from fabric_pg._foreign.stack import Position
from fabric_pg._process.threads import Task
from fabric_pg._runtime.process_groups import ProcessGroups

_PRINT_SECONDS = 2.0


class LastResort:
    """Exits if the program stays blocked in a collective for `seconds` after a failure. Any other program is spared."""

    def __init__(self, foreign: ForeignCalls, groups: ProcessGroups, seconds: float, is_attached: bool) -> None:
        self._foreign = foreign
        self._groups = groups
        self._seconds = seconds
        self._is_attached = is_attached
        self._position: Position | None = None
        self._since = 0.0

    def check(self, now: float) -> None:
        """Runs on the watchdog."""
        if not self._foreign.control.has_failed:
            return
        if (position := self._foreign.program.position()) != self._position:
            self._position, self._since = position, now
        elif now - self._since >= self._seconds:
            self._since = now
            self.exit_if_stuck()

    def exit_if_stuck(self) -> None:
        if self._is_in_a_collective():
            self._exit()

    def close(self) -> None:
        self._position = None

    def _is_in_a_collective(self) -> bool:
        foreign = self._foreign
        if foreign.program.is_in_torch_distributed() and self._is_attached:
            return True
        # A stream stays blocked until NCCL's abort returns. Asking the recorder could block on it too.
        if foreign.nccl_backends() and not self._groups.are_aborted:
            return True
        return foreign.program.may_be_in_collective() and foreign.is_blocking()

    def _exit(self) -> NoReturn:
        # The stuck thread may hold the lock of a stream, or a pipe may be full.
        Task("last-resort", self._print, may_run_inline=True).poll(_PRINT_SECONDS)
        os._exit(1)

    def _print(self) -> None:
        control, cause = self._foreign.control, self._foreign.control.failure.cause
        assert cause is not None
        text = (
            f"fabric_pg.{cause.reason.error_class.__name__}: {cause.message}\n"
            f"{describe_ranks([control.rank], control.processes)} is still stuck at {self._foreign.program.line()}, "
            f"{self._seconds:g} s after the abort (`teardown_timeout`), and exits. Its threads:\n"
        )
        os.write(2, text.encode(errors="replace"))
        faulthandler.dump_traceback(2)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
