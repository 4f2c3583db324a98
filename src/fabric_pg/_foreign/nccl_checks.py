"""Checks NCCL calls in batches, on a thread, so that a call costs its caller next to nothing."""

import contextlib
import functools
import itertools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

import torch

from fabric_pg._compat import CPU
from fabric_pg._control.plane import SLICE
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._foreign.lane import Lane
from fabric_pg._process import clock
from fabric_pg._process.threads import Task
from fabric_pg._transports.check import balance, digest, digest_of
from fabric_pg._transports.nccl import StreamEvent
from fabric_pg._transports.p2p.channel import Channel
from fabric_pg._transports.protocol import TAG_LIMIT, BrokenConnectionError, Call, Request, Transfer, Transport

_BATCH = 256
_GATHER_SECONDS = 0.05
_RETIRE_SECONDS = 0.5
_JOIN_SECONDS = 1.0
# Sums of these fit an int64.
_MODULUS = 1 << 44
_CHECK_TAGS = 1 << 24

Wait = Callable[[Transfer, PendingOp], None]


class Checker(ABC):
    """A queue of unchecked calls, and the thread that works it off."""

    def __init__(self, lane: Lane, compares: bool) -> None:
        """Unless it `compares`, it only finds out that the peers have made a call, for warnings and timeouts."""
        self.lock = threading.RLock()
        self._lane, self._control = lane, lane.control
        self._compares = compares
        self._unchecked: deque[PendingOp] = deque()
        self._device = CPU
        self._has_calls, self._is_urgent, self._has_progress = (threading.Event() for _ in range(3))
        self._is_stopped = False
        self._thread: Task[None] | None = None

    def add(self, op: PendingOp, device: torch.device) -> None:
        """Call it with the lock held."""
        self._unchecked.append(op)
        self._device = device
        if not self._has_calls.is_set():
            self._has_calls.set()
            self._thread = self._thread or Task("checker", self._run)

    def await_checks(self) -> None:
        """Of the calls that the program has waited for, as far as NCCL lets it."""
        for op in [op for op in list(self._unchecked) if op.blocking][::-1]:
            op.hold_thread()
            try:
                while op in self._unchecked and not self._is_stopped:
                    self._control.raise_if_failed()
                    self._is_urgent.set()
                    clock.wait_for(self._has_progress, SLICE)
                    self._has_progress.clear()
            finally:
                op.release_thread()
        self._control.raise_if_failed()

    def stop(self) -> None:
        self._is_stopped = True
        self._has_calls.set()
        self._is_urgent.set()
        self._drop_all()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.poll(_JOIN_SECONDS)

    @abstractmethod
    def _check_some(self) -> None:
        """Takes the calls that pass out of `_unchecked`."""

    def _retire(self) -> bool:
        """Returns whether calls are left that are checked, but have not ended."""
        return False

    def _drop_all(self) -> None:
        with self.lock:
            while self._unchecked:
                self._control.tracker.end(self._unchecked.popleft())

    def _run(self) -> None:
        try:
            with contextlib.suppress(CollectiveError, GroupClosedError):
                while not (self._is_stopped or self._control.has_failed):
                    self._take_turn()
        except Exception as error:
            self._control.fail_with(error)

    def _take_turn(self) -> None:
        self._has_calls.wait(clock.real_seconds(_RETIRE_SECONDS) if self._retire() else None)
        clock.wait_for(self._is_urgent, _GATHER_SECONDS)
        with self.lock:
            if self._is_stopped:
                return
            self._is_urgent.clear()
            if not self._unchecked:
                self._has_calls.clear()
                return
        self._check_some()
        self._has_progress.set()


