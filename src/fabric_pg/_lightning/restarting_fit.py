"""`max_restarts`: a fit that commits its state as it goes, and recovers by itself.

If all ranks are still in their training loop and the model is a plain DDP one, the loop simply goes on. Otherwise the
fit is set up again, as a spare does it for the first time, and as Lightning does it when it resumes from a file.
"""

import contextlib
import gc
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._errors import CollectiveError
from fabric_pg._lightning import reporters
from fabric_pg._lightning.blueprint import Blueprint
from fabric_pg._lightning.cadence import Cadence
from fabric_pg._lightning.fit_start import FitHistory, Start
from fabric_pg._lightning.hook import Hook, Plugin, Replacements, hooks_installed, internal
from fabric_pg._lightning.rewind import Rewind
from fabric_pg._lightning.trainer_data import TrainingData
from fabric_pg._lightning.trainer_state import TrainerState
from fabric_pg._patches.table import Patch
from fabric_pg._process.logs import log
from fabric_pg._runtime import committing, runs
from fabric_pg._runtime.retry import Retry
from fabric_pg._state.batches import WEIGHT
from fabric_pg._state.commits import Commits
from fabric_pg._state.layouts import is_dtensor

# A state that cannot be copied now will most often stay so.
_STEPS_AFTER_A_REFUSAL = 100


class _SetUpAgain(BaseException):
    """Leaves Lightning's `_run` after a recovery."""


