"""`Status`: what `collective.status()` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fabric_pg._comm.communicator import Communicator
from fabric_pg._control.tracker import PendingOp
from fabric_pg._foreign.lane import Lane
from fabric_pg._process import clock
from fabric_pg._runtime.runtime import Runtime


@dataclass(frozen=True)
class PendingCall:
    """A call that has begun on this rank and not ended. Point-to-point calls have no `number`."""

    group: str
    op: str
    call: str
    number: int | None
    source: str
    seconds: float


@dataclass(frozen=True)
class GroupStatus:
    """One open group. `calls`, `bytes` and `waited` are this rank's, since the group was opened."""

    name: str
    ranks: tuple[int, ...]
    transport: str
    backend: str
    calls: int
    bytes: int
    waited: float
    pending: tuple[PendingCall, ...]


@dataclass(frozen=True, eq=False)
class Groups(Mapping[str, GroupStatus]):
    """A read-only mapping of names to groups. Pickles of release 0.1.0 name it `fabric_pg._status.Groups`."""

    _groups: tuple[GroupStatus, ...] = ()

    def __getitem__(self, name: str) -> GroupStatus:
        return {group.name: group for group in self._groups}[name]

    def __iter__(self) -> Iterator[str]:
        return (group.name for group in self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass(frozen=True)
class Status:
    """One rank's view at one moment. `failure` is the message of the job's first cause.

    `groups` and the totals count the collective's own calls. `traffic` has torch's process groups, with the calls of
    `torch.distributed`, DDP, FSDP and Lightning.
    """

    groups: Mapping[str, GroupStatus]
    pending: tuple[PendingCall, ...]
    failure: str | None
    stop_requested: bool
    generation: int
    traffic: tuple[GroupStatus, ...] = ()

    @property
    def calls(self) -> int:
        """The calls of all open groups."""
        return sum(group.calls for group in self.groups.values())

    @property
    def bytes(self) -> int:
        """The bytes of all open groups."""
        return sum(group.bytes for group in self.groups.values())

    @property
    def waited(self) -> float:
        """The seconds spent waiting in all open groups."""
        return sum(group.waited for group in self.groups.values())

    def __str__(self) -> str:
        lines = [_summarise(group) for group in self.groups.values()] or ["no group is open"]
        lines += [f"torch's {_summarise(group)}" for group in self.traffic]
        lines += [f"pending for {op.seconds:.1f} s in {op.group}: {op.call} at {op.source}" for op in self.pending]
        if self.stop_requested:
            lines.append("a stop is requested")
        if self.failure is not None:
            lines.append(f"failed: {self.failure}")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"groups": dict(self.groups)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, groups=Groups(tuple(state["groups"].values())))


def snapshot(runtime: Runtime) -> Status:
    generation, failure = runtime.generation, runtime.failure
    ops = runtime.current.control.tracker.pending() if runtime.has_open_groups else []
    pending = tuple(map(_describe_op, ops))
    groups = Groups(tuple(_describe_group(comm, pending) for comm in list(runtime.groups.comms.values())))
    number = 0 if generation is None else generation.number
    lanes = runtime.current.traffic.lanes() if runtime.has_open_groups else []
    traffic = tuple(_describe_lane(lane, ops) for lane in lanes)
    return Status(
        groups, pending, None if failure is None else failure.full_message, runtime.is_stop_requested, number, traffic
    )


def _summarise(group: GroupStatus) -> str:
    return (
        f"{group.name}: {len(group.ranks)} ranks on {group.backend} and {group.transport}, {group.calls:,} calls, "
        f"{group.bytes:,} bytes, waited {group.waited:.3f} s"
    )


def _describe_lane(lane: Lane, ops: list[PendingOp]) -> GroupStatus:
    members, counters, backend = lane.members, lane.counters, lane.key.partition("/")[0]
    transport, waited = (
        backend if lane.transport is None else lane.transport.name,
        lane.control.journal.waited_in(lane.key),
    )
    own = tuple(_describe_op(op) for op in ops if op.key == lane.key)
    return GroupStatus(members.name, members.ranks, transport, backend, counters.calls, counters.bytes, waited, own)


def _describe_op(op: PendingOp) -> PendingCall:
    return PendingCall(op.group, op.call.op, str(op.call), op.call.number, op.call.source, clock.now() - op.started)


def _describe_group(comm: Communicator, pending: tuple[PendingCall, ...]) -> GroupStatus:
    members, totals = comm.members, comm.totals()
    own = tuple(call for call in pending if call.group == members.name)
    return GroupStatus(
        members.name, members.ranks, comm.transport_name, comm.backend, totals.calls, totals.bytes, totals.waited, own
    )
