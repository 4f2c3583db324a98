"""Run a function on real ranks, for tests of distributed code."""

from collections.abc import Callable
from typing import Any, TypeVar

from fabric_pg._api.collective import TorchCollective
from fabric_pg._arguments import Duration, as_integer, as_seconds
from fabric_pg.testing._ranks import run_ranks, unwrap

__all__ = ["run"]

T = TypeVar("T")


def run(
    fn: Callable[[TorchCollective], T],
    world_size: int,
    *,
    threads: bool = False,
    deadline: Duration = 120,
    **collective_kwargs: Any,
) -> list[T]:
    """Call ``fn(collective)`` on each of `world_size` ranks, and return the results by rank.

    If a rank raises, so does this: the exception that came first, with that rank's traceback as its cause.

    Args:
        fn: Gets an open collective, which is torn down when it returns. It starts once all ranks have opened theirs.
        world_size: The number of ranks.
        threads: Whether ranks are threads of this process. Otherwise they are processes, which also have torch's
            default group. Processes are forked, so `fn` may be any callable. They are spawned, and `fn` must be
            picklable, off Linux, for NCCL, and once this process has used CUDA.
        deadline: After this long the ranks are ended, and `TimeoutError` is raised.
        collective_kwargs: For `TorchCollective`, or for `GlooCollective` if one is its own. The backend is
            Gloo unless it is given.
    """
    if as_integer("world_size", world_size) < 1:
        raise ValueError(f"`world_size` must be 1 or more, not {world_size}.")
    return unwrap(run_ranks(fn, world_size, threads, as_seconds("deadline", deadline), collective_kwargs))
