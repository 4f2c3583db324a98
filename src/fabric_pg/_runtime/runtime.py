"""The state machine of one collective. It is all that Lightning's hooks see of the job."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg._comm.fence import StepFence, idle_fence
from fabric_pg._control.stop_agreement import StopAgreement
from fabric_pg._control.tracker import WORLD
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._elastic.membership import Membership
from fabric_pg._elastic.reception import Reception
from fabric_pg._errors import GroupClosedError
from fabric_pg._foreign.direct import DirectCalls
from fabric_pg._foreign.origins import Origins
from fabric_pg._insight.insight import Insight
from fabric_pg._network.ports import Address, PortHolder
from fabric_pg._ops import in_place
from fabric_pg._process.clock import Deadline
from fabric_pg._process.exit import is_failure
from fabric_pg._process.logs import log
from fabric_pg._process.stacks import calling_line
from fabric_pg._process.threads import Task
from fabric_pg._runtime.generation import Generation, OpeningStage
from fabric_pg._runtime.group_table import GroupTable
from fabric_pg._runtime.rendezvous import JobIsRunning
from fabric_pg._runtime.rescue import Rescue
from fabric_pg._runtime.restarts import Restarts
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.states import TRANSITIONS, State
from fabric_pg._runtime.world import WorldSpec, on_default_group, on_one_device
from fabric_pg._state.commits import Commits
from fabric_pg._transports.protocol import Moment

T = TypeVar("T")

_FOREVER = 1e9


class Lease:
    """Held by every object through which the program can reach a runtime. The job's own threads hold none."""


