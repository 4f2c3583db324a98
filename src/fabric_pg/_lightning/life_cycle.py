"""What we put on one Fabric or Trainer and its strategy, to see the job begin and end."""

import contextlib
import copy
import functools
import sys
from typing import Any

import torch.distributed as dist

from fabric_pg._compat import intercepting_rendezvous
from fabric_pg._control.process_exit import is_failure
from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._lightning import sweeps
from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.children import supervise
from fabric_pg._lightning.data_parallel import EvaluationSetUp, require_ddp, shard_samplers
from fabric_pg._lightning.ddp import SetUpGuard
from fabric_pg._lightning.guards import BarrierGuard, BroadcastGuard, DecisionGuard, HarmlessGuard
from fabric_pg._lightning.hook import Hook, package_of, put_hooks
from fabric_pg._lightning.long_waits import PrepareData, RankZeroFirst
from fabric_pg._lightning.named_groups import GatherGuard, ReduceGuard
from fabric_pg._lightning.renumbering import Print, renumber
from fabric_pg._lightning.reporting import report
from fabric_pg._lightning.results import RemovalGuard, SaveGuard, StepGuard
from fabric_pg._lightning.trainer_signals import end_worker_on_sigterm, stopping_on_sigterm
from fabric_pg._network.routes import warn_if_unknown
from fabric_pg._network.steering import steering_gloo
from fabric_pg._transports.nccl_watchdog import muzzled_watchdog


def attach(collective: Attachable, owner: Any, strategy: Any) -> None:
    package = package_of(owner)
    hooks = _hooks_on_strategy(owner, strategy)
    if _is_fabric(owner):
        hooks += [(_Launched, owner, "_wrap_with_setup"), (RankZeroFirst, owner, "rank_zero_first")]
        hooks += [(Print, owner, "print")]
    else:
        hooks += [(_Run, owner, "_run")]
    if not _is_alone(strategy):
        require_ddp(collective, strategy)
    missing = [f"{type(target).__name__}.{name}" for _, target, name in hooks if not hasattr(target, name)]
    if _is_fabric(owner) and not hasattr(sys.modules[f"{package}.fabric"], "_do_nothing"):
        missing.append("fabric._do_nothing")
    if missing:
        raise unsupported(package, missing)
    if _is_open_on_more_ranks(collective, strategy):
        collective = copy.deepcopy(collective)
    put_hooks(collective, owner, hooks)
    collective._attach(strategy.root_device if _is_alone(strategy) else None)
    renumber(collective, strategy)
    owner.collective = collective


def _hooks_on_strategy(owner: Any, strategy: Any) -> list[tuple[type[Hook], Any, str]]:
    is_fabric = _is_fabric(owner)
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
    if not is_fabric:
        hooks += [(_OnException, strategy, "on_exception"), (EvaluationSetUp, strategy, "setup")]
        hooks += [(DecisionGuard, strategy, "reduce_boolean_decision"), (RemovalGuard, strategy, "remove_checkpoint")]
    return hooks


def _is_fabric(owner: Any) -> bool:
    return package_of(owner).endswith("fabric")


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


def _is_in_sequence(strategy: Any) -> bool:
    """Whether all ranks of the last run are due in this one."""
    return not (_is_alone(strategy) or sweeps.is_on_fewer_ranks(strategy.world_size))


def _is_open_on_more_ranks(collective: Attachable, strategy: Any) -> bool:
    """As for a test on rank 0 after a fit on all. The other ranks go on using it, so such a run gets a copy."""
    job = collective._job()
    return (
        job is not None and collective._is_open() and job.size > strategy.world_size and not _is_in_sequence(strategy)
    )


