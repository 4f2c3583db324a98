"""What we put on one Fabric or Trainer and its strategy, to see the job begin and end."""

import contextlib
import functools
import sys
from typing import Any

import torch.distributed as dist

from fabric_pg._attach.attachable import Attachable
from fabric_pg._attach.children import supervise
from fabric_pg._attach.data_parallel import EvaluationSetUp, require_ddp, shard_samplers
from fabric_pg._attach.ddp import SetUpGuard
from fabric_pg._attach.guards import BarrierGuard, BroadcastGuard, DecisionGuard, HarmlessGuard
from fabric_pg._attach.hook import Hook
from fabric_pg._attach.long_waits import PrepareData, RankZeroFirst
from fabric_pg._attach.named_groups import GatherGuard, ReduceGuard
from fabric_pg._attach.renumbering import Print, renumber
from fabric_pg._attach.reporting import report
from fabric_pg._attach.results import RemovalGuard, SaveGuard, StepGuard
from fabric_pg._attach.trainer_signals import attach_to_signals, end_worker_on_sigterm
from fabric_pg._control.process_exit import is_failure
from fabric_pg._network.routes import warn_if_unknown
from fabric_pg._network.steering import steering_gloo
from fabric_pg._transports.nccl_watchdog import muzzled_watchdog
from fabric_pg._transports.process_groups import ABORTED


def attach(collective: Attachable, owner: Any, strategy: Any, package: str) -> None:
    is_fabric = package.endswith("fabric")
    hooks: list[tuple[type[Hook], Any, str]] = [
        (_Open, strategy, "setup_environment"),
        (BarrierGuard, strategy, "barrier"),
        (BroadcastGuard, strategy, "broadcast"),
        (GatherGuard, strategy, "all_gather"),
        (ReduceGuard, strategy, "all_reduce" if is_fabric else "reduce"),
        (SetUpGuard, strategy, "setup_module" if is_fabric else "_setup_model"),
        # A Trainer's strategy also runs the user's hooks before and after the pass.
        (HarmlessGuard, strategy if is_fabric else strategy.precision_plugin, "backward"),
        (StepGuard, strategy, "optimizer_step"),
        (SaveGuard, strategy, "save_checkpoint"),
    ]
    if is_fabric:
        hooks += [(_Launched, owner, "_wrap_with_setup"), (RankZeroFirst, owner, "rank_zero_first")]
        hooks += [(Print, owner, "print")]
    else:
        hooks += [(_Run, owner, "_run"), (_OnException, strategy, "on_exception")]
        hooks += [(DecisionGuard, strategy, "reduce_boolean_decision"), (RemovalGuard, strategy, "remove_checkpoint")]
        hooks += [(EvaluationSetUp, strategy, "setup")]
    if not _is_alone(strategy):
        require_ddp(collective, strategy)
    missing = [f"{type(target).__name__}.{name}" for _, target, name in hooks if not hasattr(target, name)]
    if is_fabric and not hasattr(sys.modules[f"{package}.fabric"], "_do_nothing"):
        missing.append("fabric._do_nothing")
    if missing:
        raise unsupported(package, missing)
    for hook, target, name in hooks:
        setattr(target, name, hook(collective, owner, target, name))
    collective._attach(strategy.root_device if _is_alone(strategy) else None)
    renumber(collective, strategy)
    owner.collective = collective


def unsupported(package: str, missing: list[str]) -> RuntimeError:
    root = package.partition(".")[0]
    version = getattr(sys.modules.get(root), "__version__", "")
    return RuntimeError(
        f"fabric_pg cannot attach to {root} {version}, which has no {', '.join(f'`{it}`' for it in missing)}. "
        "Upgrade fabric-pg, or install a Lightning that it supports, such as 2.6."
    )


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
                "The default process group of this process was aborted when an earlier job failed. Call `recover()` "
                "on its collective and use that, start new processes, or call "
                "`torch.distributed.destroy_process_group()` on every rank and set a new MASTER_PORT. "
                f"The failure: {ABORTED[default_group]}"
            )
        strategy, collective = self._target, self._collective
        if not _is_alone(strategy) and default_group is None:
            warn_if_unknown(strategy.cluster_environment.main_address)
        supervise(strategy.launcher, collective, collective._settings.teardown_timeout)
        try:
            with (
                muzzled_watchdog() if strategy.root_device.type == "cuda" else contextlib.nullcontext(),
                steering_gloo(functools.partial(collective._open_early, strategy.root_device)),
            ):
                self._original()
        except BaseException as error:
            report(collective, error, close=True)
            raise
        collective._open_attached(strategy.root_device, _is_alone(strategy))
        if not _is_alone(strategy):
            collective._strategies.add(strategy)
            shard_samplers(collective, strategy)


class _Launched(Hook):
    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._original(function, *args, **kwargs)
        except BaseException as error:
            report(self._collective, error, close=True, is_done=True)
            raise
        # After a bare `launch()` the job goes on until the process ends.
        if getattr(function, "__name__", None) != "_do_nothing":
            report(self._collective, None, close=True, is_done=True)
        return result


class _Run(Hook):
    """After success the groups stay open, for `test` or another `fit`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer, collective = self._owner, self._collective
        attach_to_signals(collective, trainer)
        trainer._data_connector.prepare_data = PrepareData(collective, trainer, trainer._data_connector, "prepare_data")
        try:
            return self._original(*args, **kwargs)
        except BaseException as error:
            end_worker_on_sigterm(collective, trainer, error)
            # The Tuner ends its trial runs with an exception.
            if is_failure(error) and type(error).__name__ != "_TunerExitException":
                # A Trainer ignores a second Ctrl+C during its hooks, and only an open job can change that.
                report(collective, error, close=not isinstance(error, KeyboardInterrupt))
            raise


class _OnException(Hook):
    """Sees the exceptions that a Trainer raises before `_run`, such as for a missing checkpoint."""

    def __call__(self, exception: BaseException) -> None:
        self._original(exception)
        if is_failure(exception) and (session := self._collective._session) is not None:
            session.close(exception)