class Runtime:
    """Opens, closes and recovers the generations of one collective, one after the other."""

    def __init__(self, settings: Settings, uid: str = "", origin: str | None = None) -> None:
        """A runtime with an `origin` belongs to a copy of the collective with that `uid`, until it is used itself."""
        self.settings, self.uid, self.origin = settings, uid, origin
        self.groups = GroupTable(settings.declared_names, self.why_not_open)
        # The current one, or the last.
        self.generation: Generation | None = None
        # From a job's first recovery on, or from its launch if it has spares.
        self.membership: Membership | None = None
        self.reception = Reception()
        self.restarts = Restarts()
        # The program's own. A Trainer has others.
        self.commits = Commits()
        # Whether this process has begun as a spare, and has its rank from a recovery. Until the end of that run.
        self.has_joined_late = False
        self.launcher_that_ends_all: str | None = None
        self._warnings: set[str] = set()
        # Of a strategy that makes a mesh of its own, with -1 for the data-parallel axis.
        self._strategy_mesh: dict[str, int] = {}
        # The group on which the collective's own operations run.
        self.own_group = WORLD
        # Whether it is in the `plugins` of a Fabric or Trainer, and their device if they have only one.
        self.is_attached = False
        self.sole_device: torch.device | None = None
        self.is_stop_requested = False
        self.has_got_sigterm = False
        self._state = State.NEW
        self._state_lock = threading.RLock()
        self._set_up: Callable[[], object] | None = None
        self._recovery_timeouts: list[float] = []
        self._subscribers: weakref.WeakKeyDictionary[Any, Callable[[Runtime, Any], None]] = weakref.WeakKeyDictionary()
        self._origins = Origins()
        self._rescue: Rescue | None = None
        self._standby_port = PortHolder()
        self._retired: list[ProcessGroup] = []
        self._lease: Callable[[], Lease | None] = lambda: None
        self.opening_lock = threading.RLock()

    # The state machine.

    @property
    def state(self) -> State:
        """A failure can come on any thread, and is recorded once, in the generation. So FAILED is read from there."""
        state = self._state
        return State.FAILED if State.FAILED in TRANSITIONS[state] and self.failure is not None else state

    def _enter(self, state: State) -> None:
        with self._state_lock:
            assert state is self._state or state in TRANSITIONS[self.state], f"from {self.state} to {state}"
            self._state = state

    def _enter_if_still(self, expected: State, state: State) -> None:
        """For the end of a step that a failure, or another thread's teardown, may have overtaken."""
        with self._state_lock:
            if self.state is expected:
                self._enter(state)

    def open(self, spec: WorldSpec, until: OpeningStage = OpeningStage.GROUPS) -> None:
        """The one way to open a job. Every rank calls it. A later call resumes where `until` has stopped this one."""
        with self.opening_lock:
            is_first = self._state is State.NEW and self.membership is None
            if not self.is_open:
                self._start_generation(spec)
            elif until is OpeningStage.GROUPS:
                self.current.attach_to(spec)
            try:
                if self._state is State.OPENING:
                    self.current.advance(until)
                    if until is OpeningStage.GROUPS and self.membership is None:
                        self.current.invite(self.reception)
            except BaseException as error:
                self.close(None if isinstance(error, JobIsRunning) else error)
                if is_first and self.groups.is_new:
                    self._enter(State.NEW)
                    self.generation = None
                raise
            if until is OpeningStage.GROUPS:
                self.origin = self._set_up = None
                self._enter_if_still(State.OPENING, State.RUNNING)

    def open_on(self, device: torch.device, is_alone: bool) -> None:
        """For a collective in `plugins`: on torch's default group, or alone without one."""
        self.require_no_spares()
        describe = on_one_device if is_alone else on_default_group
        self.open(describe(self.settings.backend, self.settings.timeout, device))

    def require_no_spares(self) -> None:
        """For a job on a default group that we have not made."""
        if self.settings.spares and self.membership is None:
            raise ValueError(
                f"`spares` is {self.settings.spares}, but the world is already settled: the run has one device, or "
                "torch's default group was made before it. Let the first run of the processes make that group, on "
                f"{self.settings.spares + 2} or more of them."
            )

    def open_on_demand(self) -> None:
        """At the first use of a collective that has no peers to wait for, or that borrows the default group."""
        if (
            self._state is State.NEW
            and self._set_up is not None
            and (self.sole_device is not None or self.would_borrow)
        ):
            self._set_up()

    def close(self, error: BaseException | None = None, is_done: bool = False, is_exiting: bool = False) -> None:
        """In order, or by abort if the job has failed or `error` fails it. `is_done` says that the program ends."""
        if self.generation is None or self.is_in_forked_child:
            return
        was_open = self.is_open
        # The next run of a sweep recovers from a failure, however much later.
        may_recover = self.is_attached or self.recovery_timeout is not None
        if was_open and may_recover and self.can_recover:
            self._standby_port.hold(self._standby_address())
        self._enter(State.CLOSED)
        try:
            if self.failure is None and error is None:
                self.commits.settle()
                self.commits = Commits()
            if self.recovery_timeout is None or (self.failure is None and error is None):
                self._close_reception(error)
            self.generation.close(error, is_done, is_exiting)
        finally:
            if self.failure is None or not may_recover:
                self._standby_port.release()
            # A recovery must not lose the request.
            self.is_stop_requested &= self.failure is not None or not was_open

    def abort(self, reason: str) -> None:
        if self.generation is None:
            raise self.why_not_open()
        control = self.generation.control
        control.abort(reason)
        control.failure.mark_delivered()
        control.failure.await_abort(Deadline(self.settings.teardown_timeout))

    def report(self, error: BaseException | None, close: bool = False, is_done: bool = False) -> None:
        """Tell the job how a block of the program has ended. Raises the job's failure if `error` is its symptom."""
        if not self.is_open:
            return
        try:
            if error is not None and is_failure(error) and (failure := self.current.fail_because_of(error)):
                raise failure from error
            if error is None and not close:
                self.fence.raise_if_untold()
        finally:
            if close:
                self.close(is_done=is_done)

    @contextlib.contextmanager
    def recovering(
        self, timeout: float, kept_groups: Collection[str] | None, joined: Membership | None = None
    ) -> Iterator[Membership]:
        """The frame of a recovery, which calls `end_generation` and `open`. A launch may bring its own membership."""
        if self.generation is not None:
            self.generation.control.require_own_process()
        if joined is None and not self.can_recover:
            raise self.why_not_open()
        with self.opening_lock, self.expecting_recovery(timeout):
            self.membership = joined or self.membership or self.current.rendezvous.membership()
            self._standby_port.hold(self._standby_address())
            own_group = self.own_group
            self.has_joined_late |= not self.membership.is_seated
            self.reception = self.reception if joined is None else Reception()
            try:
                yield self.membership
            finally:
                if not self.is_open:
                    self.reception.close("it could not recover.")
                    self._standby_port.release()
                # Even after a failure: calls that were meant for some of the ranks must never go to all.
                self.own_group = own_group if kept_groups is None or own_group in kept_groups else WORLD
                self._enter_if_still(State.RECOVERING, State.CLOSED)
        for subscriber, notify in list(self._subscribers.items()) if self.is_open else ():
            notify(self, subscriber)

    def end_generation(self) -> None:
        self._enter(State.RECOVERING)
        self.current.close_for_recovery()

    def _start_generation(self, spec: WorldSpec) -> None:
        last, settings = self.generation, self.settings
        self.end_rescue()
        if self.is_in_forked_child:
            # The generation is the parent's, and stays open there.
            self._enter(State.CLOSED)
        if spec.handover is None:
            self.reception, self.commits = Reception(), Commits()
            self.is_stop_requested &= last is None
            if self.membership and last and last.has_recovered_default_group and spec.default_group == "borrowed":
                spec = replace(spec, handover=last.hand_over(self.membership, lacks_default_group=False))
            else:
                self.membership = None
        if self.membership is None:
            self._standby_port.release()
        else:
            self._standby_port.hold(self._standby_address())
            settings = settings.renumbered(self.membership.ranks_in, len(self.membership.seats))
        on_exit = functools.partial(self.close, is_done=True, is_exiting=True)
        spec = spec.for_this_attempt(settings.warn_after)
        generation = Generation(spec, settings, self.groups, self._origins, self.request_stop, on_exit)
        self._origins.forget_calls()
        with self._state_lock:
            self.generation, self.own_group = generation, WORLD
            self._enter(State.OPENING)

    def _close_reception(self, error: BaseException | None) -> None:
        failure = self.failure.message if self.failure is not None else error and f"rank 0 raised {error!r:.500}"
        self.reception.close(failure or None)

    def _standby_address(self) -> Address:
        if self.membership is None:
            return self.current.rendezvous.standby_addresses[self.rank]
        return self.membership.own.address

    # What it is now.

    @property
    def current(self) -> Generation:
        assert self.generation is not None
        return self.generation

    @property
    def failure(self) -> Cause | None:
        return None if self.generation is None else self.generation.control.failure.cause

    @property
    def is_open(self) -> bool:
        """Whether it is OPENING, RUNNING or FAILED, and this is no forked child."""
        return self._state in (State.OPENING, State.RUNNING) and self.current.control.is_own_process

    @property
    def has_open_groups(self) -> bool:
        """Unlike `is_open`, it is false until the ranks have met and the groups begin to open."""
        return self.groups.is_open and not self.is_in_forked_child

    @property
    def is_open_or_failed(self) -> bool:
        return self.is_open or self.failure is not None

    @property
    def can_recover(self) -> bool:
        """Not before the ranks have met, nor after an orderly end."""
        return self.is_open_or_failed and bool(self.membership or self.current.rendezvous.standby_addresses)

    @property
    def rank(self) -> int:
        return 0 if self.generation is None else self.generation.control.rank

    @property
    def size(self) -> int:
        return 1 if self.generation is None else self.generation.control.size

    @property
    def is_first_on_host(self) -> bool:
        return self.current.control.processes.on_this_host()[0] == self.rank

    @property
    def is_in_forked_child(self) -> bool:
        return self.generation is not None and not self.generation.control.is_own_process

    @property
    def has_recovered(self) -> bool:
        """Or has spares. Either way its ranks are not those of the launcher."""
        return self.generation is not None and self.generation.spec.handover is not None

    @property
    def full_size(self) -> int:
        """The world's size while no rank is missing."""
        return 1 if self.generation is None else self.generation.spec.full_size

    def elastic_mesh(self, full_size: int) -> dict[str, int]:
        """The mesh whose rows a recovery keeps whole."""
        return self._strategy_mesh or self.settings.elastic_mesh(full_size)

    @property
    def has_failed_anywhere(self) -> bool:
        """Also true on the store's host if the job has failed after this rank closed it in order."""
        return self.generation is not None and bool(self.failure or self.generation.control.failure.late_cause)

    @property
    def is_unwinding(self) -> bool:
        """Whether the last run has ended with an exception that did not fail the job."""
        return self.generation is not None and self.generation.run_end.is_unwinding

    @property
    def has_raised(self) -> bool:
        """Whether the program has had an exception that ends its run."""
        return self.is_unwinding or (self.generation is not None and self.generation.control.failure.is_delivered)

    @property
    def would_borrow(self) -> bool:
        """Like Lightning's class, a collective that was never set up works on an existing default group."""
        return self._state is State.NEW and self.origin is None and not self.is_attached and dist.is_initialized()

    def why_not_open(self) -> Exception:
        if self.failure is not None:
            return self.failure.error()
        if self._state is State.CLOSED or not self.groups.is_new:
            return GroupClosedError(
                "The collective was torn down, and its groups are closed. That happens on `teardown()` and when "
                "the launched function ends. Make the call earlier, or launch or `setup()` again."
            )
        if self.origin is not None:
            return RuntimeError(
                "This is a copy or an unpickled handle. Its own collective is not open in this process, and "
                "there is no single open one to take its place. Launch first, or get the group from the "
                "running collective."
            )
        return RuntimeError(
            "The collective is not open yet. Pass it in `plugins=[...]` and call `fabric.launch()`, use it in "
            "the hooks of a running Trainer, or call its `setup()`. With `ddp_spawn` and `ddp_fork` it is "
            "open in the workers only."
        )

    # What Lightning's hooks ask of the current generation. Before the first, there is nothing to do.

    def guard(self, name: str, call: Callable[[], T]) -> T:
        """Make a call of Lightning's raise the job's failure."""
        generation = self.generation
        if generation is None or self._rescue is not None or (self.size == 1 and not self.is_open):
            return call()
        return generation.guard(name, call)

    def direct_calls(self) -> DirectCalls | None:
        return DirectCalls.of(self.current.traffic) if self._state is State.RUNNING and self.failure is None else None

    def in_backward(self) -> contextlib.AbstractContextManager[None]:
        return self._origins.in_backward(calling_line())

    def name_calls(self, names: Mapping[str, str], locate: Callable[[], Moment]) -> None:
        self._origins.learn(names, locate)

    @property
    def fence(self) -> StepFence:
        """Without peers, or after an orderly end, one that nothing concerns."""
        return self.current.fence if self.size > 1 and self.is_open_or_failed else idle_fence()

    @property
    def insight(self) -> Insight | None:
        """None without peers, or unless the job is open."""
        return self.current.insight if self.size > 1 and self.is_open else None

    def abandon_late_ranks(self) -> None:
        """Fail the job if some ranks are still in the run that an exception has ended here."""
        if self.is_open:
            self.current.run_end.abandon_late_ranks()

    def begin_rescue(self, step: int) -> bool:
        """After a failure, every rank calls this. If it returns True, torch's calls work until `end_rescue`."""
        self._rescue = self.current.begin_rescue(
            None if self.fence.is_model_in_doubt or self.fence.is_updating else step
        )
        return self._rescue is not None

    def end_rescue(self) -> None:
        rescue, self._rescue = self._rescue, None
        if rescue is not None:
            rescue.end()

    def raise_if_left_out(self) -> None:
        """A rank without which the others may have recovered must not overwrite their checkpoints."""
        generation, timeout = self.generation, self.recovery_timeout
        if generation is not None and timeout is not None and generation.supervisor.may_be_left_out(timeout):
            generation.control.raise_if_failed()

    @property
    def can_wait_for_all(self) -> bool:
        return self.is_open_or_failed and self.current.has_gloo

    @property
    def can_commit(self) -> bool:
        return self.size == 1 or self.current.has_gloo

    def share(self, op: str, value: Any) -> list[Any]:
        """Every rank calls this, and gets the `value` of each. It travels as JSON, and needs no Gloo."""
        values = self.current.exchange(op, value)
        return [values[rank] for rank in sorted(values)]

    def wait_for_all(self, op: str) -> None:
        """A barrier of the world that is meant to be long, and so neither warns nor times out."""
        self.groups.get(WORLD).run(lambda: in_place.named_barrier(op, is_quiet=True), _FOREVER)

    def barrier_before_step(self) -> None:
        if self.generation is not None:
            self.generation.barrier_before_step()

    def begin_stop_agreement(self) -> StopAgreement | None:
        """Every rank calls this at the start of a fit. None if there is nobody to agree with."""
        if not self.is_open or self.size == 1:
            return None
        self.current.stop_agreement.begin_run(self.current.patience)
        return self.current.stop_agreement

    def install_stop_signals(self) -> None:
        """Puts the handlers for `stop_signals` ahead of those that are installed now."""
        if self.generation is not None:
            self.generation.supervisor.install_stop_signals()

    # What its users tell it.

    def attach(self, sole_device: torch.device | None) -> None:
        self.is_attached, self.sole_device, self.origin = True, sole_device, None

    def set_up_by(self, set_up: Callable[[], object]) -> None:
        """The collective's `setup`, which a subclass may override. It is dropped once the groups are open."""
        self._set_up = set_up

    def keep_rows_of(self, mesh: dict[str, int]) -> None:
        self._strategy_mesh = mesh

    def note_launcher_ends_all(self, launcher: str) -> None:
        self.launcher_that_ends_all = launcher

    def warn_once(self, text: str | None) -> None:
        """For what all ranks find alike."""
        if text is not None and text not in self._warnings and self.rank == 0:
            log.warning("%s", text)
        self._warnings.add(text or "")

    def leave_run(self) -> None:
        """Spares and commits belong to one run, unless that is itself part of something that may be retried."""
        if self.recovery_timeout is None and not self.is_in_forked_child:
            self.has_joined_late = False
            if self.failure is None:
                self.commits.settle()
                self.commits = Commits()
            self.reception.dismiss(None if self.failure is None else self.failure.message)
            if not self.is_open:
                self.reception.close(None)

    def use_group(self, name: str) -> None:
        self.own_group = name

    def request_stop(self) -> None:
        self.is_stop_requested = True

    def note_sigterm(self) -> None:
        self.has_got_sigterm = True

    def subscribe(self, subscriber: T, after_recovery: Callable[["Runtime", T], None]) -> None:
        """`subscriber` is held weakly."""
        self._subscribers[subscriber] = after_recovery

    @contextlib.contextmanager
    def expecting_recovery(self, timeout: float) -> Iterator[None]:
        """For a block in which a failure does not mean that the job ends."""
        self._recovery_timeouts.append(timeout)
        try:
            yield
        finally:
            self._recovery_timeouts.remove(timeout)

    @property
    def recovery_timeout(self) -> float | None:
        """None unless a recovery is expected."""
        return min(self._recovery_timeouts, default=None)

    def retire(self, groups: list[ProcessGroup]) -> None:
        """Keep aborted groups until the next call. Dropping one can block, so that must not be left to the program."""
        earlier, self._retired = self._retired, groups
        Task("reaper", earlier.clear)

    def lease(self) -> Lease:
        if (lease := self._lease()) is None:
            lease = Lease()
            self._lease = weakref.ref(lease)
        return lease

    @property
    def is_in_use(self) -> bool:
        """Whether the program can still reach its collective or a handle, or may hold one of its process groups."""
        return self._lease() is not None or self.current.process_groups.are_exposed
