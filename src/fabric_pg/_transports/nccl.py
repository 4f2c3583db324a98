"""Collectives and point-to-point calls on CUDA tensors, over the group's NCCL communicator."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import REDUCE_OPS, NativeWork, is_broken_connection, options
from fabric_pg._c10d.cuda import beside_graph_capture
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._transports.protocol import BrokenConnectionError, Capabilities, Request

# The GPU is idle from the end of a fence until the host has seen it, so the pause never grows.
_POLL_SECONDS = 0.00005


class StreamEvent:
    """The end of the work that is now queued on a device's current stream."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._event = torch.cuda.current_stream(device).record_event()

    @classmethod
    def on_default_stream(cls, device: torch.device) -> "StreamEvent":
        """For a thread of ours."""
        with beside_graph_capture():
            # A new thread starts on GPU 0, and would open a context there.
            torch.cuda.set_device(device)
            return cls(device)

    def order_stream(self) -> None:
        """Make the current stream wait for it."""
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def has_ended(self) -> bool:
        """For other threads than the caller's, which gets a CUDA error from its own next kernel."""
        with contextlib.suppress(RuntimeError), beside_graph_capture():
            return bool(self._event.query())
        return True

    def poll(self, seconds: float) -> bool:
        deadline = Deadline(seconds)
        while not self._event.query():
            if not deadline.remaining:
                return False
            clock.sleep(_POLL_SECONDS)
        return True


class NcclTransport:
    """Queues a group's requests on NCCL. Unlike a `Transport`, it neither checks calls nor owns its communicator.

    It never asks torch's `Work` whether it is complete. That keeps the GIL while it waits for an abort to end.
    """

    # NCCL divides before it adds, so a mean of fp16 does not overflow.
    capabilities = Capabilities(has_mean=True, adds_16_bit_floats=True)

    def __init__(self, process_group: Callable[[], ProcessGroup]) -> None:
        self.process_group = process_group
        self._side_streams: dict[Hashable, torch.cuda.Stream] = {}

    def launch(self, requests: Sequence[Request], device: torch.device) -> StreamEvent:
        """Queue one request, or a batch of messages, on the current stream."""
        try:
            if (work := self._start(requests, device)) is not None:
                work.wait()
        except RuntimeError as error:
            if is_broken_connection(str(error)):
                raise BrokenConnectionError(str(error)) from None
            raise
        return StreamEvent(device)

    def launch_aside(self, requests: Sequence[Request], device: torch.device) -> StreamEvent:
        """Behind the current stream's work, and beside what follows there."""
        # A message may be answered any number of calls later, so it must not hold up those to other peers.
        key = (device, peers_of(requests))
        if (stream := self._side_streams.get(key)) is None:
            stream = self._side_streams[key] = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        for request in requests:
            for buffer in {*request.sends.values(), *request.receives.values()}:
                buffer.record_stream(stream)
        with torch.cuda.stream(stream):
            return self.launch(requests, device)

    def _start(self, requests: Sequence[Request], device: torch.device) -> NativeWork | None:
        group: Any = self.process_group()
        if len(requests) == 1:
            return _call_native(group, requests[0])
        group._start_coalescing(device)
        try:
            for request in requests:
                _call_native(group, request)
        finally:
            work = group._end_coalescing(device)
        return work


def peers_of(requests: Sequence[Request]) -> tuple[int, ...]:
    """Of messages. A collective has none."""
    return tuple(peer for request in requests if request.is_p2p for peer in request.sends or request.receives)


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
