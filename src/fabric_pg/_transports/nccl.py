"""Collectives and point-to-point calls on CUDA tensors, over the group's NCCL communicator."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import REDUCE_OPS, NativeWork, options
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Outcome, Task
from fabric_pg._transports.protocol import BrokenConnectionError, Capabilities, Request

# `cudaStreamCaptureModeRelaxed`
_RELAXED = 2


class StreamEvent:
    """The end of the work that is now queued on a device's current stream."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._event = torch.cuda.current_stream(device).record_event()

    @classmethod
    def on_default_stream(cls, device: torch.device) -> "StreamEvent":
        """For a thread of ours."""
        with _beside_graph_capture():
            # A new thread starts on GPU 0, and would open a context there.
            torch.cuda.set_device(device)
            return cls(device)

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def has_ended(self) -> bool:
        return _has_ended(self.is_completed)

    def poll(self, seconds: float) -> bool:
        return Deadline(seconds).poll_until(self.is_completed)


class StreamTransfer:
    """An NCCL call that the GPU will get to. The host need not wait for it."""

    def __init__(self, work: NativeWork, device: torch.device) -> None:
        self._work: NativeWork | None = work
        self._device = device
        self._is_completed: Callable[[], bool] = work.is_completed

    def order_stream(self) -> None:
        """Make the current stream wait for the call."""
        if (work := self._work) is None:
            return
        try:
            work.wait()
        except RuntimeError as error:
            raise BrokenConnectionError(str(error)) from None
        # The work holds the call's tensors, and an event does not.
        self._is_completed = StreamEvent(self._device).is_completed if self._device.type == "cuda" else lambda: True
        self._work = None

    def poll(self, seconds: float) -> bool:
        return Deadline(seconds).poll_until(self._is_completed)

    def has_ended(self) -> bool:
        return _has_ended(self._is_completed)


def _has_ended(is_completed: Callable[[], bool]) -> bool:
    """For other threads than the caller's, which gets a CUDA error from its own next kernel."""
    with contextlib.suppress(RuntimeError), _beside_graph_capture():
        return is_completed()
    return True


@contextlib.contextmanager
def _beside_graph_capture() -> Iterator[None]:
    """By default, this thread's query would spoil a CUDA graph that another is capturing. torch has no call for it."""
    exchange, mode = _exchange_capture_mode(), ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _exchange_capture_mode() -> Callable[[Any], object]:
    """Other builds of torch have no CUDA runtime."""
    return getattr(ctypes.CDLL(None), "cudaThreadExchangeStreamCaptureMode", lambda mode: None)


class NcclTransport:
    """Queues a group's requests on NCCL. Unlike a `Transport`, it neither checks calls nor owns its communicator."""

    # NCCL divides before it adds, so a mean of fp16 does not overflow.
    capabilities = Capabilities(has_mean=True, adds_16_bit_floats=True)

    def __init__(self, process_group: Callable[[], ProcessGroup]) -> None:
        self._process_group = process_group
        self._connected: set[tuple[object, ...]] = set()

    def launch(self, request: Request, device: torch.device) -> Outcome[StreamTransfer]:
        """Queue the call behind the current stream's work."""
        route = (request.kind, request.root, *((request.sends or request.receives) if request.is_p2p else ()))
        if route in self._connected:
            outcome = Outcome(lambda: self._queue(request, device))
            outcome.run()
            return outcome
        # The first call on a route blocks in native code until the peers have come to connect.
        self._connected.add(route)
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def connect_and_queue() -> StreamTransfer:
            if stream is not None:
                # A new thread starts on GPU 0. A context manager would go back there, and open a context on it.
                torch.cuda.set_device(device)
                torch.cuda.set_stream(stream)
            with torch.inference_mode():
                return self._queue(request, device)

        return Task("connect", connect_and_queue)

    def _queue(self, request: Request, device: torch.device) -> StreamTransfer:
        try:
            return StreamTransfer(_call_native(self._process_group(), request), device)
        except torch.distributed.DistError as error:
            raise BrokenConnectionError(str(error)) from None


def _call_native(group: Any, request: Request) -> NativeWork:
    sends, receives, root = list(request.sends.values()), list(request.receives.values()), request.root
    op = REDUCE_OPS[request.reduction or "sum"]
    match request.kind:
        case "broadcast":
            return group.broadcast((sends or receives)[:1], options("Broadcast", rootRank=root))
        case "all_reduce":
            return group.allreduce(sends[:1], options("Allreduce", reduceOp=op))
        case "reduce":
            return group.reduce(sends, options("Reduce", reduceOp=op, rootRank=root))
        case "all_gather":
            return group.allgather([receives], sends[:1], options("Allgather"))
        case "gather":
            return group.gather([receives] if receives else [], sends, options("Gather", rootRank=root))
        case "scatter":
            return group.scatter(receives, [sends] if sends else [], options("Scatter", rootRank=root))
        case "reduce_scatter":
            return group.reduce_scatter(receives[:1], [sends], options("ReduceScatter", reduceOp=op))
        case "all_to_all":
            return group.alltoall(receives, sends, options("AllToAll"))
        case "send":
            return group.send(sends, *request.sends, 0)
        case "recv":
            return group.recv(receives, *request.receives, 0)
    raise AssertionError(f"{request.kind} has no tensor, so it belongs on the host")
