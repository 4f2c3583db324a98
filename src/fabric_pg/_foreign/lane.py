"""What the calls on one backend of one process group have in common."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from fabric_pg._c10d.backends import Backend
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._comm.counters import Counters
from fabric_pg._comm.cuda import CheckMode
from fabric_pg._comm.members import Members
from fabric_pg._compat import is_amid_backward
from fabric_pg._control.plane import SLICE, ControlPlane
from fabric_pg._control.roll_call import roll_call_seconds
from fabric_pg._control.tracker import PendingOp
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.records import Reports
from fabric_pg._errors import GroupClosedError
from fabric_pg._foreign.operations import Operation
from fabric_pg._foreign.origins import Origins
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._transports.protocol import BrokenConnectionError, Call, Transfer, Transport, spec, tag_terms

P2P_OPERATORS = {"send": "send", "recv_": "recv", "recv_any_source_": "recv"}
# How often a call that waits asks whether a member has torn its collective down.
LOOK_SECONDS = 0.5

# Blocks until all members have come, and meanwhile calls its argument, which may raise. Also gives the
# connection's key in the store.
Connect = Callable[[Callable[[], None]], tuple[Transport | None, str]]
# Gets a bucket of gradients in a backward pass, while it has this rank's values alone.
BeforeReduction = Callable[[Tensor], None]


class DetachedError(Exception):
    """A member has torn its collective down, and makes this call, if ever, through torch alone."""


class LaneSpec(NamedTuple):
    """What a lane is made of."""

    control: ControlPlane
    origins: Origins
    members: Members
    key: str
    backend: Backend
    check: CheckMode
    # Without it, calls are not checked.
    connect: Connect | None
    before_reduction: BeforeReduction


class Lane(ABC):
    """Numbers the calls, which all members must make in one order, and has a transport of its own to check them.

    The transport connects at the first collective call, so a group that is never used costs nothing.
    """

    def __init__(self, spec: LaneSpec) -> None:
        self.control, self.members, self.key = spec.control, spec.members, spec.key
        self.transport: Transport | None = None
        self.store_key = ""
        self.is_closed = False
        # The last collective call that was pending.
        self.latest: PendingOp | None = None
        self.counters = Counters()
        self._origins = spec.origins
        self._before_reduction = spec.before_reduction
        self._options = spec.backend.options
        self._connect = spec.connect
        self._entered = self.control.tracker.entered[self.key] = 0

    @abstractmethod
    def make(self, invocation: Invocation) -> Any:
        """Make the call in the kernel's place."""

    @abstractmethod
    def stop_calls(self, patient: bool) -> None:
        """Leave later calls to torch. If `patient`, wait for the earlier ones, each until its own deadline."""

    @property
    def timeout(self) -> float:
        """That of the process group, which the program may change."""
        return float(self._options._timeout.total_seconds())

    def abort(self) -> None:
        if (transport := self.transport) is not None:
            transport.abort()

    def close(self) -> None:
        """May block, like a transport's."""
        self.is_closed, self._connect = True, None
        transport, self.transport = self.transport, None
        if transport is not None:
            transport.close()

    def _new_p2p_op(self, invocation: Invocation, tag: int, seconds: float) -> PendingOp | None:
        """None for what torch refuses, and for a message to oneself."""
        members, tensors, op = self.members, invocation.arguments[0], P2P_OPERATORS[invocation.name]
        others = (*members.ranks[: members.index], *members.ranks[members.index + 1 :])
        peer = invocation.get("dst", invocation.get("src"))
        is_other_member = peer is None or (0 <= peer < members.size and peer != members.index)
        if len(tensors) != 1 or tag < 0 or not is_other_member:
            return None
        rank = None if peer is None else members.ranks[peer]
        terms = (spec(tensors[0]), f"{'dst' if op == 'send' else 'src'}={rank}", *tag_terms(tag))
        call = self._origins.describe(op, terms, invocation.caller)
        self._origins.remember(members.name, call, None)
        self.control.journal.note_call(members.name, call)
        self.counters.add_call(tensors[0].numel() * tensors[0].element_size())
        peers = others if rank is None else (rank,)
        return PendingOp(members.name, self.key, call, peers, seconds, False, is_foreign=True, tag=tag)

    def _describe(self, operation: Operation, caller: FrameType | None) -> Call:
        call = self._origins.describe(operation.op, operation.terms, caller)
        if operation.kind == "all_to_all":
            call.split(*operation.describe_pieces())
        self.counters.add_call(operation.nbytes)
        return call

    def _note_if_bucket(self, operation: Operation, invocation: Invocation) -> bool:
        """Whether it is one of DDP's, or of a communication hook's."""
        is_bucket = invocation.is_async and operation.op == "all_reduce" and is_amid_backward()
        if is_bucket:
            self._before_reduction(operation.tensor)
        return is_bucket

    def _number(self, call: Call) -> None:
        """Call it under the lock that orders the calls."""
        self._entered += 1
        self._origins.remember(self.members.name, call, self._entered)
        self.control.tracker.entered[self.key] = self._entered
        self.control.journal.note_call(self.members.name, call)

    def _begin(self, call: Call, invocation: Invocation | None, is_blocking: bool) -> PendingOp:
        members, seconds = self.members, (invocation and invocation.timeout) or self.timeout
        self.latest = PendingOp(members.name, self.key, call, members.ranks, seconds, is_blocking, is_foreign=True)
        self.control.begin(op := self.latest)
        return op

    def _open(self, op: PendingOp) -> Transport | None:
        if self.transport is None and self._connect is not None:
            self.transport, self.store_key = self._connect(functools.partial(self._raise_if_detached, op))
            if self.transport is None:
                self._connect = None
        return self.transport

    def _await(self, transfer: Transfer, op: PendingOp) -> None:
        """For a transfer that needs every member, so that none can have finished it if one has detached before."""
        if transfer.poll(SLICE):
            return
        next_look = clock.now() + LOOK_SECONDS
        while not transfer.poll(SLICE):
            self.control.raise_if_failed()
            if clock.now() > next_look:
                self._raise_if_detached(op)
                next_look = clock.now() + LOOK_SECONDS

    def _has_detached(self, error: Exception, op: PendingOp) -> bool:
        """Whether that is why `op` has raised. If so, all members give up the transport at this very call."""
        try:
            if isinstance(error, BrokenConnectionError):
                self._raise_if_detached(op)
                return False
        except DetachedError:
            pass
        transport, self.transport, self._connect = self.transport, None, None
        if transport is not None:
            transport.abort()
            transport.close()
        return True

    def _raise_if_detached(self, op: PendingOp) -> None:
        if has_a_peer_left(self.control, op):
            raise DetachedError


def has_a_peer_left(control: ControlPlane, op: PendingOp) -> bool:
    """Without entering `op`. If it never makes the call through torch either, the inspector fails the job."""
    reports: Reports = {}
    with contextlib.suppress(TimeoutError, GroupClosedError):
        reports = control.request(
            lambda store: store.reports(op.peers) if store.departures() else {}, Deadline(roll_call_seconds(control))
        )
    # The job's own timeout error is a `TimeoutError` too.
    control.raise_if_failed()
    late = blame.awaited(control.rank, op.record(), reports)
    return any(peer in reports and reports[peer]["has_left"] for peer in late)
