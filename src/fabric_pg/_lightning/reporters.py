"""Keeps a Trainer's loggers, progress bar and checkpoint files those of one run, whichever process is rank 0."""

import contextlib
import csv
import warnings
from typing import Any

from fabric_pg._lightning.hook import internal


def versions_of(trainer: Any) -> list[int | str | None]:
    """On rank 0, once its loggers have made their folders. Each other rank would count on from there."""
    versions = (vars(logger).get("_version") for logger in trainer.loggers)
    return [version if isinstance(version, int | str) else None for version in versions]


def adopt_versions(trainer: Any, versions: list[int | str | None]) -> None:
    for logger, version in zip(trainer.loggers, versions, strict=False):
        if version is not None:
            logger._version = version


def flush_loggers(trainer: Any) -> None:
    """A `CSVLogger` keeps its rows in the memory of rank 0."""
    for logger in _csv_loggers(trainer):
        logger.save()


def take_over(trainer: Any) -> None:
    """On a process that has become rank 0."""
    if (bar := trainer.progress_bar_callback) is not None:
        with contextlib.suppress(NotImplementedError):
            bar.enable()
    for logger in _csv_loggers(trainer):
        files, path = logger._fs, f"{logger.log_dir}/metrics.csv"
        logger._experiment = None
        # A new writer deletes the file of its folder.
        if has_file := files.isfile(path):
            files.mv(path, f"{path}.kept")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            writer = logger.experiment
        if has_file:
            files.mv(f"{path}.kept", path)
            with files.open(path, "r", newline="") as file:
                writer.metrics_keys.extend(next(csv.reader(file), []))


def close_progress_bars(trainer: Any, with_training: bool) -> None:
    """Those of tqdm, which makes a new one whenever a loop starts."""
    bars = vars(trainer.progress_bar_callback) if trainer.progress_bar_callback is not None else {}
    for name in ("_val_progress_bar", "_train_progress_bar")[: 1 + with_training]:
        if bars.get(name) is not None:
            bars[name].close()


def paths_written(trainer: Any) -> set[str]:
    """Of the callbacks that have saved a whole checkpoint in this fit. The others may know those of an earlier one."""
    savers = [one for one in trainer.checkpoint_callbacks if vars(one).get("_last_global_step_saved")]
    whole = [one for one in savers if not one.save_weights_only]
    return {
        str(path) for one in whole for path in (*one.best_k_models, one.best_model_path, one.last_model_path) if path
    }


def with_times(trainer: Any, paths: set[str]) -> list[tuple[float, str]]:
    """Those that still exist."""
    systems = {path: internal(trainer, "utilities.cloud_io.get_filesystem", in_fabric=True)(path) for path in paths}
    return [(files.modified(path).timestamp(), path) for path, files in systems.items() if files.exists(path)]


def _csv_loggers(trainer: Any) -> list[Any]:
    kind = internal(trainer, "loggers.CSVLogger", in_fabric=True)
    return [logger for logger in trainer.loggers if isinstance(logger, kind)]
