"""What we put on one Fabric or Trainer and its strategy, to see the job begin and end."""

import re
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist

from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.process_exit import is_failure
from fabric_pg._control.waiting import explain_broken_connection
from fabric_pg._errors import CollectiveError
from fabric_pg._settings import WORLD
from fabric_pg._transports.protocol import Call

_BROKEN_CONNECTION = re.compile(r"gloo/transport/|Application timeout caused pair closure|NCCL.*abort", re.I)


class Attachable(ABC):
    """What the hooks need of a collective."""

    @abstractmethod
    def _attach(self, sole_device: torch.device | None) -> None:
        """`sole_device` is set if there is no process group to wait for."""

    @abstractmethod
    def _open_attached(self, device: torch.device, alone: bool) -> None: ...

    @abstractmethod
    def _close(self, error: BaseException | None) -> None: ...

    @abstractmethod
    def _is_open(self) -> bool: ...

    @abstractmethod
    def _job(self) -> Job | None:
        """The current job, or the last."""


def attach(collective: Attachable, owner: Any, strategy: Any, package: str) -> None:
    is_fabric = package.endswith("fabric")
    hooks: list[tuple[type[_Hook], Any, str]] = [
        (_Open, strategy, "setup_environment"),
        (_Barrier, strategy, "barrier"),
        (_Broadcast, strategy, "broadcast"),
        (_Guard, strategy, "all_gather"),
        (_Guard, strategy, "all_reduce" if is_fabric else "reduce"),
        (_Guard, strategy, "backward"),
    ]
    if is_fabric:
        hooks += [(_Launched, owner, "_wrap_with_setup"), (_Guard, owner, "rank_zero_first")]
    else:
        hooks += [(_Run, owner, "_run"), (_OnException, strategy, "on_exception")]
    missing = [f"{type(target).__name__}.{name}" for _, target, name in hooks if not hasattr(target, name)]
    if is_fabric and not hasattr(sys.modules[f"{package}.fabric"], "_do_nothing"):
        missing.append("fabric._do_nothing")
    if missing:
        raise unsupported(package, missing)
    for hook, target, name in hooks:
        setattr(target, name, hook(collective, owner, target, name))
    collective._attach(strategy.root_device if _is_alone(strategy) else None)
    owner.collective = collective


def unsupported(package: str, missing: list[str]) -> RuntimeError:
    root = package.partition(".")[0]
    version = getattr(sys.modules.get(root), "__version__", "")
    return RuntimeError(
        f"fabric_pg cannot attach to {root} {version}, which has no {', '.join(f'`{it}`' for it in missing)}. "
        "Upgrade fabric-pg, or install a Lightning that it supports, such as 2.6."
    )


def report(collective: Attachable, error: BaseException | None, close: bool) -> None:
    """Tell the job how a stretch of the user's code has ended.

    If `error` is only torch's word for a peer's fault, this raises the job's cause in its place.
    """
    job = collective._job()
    if job is None or not collective._is_open():
        return
    try:
        if error is not None and is_failure(error):
            _raise_cause_behind(job, error, "a torch.distributed call")
            job.fail_with(error)
    finally:
        if close:
            collective._close(None)


def _raise_cause_behind(job: Job, error: BaseException, op: str) -> None:
    if isinstance(error, CollectiveError) or not isinstance(error, RuntimeError) or job.size == 1:
        return
    if _BROKEN_CONNECTION.search(str(error)) or (job.failure and isinstance(error, dist.DistError)):
        try:
            explain_broken_connection(job, Wait(WORLD, "", Call(op), tuple(range(job.size)), 0), str(error))
        except CollectiveError as cause:
            raise cause from error


def _is_alone(strategy: Any) -> bool:
    """Whether the strategy makes no process group: it has one device, or is `DataParallel`."""
    return getattr(strategy, "cluster_environment", None) is None


class _Hook:
    """Stands in for a method on one instance. Not a closure, because `ddp_spawn` pickles the instance."""

    def __init__(self, collective: Attachable, owner: Any, target: Any, name: str) -> None:
        self._collective = collective
        self._owner = owner
        self._target = target
        self._name = name
        previous = vars(target).get(name)
        # A strategy that is used again belongs to its new owner alone.
        self._previous: Any = previous._previous if isinstance(previous, _Hook) else previous

    @property
    def _original(self) -> Any:
        return self._previous or getattr(type(self._target), self._name).__get__(self._target)

    # Lightning looks here to see whether a strategy overrides the method.
    __wrapped__ = _original


class _Open(_Hook):
    def __call__(self) -> None:
        job = self._collective._job()
        if job is not None and job.size > 1 and dist.is_initialized():
            # Lightning would go on with the aborted default group.
            job.raise_if_failed()
        self._original()
        self._collective._open_attached(self._target.root_device, _is_alone(self._target))


class _Launched(_Hook):
    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._original(function, *args, **kwargs)
        except BaseException as error:
            report(self._collective, error, close=True)
            raise
        # After a bare `launch()` the job goes on until the process ends.
        if getattr(function, "__name__", None) != "_do_nothing":
            report(self._collective, None, close=True)
        return result


class _Run(_Hook):
    """After success the groups stay open, for `test` or another `fit`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._original(*args, **kwargs)
        except BaseException as error:
            # The Tuner ends its trial runs with an exception.
            if is_failure(error) and type(error).__name__ != "_TunerExitException":
                report(self._collective, error, close=True)
            raise


class _OnException(_Hook):
    """Sees the exceptions that a Trainer raises before `_run`, such as for a missing checkpoint."""

    def __call__(self, exception: BaseException) -> None:
        self._original(exception)
        if is_failure(exception) and self._collective._is_open():
            self._collective._close(exception)


class _Guard(_Hook):
    """Makes one of Lightning's own collectives raise the job's cause."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        job = self._collective._job()
        if job is None or (job.size == 1 and not self._collective._is_open()):
            return self._original(*args, **kwargs)
        if job.failure is not None:
            return self._after_failure(job, *args, **kwargs)
        try:
            result = self._original(*args, **kwargs)
        except RuntimeError as error:
            if self._collective._is_open():
                _raise_cause_behind(job, error, self._name)
            raise
        # An aborted NCCL call ends as if it had succeeded.
        job.raise_if_failed()
        return result

    def _after_failure(self, job: Job, *args: Any, **kwargs: Any) -> Any:
        job.raise_if_failed()

    def _is_unwinding(self) -> bool:
        """Whether a Trainer is running its `on_exception` hooks, which must get to save a checkpoint."""
        return bool(getattr(self._owner, "interrupted", False)) and sys.exc_info()[1] is not None


class _Barrier(_Guard):
    def _after_failure(self, job: Job, *args: Any, **kwargs: Any) -> None:
        if not self._is_unwinding():
            job.raise_if_failed()


class _Broadcast(_Guard):
    def _after_failure(self, job: Job, obj: Any = None, src: int = 0) -> Any:
        if not (self._is_unwinding() and src == job.rank):
            job.raise_if_failed()
        return obj
