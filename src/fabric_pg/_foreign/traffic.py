"""One generation's end of the door: which process groups it takes, and the lane of each."""

import math
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._c10d import door
from fabric_pg._c10d.backends import backend_for, is_gloo, is_nccl
from fabric_pg._c10d.groups import common_name
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._c10d.tables import is_registered
from fabric_pg._c10d.work import drop_latest
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.cuda import CheckMode
from fabric_pg._comm.fence import StepFence
from fabric_pg._comm.members import Members
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import WORLD
from fabric_pg._diagnosis.positions import record_earlier
from fabric_pg._diagnosis.records import RankReport
from fabric_pg._errors import CollectiveError
from fabric_pg._foreign.gloo_lane import GlooLane
from fabric_pg._foreign.lane import BeforeReduction, Connect, Lane, LaneSpec
from fabric_pg._foreign.nccl_lane import NcclLane
from fabric_pg._foreign.origins import Origins
from fabric_pg._foreign.stream_timer import StreamTimer
from fabric_pg._foreign.symptoms import Symptoms
from fabric_pg._process.stacks import ProgramThread, threads_at_work
from fabric_pg._process.threads import OtherThreads
from fabric_pg._transports.p2p.channel import Channel

# A thread that stands still in one of these waits for other ranks, in native code.
_MODULES_THAT_WAIT = (
    "fabric_pg._c10d.backends", "fabric_pg._c10d.door", "fabric_pg._c10d.intercept", "fabric_pg._c10d.work",
    "torch.distributed.distributed_c10d", "torch.distributed.utils", "torch.nn.parallel.distributed",
)  # fmt: skip


class Scope(Protocol):
    """The process groups of a generation."""

    former: "weakref.WeakSet[ProcessGroup]"

    def with_traffic(self) -> list[ProcessGroup]: ...


class Connections(Protocol):
    """Where lanes get their transports."""

    @property
    def check(self) -> CheckMode: ...

    def connector_for_torch(
        self, members: Members, key: str, timeout: float, needs_network: bool
    ) -> Connect | None: ...

    def world_channel(self) -> Channel | None: ...

    def close(self, comms: Sequence[Communicator], lanes: Sequence[Lane]) -> None: ...


