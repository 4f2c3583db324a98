"""From a failed generation to the next open one."""

import contextlib
import functools
import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from fabric_pg._c10d.abort import abort_group, abort_in_parallel
from fabric_pg._c10d.backends import timeout_of
from fabric_pg._c10d.groups import ABORTED
from fabric_pg._c10d.tables import forget_all_groups, registered_groups
from fabric_pg._control.heartbeat import longest_harmless_pause
from fabric_pg._control.plane import SLICE
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._elastic.election import Election, Rules, StopRequested
from fabric_pg._elastic.membership import Membership
from fabric_pg._elastic.recovery_clock import RecoveryClock
from fabric_pg._elastic.spare import stand_by
from fabric_pg._elastic.standby_store import connect_to_store
from fabric_pg._errors import CollectiveError
from fabric_pg._network.ports import Address
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log
from fabric_pg._process.threads import Task
from fabric_pg._runtime import mesh
from fabric_pg._runtime.generation import Generation
from fabric_pg._runtime.reopening import Recipe, recipes_of, reopen
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.world import Handover, WorldSpec

# Elections in one recovery. One more fault can spoil each.
_MOST_ROUNDS = 10
# The default, and that of a Trainer.
RECOVERY_TIMEOUT = 60.0


@dataclass(frozen=True)
class Recovery:
    """What `recover` returns.

    Attributes:
        generation: How often the job's groups have been rebuilt.
        lost: The former global ranks whose process is no longer in the job. A spare may have taken one.
        rank: This rank's new global rank.
        world_size: The number of ranks now.
        cause: The first failure of the generation before.
    """

    generation: int
    lost: tuple[int, ...]
    rank: int
    world_size: int
    cause: CollectiveError


def recover(
    runtime: Runtime,
    min_ranks: int,
    timeout: float,
    kept_groups: Collection[str] | None = None,
    may_stop: bool = False,
    is_in_place: bool = False,
) -> Recovery | None:
    """`kept_groups` limits the groups that are opened again. With `may_stop`, a requested stop gives None.

    `is_in_place` says that this rank could go on where it is in its program. A rank that loses its seat waits here.
    """
    with runtime.recovering(timeout, kept_groups) as membership:
        procedure = _Procedure(runtime, membership, runtime.current.spec, min_ranks, timeout, may_stop)
        with contextlib.closing(procedure), contextlib.suppress(StopRequested):
            return procedure.recover(sys.exc_info()[1], kept_groups, is_in_place)
    return None


def take_seat(runtime: Runtime, membership: Membership, spec: WorldSpec) -> None:
    """The first opening of a job with spares, or of a process that joins. `spec` has the handover."""
    with (
        runtime.recovering(RECOVERY_TIMEOUT, None, membership),
        contextlib.closing(_Procedure(runtime, membership, spec, 1, RECOVERY_TIMEOUT, may_stop=False)) as procedure,
    ):
        procedure.take_seat()


