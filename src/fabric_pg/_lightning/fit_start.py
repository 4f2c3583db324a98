"""Chooses what a fit starts from after a recovery: a commit, a file, or its own arguments."""

from typing import Any, NamedTuple

from fabric_pg._lightning import reporters
from fabric_pg._lightning.trainer_data import TrainingData
from fabric_pg._runtime import committing
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._state.commits import Commits
from fabric_pg._state.restoring import Restoration


class Start(NamedTuple):
    """What one attempt starts from. With none of these, it is the fit's own arguments."""

    restoration: Restoration | None = None
    file: str | None = None
    # Whether the model is no longer the one with which the fit began, so that those would need a `ckpt_path`.
    is_model_spoilt: bool = False


class _Note(NamedTuple):
    """What a rank knows of the fit so far. A spare knows nothing. Travels as JSON."""

    has_restarted: bool
    versions: list[Any]
    files: list[tuple[float, str]]
    batch_sizes: list[int]
    is_model_spoilt: bool


class FitHistory:
    """What a fit must remember beside its commits."""

    def __init__(self, runtime: Runtime, trainer: Any, data: TrainingData) -> None:
        self._runtime = runtime
        self._trainer = trainer
        self._data = data
        self._first_step = trainer.global_step
        self._versions: list[Any] = []
        self._paths: set[str] = set()
        self._was_first = False

    def share_versions(self) -> None:
        """Every rank calls this, once the loggers have their folders."""
        self._versions = self._runtime.share("fit", reporters.versions_of(self._trainer))[0]

    def note_files(self) -> None:
        """Before the callbacks go back to an earlier state."""
        self._paths |= reporters.paths_written(self._trainer)

    def choose_start(self, commits: Commits, has_first_weights: bool) -> Start:
        """Every rank calls this, at the start of each attempt, before the loggers are set up."""
        trainer, runtime = self._trainer, self._runtime
        was_first, self._was_first = self._was_first, trainer.is_global_zero
        if not runtime.has_recovered:
            return Start()
        own = _Note(
            self._data.has_restarted,
            self._versions or (reporters.versions_of(trainer) if was_first else []),
            reporters.with_times(trainer, self._paths),
            sorted(self._data.batch_sizes),
            trainer.global_step != self._first_step or not has_first_weights,
        )
        notes = [_Note(*note) for note in runtime.share("fit", own)]
        if not any(note.has_restarted for note in notes):
            return Start()
        self._data.restart(size for note in notes for size in note.batch_sizes)
        self._versions = next((note.versions for note in notes if note.versions), [])
        reporters.adopt_versions(trainer, self._versions)
        if trainer.is_global_zero and not was_first:
            reporters.take_over(trainer)
        if runtime.can_commit and (restoration := committing.find(runtime, commits)) is not None:
            return Start(restoration)
        if files := [(time, path) for note in notes for time, path in note.files]:
            self._paths.update(path for _, path in files)
            runtime.warn_once(f"The fit goes on from its newest checkpoint, {max(files)[1]}.")
            return Start(file=max(files)[1])
        return Start(is_model_spoilt=any(note.is_model_spoilt for note in notes))
