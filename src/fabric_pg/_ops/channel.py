"""An open group on this rank: the one door through which its calls go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._arguments import Duration, as_seconds
from fabric_pg._compat import CPU
from fabric_pg._control.job import Job
from fabric_pg._errors import GroupClosedError, GroupError, NotAMemberError
from fabric_pg._ops.atomicity import all_or_nothing, begin_exchange, nested_call_error
from fabric_pg._ops.gpu_calls import GpuCalls
from fabric_pg._ops.host_calls import HostCalls
from fabric_pg._ops.members import Members
from fabric_pg._ops.plan import Plan, calling_line
from fabric_pg._ops.reductions import Engine
from fabric_pg._ops.repeats import Repeats
from fabric_pg._ops.tally import Tally, Waiting
from fabric_pg._ops.work import Work
from fabric_pg._transports.process_groups import BorrowedGroup, OwnedGroup

T = TypeVar("T")


@dataclass(eq=False)
class Channel:
    job: Job
    members: Members
    key: str
    timeout: float
    transport_name: str
    backend: str
    # A non-member has none of these three.
    host: HostCalls | None = None
    gpu: GpuCalls | None = None
    process_group: OwnedGroup | BorrowedGroup | None = None
    # An adopted group ends with the process group that it names.
    is_adopted: bool = False
    is_closed: bool = False
    # Set in an NCCL job that had to start without Gloo.
    why_not_on_cpu: str = ""
    # Set over shared memory.
    repeats: Repeats | None = None
    tally: Tally = field(default_factory=Tally)

    def device_for(self, tensors: Sequence[Tensor]) -> torch.device:
        """Where the call's buffers belong. What NCCL does not carry goes through the CPU."""
        device = tensors[0].device
        if self.members.size == 1:
            return device
        if self.gpu is None:
            return CPU
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise ValueError(f"The tensors of this call are on {sorted(map(str, devices))}. Move them to one.")
        return device if device.type == "cuda" else CPU

    def engine_for(self, device: torch.device) -> Engine:
        if self.gpu is not None and device != CPU:
            return "nccl"
        return "shm" if self.transport_name == "shm" and self.members.size > 1 else "gloo"

    def hand_out_process_group(self) -> ProcessGroup:
        self.require_usable()
        assert self.process_group is not None
        return self.process_group.hand_out()

    @all_or_nothing(lambda channel: channel)
    def run(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> T:
        """A whole operation of one exchange. The methods that follow are for use inside `all_or_nothing`."""
        return self.exchange(prepare, timeout)

    def exchange(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> T:
        """Validate a call, make it, and wait for it."""
        return self._see_through(*self._admit(prepare, timeout), host_waits=timeout is not None)

    def exchange_and_remember(
        self, planner: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Duration | None
    ) -> T:
        plan, seconds = self._admit(lambda: planner(self, *arguments), timeout)
        result = self._see_through(plan, seconds, host_waits=timeout is not None)
        if self.repeats is not None and plan.device == CPU:
            self.repeats.record(planner, arguments, timeout, plan, seconds)
        return result

    def start(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> Work[T]:
        """Validate a call and start it."""
        plan, seconds = self._admit(prepare, timeout)
        assert self.host is not None
        with Waiting(self.job, self.tally, self.members.name, plan.call.op):
            if self.gpu is not None and plan.device != CPU:
                work = self.gpu.start(plan, seconds, async_op=True, host_waits=timeout is not None)
            else:
                work = self.host.start(plan, seconds)
        work._tally = self.tally
        return work

    def skip_call(self) -> None:
        if self.host is not None:
            self.host.skip_number()

    def fail_with(self, error: BaseException) -> None:
        if self.host is not None and not isinstance(error, GroupError) and self.job.is_own_process:
            self.job.fail_with(error)

    def stop_calls(self) -> None:
        self.is_closed = True
        self.job.ledger.obstacles(self.key).add("closed")

    def close_transports(self, seconds: float) -> None:
        if self.gpu is not None:
            self.gpu.close()
        if self.host is not None:
            self.host.close(seconds)

    def _see_through(self, plan: Plan[T], seconds: float, host_waits: bool) -> T:
        assert self.host is not None
        with Waiting(self.job, self.tally, self.members.name, plan.call.op):
            if self.gpu is not None and plan.device != CPU:
                return self.gpu.start(plan, seconds, async_op=False, host_waits=host_waits).wait()
            return self.host.run(plan, seconds)

    def _admit(self, prepare: Callable[[], Plan[T]], timeout: Duration | None) -> tuple[Plan[T], float]:
        self.require_usable()
        assert self.host is not None
        seconds = self.timeout if timeout is None else as_seconds("timeout", timeout)
        if self.repeats is not None and self.repeats.is_interrupted:
            raise nested_call_error()
        plan = prepare()
        if self.why_not_on_cpu and plan.device == CPU:
            raise RuntimeError(self.why_not_on_cpu)
        plan.call.source = plan.call.source or calling_line()
        self.tally.calls += 1
        self.tally.bytes += plan.request.nbytes
        begin_exchange()
        if not plan.request.is_message:
            self.host.confirm_skips(seconds)
        return plan, seconds

    def require_usable(self) -> None:
        if self.job.failure is not None:
            self.job.is_reported = True
            raise self.job.failure.error()
        if self.is_closed:
            raise GroupClosedError(f"Group {self.members.name!r} is being destroyed or torn down.")
        if self.process_group is None:
            raise NotAMemberError(
                f"Rank {self.job.rank} is not a member of group {self.members.name!r}, whose ranks are "
                f"{self.members.listing}. Put the call under `if group.is_member:`."
            )
        if self.is_adopted:
            self.process_group.get()
        self.job.require_own_process()
