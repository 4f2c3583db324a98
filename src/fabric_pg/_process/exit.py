"""Seeing the end of the process, however it comes."""

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable
from types import TracebackType


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))


def set_exit_code(code: int) -> None:
    """For exit hooks, which Python does not let change the code. `os._exit` would skip the other hooks.

    C's own exit handlers run once the interpreter has ended and has flushed its files.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)


def end_within(seconds: float) -> None:
    """For exit hooks, where no thread of Python's is left to act. The system then ends the process by SIGALRM."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)


class ExitHook:
    """Calls `on_exit` once as the process ends, with the exception that ends it, if that can be known."""

    def __init__(self, on_exit: Callable[[BaseException | None], None]) -> None:
        self._on_exit: Callable[[BaseException | None], None] | None = on_exit
        self._pid = os.getpid()
        self._previous = sys.excepthook
        sys.excepthook = self
        atexit.register(self._run)
        # Forked workers skip `atexit`.
        self._finalizer = None
        if multiprocessing.parent_process() is not None:
            self._finalizer = multiprocessing.util.Finalize(None, self._run, exitpriority=0)

    def run_first(self) -> None:
        """Run ahead of the exit hooks that have been registered since."""
        atexit.unregister(self._run)
        atexit.register(self._run)

    def cancel(self) -> None:
        self._on_exit = None
        atexit.unregister(self._run)
        if self._finalizer is not None:
            self._finalizer.cancel()
        # A hook that somebody has since wrapped stays in the chain, and only passes exceptions on.
        while isinstance(sys.excepthook, ExitHook) and sys.excepthook._on_exit is None:
            sys.excepthook = sys.excepthook._previous

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._previous(kind, error, trace)
        # At an interactive prompt an exception ends nothing.
        if not is_interactive():
            self._run(error)

    def _run(self, error: BaseException | None = None) -> None:
        on_exit, self._on_exit = self._on_exit, None
        if on_exit is not None and os.getpid() == self._pid:
            error = error or sys.exc_info()[1]
            on_exit(error if is_failure(error) else None)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)
