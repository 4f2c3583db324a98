"""Connects the members of a group, and disconnects them."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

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
from fabric_pg._control.summons import Summons
from fabric_pg._control.tracker import WORLD, PendingOp
from fabric_pg._control.waiting import await_transfer, connect_interruptibly, meet, require_equal, tracking
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._foreign.lane import Connect, Lane
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._network.probe import CONNECT_SECONDS
from fabric_pg._network.shared_memory import Exchange, SharedMemory
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log
from fabric_pg._process.stacks import calling_line
from fabric_pg._process.threads import run_in_parallel
from fabric_pg._runtime.backend_factory import BackendFactory
from fabric_pg._runtime.on_demand import OnDemandConnection
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.wiring import Wiring
from fabric_pg._runtime.world import WorldSpec
from fabric_pg._transports.local import LocalTransport, MissingTransport
from fabric_pg._transports.nccl import NcclTransport
from fabric_pg._transports.p2p.channel import Channel
from fabric_pg._transports.protocol import Call, Request, Transport
from fabric_pg._transports.shm import native
from fabric_pg._transports.shm.transport import ShmTransport


class GroupFactory:
    """Makes a generation's communicators. Each has a transport for our calls, and a process group for torch's."""

    def __init__(
        self,
        control: ControlPlane,
        spec: WorldSpec,
        settings: Settings,
        prefix: str,
        network: GlooNetwork,
        memory: SharedMemory,
        summons: Summons,
        take_lanes: Callable[[list[ProcessGroup]], list[Lane]],
    ) -> None:
        """`take_lanes` hands over those of some process groups, for us to close."""
        self.control = control
        self._default_backend, self._default_timeout = spec.backend, spec.timeout
        self._settings = settings
        self._network = network
        self.check = False if network.binding is None else settings.check
        self._is_checked = self.check is not False
        self._backends = BackendFactory(spec, prefix, network)
        self._memory = memory
        self._summons = summons
        self._launch_timeout = spec.launch_timeout
        self._wiring: Wiring | None = None
        self._times_made: Counter[str] = Counter()
        self._comms: list[Communicator] = []
        self._take_lanes = take_lanes

    def connect_hosts(self) -> None:
        """Every rank calls this, before the first group."""
        control = self.control
        if self._network.binding is not None and control.size > 1:
            with tracking(control, PendingOp.on_world("hosts", "setup", control.size, self._launch_timeout)) as op:
                exchange = self._meetings_of(op)
                self._wiring = Wiring(control, self._summons, self._backends, self._memory, exchange, self._is_checked)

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
        channel = connection = None
        if members.size > 1:
            if holder.is_owned and backend == "gloo":
                stand_in = functools.partial(self._backends.new_gloo, key=f"{key}/public", timeout=timeout)
                patience = max(timeout, CONNECT_SECONDS)
                connection = OnDemandConnection(control, self._summons, members, key, patience, holder.get, stand_in)
            transport, channel = self._connect(members, key, backend, timeout, holder)
        shm = transport if isinstance(transport, ShmTransport) else None
        cpu = CpuExecutor(control, members, key, transport, channel, self._is_checked)
        has_nccl = backend == "nccl" and members.size > 1
        cuda = CudaExecutor(cpu, NcclTransport(holder.get), self.check) if has_nccl else None
        # Each call in an adopted group must first see whether that is still there.
        is_adopted, counters = bool(borrowed) and name != WORLD, Counters()
        cache = None
        if native is not None and channel is not None and not is_adopted:
            cache = PlanCache(control, members, key, counters, shm, channel, cpu.numbers)
        comm = Communicator(
            control, members, key, timeout, cpu.transport.name, backend, cpu, cuda, holder, cache, is_adopted,
            why_not_on_cpu, connection, counters=counters,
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

    def world_channel(self) -> Channel | None:
        world = self._comms[0].cpu
        return None if world is None else world.channel

    def abort(self) -> None:
        if (wiring := self._wiring) is not None:
            wiring.abort()
        for executor in filter(None, (comm.cpu for comm in self.comms())):
            executor.transport.abort()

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
        for connection in filter(None, (comm.connection for comm in comms)):
            connection.withdraw(deadline)
        groups = {comm.key: comm.members.ranks for comm in comms if comm.members.index >= 0}
        groups |= {lane.key: lane.members.ranks for lane in lanes if lane.transport is not None}
        drain(self.control, groups, self._connected_ranks(), deadline, patient)
        return deadline

    def release(self, deadline: Deadline, lanes: Sequence[Lane]) -> None:
        """At the generation's end."""
        wiring, self._wiring = self._wiring, None
        if wiring is not None:
            wiring.stop()
        self._disconnect(self.comms(), deadline, lanes, wiring)
        self._backends.release()

    def _disconnect(
        self, comms: Sequence[Communicator], deadline: Deadline, lanes: Sequence[Lane], wiring: Wiring | None = None
    ) -> None:
        aborted = self.control.has_failed
        deadline = Deadline(min(deadline.remaining, REAP_SECONDS) if aborted else max(deadline.remaining, REAP_SECONDS))
        steps: list[Callable[[], None]] = [
            functools.partial(comm.close_transports, deadline.remaining) for comm in comms
        ]
        steps += [functools.partial(comm.process_group.close, aborted) for comm in comms if comm.process_group]
        steps += [lane.close for lane in lanes]
        steps += [] if wiring is None else [wiring.close]
        # NCCL shuts down in step with the other members, who may take their groups in another order.
        for error in run_in_parallel("reaper", steps, deadline):
            if not (aborted and isinstance(error, TimeoutError)):
                log.warning("Could not close a process group: %r", error)

    def _connected_ranks(self) -> Collection[int]:
        """If every rank of a large job asked all others as it closes, that would be its largest load on the store."""
        if self._wiring is None or self._backends.has_built_mesh or self._network.has_built_for_torch:
            return range(self.control.size)
        return self._wiring.connected_ranks()

    def _clear_store(self, comms: Sequence[Communicator], lanes: Sequence[Lane], store: ControlStore) -> None:
        for lane in lanes:
            if lane.store_key:
                store.clear_group(lane.key, lane.members.size, self._keys_of(lane.store_key, lane.members))
        for comm in comms:
            store.withdraw_declaration(comm.members.name)
            if comm.members.index >= 0 and comm.members.size > 1:
                store.clear_group(comm.key, comm.members.size, self._keys_of(comm.key, comm.members))

    def _keys_of(self, key: str, members: Members) -> list[str]:
        leaders = [host[0] for host in self._memory.hosts_of(members.ranks)]
        own = self._backends.keys_of(key, members.index, ["calls", "public"])
        if members.index in leaders:
            own += self._backends.keys_of(key, leaders.index(members.index), ["leaders"])
        return own

    def _next_key(self, name: str, ranks: tuple[int, ...]) -> str:
        """Made only of what all members know alike, never of what else this rank has created."""
        digest = hashlib.sha256(json.dumps([name, ranks]).encode()).hexdigest()[:20]
        self._times_made[digest] += 1
        return f"{digest}-{self._times_made[digest]}"

    def _likely_transport(self, ranks: tuple[int, ...]) -> str:
        """For a rank that connects to nobody in this group."""
        could_share = self._network.binding is not None and not self._memory.why_not(ranks)
        return ShmTransport.name if could_share else self._backends.transport_name

    def _connect(
        self, members: Members, key: str, backend: str, timeout: float, holder: GroupHolder
    ) -> tuple[Transport, Channel | None]:
        control, wiring, verb = self.control, self._wiring, "create" if holder.is_owned else "adopt"
        with self._opening(members, key, Call(verb, (repr(members.name), members.listing)), timeout) as op:
            values = meet(control, op, f"{verb} on {backend}", inquire=lambda: self._check_absentees(op))
            require_equal(control, Reason.BACKENDS_DIFFER, values, op)
            op.restart_timeout(max(timeout, CONNECT_SECONDS))
            if backend == "nccl":
                connect_interruptibly(control, holder.get)
            if wiring is None:
                return MissingTransport(), None
            shared = wiring.share_memory(members, key, self._meetings_of(op))
            channel = wiring.open_channel(members, key)
            if isinstance(shared, ShmTransport):
                return shared, channel
            tree = wiring.new_tree(members, key, channel, shared)
            # So that connecting does not count against the deadline of the first call.
            await_transfer(control, tree.start(Request("barrier"), Call("connect", number=0), op.timeout))
            return tree, channel

    def _connect_lane(
        self, members: Members, name: str, timeout: float, needs_network: bool, check: Callable[[], None]
    ) -> tuple[Transport | None, str]:
        """The call that needs it is the pending one, and has the deadline."""
        key, wiring = self._next_key(f"/{name}", members.ranks), self._wiring
        op = PendingOp(members.name, key, Call("connect", number=0), members.ranks, timeout)
        meet(self.control, op, None, check)
        if wiring is None or (not needs_network and self._memory.why_not(members.ranks)):
            return None, key
        if isinstance(shared := wiring.share_memory(members, key, self._meetings_of(op)), ShmTransport):
            return shared, key
        return wiring.new_tree(members, key, wiring.open_channel(members, key), shared) if needs_network else None, key

    def _meetings_of(self, op: PendingOp) -> Exchange:
        numbers = itertools.count()
        return lambda value: meet(self.control, replace(op, key=f"{op.key}/memory-{next(numbers)}"), value)

    def _opening(
        self, members: Members, key: str, call: Call, timeout: float
    ) -> contextlib.AbstractContextManager[PendingOp]:
        require_no_call_under_way()
        call = replace(call, number=0, source=calling_line())
        return tracking(self.control, PendingOp(members.name, key, call, members.ranks, timeout))

    def _check_absentees(self, op: PendingOp) -> None:
        """Fail before the deadline if a missing member never will arrive."""
        control = self.control
        declared, beats = control.request(lambda store: (store.declarations(op.group, op.peers), store.beats(op.peers)))
        if all(tuple(ranks) == op.peers for ranks in declared.values()) and LEFT not in beats.values():
            return
        reports, is_overdue = roll_call(control, set(op.peers)), op.waited >= op.timeout - 0.5
        if cause := blame.for_unopenable_group(control.rank, op.record(), declared, reports, is_overdue):
            control.fail_and_raise(cause)
