"""What one group has cost this rank, for `status()` and for torch's profiler."""

from dataclasses import dataclass

import torch

from fabric_pg._compat import PROFILER
from fabric_pg._control.plane import ControlPlane
from fabric_pg._errors import CollectiveError
from fabric_pg._transports.protocol import Call


@dataclass(slots=True)
class Counters:
    """The calls of one group, their bytes, and the seconds for which they have blocked the program."""

    calls: int = 0
    bytes: int = 0
    waited: float = 0.0

    def add_call(self, nbytes: int) -> None:
        self.calls += 1
        self.bytes += nbytes

    def add_finished_call(self, nbytes: int, seconds: float) -> None:
        self.calls += 1
        self.bytes += nbytes
        self.waited += seconds

    def add_wait(self, seconds: float) -> None:
        self.waited += seconds


class WaitTimer:
    """A context for the time in which a call blocks the program. A failure that leaves it has reached the program."""

    def __init__(
        self, control: ControlPlane, counters: Counters, key: str, group: str, call: Call, suffix: str = ""
    ) -> None:
        self._control = control
        self._counters = counters
        self._place = (key, group, call)
        is_profiling = PROFILER._is_profiler_enabled
        self._label = torch.profiler.record_function(f"fabric_pg::{call.op}[{group}]{suffix}") if is_profiling else None
        self._started = control.journal.begin_wait()

    def __enter__(self) -> None:
        if self._label is not None:
            self._label.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._counters.add_wait(self._control.journal.end_wait(self._started, *self._place))
        if isinstance(error, CollectiveError):
            self._control.failure.mark_delivered()
        if self._label is not None:
            self._label.__exit__(None, None, None)