class CollectiveChecker(Checker):
    """The members add up the digests of their next calls. A sum is a multiple of each only if all are the same."""

    def __init__(
        self, lane: Lane, with_transport: Callable[[PendingOp, Callable[[Transport, Wait], None]], bool], compares: bool
    ) -> None:
        super().__init__(lane, compares)
        self._with_transport = with_transport
        self._on_stream: deque[PendingOp] = deque()

    def _check_some(self) -> None:
        with self.lock:
            batch = list(itertools.islice(self._unchecked, _BATCH))
        if batch and not self._with_transport(batch[0], functools.partial(self._compare, batch)):
            self._pass(batch, are_made_by_all=False)
        if len(self._unchecked) >= _BATCH:
            self._is_urgent.set()

    def _compare(self, batch: list[PendingOp], transport: Transport, wait: Wait) -> None:
        members, first = self._lane.members, batch[0]
        digests = [digest_of(op.call) % _MODULUS if self._compares else 0 for op in batch]
        shares = [balance(op.call, members.index) if self._compares else 0 for op in batch]
        rows = torch.zeros(2, _BATCH, dtype=torch.int64, device=CPU)
        rows[0, : len(batch)] = 1
        own = [(value + share) % _MODULUS for value, share in zip(digests, shares, strict=True)]
        rows[1, : len(batch)] = torch.tensor(own, device=CPU)
        everyone = dict.fromkeys(range(members.size), rows.view(-1))
        exchange = Call("the check of NCCL calls", number=first.call.number)
        wait(transport.start(Request("all_reduce", everyone, everyone, "sum"), exchange, first.timeout), first)
        arrivals, sums = rows[:, : len(batch)].tolist()
        made_by_all = batch[: arrivals.count(members.size)]
        for op, value, total in zip(made_by_all, digests, sums, strict=False):
            if (total - members.size * value) % _MODULUS:
                # The transport's own check fails on this, and fetches each member's call for the error.
                wait(transport.start(Request("barrier"), op.call, op.timeout), op)
        self._pass(made_by_all, are_made_by_all=True)

    def _pass(self, ops: list[PendingOp], are_made_by_all: bool) -> None:
        """Some stay pending while the stream is busy: those whose order can still deadlock, or else the last."""
        last = None if are_made_by_all else next((op for op in reversed(ops) if op.blocking), None)
        staying = {op for op in ops if op.holds_stream or op is last}
        event = StreamEvent.on_default_stream(self._device) if staying else None
        with self.lock:
            if self._is_stopped:
                return
            for op in ops:
                self._unchecked.popleft()
                if event is not None and op in staying:
                    op.leave_to_gpu(event.has_ended, is_quiet=op is not last)
                    self._on_stream.append(op)
                else:
                    self._control.tracker.end(op)

    def _retire(self) -> bool:
        with self.lock:
            ops = list(self._on_stream)
        ended = set(itertools.takewhile(lambda op: not self._control.tracker.is_pending(op), ops))
        with self.lock:
            while self._on_stream and self._on_stream[0] in ended:
                self._on_stream.popleft()
            return bool(self._on_stream)

    def _drop_all(self) -> None:
        with self.lock:
            super()._drop_all()
            while self._on_stream:
                self._control.tracker.end(self._on_stream.popleft())


class MessageChecker(Checker):
    """For each message, an empty one on the world's channel, whose label has the dtype and shape."""

    def __init__(self, lane: Lane, world: Channel, compares: bool) -> None:
        super().__init__(lane, compares)
        self._world = world
        self._tag = TAG_LIMIT + digest(lane.key) % _CHECK_TAGS
        self._labels: dict[PendingOp, Transfer] = {}

    def _check_some(self) -> None:
        for op in list(self._unchecked):
            with FailOnError(self._control, op, range(self._control.size)):
                # Whether a peer that has gone is a fault, the control plane knows better.
                with contextlib.suppress(BrokenConnectionError):
                    if op not in self._labels:
                        self._labels[op] = self._post(op)
                    if not self._labels[op].poll(0):
                        continue
                self._labels.pop(op, None)
                with self.lock, contextlib.suppress(ValueError):
                    self._unchecked.remove(op)
                self._control.tracker.end(op)

    def _post(self, op: PendingOp) -> Transfer:
        pieces = {op.peers[0]: torch.empty(0, dtype=torch.uint8, device=CPU)}
        request = (
            Request("send", pieces, tag=self._tag)
            if op.call.op == "send"
            else Request("recv", {}, pieces, tag=self._tag)
        )
        call = Call(op.call.op, op.call.terms if self._compares else ("",), source=op.call.source)
        label = self._world.post(request, call)
        self._world.progress.add(label, lambda: None)
        return label
