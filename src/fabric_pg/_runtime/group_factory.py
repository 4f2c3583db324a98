"""Connects the members of a group, and disconnects them."""

import contextlib
import functools
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch.distributed import ProcessGroup

from fabric_pg._c10d.abort import REAP_SECONDS
from fabric_pg._c10d.backends import backend_name, require_backend
from fabric_pg._c10d.groups import BorrowedGroup, GroupHolder
from fabric_pg._comm.atomicity import require_no_call_under_way
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.counters import Counters
from fabric_pg._comm.cpu import CpuExecutor
from fabric_pg._comm.cuda import CudaExecutor
from fabric_pg._comm.members import Members
from fabric_pg._comm.plan_cache import PlanCache
from fabric_pg._control.departure import drain
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import roll_call
from fabric_pg._control.store import LEFT, ControlStore
from fabric_pg._control.tracker import WORLD, PendingOp
from fabric_pg._control.waiting import await_transfer, meet, require_equal, tracking
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._foreign.lane import Connect, Lane
from fabric_pg._network import shared_memory
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._network.probe import CONNECT_SECONDS
from fabric_pg._network.shared_memory import ShmPreference, why_no_shm
from fabric_pg._process.clock import Deadline
from fabric_pg._process.limits import resource_limit_hit
from fabric_pg._process.logs import log
from fabric_pg._process.stacks import calling_line
from fabric_pg._process.threads import Task, run_in_parallel
from fabric_pg._runtime.backend_factory import BackendFactory
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.world import WorldSpec
from fabric_pg._transports.local import LocalTransport, MissingTransport
from fabric_pg._transports.nccl import NcclTransport
from fabric_pg._transports.protocol import BrokenConnectionError, Call, Transport
from fabric_pg._transports.shm.transport import ShmTransport

T = TypeVar("T")


def connect_interruptibly(control: ControlPlane, connect: Callable[[], T]) -> T:
    """Run one of torch's blocking constructors, and give up on it if the job fails."""
    task = Task("connect", connect)
    await_transfer(control, task)
    if isinstance(task.error, RuntimeError) and resource_limit_hit(task.error) is None:
        raise BrokenConnectionError(str(task.error))
    return task.result()


