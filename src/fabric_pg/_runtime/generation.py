"""One generation of a job: its control plane, threads and groups, from the rendezvous to the close."""

import contextlib
import enum
import functools
import math
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fabric_pg._c10d.abort import REAP_SECONDS
from fabric_pg._c10d.backends import timeout_of
from fabric_pg._c10d.intercept import GlooRequest, intercepting_gloo
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.counters import Counters, WaitTimer
from fabric_pg._comm.fence import StepFence
from fabric_pg._comm.plan import Plan
from fabric_pg._control.departure import sign_off
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.stop_agreement import StopAgreement
from fabric_pg._control.summons import Summons
from fabric_pg._control.tracker import WORLD, PendingOp
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._control.waiting import exchange
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.records import ErrorRecord, record_error
from fabric_pg._elastic.membership import Membership
from fabric_pg._elastic.reception import Reception
from fabric_pg._errors import CollectiveError
from fabric_pg._foreign.origins import Origins
from fabric_pg._foreign.traffic import Traffic
from fabric_pg._insight.insight import Insight
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.exit import ExitHook, is_failure, set_exit_code
from fabric_pg._process.forks import freeze_heap_in_children
from fabric_pg._process.logs import log
from fabric_pg._process.signals import SIGNAL_COUNTER
from fabric_pg._process.stacks import calling_line, threads_at_work
from fabric_pg._process.workers import dismiss_idle_workers
from fabric_pg._runtime import mesh
from fabric_pg._runtime.abort_steps import AbortState, run_steps
from fabric_pg._runtime.group_factory import GroupFactory
from fabric_pg._runtime.group_table import GroupTable
from fabric_pg._runtime.process_groups import ProcessGroups, connect_default_group
from fabric_pg._runtime.rendezvous import Rendezvous
from fabric_pg._runtime.rescue import Rescue
from fabric_pg._runtime.run_end import RunEndAgreement
from fabric_pg._runtime.settings import NODE, Settings
from fabric_pg._runtime.store_host import StoreHost
from fabric_pg._runtime.supervisor import Supervisor
from fabric_pg._runtime.world import Handover, WorldSpec, remember_job
from fabric_pg._state.peers import Peers
from fabric_pg._transports.protocol import Call, Request

T = TypeVar("T")


class OpeningStage(enum.IntEnum):
    """The stages of opening, in order. Under Lightning, torch builds the default group between them."""

    RENDEZVOUS = enum.auto()
    NETWORK = enum.auto()
    GROUPS = enum.auto()


