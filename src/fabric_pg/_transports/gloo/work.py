"""Waiting for Gloo's native work in slices."""

import contextlib
import functools
from datetime import timedelta

from fabric_pg._c10d.backends import NativeWork
from fabric_pg._c10d.work import wait_natively
from fabric_pg._process.workers import run_on_worker
from fabric_pg._transports.protocol import BrokenConnectionError

_MILLISECOND = timedelta(milliseconds=1)


@functools.lru_cache(maxsize=16)
def native_timeout(seconds: float) -> timedelta:
    """A limit for Gloo that lies well after ours.

    Gloo's own timeout closes the sockets before anybody has asked who is late, and it also runs while the job
    is suspended. It serves only to end, some day, the rare wait that an abort does not reach.
    """
    return timedelta(seconds=seconds, hours=1)


class NativeTransfer:
    """A Gloo collective under way. Not for send and receive, where a timed-out wait closes the group."""

    def __init__(self, work: NativeWork) -> None:
        self._work = work

    def abandon(self) -> None:
        """Let go of the work, which holds Gloo's sockets. A kept traceback may hold this object for good."""
        self._work = None

    def poll(self, seconds: float) -> bool:
        if (work := self._work) is None:
            raise BrokenConnectionError("this rank has closed the group")
        try:
            # A timeout of zero means none.
            with contextlib.suppress(RuntimeError):
                wait_natively(work, max(timedelta(seconds=seconds), _MILLISECOND))
                self._work = None
                return True
            # The slice ran out or the call failed, and both raise alike.
            if not work.is_completed():
                return False
            self._work = None
            return bool(wait_natively(work))
        except RuntimeError as error:
            raise BrokenConnectionError(str(error)) from None
        finally:
            del work


class MessageTransfer:
    """A Gloo send or receive. It cannot be polled, and a timed-out wait closes the group, so a thread waits."""

    def __init__(self, work: NativeWork, timeout: timedelta) -> None:
        self._waiting = run_on_worker("p2p", functools.partial(_problem_of, work, timeout))

    def poll(self, seconds: float) -> bool:
        if not self._waiting.poll(seconds):
            return False
        if (problem := self._waiting.result()) is not None:
            raise BrokenConnectionError(problem)
        return True


def _problem_of(work: NativeWork, timeout: timedelta) -> str | None:
    """Not the exception, whose traceback holds the work, and through it Gloo's sockets."""
    try:
        wait_natively(work, timeout)
    except RuntimeError as error:
        return str(error)
    return None
