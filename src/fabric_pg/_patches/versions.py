"""The newest versions that the package has been tested with, and what happens on newer ones."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import platform
import sys
import threading
from typing import NamedTuple

import torch.distributed as dist

from fabric_pg._patches.names import find_missing, release_of
from fabric_pg._process.logs import log

# A test holds these to the newest end of `.ci/versions`.
NEWEST_TESTED = {"python": (3, 15), "torch": (2, 16), "lightning": (2, 6)}

_LIBRARIES = ("torch", "lightning")
# The first that is set counts: a launcher inside a SLURM task passes that task's number on to all its ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_lock = threading.Lock()


class Verdict(NamedTuple):
    """What there is to say about the installed versions."""

    can_run: bool
    what: str
    cure: str


def check_versions() -> None:
    """On untested versions, warn once for the job, or raise `RuntimeError` if a private name is missing."""
    # Ranks may be threads.
    with _lock:
        _check_once()


@functools.cache
def _check_once() -> None:
    if (verdict := judge_versions()) is None:
        return
    if not verdict.can_run:
        raise RuntimeError(f"{verdict.what}\n{verdict.cure}")
    if _is_first_process():
        log.warning("%s %s", verdict.what, verdict.cure)


def judge_versions() -> Verdict | None:
    """None on tested versions, where no name is looked up."""
    if not (untested := _untested()):
        return None
    installed, tested = " and ".join(map(_installed, untested)), " and ".join(map(_tested, untested))
    return _judge_names() or Verdict(
        can_run=True,
        what=f"fabric_pg has not been tested with {installed}, but has found all the private names that it needs.",
        cure=f"If something fails, upgrade fabric-pg, or go back to {tested}.",
    )


def explain_failed_import() -> Verdict | None:
    """None if the package's import has failed for another reason than a missing name."""
    # We may not have come as far as this, and the error should list all that is missing.
    with contextlib.suppress(AttributeError, ImportError):
        importlib.import_module("lightning")
    return _judge_names()


def _judge_names() -> Verdict | None:
    """None if no name is missing."""
    if not (missing := find_missing()):
        return None
    libraries = [library for library in _LIBRARIES if any(name.startswith(library) for name in missing)]
    installed, tested = " and ".join(map(_installed, libraries)), " and ".join(map(_tested, libraries))
    return Verdict(
        can_run=False,
        what="\n    ".join([f"fabric_pg cannot attach to {installed}. These private names are missing:", *missing]),
        cure=f"Upgrade fabric-pg, or install an official release of {tested}, which it has been tested with.",
    )


def _untested() -> list[str]:
    releases = {"python": sys.version_info[:2], **{library: release_of(library)[:2] for library in _LIBRARIES}}
    return [name for name, release in releases.items() if not release or release > NEWEST_TESTED[name]]


def _installed(name: str) -> str:
    version = platform.python_version() if name == "python" else getattr(sys.modules.get(name), "__version__", "")
    return f"{name} {version}"


def _tested(name: str) -> str:
    major, minor = NEWEST_TESTED[name]
    return f"{name} {major}.{minor}"


def _is_first_process() -> bool:
    """Of its job, as far as that shows before launch."""
    # A spawned worker is importing the main module, or loading its arguments. Its parent has had that collective too.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return False
    if dist.is_initialized():
        return dist.get_rank() == 0
    return next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0") == "0"
