"""Finds out where the user's program is, from its stack and its bytecode."""

import contextlib
import dis
import functools
import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

from fabric_pg._c10d import backends, intercept

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
# A thread that stands still in one of these files waits for other ranks.
_TORCH_FILES = ("distributed/distributed_c10d.py", "distributed/utils.py", "nn/parallel/distributed.py")
_FILES_THAT_WAIT = (
    backends.__file__,
    intercept.__file__,
    *(os.path.join("torch", *path.split("/")) for path in _TORCH_FILES),
)
_FILE_OF_BACKWARD = os.path.join("torch", "autograd", "graph.py")

# Equal for as long as the thread is inside one native call.
Position = tuple[FrameType, int]


class ProgramThread:
    """The thread that opened the job, as seen from another."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._is_awaiting_work = False

    @contextlib.contextmanager
    def awaiting_work(self) -> Iterator[None]:
        """While it waits for one of torch's calls that another thread makes for it."""
        try:
            self._is_awaiting_work = True
            yield
        finally:
            self._is_awaiting_work = False

    def position(self) -> Position | None:
        frame = self._frame()
        return None if frame is None else (frame, frame.f_lasti)

    def rough_position(self) -> object:
        """Equal for as long as it may be waiting for the same thing. Unlike a position, it keeps no variables alive."""
        if self.may_await_work():
            return "awaiting work"
        frame = self._frame()
        return frame and (id(frame), frame.f_code, frame.f_lasti)

    def line(self) -> str:
        """'train.py:88', for the innermost frame outside the installed libraries, if there is one."""
        if not (stack := self._stack()):
            return ""
        frame = next(
            (candidate for candidate in stack if not candidate.f_code.co_filename.startswith(_LIBRARIES)), stack[0]
        )
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    def is_in_torch_distributed(self) -> bool:
        frame = self._frame()
        return frame is not None and frame.f_code.co_filename.endswith(_FILES_THAT_WAIT)

    def may_be_in_collective(self) -> bool:
        return self.is_in_torch_distributed() or self.may_await_work()

    def may_await_work(self) -> bool:
        """Whether it is in a backward pass, or at a line that looks like the wait for an asynchronous call."""
        if self._is_awaiting_work or not (stack := self._stack()):
            return self._is_awaiting_work
        if any(frame.f_code.co_filename.endswith(_FILE_OF_BACKWARD) for frame in stack):
            return True
        return stack[0].f_lineno in _lines_that_wait(stack[0].f_code)

    def _frame(self) -> FrameType | None:
        return next(iter(self._stack()), None)

    def _stack(self) -> list[FrameType]:
        """Innermost first."""
        # Python 3.11 may collect garbage as it hands out a frame. That can deadlock it, or let the program run on and
        # leave the frame, which crashes it.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            stack, frame = [], sys._current_frames().get(self._thread.ident or 0)
            while frame is not None:
                # The program's own thread may ask. A frame that holds this list would keep its callers alive.
                if frame.f_globals is not globals():
                    stack.append(frame)
                frame = frame.f_back
            return stack
        finally:
            if was_enabled:
                gc.enable()


@functools.lru_cache(maxsize=64)
def _lines_that_wait(code: CodeType) -> set[int | None]:
    """Read from the bytecode: a program may have no source file, and a slow file system would hold up the watchdog."""
    if "wait" not in code.co_names:
        return set()
    loads = (
        instruction for instruction in dis.get_instructions(code) if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
    )
    offsets = [load.offset for load in loads if load.argval == "wait"]
    return {line for start, end, line in code.co_lines() if any(start <= offset < end for offset in offsets)}
