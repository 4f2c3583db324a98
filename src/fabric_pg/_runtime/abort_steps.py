"""The steps of an abort."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch.distributed as dist

from fabric_pg._arguments import Duration, as_seconds
from fabric_pg._c10d.abort import REAP_SECONDS, abort_group, abort_in_parallel
from fabric_pg._c10d.tables import registered_groups
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log
from fabric_pg._process.threads import run_in_parallel


@dataclass(frozen=True)
class AbortState:
    """What an abort step is told.

    Attributes:
        rank: This rank, in the world.
        world_size: The number of ranks.
        generation: How often the job's groups have been rebuilt, counted from 0.
        cause: The job's first failure, the same on all ranks.
    """

    rank: int
    world_size: int
    generation: int = 0
    cause: BaseException | None = None


Step = Callable[[AbortState], AbortState | None]


class Abort(ABC):
    """A step for ``on_abort``. It runs once on every living rank, on a background thread."""

    @abstractmethod
    def __call__(self, state: AbortState) -> AbortState | None:
        """Do the step. Return the state for the next step, or ``None`` to pass it on unchanged."""


class AbortTorchDistributed(Abort):
    """Aborts every process group of this process, NCCL and Gloo, and destroys the default one.

    It needs no collective, and no other rank has to take part. Any thread may call it. In a job that has not failed,
    call ``collective.abort()`` instead: this step tells no peer, whose NCCL calls may then end with wrong data.

    Args:
        timeout: The longest that the step may take.
    """

    def __init__(self, timeout: Duration = 10) -> None:
        self._timeout = as_seconds("timeout", timeout)

    def __call__(self, state: AbortState) -> AbortState:
        deadline = Deadline(self._timeout)
        groups = registered_groups()
        abort_in_parallel([functools.partial(abort_group, group) for group in groups], deadline)
        if dist.is_initialized():
            for error in run_in_parallel("reaper", [dist.destroy_process_group], deadline):
                log.warning("Could not destroy the default process group: %r", error)
        run_in_parallel("reaper", [groups.clear], Deadline(min(deadline.remaining, REAP_SECONDS)))
        return state


def run_steps(steps: Iterable[Step], state: AbortState) -> None:
    for step in steps:
        try:
            result = step(state)
        except BaseException:
            log.exception("The `on_abort` step %r raised. The remaining steps still run.", step)
        else:
            state = result if isinstance(result, AbortState) else state
