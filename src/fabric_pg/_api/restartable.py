"""`restartable`: a launched function that is called again after a failure."""

import functools
import gc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from fabric_pg._api.collective import TorchCollective
from fabric_pg._arguments import Duration, as_count, as_seconds
from fabric_pg._runtime.retry import Retry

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
        runtime = collective._runtime
        # A spare of a collective that each attempt gives to a new Trainer is already past the start.
        retry, is_launched = Retry(runtime, self._max_restarts, self._min_ranks, self._timeout), runtime.is_open
        with retry.attempts():
            while True:
                try:
                    if is_launched:
                        retry.wait_for_all("the start of the restartable function")
                    result = self._fn(owner, *args, **kwargs)
                    retry.wait_for_all("the end of the restartable function")
                    return result
                except Exception as error:
                    if not retry.recover_from(error):
                        if retry.cause is not None:
                            raise retry.cause from error
                        raise
                except BaseException as interruption:
                    runtime.report(interruption)
                    raise
                # Only now has the traceback let go of the attempt's variables.
                gc.collect()
                # NCCL takes its memory from outside torch's cache.
                torch.cuda.empty_cache()
                retry.log_restart()
