"""The first steps of a generation: the ranks meet, compare their arguments, and choose their addresses."""

import math
import secrets
import socket

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore, count_jobs
from fabric_pg._control.tracker import WORLD, PendingOp
from fabric_pg._control.waiting import FailOnError, meet, require_equal, tracking
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._elastic.invitation import identity
from fabric_pg._elastic.membership import Charter, Member, Membership
from fabric_pg._errors import CollectiveError
from fabric_pg._insight.insight import Insight
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._network.negotiation import Negotiation
from fabric_pg._network.offers import Binding
from fabric_pg._network.ports import Address, reserve
from fabric_pg._network.shared_memory import SharedMemory, ShmPreference
from fabric_pg._process.clock import Deadline
from fabric_pg._process.processes import ProcessId, ProcessTable
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.supervisor import Supervisor
from fabric_pg._runtime.world import WorldSpec

# Connecting to the store once more can wait for DNS, which gives up after 5 s.
_ARRIVAL_SECONDS = 10.0


class JobIsRunning(CollectiveError):
    """A running job has posted its invitation in the store in which this process waits for a new one."""


class Rendezvous:
    """One rank's part. Every rank calls `meet`, and in a job's first generation then `choose_network`."""

    def __init__(self, control: ControlPlane, settings: Settings, supervisor: Supervisor, insight: Insight) -> None:
        self._insight = insight
        self._control = control
        self._settings = settings
        self._supervisor = supervisor
        self._has_met = False
        self._standby_port: socket.socket | None = None
        self._charter = Charter("", [], None)
        # Of the job's keys in its store.
        self.prefix = "alone"
        self._token = ""
        self.memory: SharedMemory
        self.negotiation: Negotiation | None = None
        self.standby_addresses: dict[int, Address] = {}

    def meet(self, spec: WorldSpec) -> None:
        """A second call does nothing."""
        if self._has_met:
            return
        control, supervisor, self._has_met = self._control, self._supervisor, True
        is_first = spec.handover is None
        if spec.handover is not None and spec.handover.processes is not None:
            # The ranks know each other already, so their heartbeats can watch over the meeting itself.
            control.set_processes(spec.handover.processes)
            supervisor.start(spec)
            supervisor.watch_peers()
        self._reach_store(spec.launch_timeout)
        timeout = spec.timeout if is_first and spec.default_group != "borrowed" else spec.launch_timeout
        op = PendingOp.on_world("launch", "setup", spec.size, timeout)
        with tracking(control, op):
            if is_first:
                supervisor.start(spec)
            if spec.store is not None and spec.size > 1:
                self._insight.open(spec.store, 0 if spec.handover is None else spec.handover.generation)
            absentees = _Absentees(control, spec, op, self._settings.heartbeat_timeout)
            own = [ProcessId.of_this_process(), self._settings.shared_part(), f"{spec.size} ranks"]
            own += [ShmPreference.of(self._settings.network), secrets.token_hex(16) if control.rank == 0 else ""]
            values = meet(control, op, own, absentees.check if is_first else None)
        control.set_processes(ProcessTable(control.rank, {rank: ProcessId(*row[0]) for rank, row in values.items()}))
        preferences = {rank: ShmPreference(*row[3]) for rank, row in values.items()}
        self._token = values[0][4]
        self.memory = SharedMemory(control.rank, preferences, control.processes, self._token)
        self._insight.watch_processes()
        require_equal(control, Reason.WORLD_SIZES_DIFFER, {rank: row[2] for rank, row in values.items()}, op)
        require_equal(control, Reason.SETTINGS_DIFFER, {rank: row[1] for rank, row in values.items()}, op)
        if is_first:
            supervisor.watch_peers()
            self.negotiation = Negotiation(
                control, self._settings.network, spec.store, self.prefix, spec.launch_timeout
            )
            with FailOnError(control, op):
                control.locate_launcher(self.negotiation.probe_routes(spec.main_address))

    def choose_network(self, needs_gloo: bool, main_address: Address | None) -> GlooNetwork:
        """Unless it `needs_gloo`, a job continues without, and the network says why."""
        # It holds the store, which must close with the job.
        negotiation, self.negotiation = self.negotiation, None
        assert negotiation is not None
        choice: Binding | Cause | None = None
        try:
            choice = negotiation.require_binding() if needs_gloo else negotiation.find_binding()
        finally:
            # A kept traceback must not keep their threads.
            devices = negotiation.take_devices(choice)
        address = Address("127.0.0.1", 0)
        if self._control.size > 1:
            host = (choice.endpoints[0].address if isinstance(choice, Binding) else "") or negotiation.own_route()
            self._standby_port = reserve(Address(host, 0))
            address = Address(host, self._standby_port.getsockname()[1])
        values = negotiation.exchange([*address, identity(self._settings.shared_part())])
        self.standby_addresses = {rank: Address(*row[:2]) for rank, row in values.items()}
        identities = [values[rank][2] for rank in sorted(values)]
        # A process that joins needs Gloo to get its state.
        self._charter = Charter(self._token, identities, main_address if isinstance(choice, Binding) else None)
        # A job of one rank may fork its workers next, and closing a device there would abort them.
        return GlooNetwork(self._control.rank, choice, devices if self._control.size > 1 else [])

    def membership(self) -> Membership:
        """The members of the first generation, from which the first recovery starts."""
        ids = self._control.processes.ids
        founders = {rank: Member(ids[rank], address) for rank, address in self.standby_addresses.items()}
        seats: list[int | None] = list(range(len(founders) - (self._settings.spares if len(founders) > 1 else 0)))
        return Membership(self._control.rank, founders, self._charter, seats)

    def close(self) -> None:
        self.negotiation = None
        if self._standby_port is not None:
            self._standby_port.close()

    def _reach_store(self, seconds: float) -> None:
        if self._control.worker is None:
            return
        try:
            self.prefix = self._control.request(lambda store: store.prefix, Deadline(seconds))
        except TimeoutError as silence:
            self._control.lose_store(str(silence))
            self._control.raise_if_failed()
            raise