class Attachment(Hook):
    """What a saved or copied Fabric or Trainer keeps of its collective. The name is public for the sake of pickles.

    It stands in for the method with which a run begins, and attaches the collective again.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attach(self._collective, self._owner, self._owner.strategy)
        return getattr(self._owner, self._name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            "version": FORMAT_VERSION,
            "collective": self._collective,
            "owner": self._owner,
            "strategy": self._owner.strategy,
            "method": self._name,
            "previous": self._previous,
        }
        return object.__new__, (Attachment,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        self._collective, self._name, self._previous = state["collective"], state["method"], state["previous"]
        self._owner = self._target = state["owner"]
        # A copy's `all_reduce` and `all_gather` take group names before any run. The strategy may still be loading.
        if state["strategy"] is not None and vars(state["strategy"]):
            put_hooks(self._collective, self._owner, _hooks_on_strategy(self._owner, state["strategy"]))


class _Open(Hook):
    def __call__(self) -> None:
        strategy, collective = self._target, self._collective
        is_in_sequence = _is_in_sequence(strategy)
        former_stores = sweeps.prepare_for_run(collective, strategy.world_size) if is_in_sequence else []
        if not _is_alone(strategy):
            sweeps.require_live_default_group()
            if not dist.is_initialized():
                warn_if_unknown(strategy.cluster_environment.main_address)
            supervise(strategy.launcher, collective._settings.teardown_timeout)
        try:
            with (
                muzzled_watchdog() if strategy.root_device.type == "cuda" else contextlib.nullcontext(),
                intercepting_rendezvous(functools.partial(collective._meet_early, strategy.root_device)),
                steering_gloo(functools.partial(collective._open_early, strategy.root_device)),
            ):
                self._original()
            has_group = not _is_alone(strategy) and dist.is_initialized()
            if not (has_group or _is_alone(strategy) or strategy.world_size == 1):
                raise RuntimeError(
                    f"The collective in `plugins` needs torch's default process group, and {type(strategy).__name__} "
                    f"has set up {strategy.world_size} ranks without one. Use a strategy such as 'ddp' or 'fsdp', or "
                    "call `torch.distributed.init_process_group` first."
                )
        except BaseException as error:
            report(collective, error, close=True)
            raise
        former_stores.clear()
        collective._open_attached(strategy.root_device, alone=not has_group)
        if has_group and is_in_sequence:
            sweeps.note_run(collective)
        if has_group:
            collective._strategies.add(strategy)
            shard_samplers(collective, strategy)


class _Start(Attachment):
    """The method with which a run begins."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        collective, strategy = self._collective, self._owner.strategy
        if _is_open_on_more_ranks(collective, strategy):
            return super().__call__(*args, **kwargs)
        if _is_in_sequence(strategy):
            sweeps.count_run()
        try:
            return self._run(*args, **kwargs)
        except BaseException as error:
            # Noted last, since the job's cause may have taken the place of torch's error.
            collective._seen_error = id(error)
            raise

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _Launched(_Start):
    def _run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        collective = self._collective
        try:
            result = self._original(function, *args, **kwargs)
        except BaseException as error:
            collective._has_unwound = True
            if not sweeps.leaves_ranks_in_step(collective, self._owner.strategy, error):
                report(collective, error, close=True, is_done=True)
            raise
        # After a bare `launch()` the job goes on until the process ends.
        if getattr(function, "__name__", None) != "_do_nothing":
            sweeps.finish_run(collective)
            report(collective, None, close=True, is_done=True)
        return result


class _Run(_Start):
    """The groups stay open for `test` or another `fit`, unless the job fails."""

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        trainer, collective = self._owner, self._collective
        put_hooks(collective, trainer, [(PrepareData, trainer._data_connector, "prepare_data")])
        try:
            with stopping_on_sigterm(collective, trainer):
                result = self._original(*args, **kwargs)
        except BaseException as error:
            end_worker_on_sigterm(collective, trainer, error)
            # The Tuner ends its trial runs with an exception.
            if not is_failure(error) or type(error).__name__ == "_TunerExitException":
                sweeps.finish_run(collective)
            elif not sweeps.leaves_ranks_in_step(collective, trainer.strategy, error):
                # A Trainer ignores a second Ctrl+C during its hooks, and only an open job can change that.
                report(collective, error, close=not isinstance(error, KeyboardInterrupt))
            raise
        sweeps.finish_run(collective)
        return result


class _OnException(Hook):
    """Also sees the exceptions that a Trainer raises before `_run`, such as for a missing checkpoint."""

    def __call__(self, exception: BaseException) -> None:
        strategy, collective = self._target, self._collective
        self._original(exception)
        was_seen, collective._seen_error = collective._seen_error == id(exception), None
        if not is_failure(exception) or _is_open_on_more_ranks(collective, strategy):
            return
        if not (was_seen or _is_alone(strategy)):
            if _is_in_sequence(strategy):
                sweeps.count_run()
            sweeps.leaves_ranks_in_step(collective, strategy, exception)
        if (session := collective._session) is not None and not session.watch.unanimity.is_unwinding:
            session.close(exception)