class _Procedure:
    """One recovery: end the failed generation, hold an election, and open the next, until one opens."""

    def __init__(
        self, runtime: Runtime, membership: Membership, spec: WorldSpec, min_ranks: int, timeout: float, may_stop: bool
    ) -> None:
        self._runtime = runtime
        self._membership = membership
        self._timeout = timeout
        # That of the next generation, but for its ranks and its store.
        self._template = spec
        self._ended: Generation | None = None
        self._recipes: list[Recipe] = []
        self._is_in_place = False
        self._is_survivor = membership.is_seated
        self._was_first = membership.members[0] == membership.own_id
        self._timer = RecoveryClock(longest_harmless_pause(runtime.settings.heartbeat_timeout))
        self._patience = min(timeout, runtime.settings.heartbeat_timeout or math.inf)
        shape = runtime.elastic_mesh(len(membership.seats))
        rules = Rules(
            min_ranks,
            timeout,
            self._patience,
            spec.launch_timeout,
            lambda: may_stop and (runtime.is_stop_requested or runtime.has_got_sigterm),
            mesh.rows_of(shape, len(membership.seats)),
            functools.partial(mesh.explain_misfit, shape),
        )
        self._election = Election(membership, self._timer, rules, runtime.reception.pause())

    @property
    def generation(self) -> Generation:
        assert self._runtime.generation is not None
        return self._runtime.generation

    def recover(self, error: BaseException | None, kept_groups: Collection[str] | None, is_in_place: bool) -> Recovery:
        """`error` is the exception being handled."""
        membership, former, self._is_in_place = self._membership, self.generation.spec, is_in_place
        with self.generation.supervisor.keeping_stop_signals():
            cause = self._end_generation(error)
            self._require_working_device()
            self._recipes = recipes_of(self._runtime.groups, former.seats, kept_groups)
            self._open_next(cause, former.member_ids)
        spec, lost = self.generation.spec, membership.former_members
        ranks = tuple(rank for rank, id_ in enumerate(former.member_ids) if id_ in lost)
        return Recovery(membership.generation, ranks, spec.rank, spec.size, cause.error())

    def take_seat(self) -> None:
        if self._membership.is_seated:
            assert self._template.store is not None
            self._open_on(self._template.store)
        else:
            self._open_next(None, [])

    def close(self) -> None:
        self._election.close()
        self._timer.stop()

    def _end_generation(self, error: BaseException | None) -> Cause:
        generation, failure = self.generation, self.generation.control.failure
        if error is not None:
            generation.fail_because_of(error)
        generation.run_end.abandon_late_ranks()
        if failure.cause is None:
            generation.control.abort("it has called `recover()`")
        assert failure.cause is not None
        failure.mark_delivered()
        self._runtime.end_generation()
        generation.supervisor.end_grace_period()
        is_suspected = failure.cause.is_loss and generation.spec.rank in failure.cause.ranks
        if is_suspected or generation.supervisor.may_have_been_missed:
            self._timer.doubt_from(-math.inf)
        # What was seen at the failure holds however late this rank is now.
        if self._timer.can_confirm_deaths:
            self._membership.note_deaths(generation.spec.member_ids[rank] for rank in generation.exited_at_failure)
        self._timer.doubt_from(failure.time + self._timeout)
        self._ended = generation
        return failure.cause

    def _open_next(self, cause: Cause | None, ids: list[int]) -> None:
        """`ids` are those of the ranks that `cause` speaks of."""
        membership = self._membership
        for _ in range(_MOST_ROUNDS):
            place = self._find_seat([ids[rank] for rank in cause.ranks] if cause and cause.is_loss else [])
            store = self._connect(place, self._patience) if isinstance(place, Address) else place
            ids = membership.members
            if store is None:
                cause = Cause(Reason.LEADER_LOST, (0,))
                continue
            try:
                return self._open_on(store)
            except CollectiveError:
                cause = self._end_generation(None)
            if cause.is_final:
                break
            log.info("Generation %d did not open: %s", membership.generation, cause.message)
        assert cause is not None
        raise cause.error()

    def _find_seat(self, suspects: list[int]) -> Store | Address:
        membership = self._membership
        if membership.is_seated:
            place = self._election.hold(suspects)
            if membership.is_seated:
                return place
            log.warning("The process that was rank %d has no whole row of the mesh, and stands by.", self._runtime.rank)
        self._is_in_place = False
        patience = self._timeout + (self._runtime.settings.heartbeat_timeout or self._template.launch_timeout)
        place = stand_by(membership, patience, self._template.launch_timeout)
        # It has been asked for just now, however long ago it has last seen a failure.
        self._timer.renew()
        return place

    def _connect(self, address: Address, seconds: float) -> Store | None:
        task, deadline = Task("connect", lambda: connect_to_store(address)), Deadline(seconds)
        while not task.poll(SLICE):
            # If the host dies under it, torch's client keeps trying.
            if not deadline.remaining or self._membership.processes.exited(self._membership.members[:1]):
                return None
        return None if task.error is not None else task.result()

    def _open_on(self, store: Store) -> None:
        if self._ended is not None:
            self._template, self._ended = self._template_after(self._ended), None
        runtime, membership, template = self._runtime, self._membership, self._template
        assert template.handover is not None
        handover = Handover.within(membership, template.handover.network, template.handover.lacks_default_group)
        rank, size = membership.members.index(membership.own_id), len(membership.members)
        runtime.open(replace(template, rank=rank, size=size, store=store, handover=handover))
        membership.confirm()
        # Loggers and progress bars are set up on rank 0 alone.
        note = runtime.restarts.note(self._is_in_place and self._was_first == (rank == 0), self._is_survivor)
        try:
            runtime.restarts.merge(reopen(self.generation, runtime.groups, self._recipes, membership, note))
        except BaseException as error:
            runtime.close(error)
            raise
        runtime.reception.open(membership, self._election.take_leader())

    def _template_after(self, last: Generation) -> WorldSpec:
        arguments, retired = dict(last.spec.init_arguments), list(last.process_groups.former)
        if last.spec.default_group == "borrowed":
            if (default := dist.group.WORLD) is not None:
                arguments |= {"backend": str(dist.get_backend()), "seconds": timeout_of(default)}
            retired += self._abort_torchs_groups()
        self._runtime.retire(retired)
        if last.process_groups.device is not None:
            # `nccl2` would guess it from the new rank.
            arguments["device_id"] = last.process_groups.device
        handover = last.hand_over(self._membership, lacks_default_group=last.spec.default_group != "none")
        return replace(last.spec, init_arguments=arguments, handover=handover)

    def _abort_torchs_groups(self) -> list[ProcessGroup]:
        """Also empties torch's tables. Returns the groups that were in them."""
        registered = registered_groups()
        alive = [group for group in registered if group not in ABORTED]
        deadline = Deadline(self._runtime.settings.teardown_timeout)
        abort_in_parallel([functools.partial(abort_group, group) for group in alive], deadline)
        ABORTED.update(dict.fromkeys(alive, "the job has recovered"))
        forget_all_groups()
        return registered

    def _require_working_device(self) -> None:
        """Otherwise this rank would spoil every generation that it joins."""
        if self.generation.spec.device_type != "cuda" or not torch.cuda.is_initialized():
            return
        task = Task("probe", functools.partial(torch.cuda.synchronize, torch.cuda.current_device()))
        if not task.poll(self._runtime.settings.teardown_timeout) or task.error is not None:
            problem = task.error or "it is still busy, `teardown_timeout` after the abort"
            raise RuntimeError(f"Rank {self._runtime.rank} cannot continue with its GPU: {problem}")
