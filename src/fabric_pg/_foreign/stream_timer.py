"""Measures how long CUDA streams wait for NCCL calls, with events that nobody waits for."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fabric_pg._c10d.cuda import is_capturing
from fabric_pg._compat import backward_pass_id, run_after_backward
from fabric_pg._control import journal
from fabric_pg._control.journal import Journal
from fabric_pg._control.tracker import PendingOp

_MOST_UNREAD = 4096


class _Interval(NamedTuple):
    """Two events on one stream, and when the host queued the first."""

    queued_at: float
    start: torch.cuda.Event
    end: torch.cuda.Event
    op: PendingOp


class StreamTimer:
    """Only the program's threads use it, and they read an interval once they find that it has ended."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unread: deque[_Interval] = deque(maxlen=_MOST_UNREAD)
        self._last_end: torch.cuda.Event | None = None
        self._reading = threading.Lock()
        self._timed_pass = -1

    @contextlib.contextmanager
    def timing(self, op: PendingOp, device: torch.device) -> Iterator[None]:
        """For a block that makes the current stream wait for `op`."""
        if is_capturing():
            yield
            return
        stream = torch.cuda.current_stream(device)
        queued_at, start = journal.now(), stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._unread.append(_Interval(queued_at, start, stream.record_event(torch.cuda.Event(enable_timing=True)), op))
        self.read()

    def time_end_of_backward(self, op: PendingOp, device: torch.device) -> None:
        """DDP has the stream wait for all its buckets in a final callback, which it queues after this one."""

        def begin() -> None:
            (timing := contextlib.ExitStack()).enter_context(self.timing(op, device))
            run_after_backward(timing.close)

        if self._timed_pass != backward_pass_id():
            self._timed_pass = backward_pass_id()
            run_after_backward(begin)

    def read(self) -> None:
        if not self._unread or is_capturing() or not self._reading.acquire(blocking=False):
            return
        try:
            while self._unread and self._unread[0].end.query():
                self._add(self._unread.popleft())
        except RuntimeError:
            # The program gets a CUDA error from its own next kernel.
            self.clear()
        finally:
            self._reading.release()

    def clear(self) -> None:
        self._unread.clear()
        self._last_end = None

    def _add(self, interval: _Interval) -> None:
        queued_at, start, end, op = interval
        milliseconds = start.elapsed_time(end)
        if self._last_end is not None:
            # FSDP waits on several streams at once.
            milliseconds = min(milliseconds, self._last_end.elapsed_time(end))
        if milliseconds >= 0:
            self._last_end = end
            self._journal.add_gpu_wait(queued_at, milliseconds / 1000, op.key, op.group, op.call)
