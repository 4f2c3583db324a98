"""Collectives and messages on CUDA tensors, over the group's NCCL communicator."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from fabric_pg._compat import NativeWork, options
from fabric_pg._threads import Deadline, Outcome, Task
from fabric_pg._transports.c10d import REDUCE_OPS
from fabric_pg._transports.protocol import BrokenConnectionError, Request


class StreamFence:
    """The end of the work that is now queued on a device's current stream."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._event = torch.cuda.current_stream(device).record_event()

    def is_completed(self) -> bool:
        return bool(self._event.query())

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
        self._is_completed = StreamFence(self._device).is_completed if self._device.type == "cuda" else lambda: True
        self._work = None

    def poll(self, seconds: float) -> bool:
        return Deadline(seconds).poll_until(self._is_completed)

    def has_ended(self) -> bool:
        """For other threads than the caller's, which gets a CUDA error from its own next kernel."""
        with contextlib.suppress(RuntimeError):
            return self._is_completed()
        return True


class NcclTransport:
    """Unlike a `Transport`, it neither checks calls nor owns its communicator."""

    def __init__(self, process_group: Callable[[], ProcessGroup]) -> None:
        self._process_group = process_group
        self._connected: set[tuple[object, ...]] = set()

    def launch(self, request: Request, device: torch.device) -> Outcome[StreamTransfer]:
        """Queue the call behind the current stream's work."""
        route = (request.kind, request.root, *((request.gives or request.takes) if request.is_message else ()))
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

        return Task("nccl-connect", connect_and_queue)

    def _queue(self, request: Request, device: torch.device) -> StreamTransfer:
        try:
            return StreamTransfer(_call_native(self._process_group(), request), device)
        except torch.distributed.DistError as error:
            raise BrokenConnectionError(str(error)) from None


def _call_native(group: Any, request: Request) -> NativeWork:
    gives, takes, root = list(request.gives.values()), list(request.takes.values()), request.root
    op = REDUCE_OPS[request.reduction or "sum"]
    match request.kind:
        case "broadcast":
            return group.broadcast((gives or takes)[:1], options("Broadcast", rootRank=root))
        case "all_reduce":
            return group.allreduce(gives[:1], options("Allreduce", reduceOp=op))
        case "reduce":
            return group.reduce(gives, options("Reduce", reduceOp=op, rootRank=root))
        case "all_gather":
            return group.allgather([takes], gives[:1], options("Allgather"))
        case "gather":
            return group.gather([takes] if takes else [], gives, options("Gather", rootRank=root))
        case "scatter":
            return group.scatter(takes, [gives] if gives else [], options("Scatter", rootRank=root))
        case "reduce_scatter":
            return group.reduce_scatter(takes[:1], [gives], options("ReduceScatter", reduceOp=op))
        case "all_to_all":
            return group.alltoall(takes, gives, options("AllToAll"))
        case "send":
            return group.send(gives, *request.gives, 0)
        case "recv":
            return group.recv(takes, *request.takes, 0)
    raise AssertionError(f"{request.kind} has no tensor, so it belongs on the host")
