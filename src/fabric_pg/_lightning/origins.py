"""Lightning's terms for a foreign call: the function that makes it, and the Trainer's hook, epoch and batch."""

import functools
import weakref
from typing import Any

from fabric_pg._diagnosis import hints
from fabric_pg._lightning.hook import is_fabric, package_of
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._transports.protocol import NOWHERE, Moment

# By the start of 'module:function', within a Lightning package.
_OF_FABRIC = {
    "fabric:save": hints.FABRIC_SAVE,
    "fabric:setup": "fabric.setup",
    **{f"fabric:{name}": f"fabric.{name}" for name in ("all_gather", "all_reduce", "barrier", "broadcast", "load")},
    "fabric:clip_gradients": "fabric.clip_gradients",
}
_OF_TRAINER = {
    "trainer.trainer:save_checkpoint": hints.TRAINER_SAVE,
    "trainer.trainer:log_dir": hints.LOG_DIR,
    "trainer.connectors.logger_connector.result:": hints.LOG,
    "callbacks.progress.": hints.PROGRESS_BAR,
    "callbacks.model_checkpoint:": "ModelCheckpoint",
    "callbacks.early_stopping:": "EarlyStopping",
    "core.module:all_gather": "self.all_gather",
    **{f"strategies.ddp:{name}": f"strategy.{name}" for name in ("barrier", "broadcast")},
    **{f"strategies.parallel:{name}": f"strategy.{name}" for name in ("all_gather", "reduce_boolean_decision")},
    "strategies.ddp:reduce": "strategy.reduce",
}
_OF_OTHERS = {
    "torchmetrics.metric:": hints.COMPUTE,
    **{f"fabric_pg._lightning.shortcuts:{name}": f"strategy.{name}" for name in ("barrier", "broadcast", "all_reduce")},
}
# The strategy's methods that run as part of `training_step`.
_IN_A_STEP = ("backward", "optimizer_step")
_AFTER_THE_EPOCHS = ("on_train_end", "on_fit_end", "teardown")
_AFTER_THE_BATCHES = ("epoch_end", "on_validation_end", "on_test_end", "on_predict_end")


def teach(runtime: Runtime, owner: Any) -> None:
    """For the Fabric or Trainer whose run begins."""
    package, names = package_of(owner), _OF_FABRIC if is_fabric(owner) else _OF_TRAINER
    names = {f"{package}.{path}": name for path, name in names.items()} | _OF_OTHERS
    runtime.name_calls(names, (lambda: NOWHERE) if is_fabric(owner) else functools.partial(_moment, weakref.ref(owner)))


def _moment(reference: "weakref.ref[Any]") -> Moment:
    if (trainer := reference()) is None or trainer.state.status != "running" or trainer.lightning_module is None:
        return NOWHERE
    hook, stage = trainer.lightning_module._current_fx_name or "", trainer.state.stage
    hook = "training_step" if hook in _IN_A_STEP else hook
    if stage is None or hook in _AFTER_THE_EPOCHS:
        return Moment(hook)
    loop = trainer.fit_loop.epoch_loop if stage == "train" else trainer._active_loop
    progress = loop.batch_progress
    # That of `predict` does not tell.
    is_last = getattr(progress, "is_last_batch", False)
    is_past = hook.endswith(_AFTER_THE_BATCHES) or (not hook and is_last and _is_between(progress))
    # Between two batches, it is the next one's turn.
    batch = progress.current.ready - 1 if is_past or hook or not _is_between(progress) else progress.current.ready
    epoch = trainer.current_epoch if trainer.state.fn == "fit" else None
    has_trained = is_past if stage == "train" else trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
    return Moment(hook, stage.value, epoch, batch if batch >= 0 else None, is_past, has_trained)


def _is_between(progress: Any) -> bool:
    return bool(progress.current.completed == progress.current.ready)
