"""The state of a Trainer between two batches, as the parts of a commit."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed import ProcessGroup

from fabric_pg._lightning.hook import internal
from fabric_pg._lightning.state import load_scaler, parts_of_module
from fabric_pg._patches.table import Patch
from fabric_pg._state.modules import ModulePart, OptimizerPart
from fabric_pg._state.parts import Part, Stateful
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture, Path

Parts = dict[Path, Part]

_METRIC_TABLES = ("_callback_metrics", "_progress_bar_metrics", "_logged_metrics", "_first_loop_iter")
_RESULT_STATES = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


class TrainerState:
    """It is loaded in stages, since a fit sets up one thing after the other."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._group_counts: list[int] = []

    def progress(self) -> Parts:
        return {("progress",): Stateful(self._get_progress, self._set_progress, is_essential=False)}

    def modes(self) -> Parts:
        """Which modules are in training mode, and which parameters need gradients."""
        return {("modes",): Stateful(self._get_modes, self._set_modes, is_essential=False)}

    def model(self, is_in_place: bool = False) -> Parts:
        """With what the module, the data module and the callbacks put in a checkpoint."""
        trainer, load = self._trainer, functools.partial(self._load_checkpoint, is_in_place)
        parts = dict(parts_of_module(("model",), trainer.strategy.model)) | self.progress() | self.modes()
        # It may be a rank's own place in its data, for which no other's can stand in.
        if (datamodule := trainer.datamodule) is not None:
            parts["datamodule",] = Stateful(datamodule.state_dict, lambda own: own and datamodule.load_state_dict(own))
        return parts | {("checkpoint",): Stateful(self._dump_checkpoint, load, is_essential=False)}

    def whole(self, is_in_place: bool = False) -> Parts:
        trainer, precision = self._trainer, self._trainer.precision_plugin
        parts = self.model(is_in_place)
        parts["precision",] = Stateful(precision.state_dict, lambda own: own and precision.load_state_dict(own), False)
        parts |= {("optimizers", at): OptimizerPart(one) for at, one in enumerate(trainer.optimizers)}
        for at, config in enumerate(trainer.lr_scheduler_configs):
            parts["schedulers", at] = Stateful(config.scheduler.state_dict, config.scheduler.load_state_dict, False)
        parts["limits",] = Stateful(self._get_limits, self._set_limits, is_essential=False)
        return parts | {("logged",): _LoggedValues(trainer)}

    def drop_later_groups(self) -> None:
        """A callback for fine-tuning may have added parameter groups since the commit."""
        for optimizer, count in zip(self._trainer.optimizers, self._group_counts, strict=False):
            del optimizer.param_groups[count:]

    def forget_step(self) -> None:
        """Drop what an interrupted step or validation has left behind."""
        trainer, module = self._trainer, self._trainer.lightning_module
        trainer.fit_loop.teardown()
        for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
            loop._combined_loader = None
        for loop in (trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
            loop._results.clear()
        self._leave_restart()
        trainer.state.stage = internal(trainer, "trainer.states.RunningStage").TRAINING
        trainer.should_stop = False
        module._param_requires_grad_state, module._metric_attributes, module._current_fx_name = {}, None, None
        module.zero_grad()
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            load_scaler(scaler, scaler.state_dict())
        for callback in trainer.checkpoint_callbacks:
            callback._last_global_step_saved = 0

    def saved_steps(self) -> list[int | None]:
        """The step of each callback's last checkpoint."""
        return [getattr(one, "_last_global_step_saved", None) for one in self._trainer.checkpoint_callbacks]

    def _get_progress(self) -> dict[str, Any]:
        trainer = self._trainer
        loops = trainer.fit_loop.state_dict()
        return {
            "loops": loops | {"state_dict": {}},
            "groups": [len(optimizer.param_groups) for optimizer in trainer.optimizers],
            "saved_steps": self.saved_steps(),
            "should_stop": trainer.should_stop,
            "reloaded_at": trainer.fit_loop._last_train_dl_reload_epoch,
        }

    def _set_progress(self, progress: dict[str, Any]) -> None:
        trainer, self._group_counts = self._trainer, progress["groups"]
        trainer.fit_loop.load_state_dict(progress["loops"])
        self._leave_restart()
        trainer.should_stop = progress["should_stop"]
        trainer.fit_loop._last_train_dl_reload_epoch = progress["reloaded_at"]
        for callback, step in zip(trainer.checkpoint_callbacks, progress["saved_steps"], strict=False):
            callback._last_global_step_saved = step

    def _get_limits(self) -> tuple[int, int | None]:
        """Callbacks change these, and must find the first values when they start."""
        return self._trainer.accumulate_grad_batches, self._trainer.fit_loop.max_epochs

    def _set_limits(self, limits: tuple[int, int | None]) -> None:
        self._trainer.accumulate_grad_batches, self._trainer.fit_loop.max_epochs = limits

    def _leave_restart(self) -> None:
        """Lightning guesses where a checkpoint was taken. A commit is always between two batches."""
        for loop in _loops_in(self._trainer.fit_loop):
            loop._restarting = False
            getattr(loop, "on_iteration_done", lambda: None)()

    def _get_modes(self) -> tuple[dict[str, bool], dict[str, bool]]:
        module = self._trainer.lightning_module
        training = {name: part.training for name, part in module.named_modules()}
        return training, {name: one.requires_grad for name, one in module.named_parameters()}

    def _set_modes(self, modes: tuple[dict[str, bool], dict[str, bool]]) -> None:
        module, (training, requires_grad) = self._trainer.lightning_module, modes
        for name, part in module.named_modules():
            part.training = training.get(name, part.training)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad != requires_grad.get(name, parameter.requires_grad):
                parameter.requires_grad_(requires_grad[name])

    def _dump_checkpoint(self) -> dict[str, Any]:
        """Lightning's, through all its hooks, but without gathering anything, and without what other parts keep."""
        trainer = self._trainer
        with (
            Patch.MODULE_STATE.installed(trainer, ModulePart(trainer.strategy.model).state_dict),
            Patch.OPTIMIZER_STATE.installed(trainer.strategy, lambda one: _unwrapped(one).state_dict()),
        ):
            checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        kept_elsewhere = {*self._live_entries(), "datamodule_hyper_parameters", type(trainer.datamodule).__qualname__}
        return {key: value for key, value in checkpoint.items() if key not in kept_elsewhere}

    def _load_checkpoint(self, is_in_place: bool, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        checkpoint |= {key: make() for key, make in self._live_entries().items()}
        if is_in_place:
            # It would add the time so far to itself.
            checkpoint.get("callbacks", {}).pop("Timer", None)
        with Patch.LOADED_CHECKPOINT.installed(trainer, checkpoint):
            internal(trainer, "trainer.call._call_lightning_module_hook")(trainer, "on_load_checkpoint", checkpoint)
            trainer._checkpoint_connector.restore_callbacks()

    def _live_entries(self) -> dict[str, Callable[[], Any]]:
        """Those of a checkpoint that a hook may read."""
        trainer = self._trainer
        return {
            "loops": lambda: {"fit_loop": self._get_progress()["loops"]},
            "hyper_parameters": lambda: dict(trainer.lightning_module.hparams),
            "optimizer_states": lambda: [_unwrapped(one).state_dict() for one in trainer.optimizers],
            "lr_schedulers": lambda: [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        }


def _unwrapped(optimizer: Any) -> OptimizerPart:
    return OptimizerPart(vars(optimizer).get("_optimizer", optimizer))


def _loops_in(loop: Any) -> Iterator[Any]:
    yield loop
    for value in vars(loop).values():
        if hasattr(type(value), "restarting"):
            yield from _loops_in(value)


class _LoggedValues(Part):
    """What `self.log` has summed up in this epoch. To sync it, all ranks need the same keys in one order."""

    is_essential = False

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results

    def save(self, capture: Capture) -> tuple[Any, Any]:
        results = {}
        for key, result in self._results.items():
            sync, is_attribute = result.meta.sync, result.is_tensor or result.meta.metric_attribute
            if is_attribute and not isinstance(sync.group, ProcessGroup):
                names = _RESULT_STATES if result.is_tensor else _RESULT_STATES[2:]
                states = {name: value for name, value in vars(result).items() if name in names}
                meta = dataclasses.replace(result.meta, _sync=dataclasses.replace(sync, fn=None))
                results[key] = (meta, result.is_tensor, states)
        return None, (results, {name: vars(self._trainer._logger_connector)[name] for name in _METRIC_TABLES})

    def plan(self, saved: Saved) -> Callable[[], None]:
        trainer, tree = self._trainer, saved.rest()
        kind = internal(trainer, "trainer.connectors.logger_connector.result._ResultMetric")

        def load() -> None:
            results, tables = tree()
            self._results.clear()
            for key, (meta, is_tensor, states) in results.items():
                sync = dataclasses.replace(meta.sync, fn=trainer.strategy.reduce)
                self._results[key] = result = kind(dataclasses.replace(meta, _sync=sync), is_tensor)
                if not is_tensor:
                    states["value"] = trainer.lightning_module.get_submodule(meta.metric_attribute)
                elif not saved.sources.is_own:
                    # They are another rank's samples.
                    device = states["value"].device
                    states |= {name: default.to(device).clone() for name, default in result._defaults.items()}
                vars(result).update(states)
            vars(trainer._logger_connector).update(tables)

        return load
