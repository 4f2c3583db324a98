"""What one group has cost this rank, for `status()` and for torch's profiler."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch.profiler import record_function

from fabric_pg._compat import is_profiling

_NO_LABEL = contextlib.nullcontext()


@dataclass(slots=True)
class Tally:
    calls: int = 0
    bytes: int = 0
    waited: float = 0.0


def label(group: str, op: str, suffix: str = "") -> contextlib.AbstractContextManager[Any]:
    return record_function(f"fabric_pg::{op}[{group}]{suffix}") if is_profiling() else _NO_LABEL
