"""Ending a process that the abort could not free."""

import contextlib
import faulthandler
import os
import sys
from typing import NoReturn

from fabric_pg._control.plane import ControlPlane
from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._foreign.traffic import Traffic
from fabric_pg._process.stacks import Position
from fabric_pg._process.threads import Task
from fabric_pg._runtime.process_groups import ProcessGroups

_PRINT_SECONDS = 2.0


class LastResort:
    """Exits if the program stays blocked in a collective for `seconds` after a failure. Any other program is spared."""

    def __init__(
        self, control: ControlPlane, traffic: Traffic, groups: ProcessGroups, seconds: float, is_attached: bool
    ) -> None:
        self._control = control
        self._traffic = traffic
        self._groups = groups
        self._seconds = seconds
        self._is_attached = is_attached
        self._position: Position | None = None
        self._since = 0.0

    def check(self, now: float) -> None:
        """Runs on the watchdog."""
        if not self._control.has_failed:
            return
        if (position := self._traffic.program.position()) != self._position:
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
        if self._traffic.is_in_torch_distributed and self._is_attached:
            return True
        # A stream stays blocked until NCCL's abort returns.
        return bool(self._groups.nccl_backends()) and not self._groups.are_aborted

    def _exit(self) -> NoReturn:
        control, cause = self._control, self._control.failure.cause
        assert cause is not None
        exit_with(
            f"fabric_pg.{cause.reason.error_class.__name__}: {cause.full_message}\n"
            f"{describe_ranks([control.rank], control.processes)} is still stuck at {self._traffic.program.line()}, "
            f"{self._seconds:g} s after the abort (`teardown_timeout`), and exits. Its threads:\n"
        )


def exit_with(text: str) -> NoReturn:
    """Print it and the stacks of all threads, and run no exit hook."""

    def print_all() -> None:
        os.write(2, text.encode(errors="replace"))
        faulthandler.dump_traceback(2)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    # The stuck thread may hold the lock of a stream, or a pipe may be full.
    Task("last-resort", print_all, may_run_inline=True).poll(_PRINT_SECONDS)
    os._exit(1)
