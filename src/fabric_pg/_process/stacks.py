"""Reads Python's stacks: whose code a frame runs, where the program is, and which other threads are at work."""

import functools
import gc
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

# By the names of their modules, since they may be installed anywhere, and so may the user's code.
_LIBRARIES = frozenset((
    "fabric_pg", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torch", "torchmetrics",
    "typing_extensions",
))  # fmt: skip
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
# Their threads show progress, load data or write logs, and never make a collective call.
_BYSTANDERS = (
    "clearml.", "comet_ml.", "debugpy.", "execnet.", "fabric_pg._process.", "fsspec.", "ipykernel.", "IPython.",
    "lightning.", "lightning_fabric.", "mlflow.", "multiprocessing.queues.", "multiprocessing.resource_sharer.",
    "neptune.", "pydevd.", "pytorch_lightning.", "rich.", "sentry_sdk.", "tensorboard.", "tensorboardX.",
    "torch._inductor.", "torch.distributed.elastic.", "torch.utils.data.", "tqdm.", "wandb.",
)  # fmt: skip
# Of all our threads, it alone runs the program's code.
_CALLBACK_THREAD = "fabric_pg-callback"
_MOST_THREADS, _MOST_FRAMES, _LIBRARY_FRAMES = 3, 16, 3

_reading = threading.RLock()
# A child would inherit it locked.
os.register_at_fork(before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release)

# Equal for as long as a thread is inside one native call.
Position = tuple[FrameType, int]


def module_of(frame: FrameType) -> str:
    """Empty for generated code."""
    return str(frame.f_globals.get("__name__", ""))


def is_users(frame: FrameType) -> bool:
    return _is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def _is_users(module: object, file: str) -> bool:
    package = str(module or "").partition(".")[0]
    is_standard = package in sys.stdlib_module_names and file.startswith(_STDLIB)
    return bool(package) and package not in _LIBRARIES and not is_standard


def line_of(frame: FrameType) -> str:
    """'train.py:88'."""
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def calling_line() -> str:
    """The innermost line of the user's on this thread, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    # Without `is_users`, since every planned call comes here.
    while frame is not None and not _is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None else line_of(frame)


class ProgramThread:
    """The thread that opened the job, as seen from another."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()

    def position(self) -> Position | None:
        return next(((frame, frame.f_lasti) for frame in self._stack()), None)

    def line(self) -> str:
        return next(map(line_of, filter(is_users, self._stack())), "")

    def describe(self) -> tuple[str, dict[str, list[str]]]:
        """Its line, and by name the stacks of the threads at work, this one first."""
        stacks = _stacks()
        names = _at_work(stacks)
        idents = [self.ident, *(ident for ident in names if ident != self.ident)][:_MOST_THREADS]
        line = next(map(line_of, filter(is_users, stacks.get(self.ident, []))), "")
        return line, {names.get(ident, "the program"): _abridge(stacks.get(ident, [])) for ident in idents}

    def innermost_module(self) -> str:
        return next(map(module_of, self._stack()), "")

    def _stack(self) -> list[FrameType]:
        return _stacks().get(self.ident, [])


def threads_at_work() -> dict[int, str]:
    """The names of the threads that might yet make a collective call. Any that is not known to be harmless counts."""
    return _at_work(_stacks())


def _at_work(stacks: dict[int, list[FrameType]]) -> dict[int, str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    return {
        ident: names.get(ident, "a native thread")
        for ident, stack in stacks.items()
        if ident == main or names.get(ident) == _CALLBACK_THREAD or not _is_bystander(stack)
    }


def _abridge(stack: list[FrameType]) -> list[str]:
    """The user's frames and the innermost few of the libraries', as in a traceback, with the innermost last."""
    outer = list(itertools.dropwhile(lambda frame: module_of(frame) == "threading", stack))
    is_our_wait = bool(outer) and _is_ours(outer[0])
    frames = [frame for frame in (outer if is_our_wait else stack) if not _is_ours(frame)]
    kept = [frame for depth, frame in enumerate(frames) if depth < _LIBRARY_FRAMES or is_users(frame)][:_MOST_FRAMES]
    return [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in reversed(kept)]


def _is_ours(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] == "fabric_pg"


def _is_bystander(stack: list[FrameType]) -> bool:
    if any(is_users(frame) and not f"{module_of(frame)}.".startswith(_BYSTANDERS) for frame in stack):
        return False
    modules = [module for module in map(module_of, stack) if module != "threading"]
    # The idle thread of a pool needs another to give it work.
    is_idle = modules == ["concurrent.futures.thread"]
    return is_idle or (bool(modules) and f"{modules[-1]}.".startswith(_BYSTANDERS))


def _stacks() -> dict[int, list[FrameType]]:
    """By thread, innermost first."""
    # Python 3.11 may collect garbage as it hands out a frame. That can deadlock it, or let the program run on and
    # leave the frame, which crashes it.
    with _reading:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return {ident: list(_frames_from(frame)) for ident, frame in sys._current_frames().items()}
        finally:
            if was_enabled:
                gc.enable()


def _frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        # A frame of this module that holds the list would keep its callers alive.
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back
