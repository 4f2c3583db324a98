"""An open group on this rank. Every call of the group goes through it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._arguments import Duration, as_seconds
from fabric_pg._c10d.groups import GroupHolder
from fabric_pg._comm.atomicity import all_or_nothing, begin_exchange, return_to
from fabric_pg._comm.counters import Counters, WaitTimer
from fabric_pg._comm.cpu import CpuExecutor
from fabric_pg._comm.cuda import CudaExecutor
from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Plan
from fabric_pg._comm.plan_cache import PlanCache, Replay
from fabric_pg._comm.work import JointWork, Work
from fabric_pg._compat import CPU
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._errors import GroupClosedError, GroupError, NotAMemberError, nested_call_error
from fabric_pg._process.clock import Deadline
from fabric_pg._process.stacks import calling_line
from fabric_pg._transports.protocol import Call, Capabilities

T = TypeVar("T")


class Connection(Protocol):
    """What stands between a member and its process group."""

    def wait(self) -> None: ...

    def withdraw(self, deadline: Deadline) -> None: ...


@dataclass(eq=False)
class Communicator:
    """Validates a group's calls, counts them, and hands each to the executor for its device."""

    control: ControlPlane
    members: Members
    key: str
    timeout: float
    transport_name: str
    backend: str
    # A non-member has none of these three.
    cpu: CpuExecutor | None = None
    cuda: CudaExecutor | None = None
    process_group: GroupHolder | None = None
    # Only with the C module.
    plan_cache: PlanCache | None = None
    # An adopted group ends with the process group that it names.
    is_adopted: bool = False
    # Why CPU tensors are refused, in an NCCL job that had to start without Gloo.
    why_not_on_cpu: str = ""
    # Of a process group that connects only once it is asked for.
    connection: Connection | None = None
    is_closed: bool = False
    counters: Counters = field(default_factory=Counters)

    def device_for(self, tensors: Sequence[Tensor]) -> torch.device:
        """Where the call's buffers belong. What NCCL does not carry goes through the CPU."""
        device = tensors[0].device
        if self.members.size == 1:
            return device
        if self.cuda is None:
            return CPU
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise ValueError(f"The tensors of this call are on {sorted(map(str, devices))}. Move them to one.")
        return device if device.type == "cuda" else CPU

    def capabilities_for(self, device: torch.device) -> Capabilities:
        executor = self.cuda if self.cuda is not None and device != CPU else self.cpu
        assert executor is not None
        return executor.transport.capabilities

    def expose_process_group(self) -> ProcessGroup:
        self.require_usable()
        assert self.process_group is not None
        if self.connection is not None:
            with self.control.failure.delivering():
                self.connection.wait()
        return self.process_group.expose()

    def totals(self) -> Counters:
        calls, nbytes, waited = (0, 0, 0.0) if self.plan_cache is None else self.plan_cache.totals()
        return Counters(self.counters.calls + calls, self.counters.bytes + nbytes, self.counters.waited + waited)

    @all_or_nothing(lambda comm: comm)
    def run(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> T:
        """A whole operation of one exchange. The methods that follow are for use inside `all_or_nothing`."""
        return self.exchange(prepare, timeout)

    def exchange(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> T:
        """Validate a call, make it, and wait for it."""
        return self._run_plan(*self._validate(prepare, timeout), host_waits=timeout is not None)

    def exchange_and_cache(
        self, planner: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Duration | None
    ) -> T:
        return self._run_plan(*self._validate_and_cache(planner, arguments, timeout), host_waits=timeout is not None)

    def start(self, planner: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Duration | None) -> Work[T]:
        """Validate a call and start it."""
        plan, seconds = self._validate_and_cache(planner, arguments, timeout)
        assert self.cpu is not None
        with WaitTimer(self.control, self.counters, self.key, self.members.name, plan.call):
            if self.cuda is not None and plan.device != CPU:
                (work,) = self.cuda.start([plan], seconds, async_op=True, host_waits=timeout is not None)
            else:
                work = self.cpu.start(plan, seconds)
        return work._counted_in(self.counters)

    def replay_or_exchange(
        self, planner: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Duration | None
    ) -> T:
        if (plan_cache := self.plan_cache) is not None:
            stage = begin_exchange()
            if (result := plan_cache.run(planner, arguments, timeout)) is not Replay.MISS:
                return plan_cache.finish_in_operation() if result is Replay.UNFINISHED else result  # type: ignore[no-any-return]
            return_to(stage)
        return self.exchange_and_cache(planner, arguments, timeout)

    def start_messages(
        self, op: str, prepare: Callable[[], list[Plan[Any]]], result: T, timeout: Duration | None
    ) -> Work[T]:
        """Validate several point-to-point calls, and start them all before any is waited for."""
        seconds = self._seconds_for(timeout)
        plans = prepare()
        self._admit(plans, seconds)
        call = Call(op, source=calling_line())
        assert self.cpu is not None
        with WaitTimer(self.control, self.counters, self.key, self.members.name, call):
            parts = [self.cpu.start(plan, seconds) for plan in plans if plan.device == CPU]
            if self.cuda is not None and (on_gpu := [plan for plan in plans if plan.device != CPU]):
                parts += self.cuda.start(on_gpu, seconds, async_op=True, host_waits=timeout is not None)
        whole = PendingOp(self.members.name, self.key, call, (), math.inf)
        return JointWork(self.control, whole, parts, result)._counted_in(self.counters)

    def skip_call(self) -> None:
        if self.cpu is not None:
            self.cpu.skip_number()

    def fail_with(self, error: BaseException) -> None:
        if self.cpu is not None and not isinstance(error, GroupError) and self.control.is_own_process:
            self.control.fail_with(error)

    def stop_calls(self) -> None:
        self.is_closed = True
        self.control.tracker.blockers(self.key).add("closed")

    def close_transports(self, seconds: float) -> None:
        if self.cuda is not None:
            self.cuda.close()
        if self.cpu is not None:
            self.cpu.close(seconds)

    def require_usable(self) -> None:
        if self.control.failure.cause is not None:
            with self.control.failure.delivering():
                self.control.raise_if_failed()
        if self.is_closed:
            raise GroupClosedError(f"Group {self.members.name!r} is being destroyed or torn down.")
        if self.process_group is None:
            raise NotAMemberError(
                f"Rank {self.control.rank} is not a member of group {self.members.name!r}, whose ranks are "
                f"{self.members.listing}. Put the call under `if group.is_member:`."
            )
        if self.is_adopted:
            self.process_group.get()
        self.control.require_own_process()

    def _run_plan(self, plan: Plan[T], seconds: float, host_waits: bool) -> T:
        assert self.cpu is not None
        with WaitTimer(self.control, self.counters, self.key, self.members.name, plan.call):
            if self.cuda is not None and plan.device != CPU:
                work: Work[T] = self.cuda.start([plan], seconds, async_op=False, host_waits=host_waits)[0]
                return work.wait()
            return self.cpu.run(plan, seconds)

    def _validate(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> tuple[Plan[T], float]:
        seconds = self._seconds_for(timeout)
        plan = prepare()
        self._admit([plan], seconds)
        return plan, seconds

    def _validate_and_cache(
        self, planner: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Duration | None
    ) -> tuple[Plan[T], float]:
        plan, seconds = self._validate(lambda: planner(self, *arguments), timeout)
        if self.plan_cache is not None and plan.device == CPU:
            self.plan_cache.record(planner, arguments, timeout, plan, seconds)
        return plan, seconds

    def _seconds_for(self, timeout: Duration | None) -> float:
        """Also raises if the group can take no call now."""
        self.require_usable()
        seconds = self.timeout if timeout is None else as_seconds("timeout", timeout)
        if self.plan_cache is not None and self.plan_cache.is_interrupted:
            raise nested_call_error()
        return seconds

    def _admit(self, plans: Sequence[Plan[Any]], seconds: float) -> None:
        assert self.cpu is not None
        if self.why_not_on_cpu and any(plan.device == CPU for plan in plans):
            raise RuntimeError(self.why_not_on_cpu)
        for plan in plans:
            plan.call.source = plan.call.source or calling_line()
            self.counters.add_call(plan.request.nbytes)
            self.control.journal.note_call(self.members.name, plan.call)
            begin_exchange()
            if not plan.request.is_p2p:
                self.cpu.confirm_skips(seconds)
