"""`max_restarts`: a fit that commits its state as it goes, and recovers by itself.

If all ranks are still in their training loop and the model is a plain DDP one, the loop simply goes on. Otherwise the
fit is set up again, as a spare does it for the first time, and as Lightning does it when it resumes from a file.
"""

import contextlib
import gc
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._errors import CollectiveError
from fabric_pg._lightning import reporters
from fabric_pg._lightning.blueprint import Blueprint
from fabric_pg._lightning.cadence import Cadence
from fabric_pg._lightning.hook import Hook, Plugin, Replacements, hooks_installed, internal
from fabric_pg._lightning.trainer_data import TrainingData
from fabric_pg._lightning.trainer_state import TrainerState
from fabric_pg._patches.table import Patch
from fabric_pg._process import clock
from fabric_pg._process.logs import log
from fabric_pg._runtime import committing, runs
from fabric_pg._runtime.retry import Retry
from fabric_pg._state.batches import WEIGHT
from fabric_pg._state.commits import Commits
from fabric_pg._state.layouts import is_dtensor
from fabric_pg._state.restoring import Restoration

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
        self._state = TrainerState(runtime, trainer)
        self._data = TrainingData(runtime, trainer)
        self._cadence = Cadence(runtime.settings.commit_every)
        self._blueprint: Blueprint | None = None
        self._strategy_arguments = dict(getattr(trainer.strategy, "kwargs", {}))
        # Only a spare finds that its job has restarted before it has begun.
        self._is_new_to_job = not runtime.is_open_or_failed
        self._first_step = trainer.global_step
        self._first_error: Exception | None = None
        self._is_over = False
        self._is_in_place = False
        self._has_been_first = False
        self._versions: list[Any] | None = None
        # What the attempt under way starts from, if not from the fit's own arguments.
        self._restoration: Restoration | None = None
        self._file: str | None = None
        # Whether the model is no longer the one with which the fit began.
        self._needs_own_file = False

    def run(self, run: Callable[[], Any]) -> Any:
        replacements: Replacements = {
            Patch.ATTEMPT: self._begin_attempt,
            Patch.RESTORE_MODULES: self._restore_modules,
            Patch.RUN_STAGE: self._train,
            Patch.SANITY_CHECK: lambda hook: None if self._restoration else hook.original(),
            Patch.TRAIN_START: lambda hook: None if self._is_in_place else hook.original(),
            Patch.EPOCH_START: self._start_epoch,
            Patch.FIRST_BATCH: self._before_first_batch,
            Patch.BATCH_END: self._after_batch,
            Patch.PROCESS_LOADER: self._data.process_loader,
        }
        # A restart must not be the first to find one missing.
        for patch in (Patch.MODULE_STATE, Patch.LOADED_CHECKPOINT):
            patch.target(self._trainer)
        with hooks_installed(replacements, self._plugin, self._trainer), self._retry.attempts():
            try:
                while True:
                    with contextlib.suppress(_SetUpAgain):
                        try:
                            return run()
                        except Exception as error:
                            self._recover(error, is_in_place=False)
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
                if self._is_in_place:
                    self._resume_in_place()
                elif self._versions is None:
                    self._versions = committing.share(self._runtime, "fit", reporters.versions_of(self._trainer))[0]
                hook.original()
                self._commits.settle()
                self._runtime.fence.wait()
                self._retry.wait_for_all("the end of the fit")
                self._is_over = True
                return
            except Exception as error:
                self._recover(error, can_stay_in_place)
            if not self._is_in_place:
                raise _SetUpAgain

    def _recover(self, error: Exception, is_in_place: bool) -> None:
        """Raises unless there is to be another attempt."""
        if self._is_over:
            raise error
        self._is_over = True
        self._runtime.fence.wait_before_failing()
        # The next generation installs its own, and Lightning's then go ahead of those.
        self._trainer._signal_connector.teardown()
        WEIGHT.set(1.0)
        is_retried = self._retry.recover_from(error, is_in_place)
        shown = self._retry.cause or error
        if not is_retried:
            # The last one stays in the traceback, as its context.
            raise self._first_error or shown
        if not self._retry.was_planned:
            self._first_error = self._first_error or shown
            if not isinstance(shown, CollectiveError):
                log.warning("Rank %d has raised this, and the fit restarts:", self._runtime.rank, exc_info=error)
        # Its frames hold the last step's activations, and the old wrappers.
        traceback.clear_frames(error.__traceback__)
        self._is_over, self._is_in_place = False, self._runtime.restarts.are_in_place
        self._restoration = self._file = None
        self._retry.log_restart()

    def _can_stay_in_place(self) -> bool:
        trainer, strategy = self._trainer, self._trainer.strategy
        is_alone = strategy.model is trainer.lightning_module and self._runtime.full_size == 1
        is_ddp = isinstance(strategy.model, DistributedDataParallel) and strategy._ddp_comm_state is None
        has_groups = any(hasattr(optimizer, "process_group") for optimizer in trainer.optimizers)
        return (is_alone or is_ddp) and not (has_groups or any(map(is_dtensor, trainer.lightning_module.parameters())))

    def _resume_in_place(self) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        self._leave_attempt(with_training=False)
        strategy.setup_environment()
        self._restoration = committing.find(self._runtime, self._commits) if self._runtime.can_commit else None
        if self._restoration is None:
            self._is_in_place = False
            raise _SetUpAgain
        self._restoration.load(self._state.progress() | self._state.modes(), with_generators=False)
        if hasattr(strategy, "configure_ddp"):
            strategy.configure_ddp()
        trainer._signal_connector.register_signal_handlers()

    def _undo_set_up(self) -> None:
        strategy, self._is_in_place = self._trainer.strategy, False
        self._leave_attempt(with_training=True)
        for optimizer in strategy.optimizers:
            optimizer.state.clear()
        strategy.optimizers = []
        if hasattr(strategy, "kwargs"):
            # FSDP's has made a mesh of a tuple.
            strategy.kwargs = dict(self._strategy_arguments)
        if self._blueprint is not None:
            self._blueprint.rebuild()
            gc.collect()
        # NCCL takes its memory from outside torch's cache.
        torch.cuda.empty_cache()

    def _leave_attempt(self, with_training: bool) -> None:
        trainer = self._trainer
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            trainer.strategy.model._remove_autograd_hooks()
        trainer.strategy.connect(trainer.lightning_module)
        self._state.forget_step()
        self._data.restart()
        self._cadence = Cadence(self._runtime.settings.commit_every)
        reporters.close_progress_bars(trainer, with_training)
        runs.restart_run(self._runtime)

    # Setting up.

    def _begin_attempt(self, hook: Hook) -> None:
        """The job is open, and none of the program's hooks has run."""
        trainer, runtime = self._trainer, self._runtime
        if self._is_new_to_job and runtime.has_joined_late:
            self._data.restart()
        if self._data.has_restarted:
            self._choose_start()
            if trainer.is_global_zero and not self._has_been_first:
                reporters.take_over(trainer)
        self._has_been_first = trainer.is_global_zero
        if self._blueprint is None and self._is_sharded_in_place():
            self._blueprint = Blueprint(trainer.lightning_module)
        hook.original()

    def _choose_start(self) -> None:
        trainer, runtime = self._trainer, self._runtime
        is_spoilt = trainer.global_step != self._first_step or not (
            self._blueprint is None or self._blueprint.has_values
        )
        versions = self._versions or (reporters.versions_of(trainer) if self._has_been_first else None)
        notes = committing.share(runtime, "fit", [versions, reporters.checkpoint_files(trainer), is_spoilt])
        self._versions = next(
            (versions for versions, _, _ in notes if versions and any(one is not None for one in versions)), None
        )
        reporters.adopt_versions(trainer, self._versions or [])
        self._restoration = committing.find(runtime, self._commits) if runtime.can_commit else None
        if self._restoration is not None:
            self._restoration.load(self._state.progress(), with_generators=False)
        elif files := [tuple(file) for _, files, _ in notes for file in files]:
            self._file = max(files)[1]
            runtime.warn_once(f"The fit goes on from its newest checkpoint, {self._file}.")
        else:
            self._needs_own_file = any(is_spoilt for _, _, is_spoilt in notes)

    def _restore_modules(self, hook: Hook, path: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._restoration is not None:
            self._restoration.load(self._state.model(), with_generators=False)
            return
        if self._needs_own_file and not (self._file or path):
            self._is_over = True
            message = "The fit cannot go on: it has no whole commit, and has written no checkpoint."
            if self._first_error is None:
                raise RuntimeError(message)
            self._runtime.warn_once(message)
            raise self._first_error
        hook.original(self._file or path, *args, **kwargs)

    def _is_sharded_in_place(self) -> bool:
        trainer = self._trainer
        is_overridden = internal(trainer, "utilities.model_helpers.is_overridden")
        return isinstance(trainer.strategy, internal(trainer, "strategies.FSDPStrategy")) or is_overridden(
            "configure_model", trainer.lightning_module
        )

    # Training.

    def _start_epoch(self, hook: Hook) -> None:
        if not self._is_in_place:
            hook.original()
            return
        set_epoch = internal(self._trainer, "utilities.data._set_sampler_epoch", in_fabric=True)
        for loader in hook.target._combined_loader.flattened:
            set_epoch(loader, hook.target.epoch_progress.current.processed)

    def _before_first_batch(self, hook: Hook, *args: Any) -> None:
        hook.original(*args)
        self._data.begin_epoch()
        restoration, self._restoration, is_in_place, self._is_in_place = (
            self._restoration,
            None,
            self._is_in_place,
            False,
        )
        if restoration is not None:
            # Once more, since the hooks that start a fit and an epoch may have changed anything.
            self._state.drop_later_groups()
            restoration.load(self._state.whole(is_in_place=is_in_place) | {("data",): self._data})
        elif self._data.has_restarted and hook.target.restarting:
            self._data.skip_to_checkpoint()
        # Lightning may have an epoch's end to make up for, of which a commit would know nothing.
        if not hook.target.restarting:
            self._commit_if_due()
        self._data.weigh_next_batch()

    def _after_batch(self, hook: Hook, *args: Any) -> None:
        self._data.end_batch()
        hook.original(*args)
        loop = hook.target
        if loop._is_training_done or (self._trainer.should_stop and self._trainer.fit_loop._can_stop_early):
            return
        # In between, gradients are accumulating.
        if self._cadence.has_stepped(self._trainer.global_step):
            self._commit_if_due()
        self._data.weigh_next_batch()

    def _commit_if_due(self) -> None:
        trainer, runtime, cadence = self._trainer, self._runtime, self._cadence
        if not cadence.is_due(trainer.global_step, self._state.saved_steps()):
            return
        if not runtime.can_commit:
            runtime.warn_once("A job on NCCL alone makes no commits, so it restarts from its newest checkpoint.")
            return
        wish, began = cadence.wish(trainer.global_step, self._commits.measure_cost()), clock.now()
        reporters.flush_loggers(trainer)
        parts = self._state.whole(self._state.dump()) | {("data",): self._data}
        preparing = clock.now() - began
        try:
            wish = committing.commit(runtime, self._commits, parts, self._data.survives_resizing, wish)
        except TypeError as error:
            if runtime.failure is not None:
                raise
            runtime.warn_once(f"The fit has failed to commit, and would restart from an earlier state. {error}")
            wish = _STEPS_AFTER_A_REFUSAL
        else:
            if self._blueprint is not None and self._blueprint.has_values:
                self._blueprint.forget_values()
        cadence.note_commit(trainer.global_step, self._state.saved_steps(), wish, preparing)