class _Absentees:
    """Tells the ranks that will never reach the first meeting from those that are only late."""

    def __init__(self, control: ControlPlane, spec: WorldSpec, op: PendingOp, heartbeat_timeout: float | None) -> None:
        self._control = control
        self._spec = spec
        self._op = op
        self._patience = max(heartbeat_timeout or math.inf, _ARRIVAL_SECONDS)
        self._checked_at = -math.inf
        self._suspects: set[int] = set()

    def check(self) -> None:
        control, op, former = self._control, self._op, self._spec.former_processes
        may_be_invited = control.rank > 0 and self._spec.address_for_rejoining is not None
        if may_be_invited and control.request(ControlStore.has_invitation):
            raise JobIsRunning
        if former is not None and (exited := former.exited(op.peers)):
            cause = Cause(Reason.EXITED_BETWEEN_RUNS, tuple(exited), {}, WORLD, "setup")
            control.fail_and_raise(cause.with_processes(former))
        if control.rank != 0 or op.waited < self._checked_at + self._patience or self._patience == math.inf:
            return
        # A rank that has reached the store comes to the meeting at once.
        earlier, self._suspects, self._checked_at = self._suspects, control.request(self._find_suspects), op.waited
        if lost := tuple(sorted(earlier & self._suspects)):
            control.fail_and_raise(Cause(Reason.LOST_AT_LAUNCH, lost, {"seconds": self._patience}, WORLD, "setup"))

    def _find_suspects(self, client: ControlStore) -> set[int]:
        store, missing = self._spec.store, set(self._op.peers) - client.arrivals(self._op.key)
        assert store is not None
        own = count_jobs(store, 0)
        return {rank for rank in missing if self._spec.all_have_connected or count_jobs(store, rank) >= own}
