"""Keeping the data of an aborted NCCL call out of optimizer steps and checkpoints.

An NCCL call returns before it has run, and an aborted one ends as if it had succeeded. A peer's abort can end it
too, before this rank has heard of any failure.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from fabric_pg import _compat
from fabric_pg._compat import Backend
from fabric_pg._control.job import Job
from fabric_pg._control.waiting import await_transfer
from fabric_pg._ops.channel import Channel
from fabric_pg._transports.nccl import StreamFence


class Settlement:
    def __init__(self, job: Job, channels: Callable[[], list[Channel]]) -> None:
        self._job = job
        self._channels = channels
        # How many NCCL calls are known to be right, or wrote nothing that a checkpoint holds.
        self._harmless = 0
        self._count_on_entry: int | None = None
        self._is_in_doubt: bool | None = None
        # The abort has a thread of its own.
        self._lock = threading.RLock()

    def settle(self) -> None:
        """Return once all that the current stream has been told to wait for is known to be right."""
        job = self._job
        job.raise_if_failed()
        if job.line is None or not (backends := job.torch_calls.nccl_backends()) or _is_capturing():
            return
        count = self._count(backends)
        gpus = [channel.gpu for channel in self._channels() if channel.gpu is not None]
        for gpu in gpus:
            gpu.await_checks()
        await_transfer(job, StreamFence())
        has_open_calls = any(gpu.may_be_busy for gpu in gpus)
        job.confirm()
        if not has_open_calls:
            self._harmless = count

    @contextlib.contextmanager
    def harmless_calls(self) -> Iterator[None]:
        """For calls that write nothing that a checkpoint holds, such as barriers and those of a backward pass."""
        if self._count_on_entry is not None:
            yield
            return
        backends = self._job.torch_calls.nccl_backends()
        before = self._count_on_entry = self._count(backends)
        try:
            yield
        finally:
            with self._lock:
                self._harmless += self._count(backends) - before
                self._count_on_entry = None

    def note_abort(self) -> None:
        """Call it while the groups are still there."""
        with self._lock:
            count = self._count_on_entry
            if count is None:
                count = self._count(self._job.torch_calls.nccl_backends())
            self._is_in_doubt = bool(self._is_in_doubt) or count != self._harmless

    @property
    def is_in_doubt(self) -> bool:
        """After a failure: whether a call that was cut off may have written to the model."""
        if self._is_in_doubt is None:
            self.note_abort()
        return bool(self._is_in_doubt)

    def _count(self, backends: list[Backend]) -> int:
        # torch does not count messages.
        messages = sum(channel.gpu.receipts for channel in self._channels() if channel.gpu is not None)
        return sum(map(_compat.count_calls, backends)) + messages


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
