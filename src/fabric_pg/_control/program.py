"""Where the user's program is, as seen from another thread."""

import dis
import functools
import gc
import os
import sys
import sysconfig
import threading
from types import CodeType, FrameType

from fabric_pg import _compat

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)

# Equal for as long as the thread is inside one native call.
Position = tuple[FrameType, int]


class Program:
    """The thread that opened the job."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self.is_main = self._thread is threading.main_thread()
        # Whether it waits for one of torch's calls that a spare thread makes for it.
        self.has_lent_a_call = False
        # Whether one of torch's calls has failed under it. The recorder lists that as finished.
        self.is_cut_off = False

    def position(self) -> Position | None:
        frame = self._frame()
        return None if frame is None else (frame, frame.f_lasti)

    def whereabouts(self) -> object:
        """Equal for as long as it may be waiting for the same thing. Unlike a position, it keeps no variables alive."""
        if self.may_await_work():
            return "awaiting work"
        frame = self._frame()
        return frame and (id(frame), frame.f_code, frame.f_lasti)

    def line(self) -> str:
        """'train.py:88', for the innermost frame outside the installed libraries, if there is one."""
        if not (stack := self._stack()):
            return ""
        frame = next((it for it in stack if not it.f_code.co_filename.startswith(_LIBRARIES)), stack[0])
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    def is_in_torch_distributed(self) -> bool:
        frame = self._frame()
        return frame is not None and frame.f_code.co_filename.endswith(_compat.FILES_THAT_WAIT)

    def may_await_work(self) -> bool:
        """Whether it is in a backward pass, or at a line that looks like the wait for an asynchronous call."""
        if self.has_lent_a_call or not (stack := self._stack()):
            return self.has_lent_a_call
        if any(it.f_code.co_filename.endswith(_compat.FILE_OF_BACKWARD) for it in stack):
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
    """Read from the bytecode: a program may have no source file, and a slow file system would hold up the monitor."""
    if "wait" not in code.co_names:
        return set()
    loads = (it for it in dis.get_instructions(code) if it.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    offsets = [it.offset for it in loads if it.argval == "wait"]
    return {line for start, end, line in code.co_lines() if any(start <= offset < end for offset in offsets)}


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)