class GroupFactory:
    """Makes a generation's communicators. Each has a transport for our calls, and a process group for torch's."""

    def __init__(
        self,
        control: ControlPlane,
        spec: WorldSpec,
        settings: Settings,
        prefix: str,
        network: GlooNetwork,
        take_lanes: Callable[[list[ProcessGroup]], list[Lane]],
    ) -> None:
        """`take_lanes` hands over those of some process groups, for us to close."""
        self.control = control
        self._default_backend, self._default_timeout = spec.backend, spec.timeout
        self._settings = settings
        self._network = network
        self.check = False if network.binding is None else settings.check
        self._is_checked = self.check is not False
        self._backends = BackendFactory(spec, prefix, network, self._is_checked)
        self._times_made: Counter[str] = Counter()
        self._comms: list[Communicator] = []
        self._take_lanes = take_lanes

    def open(
        self,
        name: str,
        ranks: tuple[int, ...],
        backend: str | None = None,
        timeout: float | None = None,
        borrowed: ProcessGroup | None = None,
    ) -> Communicator:
        """Blocks until all of `ranks` have arrived. `borrowed` becomes the group's process group."""
        control, timeout = self.control, timeout or self._default_timeout
        backend = backend_name(borrowed) if borrowed else backend or self._default_backend
        require_backend(backend)
        control.raise_if_failed()
        members, key = Members.seen_by(control.rank, name, ranks), self._next_key(name, ranks)
        why_not_on_cpu = self._network.why_missing if members.size > 1 else ""
        if why_not_on_cpu and backend == "gloo":
            raise RuntimeError(why_not_on_cpu)
        control.submit(lambda store: store.declare(name, ranks))
        if members.index < 0:
            return Communicator(control, members, key, timeout, self._likely_transport(ranks), backend)
        holder = BorrowedGroup(borrowed, name) if borrowed else self._backends.new_group(members, key, backend, timeout)
        transport: Transport = LocalTransport(self._likely_transport(ranks))
        shm = None
        if members.size > 1:
            transport, shm = self._connect(members, key, backend, timeout, holder)
        cpu = CpuExecutor(control, members, key, shm or transport, self._is_checked)
        has_nccl = backend == "nccl" and members.size > 1
        cuda = CudaExecutor(cpu, NcclTransport(holder.get), self.check) if has_nccl else None
        # Each call in an adopted group must first see whether that is still there.
        is_adopted, counters = bool(borrowed) and name != WORLD, Counters()
        cache = PlanCache(control, members, key, counters, shm, cpu.numbers) if shm and not is_adopted else None
        comm = Communicator(
            control, members, key, timeout, cpu.transport.name, backend, cpu, cuda, holder, cache, is_adopted,
            why_not_on_cpu, counters=counters,
        )  # fmt: skip
        self._comms.append(comm)
        return comm

    def connector_for_torch(self, members: Members, name: str, timeout: float, needs_network: bool) -> Connect | None:
        """How a lane gets its transport. It is not that of a named group, whose calls are in an order of their own."""
        return (
            None
            if self._network.binding is None
            else functools.partial(self._connect_lane, members, name, timeout, needs_network)
        )

    def world_transport(self) -> Transport | None:
        world = self._comms[0].cpu
        return None if world is None or self._network.binding is None else world.transport

    def comms(self) -> list[Communicator]:
        """All that hold connections, which includes a destroyed one while it waits for its last calls."""
        return list(self._comms)

    def close(self, comms: Sequence[Communicator], lanes: Sequence[Lane] = ()) -> None:
        """Also closes the lanes of the process groups that end with `comms`."""
        holders = (comm.process_group for comm in comms if comm.process_group and comm.process_group.is_owned)
        lanes = [*lanes, *self._take_lanes([group for holder in holders if (group := holder.peek()) is not None])]
        deadline = self.stop_calls(comms, True, lanes)
        self.control.failure.await_abort(deadline)
        for key in (*(comm.key for comm in comms), *(key for lane in lanes for key in (lane.key, lane.store_key))):
            self.control.tracker.forget_group(key)
            self.control.journal.forget_group(key)
            self._network.abort_handles.drop(key)
        self.control.submit(functools.partial(self._clear_store, comms, lanes))
        self._disconnect(comms, deadline, lanes)
        for comm in set(comms).intersection(self._comms):
            self._comms.remove(comm)

    def stop_calls(self, comms: Sequence[Communicator], patient: bool, lanes: Sequence[Lane] = ()) -> Deadline:
        """Let the pending calls finish. Returns the deadline for the rest of the closing."""
        for comm in comms:
            comm.stop_calls()
        for comm in comms:
            if patient and comm.cuda is not None:
                comm.cuda.await_returned_calls()
        for lane in lanes:
            lane.stop_calls(patient)
        deadline = Deadline(self._settings.teardown_timeout)
        groups = {comm.key: comm.members.ranks for comm in comms if comm.members.index >= 0}
        groups |= {lane.key: lane.members.ranks for lane in lanes if lane.transport is not None}
        drain(self.control, groups, deadline, patient)
        return deadline

    def release(self, deadline: Deadline, lanes: Sequence[Lane]) -> None:
        """At the generation's end."""
        self._disconnect(self.comms(), deadline, lanes)
        self._backends.release()

    def _disconnect(self, comms: Sequence[Communicator], deadline: Deadline, lanes: Sequence[Lane] = ()) -> None:
        aborted = self.control.has_failed
        deadline = Deadline(min(deadline.remaining, REAP_SECONDS) if aborted else max(deadline.remaining, REAP_SECONDS))
        steps: list[Callable[[], None]] = [
            functools.partial(comm.close_transports, deadline.remaining) for comm in comms
        ]
        steps += [functools.partial(comm.process_group.close, aborted) for comm in comms if comm.process_group]
        steps += [lane.close for lane in lanes]
        # NCCL shuts down in step with the other members, who may take their groups in another order.
        for error in run_in_parallel("reaper", steps, deadline):
            if not (aborted and isinstance(error, TimeoutError)):
                log.warning("Could not close a process group: %r", error)

    def _clear_store(self, comms: Sequence[Communicator], lanes: Sequence[Lane], store: ControlStore) -> None:
        for lane in lanes:
            if lane.store_key:
                store.clear_group(lane.key, lane.members.size, self._backends.keys_of(lane.store_key, lane.members))
        for comm in comms:
            store.withdraw_declaration(comm.members.name)
            if comm.members.index >= 0 and comm.members.size > 1:
                store.clear_group(comm.key, comm.members.size, self._backends.keys_of(comm.key, comm.members))

    def _next_key(self, name: str, ranks: tuple[int, ...]) -> str:
        """Made only of what all members know alike, never of what else this rank has created."""
        digest = hashlib.sha256(json.dumps([name, ranks]).encode()).hexdigest()[:20]
        self._times_made[digest] += 1
        return f"{digest}-{self._times_made[digest]}"

    def _likely_transport(self, ranks: tuple[int, ...]) -> str:
        """For a rank that connects to nobody in this group."""
        if self._network.binding is None:
            return MissingTransport().name
        could_share = self.control.processes.are_on_one_machine(ranks) and not why_no_shm(self._settings.network)
        return ShmTransport.name if could_share else self._network.binding.transport

    def _connect(
        self, members: Members, key: str, backend: str, timeout: float, holder: GroupHolder
    ) -> tuple[Transport, ShmTransport | None]:
        control, verb = self.control, "create" if holder.is_owned else "adopt"
        with self._opening(members, key, Call(verb, (repr(members.name), str(list(members.ranks)))), timeout) as op:
            own = [f"{verb} on {backend}", ShmPreference.of(self._settings.network)]
            values = meet(control, op, own, lambda: self._check_absentees(op))
            require_equal(control, Reason.BACKENDS_DIFFER, {rank: row[0] for rank, row in values.items()}, op)
            op.restart_timeout(max(timeout, CONNECT_SECONDS))
            transport = connect_interruptibly(control, lambda: self._backends.new_transport(members, key, timeout))
            connect_interruptibly(control, holder.get)
            if self._network.binding is None:
                return transport, None
            return transport, self._share_memory(members, op, {rank: row[1] for rank, row in values.items()}, transport)

    def _connect_lane(
        self, members: Members, name: str, timeout: float, needs_network: bool, check: Callable[[], None]
    ) -> tuple[Transport | None, str]:
        """The call that needs it is the pending one, and has the deadline."""
        key = self._next_key(f"/{name}", members.ranks)
        op = PendingOp(members.name, key, Call("connect", number=0), members.ranks, timeout)
        preferences = meet(self.control, op, ShmPreference.of(self._settings.network), check)
        if (shm := self._share_memory(members, op, preferences, MissingTransport())) is not None:
            return shm, key
        if not needs_network:
            return None, key
        return connect_interruptibly(self.control, lambda: self._backends.new_transport(members, key, timeout)), key

    def _opening(
        self, members: Members, key: str, call: Call, timeout: float
    ) -> contextlib.AbstractContextManager[PendingOp]:
        require_no_call_under_way()
        call = replace(call, number=0, source=calling_line())
        return tracking(self.control, PendingOp(members.name, key, call, members.ranks, timeout))

    def _share_memory(
        self, members: Members, op: PendingOp, values: dict[int, Any], p2p: Transport
    ) -> ShmTransport | None:
        control, preferences = self.control, {rank: ShmPreference(*values[rank]) for rank in members.ranks}
        all_gather = functools.partial(meet, control, replace(op, key=f"{op.key}/memory"))
        is_one_machine = control.processes.are_on_one_machine(members.ranks)
        link = shared_memory.connect(control.rank, preferences, is_one_machine, all_gather)
        if not isinstance(link, str):
            return ShmTransport(link, members.ranks, members.index, self._is_checked, p2p)
        if any(preference.is_required for preference in preferences.values()):
            raise ValueError(
                f"`transport` is 'shm', but group {members.name!r} cannot share memory: {link}. Use 'auto'."
            )
        log.debug("Group %r does not share memory: %s.", members.name, link)
        return None

    def _check_absentees(self, op: PendingOp) -> None:
        """Fail before the deadline if a missing member never will arrive."""
        control = self.control
        declared, beats = control.request(lambda store: (store.declarations(op.group, op.peers), store.beats(op.peers)))
        if all(tuple(ranks) == op.peers for ranks in declared.values()) and LEFT not in beats.values():
            return
        reports, is_overdue = roll_call(control, set(op.peers)), op.waited >= op.timeout - 0.5
        if cause := blame.for_unopenable_group(control.rank, op.record(), declared, reports, is_overdue):
            control.fail_and_raise(cause)
