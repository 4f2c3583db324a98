"""What one group has cost this rank, for `status()` and for torch's profiler."""

import time
from dataclasses import dataclass

from torch.profiler import record_function

from fabric_pg._compat import is_profiling
from fabric_pg._control.job import Job
from fabric_pg._errors import CollectiveError


@dataclass(slots=True)
class Tally:
    calls: int = 0
    bytes: int = 0
    waited: float = 0.0


class Waiting:
    """The stretch for which a call holds up the program."""

    def __init__(self, job: Job, tally: Tally, group: str, op: str, suffix: str = "") -> None:
        self._job = job
        self._tally = tally
        self._label = record_function(f"fabric_pg::{op}[{group}]{suffix}") if is_profiling() else None
        self._started = time.perf_counter()

    def __enter__(self) -> None:
        if self._label is not None:
            self._label.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._tally.waited += time.perf_counter() - self._started
        if isinstance(error, CollectiveError):
            self._job.is_reported = True
        if self._label is not None:
            self._label.__exit__(None, None, None)
