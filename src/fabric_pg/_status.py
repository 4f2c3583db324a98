"""What `collective.status()` returns."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fabric_pg._control.ledger import Wait
from fabric_pg._ops.channel import Channel
from fabric_pg._scope import Scope


@dataclass(frozen=True)
class PendingCall:
    """A call that has begun on this rank and not ended. Messages have no `number`."""

    group: str
    op: str
    call: str
    number: int | None
    source: str
    seconds: float


@dataclass(frozen=True)
class GroupStatus:
    """`calls`, `bytes` and `waited` are this rank's, since the group was opened."""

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
    """Pickles of release 0.1.0 name this class."""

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
    """One rank's view at one moment. `failure` is the message of the job's first cause."""

    groups: Mapping[str, GroupStatus]
    pending: tuple[PendingCall, ...]
    failure: str | None
    stop_requested: bool
    generation: int

    @property
    def calls(self) -> int:
        return sum(group.calls for group in self.groups.values())

    @property
    def bytes(self) -> int:
        return sum(group.bytes for group in self.groups.values())

    @property
    def waited(self) -> float:
        return sum(group.waited for group in self.groups.values())

    def __str__(self) -> str:
        lines = [
            f"{it.name}: {len(it.ranks)} ranks on {it.backend} and {it.transport}, {it.calls:,} calls, "
            f"{it.bytes:,} bytes, waited {it.waited:.3f} s"
            for it in self.groups.values()
        ] or ["no group is open"]
        lines += [f"pending for {it.seconds:.1f} s in {it.group}: {it.call} at {it.source}" for it in self.pending]
        lines += ["a stop is requested"] * self.stop_requested
        lines += [f"failed: {self.failure}"] * (self.failure is not None)
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"groups": dict(self.groups)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, groups=Groups(tuple(state["groups"].values())))


def snapshot(scope: Scope) -> Status:
    job = scope.job
    pending = tuple(map(_describe_wait, job.ledger.pending())) if job is not None and scope.is_open else ()
    channels = list(scope.channels.values())
    groups = Groups(tuple(_describe_channel(channel, pending) for channel in channels))
    failure = job.failure.message if job and job.failure else None
    return Status(groups, pending, failure, scope.is_stop_requested, job.generation if job else 0)


def _describe_wait(wait: Wait) -> PendingCall:
    call = wait.call
    return PendingCall(wait.group, call.op, str(call), call.number, call.source, time.monotonic() - wait.started)


def _describe_channel(channel: Channel, pending: tuple[PendingCall, ...]) -> GroupStatus:
    name, tally = channel.members.name, channel.tally
    own = tuple(call for call in pending if call.group == name)
    calls, nbytes, waited = (0, 0, 0.0) if channel.repeats is None else channel.repeats.totals()
    return GroupStatus(
        name,
        channel.members.ranks,
        channel.transport_name,
        channel.backend,
        tally.calls + calls,
        tally.bytes + nbytes,
        tally.waited + waited,
        own,
    )
