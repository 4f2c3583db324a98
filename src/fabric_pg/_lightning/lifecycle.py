"""The hooks that see a run begin and end, and that open and close the job."""

import functools
import weakref
from typing import Any

import torch.distributed as dist

from fabric_pg._elastic.spare import Dismissed
from fabric_pg._lightning import exception_saves, progress
from fabric_pg._lightning.checkpoints import guard_torch_save
from fabric_pg._lightning.children import supervise_children
from fabric_pg._lightning.data_parallel import shard_samplers
from fabric_pg._lightning.fabric_loaders import follow_loaders
from fabric_pg._lightning.hook import PACKAGES, Hook, install_hooks, internal, is_fabric, is_worker, package_of
from fabric_pg._lightning.loaders import follow_samplers
from fabric_pg._lightning.logged_values import compare_logged_keys
from fabric_pg._lightning.long_waits import prepare_data
from fabric_pg._lightning.origins import teach
from fabric_pg._lightning.renumbering import declare_rows, renumber, renumber_within_run
from fabric_pg._lightning.restarting_fit import RestartingFit
from fabric_pg._lightning.sigterm import end_worker_on_sigterm, stopping_on_sigterm
from fabric_pg._lightning.state import note_precision
from fabric_pg._metrics.naming import compare_metrics
from fabric_pg._network.routes import warn_if_unknown
from fabric_pg._patches.table import Patch
from fabric_pg._process.exit import is_failure
from fabric_pg._runtime import committing, runs
from fabric_pg._runtime.launch import opening_with_default_group
from fabric_pg._runtime.runtime import Runtime

# The id of the exception that has left a Trainer's run, and is on its way to the `on_exception` hooks.
_seen_errors: "weakref.WeakKeyDictionary[Runtime, int]" = weakref.WeakKeyDictionary()


def is_alone(strategy: Any) -> bool:
    """Whether the strategy makes no process group: it has one device, or is `DataParallel`."""
    return getattr(strategy, "cluster_environment", None) is None


def is_open_on_more_ranks(runtime: Runtime, strategy: Any) -> bool:
    """As for a test on rank 0 after a fit on all. The other ranks still use it, so such a run gets a copy."""
    return runtime.is_open and runtime.size > strategy.world_size and not _is_in_sequence(strategy)


def setup_environment(hook: Hook) -> None:
    strategy, runtime = hook.target, hook.runtime
    is_in_sequence = _is_in_sequence(strategy)
    former_stores = runs.prepare_for_run(runtime, strategy.world_size) if is_in_sequence else []
    if not is_alone(strategy):
        runs.require_live_default_group()
        if not dist.is_initialized():
            warn_if_unknown(strategy.cluster_environment.main_address)
        supervise_children(hook.owner, strategy.launcher, runtime.settings.teardown_timeout)
        declare_rows(runtime, strategy)
    with opening_with_default_group(runtime, strategy.root_device, functools.partial(_take_seat, hook)):
        hook.original()
        has_group = not is_alone(strategy) and dist.is_initialized()
        if not (has_group or is_alone(strategy) or strategy.world_size == 1):
            raise RuntimeError(
                f"The collective in `plugins` needs torch's default process group, and {type(strategy).__name__} "
                f"has set up {strategy.world_size} ranks without one. Use a strategy such as 'ddp' or 'fsdp', or "
                "call `torch.distributed.init_process_group` first."
            )
    former_stores.clear()
    runtime.open_on(strategy.root_device, is_alone=not has_group)
    if has_group and is_in_sequence:
        runs.note_run(runtime)
    if has_group:
        runtime.subscribe(strategy, after_recovery=renumber_within_run if is_fabric(hook.owner) else renumber)
        shard_samplers(runtime, strategy)
        _describe_calls(runtime, hook.owner)
    follow_samplers(PACKAGES[package_of(hook.owner)])
    if is_fabric(hook.owner):
        follow_loaders(package_of(hook.owner))
        note_precision(runtime, strategy)
    _warn_of_idle_settings(hook)
    if runtime.size > 1:
        progress.begin_run(hook.plugin, hook.owner)
        _guard_results(hook, is_on_gpus=strategy.root_device.type == "cuda" and is_in_sequence)


def launch(hook: Hook, function: Any, *args: Any, **kwargs: Any) -> Any:
    """A Fabric's run. The job ends with the launched function."""
    runtime = hook.runtime
    _count_run(hook.owner.strategy)
    try:
        result = hook.original(function, *args, **kwargs)
        _end_run(runtime)
    except BaseException as error:
        _note_exception(runtime)
        runs.note_launch_raised(runtime)
        if not runs.leaves_ranks_in_step(runtime, error, is_worker(hook.owner)):
            runtime.report(error, close=True, is_done=True)
        raise
    # After a bare `launch()` the job continues until the process ends.
    if function is not internal(hook.owner, "fabric._do_nothing"):
        runs.finish_run(runtime)
        runtime.report(None, close=True, is_done=True)
    return result