class Traffic:
    """The door's handler for one generation. After a failure it stays, so that the aborted groups raise the cause."""

    def __init__(
        self, control: ControlPlane, scope: Scope, origins: Origins, fence: StepFence, before_reduction: BeforeReduction
    ) -> None:
        self.origins = origins
        self.symptoms = Symptoms(control, lambda: [lane.latest for lane in self.lanes() if lane.latest])
        self.program = ProgramThread()
        self.stream_timer = StreamTimer(control.journal)
        self._control = control
        self._before_reduction = before_reduction
        self._scope = scope
        self._fence = fence
        self._connections: Connections | None = None
        # By the type of the device.
        self._routes: weakref.WeakKeyDictionary[ProcessGroup, dict[str, Lane]] = weakref.WeakKeyDictionary()
        self._lanes: dict[Lane, weakref.ref[ProcessGroup]] = {}
        self._older_threads = OtherThreads(())
        self._only_threads: OtherThreads | None = None
        self._is_stopped = False
        self._lock = threading.RLock()

    @property
    def holds_program(self) -> bool:
        """Whether the program, if it stands still, does so for a foreign call, or in torch's set-up of a group."""
        waits = (op for op in self._control.tracker.tracked() if op.is_foreign and op.timeout < math.inf)
        if any(op.blocking or op.thread is not None for op in waits):
            return True
        return self.is_in_torch_distributed

    @property
    def is_in_torch_distributed(self) -> bool:
        return self.program.innermost_module() in _MODULES_THAT_WAIT

    def open(self, connections: Connections, takes_all: bool) -> None:
        """Every rank calls this at the same point of its calls: as the job opens, and as a run begins."""
        if self._control.size == 1 or (door.handlers()[:1] == (self,) and self._only_threads is None):
            return
        # A thread that is at work already, as for `async_save`, is at another point on each rank.
        self._connections, self._older_threads, self._only_threads = connections, OtherThreads(threads_at_work()), None
        for earlier in door.handlers():
            if isinstance(earlier, Traffic) and earlier is not self:
                earlier.step_back(self._older_threads if takes_all else None)
        door.add_handler(self)

    def step_back(self, threads: OtherThreads | None) -> None:
        """For a later generation, which takes the calls of all but these `threads`, or only those of its own groups.

        This one does not take over again as that closes, since the ranks may close it between different calls.
        """
        if self._connections is None and not self._scope.former:
            door.remove_handler(self)
        elif self._only_threads is None:
            self._only_threads = threads

    def take_lanes(self, groups: list[ProcessGroup]) -> list[Lane]:
        with self._lock:
            lanes = [lane for lane, ref in self._lanes.items() if ref() in groups]
            for lane in lanes:
                del self._lanes[lane]
            return lanes

    def lanes(self) -> list[Lane]:
        return list(self._lanes)

    def await_checks(self) -> None:
        for lane in self.lanes():
            if isinstance(lane, NcclLane):
                lane.await_checks()

    def meet(self, group: ProcessGroup, op: str) -> None:
        """Wait for all members of an NCCL group, as in one of its calls."""
        if isinstance(lane := self.lane_of(group, "cuda"), NcclLane) and group.bound_device_id is not None:
            lane.meet(self.origins.describe(op, (), sys._getframe()), group.bound_device_id)

    def describe_program(self, report: RankReport) -> None:
        """Fills in a full report."""
        waiting = {op.thread for op in self._control.tracker.tracked()}
        report["free_threads"] = [name for thread, name in threads_at_work().items() if thread not in waiting][:8]
        report["line"], report["moment"] = self.program.line(), self.origins.moment()
        report["recent"] = record_earlier(self.origins.recent())

    def unused_lanes(self) -> dict[str, int]:
        """A count of no calls for each lane that the groups could have."""
        groups = filter(is_registered, self._scope.with_traffic())
        return {_key(group, kind): 0 for group in groups for kind in ("gloo", "nccl")}

    def stop(self) -> list[Lane]:
        """Make no more lanes, and give those that there are."""
        with self._lock:
            self._is_stopped = True
            return self.lanes()

    def close(self) -> None:
        """Call it once the lanes are closed."""
        self._connections = None
        self._routes.clear()
        self._lanes.clear()
        self.stream_timer.clear()
        if not self._control.has_failed:
            door.remove_handler(self)

    def make(self, invocation: Invocation) -> Any:
        try:
            lane = self.lane_of(invocation.group, invocation.device_type)
            return NotImplemented if lane is None else lane.make(invocation)
        except RuntimeError as error:
            # Programs catch the timeout of `monitored_barrier`, which looks like a broken connection.
            op = invocation.name.strip("_")
            failure = None if op == "monitored_barrier" else self.symptoms.failure_behind(error, op)
            if failure is not None or isinstance(error, CollectiveError):
                self._control.failure.mark_delivered()
            if failure is not None:
                raise failure from error
            raise

    def lane_of(self, group: ProcessGroup, device_type: str) -> Lane | None:
        """None if this thread's calls on the group are not ours to make."""
        if self._control.failure.cause is not None and (group in self._scope.former or group in self._routes):
            self._control.raise_if_failed()
        if self._connections is None or not is_registered(group):
            return None
        if self._older_threads.has_current() or (self._only_threads and not self._only_threads.has_current()):
            return None
        lanes = self._routes.get(group)
        return (lanes and lanes.get(device_type)) or self._add_lane(group, device_type)

    def await_tensor(self, tensor: Tensor) -> None:
        drop_latest()
        for lane in self.lanes():
            for call in list(lane.async_calls) if isinstance(lane, GlooLane) else ():
                if call.writes_to(tensor):
                    call.finish()
        if self._control.has_failed and self is door.handlers()[0] and self._connections is not None:
            with self._control.failure.delivering():
                self._control.raise_if_failed()

    def _add_lane(self, group: ProcessGroup, device_type: str) -> Lane | None:
        backend = backend_for(group, device_type)
        is_known = backend is not None and (is_nccl(backend) or is_gloo(backend))
        if not is_known or group.size() == 1 or group not in self._scope.with_traffic():
            return None
        with self._lock:
            if (connections := self._connections) is None or self._is_stopped:
                return None
            self._close_lanes_of_destroyed_groups(connections)
            key, lanes = _key(group, "nccl" if is_nccl(backend) else "gloo"), self._routes.setdefault(group, {})
            if (lane := next((lane for lane in lanes.values() if lane.key == key), None)) is None:
                lane = self._new_lane(connections, group, backend, key)
                self._lanes[lane] = weakref.ref(group)
            lanes[device_type] = lane
            return lane

    def _new_lane(self, connections: Connections, group: ProcessGroup, backend: Any, key: str) -> Lane:
        control, timeout = self._control, backend.options._timeout.total_seconds()
        members = Members.seen_by(control.rank, _title(group), tuple(dist.get_process_group_ranks(group)))
        # Unchecked, a transport over the network would have nothing to add to the group's own Gloo.
        needs_network = is_nccl(backend) or connections.check is not False
        connect = connections.connector_for_torch(members, key, timeout, needs_network)
        spec = LaneSpec(
            control, self.origins, members, key, backend, connections.check, connect, self._before_reduction
        )
        if is_nccl(backend):
            return NcclLane(spec, connections.world_channel(), self._fence, self.stream_timer)
        return GlooLane(spec)

    def _close_lanes_of_destroyed_groups(self, connections: Connections) -> None:
        """torch does not tell when a group is destroyed. A program that keeps making groups comes here often enough."""
        gone = [lane for lane, ref in list(self._lanes.items()) if (group := ref()) is None or not is_registered(group)]
        for lane in gone:
            del self._lanes[lane]
        if gone:
            connections.close((), gone)


def _key(group: ProcessGroup, kind: str) -> str:
    return f"{kind}/{common_name(group)}"


def _title(group: ProcessGroup) -> str:
    if group is dist.group.WORLD:
        return WORLD
    return str(group.group_name if group.group_desc in ("", "undefined") else group.group_desc)