class RestartingFit:
    """One call of `trainer.fit`. The methods that take a hook replace Lightning's."""

    def __init__(self, plugin: Plugin, trainer: Any) -> None:
        self._plugin = plugin
        self._runtime = runtime = plugin._runtime
        self._trainer = trainer
        self._retry = Retry(runtime, runtime.settings.max_restarts)
        self._commits = Commits()
        self._state = TrainerState(trainer)
        self._data = TrainingData(runtime, trainer)
        self._history = FitHistory(runtime, trainer, self._data)
        self._cadence = Cadence(runtime.settings.commit_every)
        self._blueprint: Blueprint | None = None
        self._rewind: Rewind | None = None
        # The one run of the loop that is the training itself. Any other is a tuner's trial.
        self._awaits_loop = self._is_in_trial = False
        self._first_error: Exception | None = None
        # Until training has ended, or an error is on its way out.
        self._may_retry = True
        self._has_trained = False
        # These two hold from a recovery until the first batch after it.
        self._start = Start()
        self._is_in_place = False

    def run(self, run: Callable[[], Any]) -> Any:
        replacements: Replacements = {
            Patch.ATTEMPT: self._begin_attempt,
            Patch.RESTORE_MODULES: self._restore_modules,
            Patch.RUN_STAGE: self._train,
            Patch.SANITY_CHECK: lambda hook: None if self._start.restoration else hook.original(),
            Patch.FIT_LOOP: self._run_loop,
            Patch.TRAIN_START: lambda hook: None if self._is_in_place else hook.original(),
            Patch.EPOCH_START: self._start_epoch,
            Patch.FIRST_BATCH: self._before_first_batch,
            Patch.BATCH_END: self._after_batch,
            Patch.PROCESS_LOADER: self._data.process_loader,
            Patch.BARRIER: self._barrier,
        }
        # Their absence must not pass for a state that cannot be copied.
        Patch.MODULE_STATE.target(self._trainer)
        Patch.OPTIMIZER_STATE.target(self._trainer.strategy)
        with hooks_installed(replacements, self._plugin, self._trainer), self._retry.attempts():
            try:
                while True:
                    with contextlib.suppress(_SetUpAgain):
                        try:
                            return run()
                        except Exception as error:
                            self._recover_or_raise(error, can_stay_in_place=False)
                    self._undo_set_up()
            finally:
                WEIGHT.set(1.0)
                self._commits.settle()

    # Recovering.

    def _train(self, hook: Hook) -> None:
        can_stay_in_place = self._can_stay_in_place()
        if self._blueprint is not None:
            self._blueprint.note_set_up()
        while True:
            try:
                self._resume_in_place() if self._is_in_place else self._history.share_versions()
                self._awaits_loop = True
                hook.original()
                self._commits.settle()
                self._runtime.fence.wait()
                self._retry.wait_for_all("the end of the fit")
                self._may_retry = False
                return
            except Exception as error:
                # Before its first batch, a rank may not have been through the hooks that start training.
                self._recover_or_raise(error, can_stay_in_place and self._has_trained)
            if not self._is_in_place:
                raise _SetUpAgain

    def _recover_or_raise(self, error: Exception, can_stay_in_place: bool) -> None:
        # A tuner that is interrupted leaves its own settings in the Trainer.
        if not self._may_retry or self._is_in_trial:
            raise error
        self._may_retry = False
        self._runtime.fence.wait_before_failing()
        # The next generation installs its own, and Lightning's then go ahead of those.
        self._trainer._signal_connector.teardown()
        WEIGHT.set(1.0)
        has_recovered = self._retry.recover_from(error, can_stay_in_place)
        shown = self._retry.cause or error
        if not has_recovered:
            # The last one stays in the traceback, as its context.
            raise self._first_error if self._retry.is_exhausted and self._first_error else shown
        if not self._retry.was_planned:
            self._first_error = self._first_error or shown
        if not isinstance(shown, CollectiveError):
            log.warning("Rank %d has raised this, and the fit restarts:", self._runtime.rank, exc_info=error)
        # Its frames hold the last step's activations, and the old wrappers.
        traceback.clear_frames(error.__traceback__)
        self._may_retry, self._start, self._is_in_place = True, Start(), self._runtime.restarts.are_in_place
        self._retry.log_restart()

    def _can_stay_in_place(self) -> bool:
        trainer, strategy = self._trainer, self._trainer.strategy
        is_alone = strategy.model is trainer.lightning_module and self._runtime.full_size == 1
        is_ddp = isinstance(strategy.model, DistributedDataParallel) and strategy._ddp_comm_state is None
        has_groups = any(hasattr(optimizer, "process_group") for optimizer in trainer.optimizers)
        return (is_alone or is_ddp) and not (has_groups or any(map(is_dtensor, trainer.lightning_module.parameters())))

    def _resume_in_place(self) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        self._leave_attempt(with_training_bar=False)
        strategy.setup_environment()
        restoration = committing.find(self._runtime, self._commits) if self._runtime.can_commit else None
        if restoration is None:
            raise _SetUpAgain
        self._start = Start(restoration)
        restoration.load(self._state.progress() | self._state.modes(), with_generators=False)
        if hasattr(strategy, "configure_ddp"):
            strategy.configure_ddp()
        trainer._signal_connector.register_signal_handlers()

    def _undo_set_up(self) -> None:
        strategy = self._trainer.strategy
        self._is_in_place = self._has_trained = self._awaits_loop = False
        self._leave_attempt(with_training_bar=True)
        for optimizer in strategy.optimizers:
            optimizer.state.clear()
        strategy.optimizers, strategy.lr_scheduler_configs = [], []
        if self._rewind is not None:
            self._rewind()
        # It is this fit's own.
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
        if self._blueprint is not None:
            self._blueprint.rebuild()
            gc.collect()
        # NCCL takes its memory from outside torch's cache.
        torch.cuda.empty_cache()

    def _leave_attempt(self, with_training_bar: bool) -> None:
        trainer = self._trainer
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            trainer.strategy.model._remove_autograd_hooks()
        trainer.strategy.connect(trainer.lightning_module)
        self._history.note_files()
        self._state.forget_step()
        self._data.restart()
        self._cadence = Cadence(self._runtime.settings.commit_every)
        reporters.close_progress_bars(trainer, with_training_bar)
        runs.restart_run(self._runtime)

    # Setting up.

    def _begin_attempt(self, hook: Hook) -> None:
        """The job is open, and none of the program's hooks has run."""
        trainer = self._trainer
        self._rewind = self._rewind or Rewind(trainer)
        self._start = self._history.choose_start(self._commits, self._blueprint is None or self._blueprint.has_values)
        if self._start.restoration is not None:
            self._start.restoration.load(self._state.progress(), with_generators=False)
        is_fsdp = isinstance(trainer.strategy, internal(trainer, "strategies.FSDPStrategy"))
        is_overridden = internal(trainer, "utilities.model_helpers.is_overridden")
        if self._blueprint is None and (is_fsdp or is_overridden("configure_model", trainer.lightning_module)):
            self._blueprint = Blueprint(trainer.lightning_module)
        hook.original()

    def _restore_modules(self, hook: Hook, path: Any = None, *args: Any, **kwargs: Any) -> None:
        restoration, file, is_model_spoilt = self._start
        if restoration is not None:
            restoration.load(self._state.model(), with_generators=False)
        elif is_model_spoilt and not path:
            self._may_retry = False
            message = "The fit cannot go on: it has no whole commit, and has written no checkpoint."
            self._runtime.warn_once(message)
            raise self._first_error or RuntimeError(message)
        else:
            hook.original(file or path, *args, **kwargs)

    # Training.

    def _run_loop(self, hook: Hook) -> None:
        self._is_in_trial, self._awaits_loop = not self._awaits_loop, False
        hook.original()
        self._is_in_trial = False

    def _start_epoch(self, hook: Hook) -> None:
        if not self._is_in_place:
            hook.original()
            return
        set_epoch = internal(self._trainer, "utilities.data._set_sampler_epoch", in_fabric=True)
        for loader in hook.target._combined_loader.flattened:
            set_epoch(loader, hook.target.epoch_progress.current.processed)

    def _before_first_batch(self, hook: Hook, *args: Any) -> None:
        hook.original(*args)
        if self._is_in_trial:
            return
        self._has_trained = True
        self._data.begin_epoch()
        if self._start.restoration is not None:
            # Once more, since the hooks that start a fit and an epoch may have changed anything.
            self._state.drop_later_groups()
            self._start.restoration.load(self._state.whole(self._is_in_place) | {("data",): self._data})
        elif not hook.target.restarting:
            self._commit_if_due()
        # After a file, Lightning may have an epoch's end to make up for, of which a commit would know nothing.
        elif self._data.has_restarted:
            self._data.skip_to_checkpoint()
        self._start, self._is_in_place = Start(), False
        self._cadence.note_step(self._trainer.global_step)
        self._data.weigh_next_batch()

    def _after_batch(self, hook: Hook, *args: Any) -> None:
        self._data.end_batch()
        hook.original(*args)
        trainer = self._trainer
        is_last = hook.target._is_training_done or (trainer.should_stop and trainer.fit_loop._can_stop_early)
        if is_last or self._is_in_trial:
            return
        # In between, gradients are accumulating.
        if self._cadence.note_step(trainer.global_step):
            self._commit_if_due()
        self._data.weigh_next_batch()

    def _barrier(self, hook: Hook, *args: Any, **kwargs: Any) -> None:
        hook.original(*args, **kwargs)
        if args == ("Trainer.save_checkpoint",):
            self._cadence.note_save()

    def _commit_if_due(self) -> None:
        trainer, runtime, cadence = self._trainer, self._runtime, self._cadence
        if not cadence.is_due(trainer.global_step, self._state.saved_steps()):
            return
        if not runtime.can_commit:
            runtime.warn_once("A job on NCCL alone makes no commits, so it restarts from its newest checkpoint.")
            return
        wish = cadence.wish(trainer.global_step, self._commits.measure_cost())
        reporters.flush_loggers(trainer)
        parts = self._state.whole() | {("data",): self._data}
        try:
            interval = committing.commit(runtime, self._commits, parts, self._data.survives_resizing, wish)
        except (TypeError, ValueError) as refusal:
            if runtime.failure is not None:
                raise
            runtime.warn_once(f"The fit has failed to commit, and would restart from an earlier state. {refusal}")
            interval = _STEPS_AFTER_A_REFUSAL
        else:
            if self._blueprint is not None and self._blueprint.has_values:
                self._blueprint.forget_values()
        cadence.note_commit(trainer.global_step, self._state.saved_steps(), interval)
