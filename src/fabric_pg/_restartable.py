"""`restartable`: a launched function that is called again after a failure."""

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from fabric_pg._arguments import Duration, as_count, as_seconds
from fabric_pg._collective import TorchCollective
from fabric_pg._control.cause import name_ranks
from fabric_pg._control.symptoms import fail_because_of
from fabric_pg._lightning import report
from fabric_pg._recovery.succession import Recovery

T = TypeVar("T")

log = logging.getLogger("fabric_pg")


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
    """Not a closure, because `ddp_spawn` pickles it."""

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
        names, restarts = set(collective.groups), 0
        with _quick_collections(), collective._expecting_recovery(self._timeout):
            while True:
                try:
                    _wait_for_all(collective, "the start")
                    result = self._fn(owner, *args, **kwargs)
                    _wait_for_all(collective, "the end")
                    return result
                except Exception as error:
                    if (job := collective._job()) is None or not collective._can_recover():
                        raise
                    cause = fail_because_of(job, error) if collective._is_open() else None
                    job.is_reported = True
                    recovery = None
                    if restarts < self._max_restarts and job.failure is not None and not job.failure.is_final:
                        recovery = collective._recover(self._min_ranks, self._timeout, names, may_stop=True)
                    if recovery is None and cause is not None:
                        raise cause from error
                    if recovery is None:
                        raise
                    del cause
                except BaseException as interruption:
                    report(collective, interruption, close=False)
                    raise
                # Only now has the traceback let go of the attempt's variables.
                gc.collect()
                # NCCL takes its memory from outside torch's cache.
                torch.cuda.empty_cache()
                restarts += 1
                _tell_of(recovery, restarts, self._max_restarts, time.monotonic() - job.failed_at)


def _wait_for_all(collective: TorchCollective, place: str) -> None:
    """A rank that was still launching, or had returned, could not take part in a restart."""
    session = collective._session
    if session is not None and (session.is_open or session.job.failure) and session.has_gloo:
        session.wait_for_all(f"{place} of the restartable function")


@contextlib.contextmanager
def _quick_collections() -> Iterator[None]:
    """Going through torch's and Lightning's own objects would take as long as the recovery itself."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


def _tell_of(recovery: Recovery, number: int, limit: int, seconds: float) -> None:
    log.log(
        logging.WARNING if recovery.rank == 0 else logging.INFO,
        "Restart %d of %d after %.2f s, on %d rank%s, having lost %s: %s: %s",
        number,
        limit,
        seconds,
        recovery.world_size,
        "s" * (recovery.world_size > 1),
        name_ranks(recovery.lost) if recovery.lost else "none",
        type(recovery.cause).__name__,
        str(recovery.cause).partition("\n")[0],
    )