def run(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    """A Trainer's run. The groups stay open for `test` or another `fit`, unless the job fails."""
    _seen_errors.pop(hook.runtime, None)
    _count_run(hook.owner.strategy)
    try:
        result = _run_trainer(hook, args, kwargs)
    except BaseException as error:
        # Noted last, since the job's failure may have taken the place of torch's error.
        _seen_errors[hook.runtime] = id(error)
        exception_saves.end_run(hook.runtime, runs_hooks=not is_worker(hook.owner))
        raise
    exception_saves.end_run(hook.runtime, runs_hooks=False)
    return result


def on_exception(hook: Hook, exception: BaseException) -> None:
    """Also sees the exceptions that a Trainer raises before `_run`, such as for a missing checkpoint."""
    strategy, runtime = hook.target, hook.runtime
    runtime.end_rescue()
    hook.original(exception)
    was_seen = _seen_errors.pop(hook.runtime, None) == id(exception)
    if not is_failure(exception) or is_open_on_more_ranks(runtime, strategy):
        return
    if not (was_seen or is_alone(strategy)):
        _count_run(strategy)
        runs.leaves_ranks_in_step(runtime, exception, is_worker(hook.owner))
    if not runtime.is_unwinding:
        runtime.close(exception)


def _take_seat(hook: Hook) -> None:
    renumber(hook.runtime, hook.target)
    if hook.runtime.has_joined_late:
        runs.note_joined(is_before_run=not is_fabric(hook.owner))


def _run_trainer(hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trainer, runtime = hook.owner, hook.runtime
    # The Trainer makes its data connector after the one that has attached us.
    install_hooks({Patch.PREPARE_DATA: prepare_data}, hook.plugin, trainer, trainer.strategy)
    try:
        with stopping_on_sigterm(hook.plugin, trainer):
            run = functools.partial(hook.original, *args, **kwargs)
            result = RestartingFit(hook.plugin, trainer).run(run) if _restarts(runtime, trainer) else run()
        _end_run(runtime)
    except BaseException as error:
        if isinstance(error, Dismissed):
            # It has no state that a callback should save, and no run that has failed.
            trainer.callbacks, trainer.loggers, trainer.datamodule = [], [], None
            raise
        runtime.fence.wait_before_failing()
        _note_exception(runtime)
        end_worker_on_sigterm(runtime, trainer, error)
        # The Tuner ends its trial runs with an exception.
        if not is_failure(error) or isinstance(error, internal(trainer, "utilities.exceptions._TunerExitException")):
            runs.finish_run(runtime)
        elif not runs.leaves_ranks_in_step(runtime, error, is_worker(trainer)):
            # A Trainer ignores a second Ctrl+C during its hooks, and only an open job can change that.
            runtime.report(error, close=not isinstance(error, KeyboardInterrupt))
        raise
    runs.finish_run(runtime)
    return result


def _restarts(runtime: Runtime, trainer: Any) -> bool:
    """The Tuner's trial runs end by an exception."""
    tuners = tuple(internal(trainer, f"callbacks.{name}") for name in ("LearningRateFinder", "BatchSizeFinder"))
    is_tuning = any(isinstance(one, tuners) and vars(one).get("_early_exit") for one in trainer.callbacks)
    return runtime.settings.max_restarts > 0 and trainer.state.fn == "fit" and not is_tuning


def _warn_of_idle_settings(hook: Hook) -> None:
    runtime, owner = hook.runtime, hook.owner
    if is_worker(owner):
        runtime.note_launcher_ends_all("`ddp_spawn` or `ddp_fork`")
    if is_fabric(owner) and runtime.settings.max_restarts:
        runtime.warn_once(
            "`max_restarts` is for a Trainer. With Fabric, launch `restartable(train, max_restarts=...)`."
        )
    if runtime.settings.commit_every != "auto" and not runtime.settings.max_restarts:
        runtime.warn_once("`commit_every` has no effect without `max_restarts`.")
    if runtime.settings.spares and runtime.reception.takes_newcomers:
        committing.warn_if_launcher_ends_all(runtime)
        if not (is_fabric(owner) or runtime.restarts.are_automatic):
            runtime.warn_once(
                "The spares wait in the first run of the program and end with it, and this one does not restart. "
                "They are of use if that run is a `fit` with `max_restarts`, or inside `restartable`."
            )


def _end_run(runtime: Runtime) -> None:
    runtime.fence.wait_unless_told()
    if insight := runtime.insight:
        insight.end_run()


def _note_exception(runtime: Runtime) -> None:
    if insight := runtime.insight:
        insight.note_exception()


def _guard_results(hook: Hook, is_on_gpus: bool) -> None:
    if is_fabric(hook.owner):
        hook.runtime.fence.guard_steps(False)
    else:
        exception_saves.begin_run(hook.plugin, hook.owner)
    if is_on_gpus:
        guard_torch_save()


def _describe_calls(runtime: Runtime, owner: Any) -> None:
    if runtime.size > 1:
        teach(runtime, owner)
        compare_metrics(None if is_fabric(owner) else owner.lightning_module)
        if not is_fabric(owner):
            compare_logged_keys(owner)


def _is_in_sequence(strategy: Any) -> bool:
    """Whether all ranks of the last run are due in this one."""
    return not (is_alone(strategy) or runs.is_on_fewer_ranks(strategy.world_size))


def _count_run(strategy: Any) -> None:
    if _is_in_sequence(strategy):
        runs.count_run()