class Generation:
    """The resources of a job between one opening and one close."""

    def __init__(
        self,
        spec: WorldSpec,
        settings: Settings,
        table: GroupTable,
        origins: Origins,
        request_stop: Callable[[], None],
        on_exit: Callable[[BaseException | None], None],
    ) -> None:
        self.spec, self.settings = spec, settings
        self.number = 0 if spec.handover is None else spec.handover.generation
        self.network: GlooNetwork | None = None
        # The ranks on this host whose process was gone when the job failed.
        self.exited_at_failure: list[int] = []
        self._table = table
        self._factory: GroupFactory | None = None
        self._step_barrier: Communicator | None = None
        self._peers: Peers | None = None
        self._exchanges = 0
        self._is_closed = self._is_recovering = False
        self._closing = threading.RLock()
        self._until_closed = contextlib.ExitStack()
        if spec.size > 1:
            freeze_heap_in_children()
        store = spec.store if spec.size > 1 else None
        self.process_groups = ProcessGroups(lambda: self.spec, self._comms)
        self.control = control = ControlPlane(
            spec.rank,
            spec.size,
            store,
            spec.store_host,
            self._abort,
            lambda report: self.traffic.describe_program(report),
        )
        self.fence = StepFence(control, self._await_checks, always_guards_steps=settings.check is True)
        self.insight = insight = Insight(control, settings.on_divergence, settings.report_dir)
        self.traffic: Traffic = Traffic(control, self.process_groups, origins, self.fence, insight.before_reduction)
        self.stop_agreement = StopAgreement(control)
        self.run_end = RunEndAgreement(control, self.traffic, settings.teardown_timeout / 2)
        self._summons = Summons(control)
        responders = [self._summons.respond, self.stop_agreement.respond, self.run_end.respond, insight.respond]
        self.supervisor = Supervisor(control, self.traffic, settings, request_stop, responders, self.process_groups)
        self.rendezvous = Rendezvous(control, settings, self.supervisor, insight)
        has_work_at_exit = spec.size > 1 or settings.on_abort or spec.default_group == "owned"
        self._exit_hook = ExitHook(on_exit) if has_work_at_exit else None

    @property
    def has_gloo(self) -> bool:
        return self.network is not None and self.network.binding is not None

    @property
    def has_recovered_default_group(self) -> bool:
        """Whether torch's default group is the one that a recovery has made for this job."""
        return self.spec.handover is not None and self.network is not None and self.process_groups.is_borrowed_current

    @property
    def patience(self) -> float:
        """For a rank that is late between two runs, which Lightning would wait for with its own timeout."""
        default = dist.group.WORLD
        return max(self.spec.launch_timeout, (default is not None and timeout_of(default)) or 0)

    def advance(self, until: OpeningStage) -> None:
        """Go through the stages of opening that are not done yet. Every rank calls this."""
        spec, handover = self.spec, self.spec.handover
        self.rendezvous.meet(spec)
        if until >= OpeningStage.NETWORK and self.network is None:
            needs_gloo = until is OpeningStage.NETWORK or self._needs_gloo()
            address = spec.address_for_rejoining
            if handover is None:
                self.network = self.rendezvous.choose_network(needs_gloo, address)
            else:
                self.network = GlooNetwork(spec.rank, handover.network)
            if spec.default_group == "owned" or (spec.default_group == "borrowed" and spec.is_attached):
                self._until_closed.enter_context(intercepting_gloo(self.network.build_for_torch))
        if until >= OpeningStage.GROUPS:
            self._open_groups()

    def build_default_gloo(self, request: GlooRequest) -> None:
        """For Lightning's default group, between the stages NETWORK and GROUPS."""
        assert self.network is not None
        build = functools.partial(self.network.build_for_torch, request)
        connect_default_group(self.control, self.spec.launch_timeout, build)

    def attach_to(self, spec: WorldSpec) -> None:
        """A Fabric or Trainer starts on a generation that is open, or has begun to open."""
        self.control.raise_if_failed()
        if (spec.rank, spec.size) != (self.spec.rank, self.spec.size):
            raise RuntimeError(
                f"The collective in `plugins` is open as rank {self.spec.rank} of {self.spec.size}, but this run "
                f"is rank {spec.rank} of {spec.size}. Give this run a collective of its own."
            )
        if self._factory is None:
            self.spec = replace(spec, store=self.spec.store, address_for_rejoining=self.spec.address_for_rejoining)
        if self._exit_hook is not None and (self._factory is None or self.spec.handover is not None):
            # Lightning has registered its own by now, which has no deadline.
            self._exit_hook.run_first()
        self.spec = replace(self.spec, is_attached=True)
        if self._factory is not None:
            self.traffic.open(self._factory, self.spec.is_attached)

    def hand_over(self, membership: Membership, lacks_default_group: bool) -> Handover:
        """For the next generation. This one may have failed before it had a network of its own."""
        network = self.spec.handover.network if self.spec.handover else cast(GlooNetwork, self.network).choice
        return Handover.within(membership, network, lacks_default_group)

    def invite(self, reception: Reception) -> None:
        """For the first generation of a job without spares, whose store is at the main address."""
        spec, control = self.spec, self.control
        if spec.rank == 0 and spec.store is not None and spec.address_for_rejoining is not None and self.has_gloo:
            reception.invite_through(spec.store, self.rendezvous.membership(), control.submit)

    def exchange(self, op: str, value: Any, timeout: float | None = None) -> dict[int, Any]:
        """An all-gather through the store. Every rank makes the same calls of this."""
        control, self._exchanges = self.control, self._exchanges + 1
        control.raise_if_failed()
        key = f"exchange-{self._exchanges}"
        values = exchange(control, PendingOp.on_world(key, op, control.size, timeout or self.patience), value)
        control.tracker.forget_group(key)
        return values

    def barrier_before_step(self) -> None:
        """A barrier on the CPU that no call of the program's can match. It has the default group's timeout."""
        self.control.raise_if_failed()
        if self._factory is None or not self.has_gloo:
            return
        if self._step_barrier is None:
            self._step_barrier = self._open_unnamed(timeout_of(cast(ProcessGroup, dist.group.WORLD)))
        # Not as an operation: a signal handler, such as Lightning's for SLURM, may make calls of its own meanwhile.
        comm = self._step_barrier
        assert comm.cpu is not None
        call = Call("the Trainer's barrier before a step", source=calling_line(), moment=self.traffic.origins.moment())
        with WaitTimer(self.control, Counters(), comm.key, WORLD, call):
            comm.cpu.run(Plan(call, Request("barrier"), lambda: None), comm.timeout)

    def peers(self, rows: Callable[[], list[list[int]]]) -> Peers:
        """For commits."""
        if self._peers is None:
            world, seats = self._table.get(WORLD), self.spec.seats
            self._peers = Peers(world, self._open_unnamed, self.fence, self.number, seats, rows())
        return self._peers

    def device_mesh(self) -> DeviceMesh:
        assert self.network is not None
        sizes = mesh.solve(self.settings.mesh, self.spec.size)
        return self.process_groups.device_mesh(self.network, sizes, self._table.get)

    def guard(self, name: str, call: Callable[[], T]) -> T:
        """Raise the job's failure, in place of torch's error or of a wrong result."""
        self.control.fail_if_deferred()
        SIGNAL_COUNTER.reclaim()
        return self.traffic.symptoms.guard(name, call)

    def begin_rescue(self, step: int | None) -> Rescue | None:
        """None if not all ranks can take part."""
        control, cause = self.control, self.control.failure.cause
        assert cause is not None
        if cause.is_loss or self.network is None or not (self.has_gloo and dist.is_initialized()):
            return None
        is_free = control.failure.await_abort(Deadline(self.settings.teardown_timeout))
        rescue = Rescue(control, self.spec, self.rendezvous.prefix, self.network, self.process_groups.former)
        return rescue if rescue.begin(step if is_free and self.process_groups.are_aborted else None) else None

    def fail_because_of(self, error: BaseException) -> CollectiveError | None:
        """For an exception that the program has. Returns the error to raise instead if it is only a symptom."""
        failure = self.traffic.symptoms.failure_behind(error, "a torch.distributed call")
        state = self.control.failure
        may_be_its_result = failure is None and self.fence.spoilt is not Reach.NOTHING and not state.is_delivered
        if may_be_its_result and state.cause is not None and state.cause.ranks != (self.spec.rank,):
            text = "The job had already failed, so this rank's %s may come from an aborted NCCL call's data: %s"
            log.error(text, type(error).__name__, state.cause.message)
        self.control.fail_with(error)
        state.mark_delivered()
        return failure

    def close_for_recovery(self) -> None:
        self._is_recovering = True
        self.close()

    def close(self, error: BaseException | None = None, is_done: bool = False, is_exiting: bool = False) -> None:
        """A second call only waits for the first."""
        if not self._closing.acquire(timeout=clock.real_seconds(Deadline(self.settings.teardown_timeout).remaining)):
            return
        try:
            if not self._is_closed:
                self._is_closed = True
                self._close(error, is_done, is_exiting)
        finally:
            self._closing.release()

    def _open_unnamed(self, timeout: float | None = None) -> Communicator:
        """A group of all ranks, which no call of the program's can reach."""
        assert self._factory is not None
        default = None if self.spec.default_group == "none" else dist.group.WORLD
        return self._factory.open(WORLD, tuple(range(self.spec.size)), "gloo", timeout, default)

    def _comms(self) -> list[Communicator]:
        return [] if self._factory is None else self._factory.comms()

    def _await_checks(self) -> None:
        for comm in self._comms():
            if comm.cuda is not None:
                comm.cuda.await_checks()
        self.traffic.await_checks()

    def _needs_gloo(self) -> bool:
        """Whether the job would use Gloo without us, or has asked for it."""
        spec = self.spec
        if self.settings.check is True and spec.size > 1:
            return True
        if self.settings.backend == "gloo" or "gloo" in str(spec.init_arguments.get("backend")).lower():
            return True
        return spec.backend == "gloo" and (spec.size > 1 or spec.default_group == "owned")

    def _open_groups(self) -> None:
        spec, table, prefix = self.spec, self._table, self.rendezvous.prefix
        assert self.network is not None
        default = self.process_groups.open_default(self.control, self.network, prefix)
        try:
            self.settings.require_fit(spec.rank, spec.size, spec.backend)
        except ValueError:
            # The ranks have the same settings, so each has this error to show, and none needs a peer's.
            self.close()
            raise
        self._factory = GroupFactory(
            self.control,
            spec,
            self.settings,
            prefix,
            self.network,
            self.rendezvous.memory,
            self._summons,
            self.traffic.take_lanes,
        )
        table.open(self._factory)
        remember_job(spec, self.control.processes)
        self._factory.connect_hosts()
        table.create(WORLD, tuple(range(spec.size)), borrowed=default)
        groups = {NODE: self.control.processes.on_this_host(), **self.settings.declared_groups(spec.rank, spec.size)}
        for name, ranks in groups.items():
            table.create(name, ranks)
        if spec.default_group != "none":
            self.traffic.open(self._factory, self.spec.is_attached)
        log.debug("Rank %d of %d has opened the groups %s.", spec.rank, spec.size, list(table.comms))

    def _abort(self, cause: Cause) -> None:
        """Runs on a thread of its own, once."""
        spec = self.spec
        self.exited_at_failure = self.control.processes.exited(range(spec.size))
        self.process_groups.abort(
            self.control, self.network, self._abort_transports, cause, self.settings.teardown_timeout
        )
        run_steps(self.settings.on_abort, AbortState(spec.rank, spec.size, self.number, cause.error()))

    def _abort_transports(self) -> None:
        """None of these waits for another rank, so one thread is enough."""
        if (factory := self._factory) is not None:
            factory.abort()
        for lane in self.traffic.lanes():
            lane.abort()

    def _close(self, error: BaseException | None, is_done: bool, is_exiting: bool) -> None:
        control, failure = self.control, self.control.failure
        # Python has just printed torch's error, which names nobody.
        if error is not None and self.fail_because_of(error) and is_exiting and failure.cause is not None:
            log.error("The cause: %s: %s", failure.cause.reason.error_class.__name__, failure.cause.full_message)
        # In a `finally` block this may be a failure, and in an `except` block it may be none.
        handling = sys.exc_info()[1]
        handled = record_error(handling) if handling is not None and is_failure(handling) else None
        has_used_nccl = any(comm.cuda and comm.cuda.was_used for comm in self._comms())
        deadline = Deadline(self.settings.teardown_timeout)
        try:
            self.insight.finish()
            if is_exiting and control.store_host == control.rank and not control.has_failed:
                # It would stay for the late ranks anyway, but with no warning and no timeout.
                with contextlib.suppress(CollectiveError):
                    self.run_end.await_late_ranks(self.patience)
                deadline = Deadline(self.settings.teardown_timeout)
            if self._factory is not None and not control.has_failed:
                deadline = self._factory.stop_calls(self._comms(), handled is None, self.traffic.stop())
        except BaseException as interruption:
            control.fail_with(interruption)
            raise
        finally:
            self._release(deadline, handled, is_done, is_exiting)
        if failure.cause is None or failure.is_delivered or handled:
            return
        failure.mark_delivered()
        # NCCL calls return before they are known to be right, and no later call is left to say otherwise.
        if (has_used_nccl or is_done) and not is_exiting:
            raise failure.cause.error()
        log.error("The job has failed: %s", failure.cause.full_message)
        if is_exiting:
            set_exit_code(1)

    def _release(self, deadline: Deadline, handled: ErrorRecord | None, is_done: bool, is_exiting: bool) -> None:
        control, network = self.control, self.network
        control.failure.close()
        has_failed = control.has_failed
        if self._exit_hook is not None:
            self._exit_hook.cancel()
        self.supervisor.stop()
        self.rendezvous.close()
        self._until_closed.close()
        if not has_failed and control.worker is not None:
            self.insight.sign_off()
            if self._factory is not None:
                # The next job on this store must not take this one for running.
                control.submit(lambda store: store.post_invitation(""))
            report = control.full_report() if is_done else control.tracker.report()
            # Another thread, as that of `async_save`, may go on with its calls through torch alone.
            has_finished = is_done and (is_exiting or len(threads_at_work()) <= 1)
            sign_off(control, report | {"has_left": True, "has_finished": has_finished, "error": handled})
        if not control.failure.await_abort(deadline):
            log.warning("The abort did not finish within `teardown_timeout`. Does an `on_abort` step hang?")
        patience = REAP_SECONDS if has_failed else max(deadline.remaining, REAP_SECONDS)
        client = None if control.worker is None else control.worker.close(patience)
        if network is not None:
            network.close()
        self.process_groups.note_release()
        if self._factory is not None:
            self._table.close(has_failed)
            self._factory.release(deadline, self.traffic.stop())
        self.traffic.close()
        self._factory = self._step_barrier = self._peers = None
        self.process_groups.close(deadline, has_failed, is_exiting)
        self.supervisor.release_backstop()
        if not self._is_recovering:
            # The process may end next.
            control.await_record(deadline.remaining)
        self.insight.close()
        dismiss_idle_workers()
        log.debug("Rank %d has closed its groups.", control.rank)
        store, self.spec = self.spec.store, replace(self.spec, store=None)
        if store is not None and client is not None and control.store_host == control.rank:
            host = StoreHost(store, control, self.settings, self.process_groups.former, network)
            if self.spec.default_group == "borrowed" and not (is_exiting or has_failed):
                host.stay_until_exit(client)
            else:
                host.stay(client, deadline if has_failed or handled else Deadline(math.inf), is_exiting)
