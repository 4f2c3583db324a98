"""Signal handlers that keep the earlier ones working, and a view of signals that Python has yet to handle."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

# The signals that have ever had a handler of ours.
_HANDLED: set[int] = set()


class SignalHandler:
    """Calls `action`, then the handler that was there before. Install it from the main thread."""

    def __init__(self, signum: int, action: Callable[[], None]) -> None:
        _forget_after_fork()
        _HANDLED.add(signum)
        self._signum = signum
        self._action: Callable[[], None] | None = action
        self._previous: Any = signal.getsignal(signum)
        signal.signal(signum, self)

    @property
    def is_current(self) -> bool:
        return signal.getsignal(self._signum) is self

    def cancel(self) -> None:
        """A handler that somebody has since wrapped or saved may be called again, and then only passes signals on."""
        self._action = None
        if threading.current_thread() is threading.main_thread():
            _unwind(self._signum, lambda handler: handler._action is None)

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if self._action is not None:
            self._action()
            if callable(self._previous) and self._previous is not signal.default_int_handler:
                self._previous(signum, frame)
        elif self.is_current:
            self.cancel()
            signal.raise_signal(signum)
        elif callable(self._previous):
            self._previous(signum, frame)


def has_only_our_handlers(signum: int) -> bool:
    handler: Any = signal.getsignal(signum)
    while isinstance(handler, SignalHandler):
        handler = handler._previous
    return handler in (None, signal.SIG_DFL)


def _unwind(signum: int, is_gone: Callable[[SignalHandler], bool]) -> None:
    while isinstance(handler := signal.getsignal(signum), SignalHandler) and is_gone(handler):
        signal.signal(signum, signal.SIG_DFL if handler._previous is None else handler._previous)


class SignalCounter:
    """Counts signals as they arrive. Python runs their handlers only once the main thread is out of native code.

    A process has one wake-up descriptor, so all jobs share one instance, and it passes on what it reads.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[int] = Counter()
        self.claimed: Counter[int] = Counter()
        self._users = 0
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._previous = -1

    def open(self) -> None:
        """Call it from the main thread."""
        _forget_after_fork()
        with self._lock:
            self._users += 1
            if self._sockets is None:
                self._sockets = socket.socketpair()
                for end in self._sockets:
                    end.setblocking(False)
                self._previous = signal.set_wakeup_fd(self._sockets[1].fileno(), warn_on_full_buffer=False)

    def reclaim(self) -> None:
        """An asyncio loop that has handled signals leaves the process without any wake-up descriptor."""
        if self._sockets is not None and threading.current_thread() is threading.main_thread():
            own = self._sockets[1].fileno()
            if (current := signal.set_wakeup_fd(own, warn_on_full_buffer=False)) == -1:
                self._previous = -1
            elif current != own:
                signal.set_wakeup_fd(current)

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            # Only the main thread can take the descriptor back from Python, so after another it stays.
            if not self._users and threading.current_thread() is threading.main_thread():
                self.counts()
                self._release()

    def counts(self) -> Counter[int]:
        with self._lock, contextlib.suppress(OSError):
            if self._sockets is not None:
                signals = self._sockets[0].recv(1024)
                self._counts.update(signals)
                if self._previous != -1:
                    os.write(self._previous, signals)
        return self._counts

    def claim(self, signum: int) -> None:
        """For a handler that may have given way to the earlier one again by the time that the watchdog looks."""
        self.claimed[signum] = self.counts()[signum]

    def forget(self) -> None:
        """In a forked child, whose signals would otherwise count as the rank's."""
        self._lock, self._users = threading.RLock(), 0
        self._release()

    def _release(self) -> None:
        if self._sockets is None:
            return
        current = signal.set_wakeup_fd(-1)
        with contextlib.suppress(OSError, ValueError):
            signal.set_wakeup_fd(self._previous if current == self._sockets[1].fileno() else current)
        for end in self._sockets:
            end.close()
        self._sockets = None


SIGNAL_COUNTER = SignalCounter()


class _Fork(threading.local):
    """Holds signals back from a forked child until it has its own handlers and wake-up descriptor.

    Before that, one that is sent to the child would reach its parent's watchdog, and Python would drop it.
    """

    _mask: Iterable[int] = ()

    def begin(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, *_HANDLED})

    def end(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def end_in_child(self) -> None:
        try:
            SIGNAL_COUNTER.forget()
            for signum in _HANDLED:
                _unwind(signum, lambda _: True)
        finally:
            self.end()


@functools.cache
def _forget_after_fork() -> None:
    if hasattr(os, "register_at_fork"):
        fork = _Fork()
        os.register_at_fork(before=fork.begin, after_in_parent=fork.end, after_in_child=fork.end_in_child)


def set_native_handler(signum: int, handler: int | None) -> int | None:
    """Unlike `signal.signal`, it works on any thread. None is the system's default. Returns the one before."""
    setter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    previous: int | None = setter(signum, handler)
    return previous


def die_of_signal(signum: int) -> NoReturn:
    set_native_handler(signum, None)
    signal.raise_signal(signum)
    # The first process of a container is immune to signals that it does not handle.
    os._exit(128 + signum)
