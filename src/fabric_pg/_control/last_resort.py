"""Ending a process that the abort could not free."""

import contextlib
import faulthandler
import os
import sys
from typing import NoReturn

from fabric_pg._control.job import Job
from fabric_pg._control.program import Position
from fabric_pg._threads import Task

_PRINT_SECONDS = 2.0


class LastResort:
    """A duty of the monitor. It spares a program that moves, and one that stands still for anything else."""

    def __init__(self, job: Job, seconds: float, speaks_for_process: bool) -> None:
        self._job = job
        self._seconds = seconds
        self._speaks_for_process = speaks_for_process
        self._position: Position | None = None
        self._since = 0.0

    def __call__(self, now: float) -> None:
        job = self._job
        if job.failure is None:
            return
        if (position := job.program.position()) != self._position:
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
        job = self._job
        if job.program.is_in_torch_distributed() and self._speaks_for_process:
            return True
        # A stream stays blocked until NCCL's abort returns. Asking the recorder could block on it too.
        if job.torch_calls.nccl_backends() and not job.are_groups_aborted:
            return True
        may_wait = job.program.is_in_torch_distributed() or job.program.may_await_work()
        return may_wait and job.torch_calls.hold_the_program()

    def _exit(self) -> NoReturn:
        # The stuck thread may hold the lock of a stream, or a pipe may be full.
        Task("last-words", self._print, may_run_inline=True).poll(_PRINT_SECONDS)
        os._exit(1)

    def _print(self) -> None:
        job = self._job
        assert job.failure is not None
        text = (
            f"fabric_pg.{job.failure.kind.__name__}: {job.failure.message}\n"
            f"{job.roster.describe([job.rank])} is still stuck at {job.program.line()}, {self._seconds:g} s after the "
            "abort (`teardown_timeout`), and exits. Its threads:\n"
        )
        os.write(2, text.encode(errors="replace"))
        faulthandler.dump_traceback(2)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
