"""What we put on one Fabric or Trainer and its strategy, to see the job begin and end."""

import sys
from typing import Any

import torch.distributed as dist

from fabric_pg._attach.guards import BarrierGuard, BroadcastGuard, DecisionGuard, Guard
from fabric_pg._attach.hook import Attachable, Hook
from fabric_pg._control.process_exit import is_failure
from fabric_pg._control.symptoms import fail_because_of
from fabric_pg._transports.process_groups import ABORTED


def attach(collective: Attachable, owner: Any, strategy: Any, package: str) -> None:
    is_fabric = package.endswith("fabric")
    hooks: list[tuple[type[Hook], Any, str]] = [
        (_Open, strategy, "setup_environment"),
        (BarrierGuard, strategy, "barrier"),
        (BroadcastGuard, strategy, "broadcast"),
        (Guard, strategy, "all_gather"),
        (Guard, strategy, "all_reduce" if is_fabric else "reduce"),
        (Guard, strategy, "backward"),
    ]
    if is_fabric:
        hooks += [(_Launched, owner, "_wrap_with_setup"), (Guard, owner, "rank_zero_first")]
    else:
        hooks += [(_Run, owner, "_run"), (_OnException, strategy, "on_exception")]
        hooks += [(DecisionGuard, strategy, "reduce_boolean_decision")]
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
        if error is not None and is_failure(error) and (cause := fail_because_of(job, error)):
            raise cause from error
    finally:
        if close:
            collective._close(None)


def _is_alone(strategy: Any) -> bool:
    """Whether the strategy makes no process group: it has one device, or is `DataParallel`."""
    return getattr(strategy, "cluster_environment", None) is None


class _Open(Hook):
    def __call__(self) -> None:
        default_group = dist.group.WORLD
        if not _is_alone(self._target) and default_group is not None and default_group in ABORTED:
            # Lightning would go on with it.
            if (job := self._collective._job()) is not None:
                job.raise_if_failed()
            raise RuntimeError(
                "The default process group of this process was aborted when an earlier job failed. Start new "
                "processes, or call `torch.distributed.destroy_process_group()` on every rank and set a new "
                f"MASTER_PORT. The failure: {ABORTED[default_group]}"
            )
        self._original()
        self._collective._open_attached(self._target.root_device, _is_alone(self._target))


class _Launched(Hook):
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


class _Run(Hook):
    """After success the groups stay open, for `test` or another `fit`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._original(*args, **kwargs)
        except BaseException as error:
            # The Tuner ends its trial runs with an exception.
            if is_failure(error) and type(error).__name__ != "_TunerExitException":
                report(self._collective, error, close=True)
            raise


class _OnException(Hook):
    """Sees the exceptions that a Trainer raises before `_run`, such as for a missing checkpoint."""

    def __call__(self, exception: BaseException) -> None:
        self._original(exception)
        if is_failure(exception) and self._collective._is_open():
            self._collective._close(exception)
