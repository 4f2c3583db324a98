"""`restartable`: a launched function that is called again after a failure."""

import functools
import gc
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from fabric_pg._api.collective import TorchCollective
from fabric_pg._arguments import Duration, as_count, as_seconds
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._process import clock
from fabric_pg._process.logs import log
from fabric_pg._runtime.recovery import Recovery
from fabric_pg._runtime.runs import recover_and_restart
from fabric_pg._runtime.runtime import Runtime

T = TypeVar("T")


def restartable(
    fn: Callable[..., T], max_restarts: int = 3, min_ranks: int = 1, *, timeout: Duration = 60
) -> Callable[..., T]:
    """For ``fabric.launch(restartable(train))``: after a failure, recover and call ``train`` again.

    Its first argument is the Fabric, or a collective that it passes to a new Trainer. Each call must set up its model
    and load its checkpoint, as on any start. Groups that it has created are destroyed first. No rank returns until all
    have finished.

    Ctrl+C, ``sys.exit``, a requested stop and `MismatchError` are not retried.

    Args:
        fn: The function to launch.
        max_restarts: After this many, each rank raises the exception of its last attempt.
        min_ranks: The job ends if fewer are left.
        timeout: As in ``recover``.
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be the function to launch, not {fn!r}. Write `restartable(train, ...)`.")
    limits = as_count("max_restarts", max_restarts, 0), as_count("min_ranks", min_ranks, 1)
    return _Restartable(fn, *limits, as_seconds("timeout", timeout))


class _Restartable(Generic[T]):
    """What `restartable` returns. It is no closure, because `ddp_spawn` pickles it."""

    def __init__(self, fn: Callable[..., T], max_restarts: int, min_ranks: int, timeout: float) -> None:
        # Fabric looks at the signature.
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._max_restarts = max_restarts
        self._min_ranks = min_ranks
        self._timeout = timeout

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> T:
        collective = getattr(owner, "collective", owner)
        if not isinstance(collective, TorchCollective):
            raise TypeError("`restartable` needs a collective. Pass one to Fabric, as `plugins=[TorchCollective()]`.")
        runtime, names, restarts = collective._runtime, set(collective.groups), 0
        with runtime.expecting_recovery(self._timeout):
            while True:
                try:
                    _wait_for_all(runtime, "the start")
                    result = self._fn(owner, *args, **kwargs)
                    _wait_for_all(runtime, "the end")
                    return result
                except Exception as error:
                    if not runtime.can_recover:
                        raise
                    failure = runtime.current.control.failure
                    cause = runtime.current.fail_because_of(error) if runtime.is_open else None
                    failure.mark_delivered()
                    recovery = None
                    if restarts < self._max_restarts and failure.cause is not None and not failure.cause.is_final:
                        recovery = recover_and_restart(runtime, self._min_ranks, self._timeout, names, may_stop=True)
                    if recovery is None and cause is not None:
                        raise cause from error
                    if recovery is None:
                        raise
                    del cause
                except BaseException as interruption:
                    runtime.report(interruption)
                    raise
                # Only now has the traceback let go of the attempt's variables.
                gc.collect()
                # NCCL takes its memory from outside torch's cache.
                torch.cuda.empty_cache()
                restarts += 1
                _log_restart(recovery, restarts, self._max_restarts, clock.now() - failure.time)


def _wait_for_all(runtime: Runtime, place: str) -> None:
    """A rank that was still launching, or had returned, could not take part in a restart."""
    if runtime.can_wait_for_all:
        runtime.wait_for_all(f"{place} of the restartable function")


def _log_restart(recovery: Recovery, number: int, limit: int, seconds: float) -> None:
    log.log(
        logging.WARNING if recovery.rank == 0 else logging.INFO,
        "Restart %d of %d after %.2f s, on %d rank%s, having lost %s: %s: %s",
        number,
        limit,
        seconds,
        recovery.world_size,
        "s" if recovery.world_size > 1 else "",
        name_ranks(recovery.lost) if recovery.lost else "none",
        type(recovery.cause).__name__,
        str(recovery.cause).partition("\n")[0],
    )
