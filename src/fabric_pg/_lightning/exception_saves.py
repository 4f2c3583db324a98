"""The hooks that keep a Trainer's model fit to be saved after a failure, for a run whose callbacks may save it then."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fabric_pg._c10d.fsdp import leave_pass
from fabric_pg._comm.fence import Phase
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._lightning.checkpoints import is_refused_quietly
from fabric_pg._lightning.hook import PACKAGES, Hook, Plugin, Replacements, install_hooks, internal
from fabric_pg._patches.table import Patch
from fabric_pg._process.logs import log_once
from fabric_pg._runtime.runtime import Runtime

# Of the runs that are under way.
_savers: dict[Runtime, "_Saver"] = {}


def begin_run(plugin: Plugin, trainer: Any) -> None:
    """Once a job of several ranks is open, and the model's own callbacks are there."""
    is_needed = _saves_on_exception(trainer)
    plugin._runtime.fence.guard_steps(is_needed)
    if is_needed:
        _savers[plugin._runtime] = _Saver(plugin, trainer)


def end_run(runtime: Runtime, runs_hooks: bool) -> None:
    """With `runs_hooks`, an exception is on its way to the `on_exception` hooks."""
    if (saver := _savers.pop(runtime, None)) is None:
        return
    try:
        if runs_hooks:
            saver.prepare_for_hooks()
    except Exception as error:
        # As after a device-side assert.
        log_once("prepare the model for the `on_exception` hooks", error)
        runtime.fence.note_model_lost("the model could not be made ready")
    finally:
        saver.drop_buffers()


def _saves_on_exception(trainer: Any) -> bool:
    """What an `on_exception` hook of the user's does, we cannot know."""
    saver = internal(trainer, "callbacks.OnExceptionCheckpoint")
    own = tuple(f"{package}." for package in PACKAGES)
    return any(
        getattr(callback, "save_on_exception", False)
        or isinstance(callback, saver)
        or not str(getattr(callback.on_exception, "__module__", "")).startswith(own)
        for callback in trainer.callbacks
    )


class _Buffer(NamedTuple):
    """A buffer as it was before a step. The step may change it in place, or assign another."""

    module: Module
    name: str
    tensor: Tensor
    values: Tensor


class _Saver:
    """A fence keeps the weights right. A forward pass changes buffers without one, so they get a copy."""

    def __init__(self, plugin: Plugin, trainer: Any) -> None:
        self._runtime = plugin._runtime
        self._trainer = trainer
        # None if this step has no copy.
        self._buffers: list[_Buffer] | None = None
        replacements: Replacements = {
            Patch.TRAINING_STEP: self._training_step,
            Patch.VALIDATION_STEP: self._validation_step,
            Patch.TRAINER_SAVE: _unless_in_doubt,
        }
        Patch.LOOP_ITERATION.target(trainer)
        install_hooks(replacements, plugin, trainer, trainer.strategy)
        for callback in trainer.callbacks:
            if getattr(callback, "save_on_exception", False):
                name = Patch.SAVE_ON_EXCEPTION.attribute
                Patch.SAVE_ON_EXCEPTION.install(callback, Hook(_unless_in_doubt, plugin, trainer, callback, name))

    def drop_buffers(self) -> None:
        self._buffers = None

    def prepare_for_hooks(self) -> None:
        runtime, trainer = self._runtime, self._trainer
        is_sharded = self._is_sharded()
        if is_sharded:
            runtime.abandon_late_ranks()
        if runtime.failure is not None:
            # Otherwise `callback_metrics` would sync the values of the epoch.
            Patch.LOOP_ITERATION.install(trainer, False)
        if runtime.fence.spoilt is Reach.BUFFERS:
            self._restore_buffers()
        if not is_sharded:
            return
        if runtime.failure is None or runtime.begin_rescue(trainer.global_step):
            leave_pass(trainer.strategy.model)
        else:
            runtime.fence.note_model_lost("some rank is gone, or has no shards of the same step that are surely right")

    def _needs_buffers(self) -> bool:
        """Whether this rank's are part of the checkpoint."""
        return bool(self._trainer.is_global_zero) or self._is_sharded()

    def _restore_buffers(self) -> None:
        # In an evaluation they do not change.
        if self._trainer.training and self._needs_buffers():
            if self._buffers is None:
                return
            with torch.no_grad():
                for module, name, tensor, values in self._buffers:
                    setattr(module, name, tensor.copy_(values))
        self._runtime.fence.note_buffers_restored()

    def _is_sharded(self) -> bool:
        """Whether saving takes collectives."""
        trainer = self._trainer
        kinds = tuple(internal(trainer, f"strategies.{name}Strategy") for name in ("FSDP", "ModelParallel"))
        is_zero = any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers)
        return isinstance(trainer.strategy, kinds) or is_zero

    def _training_step(self, hook: Hook, *args: Any, **kwargs: Any) -> Any:
        if not self._runtime.fence.guards_steps:
            return hook.original(*args, **kwargs)
        self._runtime.fence.wait()
        self.drop_buffers()
        if self._runtime.fence.reaches_buffers and self._needs_buffers():
            self._buffers = [
                _Buffer(module, name, tensor, tensor.detach().clone())
                for module in self._trainer.lightning_module.modules()
                for name, tensor in module.named_buffers(recurse=False)
                if name not in module._non_persistent_buffers_set
            ]
        with self._runtime.fence.in_phase(Phase.FORWARD):
            return hook.original(*args, **kwargs)

    def _validation_step(self, hook: Hook, *args: Any, **kwargs: Any) -> Any:
        if not self._runtime.fence.guards_steps:
            return hook.original(*args, **kwargs)
        with self._runtime.fence.in_phase(Phase.FORWARD):
            return hook.original(*args, **kwargs)


def _unless_in_doubt(hook: Hook, *args: Any, **kwargs: Any) -> None:
    """Gathering a sharded model would raise before the strategy's method is reached."""
    if not is_refused_quietly(hook):
        hook.original(*args, **kwargs)
