"""From a failed generation to an open one."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.distributed import Store

from fabric_pg import _compat, _mesh
from fabric_pg._control.abort import abort_at_once
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import SLICE
from fabric_pg._control.symptoms import fail_because_of
from fabric_pg._errors import CollectiveError, PeerFailedError
from fabric_pg._network.standby import Address
from fabric_pg._recovery import chair, groups
from fabric_pg._recovery.election import Election, StopRequested, Terms
from fabric_pg._recovery.lineage import Lineage
from fabric_pg._scope import Scope
from fabric_pg._session import Session
from fabric_pg._settings import Settings
from fabric_pg._site import Heritage, Site
from fabric_pg._threads import Deadline, Task
from fabric_pg._transports.c10d import abort_group
from fabric_pg._transports.process_groups import ABORTED

log = logging.getLogger("fabric_pg")

# Each of them can be spoilt by one more fault.
_MOST_ROUNDS = 10


@dataclass(frozen=True)
class Recovery:
    """What `recover` returns.

    Attributes:
        generation: How often the job's groups have been rebuilt.
        lost: The former global ranks that are no longer in the job.
        rank: This rank's new global rank.
        world_size: The number of ranks that are left.
        cause: The first failure of the generation before.
    """

    generation: int
    lost: tuple[int, ...]
    rank: int
    world_size: int
    cause: CollectiveError


def lineage_of(session: Session) -> Lineage:
    """For a job's first generation."""
    launch = session.launch
    return Lineage(session.job.rank, session.job.roster, launch.standby_addresses, launch.token)


class Succession:
    """One call of `recover`. `take_session` makes a session the collective's own."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        scope: Scope,
        lineage: Lineage,
        take_session: Callable[[Session], None],
    ) -> None:
        self._session = session
        self._settings = settings
        self._scope = scope
        self._lineage = lineage
        self._take_session = take_session

    def run(
        self, error: BaseException | None, min_ranks: int, timeout: float, names: Collection[str] | None, may_stop: bool
    ) -> Recovery | None:
        """`error` is the exception being handled. `names` limits the groups that are opened again."""
        lineage, scope, first = self._lineage, self._scope, self._session
        former = lineage.members
        with first.watch.stop_signals_heard():
            cause = self._end_generation(error, timeout)
            recipes, suspects = groups.recipes_of(scope, former, names), _suspects(cause, former)
            terms = Terms(
                min_ranks,
                timeout,
                min(timeout, self._settings.heartbeat_timeout or math.inf),
                first.site.launch_timeout,
                lambda: may_stop and scope.is_stop_requested,
                functools.partial(_mesh.solve, self._settings.mesh),
            )
            election = Election(lineage, terms)
            try:
                for rounds_left in reversed(range(_MOST_ROUNDS)):
                    if (setback := self._try_round(election, suspects, recipes, terms)) is None:
                        break
                    if setback.is_final or not rounds_left:
                        raise setback.error()
                    log.info("Generation %d did not open: %s", lineage.generation, setback.message)
                    suspects = _suspects(setback, lineage.members)
            except BaseException as problem:
                if election.chair is not None:
                    election.chair.close()
                if isinstance(problem, StopRequested):
                    return None
                raise
        self._keep_standby(election)
        site, lost = self._session.site, set(lineage.memberships[-1])
        ranks = tuple(rank for rank, peer in enumerate(former) if peer in lost)
        return Recovery(lineage.generation, ranks, site.rank, site.size, cause.error())

    def _end_generation(self, error: BaseException | None, timeout: float) -> Cause:
        session, lineage = self._session, self._lineage
        job = session.job
        if error is not None:
            fail_because_of(job, error)
        if job.failure is None:
            job.abort("it has called `recover()`")
        assert job.failure is not None
        job.is_reported = True
        session.close()
        session.watch.stop_grace()
        is_suspect = job.failure.is_loss and job.rank in job.failure.ranks
        lineage.is_witness_until = 0.0
        if not (job.was_away or is_suspect):
            members = lineage.members
            lineage.note_deaths(members[rank] for rank in job.ended_at_failure)
            lineage.is_witness_until = job.failed_at + timeout
        return job.failure

    def _try_round(
        self, election: Election, suspects: list[int], recipes: list[groups.Recipe], terms: Terms
    ) -> Cause | None:
        lineage = self._lineage
        place = election.hold(suspects)
        store = _reach(place, terms.patience) if isinstance(place, Address) else place
        if store is None:
            return Cause(PeerFailedError, "the new rank 0 was lost as the job recovered", (0,), is_loss=True)
        members = lineage.members
        listed = {name: groups.renumber(ids, members) for name, ids in self._settings.groups.items()}
        self._session = Session(replace(self._settings, groups=listed), self._scope, self._next_site(store))
        self._take_session(self._session)
        try:
            self._session.open()
            lineage.confirm()
            with self._session.closing_on_error():
                groups.reopen(self._session, self._scope, recipes, members)
        except CollectiveError:
            return self._end_generation(None, terms.timeout)
        return None

    def _next_site(self, store: Store) -> Site:
        lineage, session = self._lineage, self._session
        site, members = session.site, lineage.members
        arguments = dict(site.init_arguments)
        earlier, lineage.retired = lineage.retired, list(session.former_groups)
        if site.default_group == "borrowed":
            arguments |= self._retire_default_group()
        # With that, NCCL would connect at once, and with no way out.
        arguments.pop("device_id", None)
        Task("reaper", earlier.clear)
        binding = session.launch.binding
        assert binding is not None
        return replace(
            site,
            rank=members.index(lineage.own_id),
            size=len(members),
            store=store,
            init_arguments=arguments,
            heritage=Heritage(lineage.generation, lineage.roster.renumbered(members), binding),
        )

    def _retire_default_group(self) -> dict[str, Any]:
        """Abort and forget all of torch's groups. Returns the arguments for a default group like the last."""
        arguments = {}
        if (default := dist.group.WORLD) is not None:
            arguments = {"backend": str(dist.get_backend()), "seconds": _compat.timeout_of(default)}
        registered = _compat.registered_groups()
        aborts = [functools.partial(abort_group, group) for group in registered if group not in ABORTED]
        abort_at_once(aborts, Deadline(self._settings.teardown_timeout))
        ABORTED.update({group: "the job has recovered" for group in registered if group not in ABORTED})
        self._lineage.retired += registered
        _compat.forget_all_groups()
        return arguments

    def _keep_standby(self, election: Election) -> None:
        """The chair stays for as long as a lost rank may wake up, and come to ask."""
        lineage, launch = self._lineage, self._session.launch
        address, chair = lineage.addresses[lineage.own_id], election.chair
        may_ask = set(lineage.memberships[-1]) - set(lineage.roster.ended(lineage.addresses))
        if chair is not None and may_ask and self._session.job.rank == 0:
            launch.keep_until_closed(chair.close)
            return
        if chair is not None:
            chair.close()
        with contextlib.suppress(OSError):
            launch.reserve(address)


def _suspects(cause: Cause, members: list[int]) -> list[int]:
    return [members[rank] for rank in cause.ranks] if cause.is_loss else []


def _reach(address: Address, seconds: float) -> Store | None:
    task, end = Task("connect", lambda: chair.connect(address)), time.monotonic() + seconds
    while not task.poll(SLICE):
        if time.monotonic() > end:
            return None
    return None if task.error is not None else task.result()
