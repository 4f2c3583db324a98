"""From a failed generation to an open one."""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from fabric_pg import _compat, _mesh
from fabric_pg._control.abort import abort_at_once
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import SLICE
from fabric_pg._control.monitor import longest_harmless_pause
from fabric_pg._control.symptoms import fail_because_of
from fabric_pg._errors import CollectiveError, PeerFailedError
from fabric_pg._network.standby import Address, reserve
from fabric_pg._recovery import chair, groups
from fabric_pg._recovery.election import Election, StopRequested, Terms
from fabric_pg._recovery.lineage import Lineage
from fabric_pg._recovery.witness import Witness
from fabric_pg._scope import Scope
from fabric_pg._session import Session
from fabric_pg._settings import Settings
from fabric_pg._site import Site
from fabric_pg._threads import Deadline, Task
from fabric_pg._transports.c10d import abort_group
from fabric_pg._transports.process_groups import ABORTED

log = logging.getLogger("fabric_pg")

# Elections in one recovery. One more fault can spoil each.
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
        self,
        error: BaseException | None,
        min_ranks: int,
        timeout: float,
        names: Collection[str] | None,
        wants_to_stop: Callable[[], bool],
    ) -> Recovery | None:
        """`error` is the exception being handled. `names` limits the groups that are opened again."""
        lineage, first = self._lineage, self._session
        former, witness = _ids_in(first), Witness(longest_harmless_pause(self._settings.heartbeat_timeout))
        terms = Terms(
            min_ranks,
            timeout,
            min(timeout, self._settings.heartbeat_timeout or math.inf),
            first.site.launch_timeout,
            wants_to_stop,
            functools.partial(_mesh.solve, self._settings.mesh),
        )
        with witness, first.watch.stop_signals_heard(), contextlib.ExitStack() as standby:
            # The generation that ends lets go of the port, and any program's next connection could be given it.
            self._hold_port(standby)
            cause = self._end_generation(error, witness, timeout)
            self._hold_port(standby)
            _require_working_device(first)
            election = Election(lineage, witness, terms)
            standby.callback(election.close)
            try:
                self._open_next(election, witness, terms, cause, groups.recipes_of(self._scope, former, names))
            except StopRequested:
                return None
            # The chair stays for as long as a lost rank may wake up, and come to ask.
            lost = set(lineage.memberships[-1])
            if self._session.job.rank > 0 or not lost.difference(lineage.roster.ended(lost)):
                election.close()
            self._session.launch.keep_until_closed(standby.pop_all().close)
        site, ranks = self._session.site, tuple(rank for rank, peer in enumerate(former) if peer in lost)
        if site.default_group == "borrowed":
            lineage.default_group = weakref.ref(cast(ProcessGroup, dist.group.WORLD))
        return Recovery(lineage.generation, ranks, site.rank, site.size, cause.error())

    def _hold_port(self, standby: contextlib.ExitStack) -> None:
        """It is in use while the last recovery's chair listens there. A rank that does not preside can do without."""
        with contextlib.suppress(OSError):
            standby.enter_context(reserve(self._lineage.addresses[self._lineage.own_id]))

    def _end_generation(self, error: BaseException | None, witness: Witness, timeout: float) -> Cause:
        session = self._session
        job, ids = session.job, _ids_in(session)
        if error is not None:
            fail_because_of(job, error)
        session.watch.unanimity.abandon_the_late()
        if job.failure is None:
            job.abort("it has called `recover()`")
        assert job.failure is not None
        job.is_reported = True
        session.close()
        session.watch.stop_grace()
        if job.beats_to_hear or (job.failure.is_loss and job.rank in job.failure.ranks):
            witness.limit(0)
        # What was seen at the failure holds however late this rank is now.
        if witness.is_sure:
            self._lineage.note_deaths(ids[rank] for rank in job.ended_at_failure)
        witness.limit(job.failed_at + timeout)
        return job.failure

    def _open_next(
        self, election: Election, witness: Witness, terms: Terms, cause: Cause, recipes: list[groups.Recipe]
    ) -> None:
        lineage, ids = self._lineage, _ids_in(self._session)
        for _ in range(_MOST_ROUNDS):
            place = election.hold(ids[rank] for rank in cause.ranks if cause.is_loss)
            store, ids = (
                _reach(place, lineage, terms.patience) if isinstance(place, Address) else place,
                lineage.members,
            )
            if store is None:
                cause = Cause(PeerFailedError, "the new rank 0 was lost as the job recovered", (0,), is_loss=True)
                continue
            try:
                return self._open_on(store, recipes)
            except CollectiveError:
                cause = self._end_generation(None, witness, terms.timeout)
            if cause.is_final:
                break
            log.info("Generation %d did not open: %s", lineage.generation, cause.message)
        raise cause.error()

    def _open_on(self, store: Store, recipes: list[groups.Recipe]) -> None:
        lineage = self._lineage
        self._session = session = Session(lineage.adapt(self._settings), self._scope, self._next_site(store))
        self._take_session(session)
        session.open()
        lineage.confirm()
        with session.closing_on_error():
            groups.reopen(session, self._scope, recipes, lineage)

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
            heritage=lineage.heritage(binding, lacks_default_group=site.default_group != "none"),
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


def _ids_in(session: Session) -> list[int]:
    heritage = session.site.heritage
    return list(range(session.site.size)) if heritage is None else heritage.ids


def _require_working_device(session: Session) -> None:
    """Otherwise this rank would spoil every generation that it joins."""
    if session.site.device_type != "cuda" or not torch.cuda.is_initialized():
        return
    task = Task("device", functools.partial(torch.cuda.synchronize, torch.cuda.current_device()))
    if not task.poll(session.settings.teardown_timeout) or task.error is not None:
        problem = task.error or "it is still busy, `teardown_timeout` after the abort"
        raise RuntimeError(f"Rank {session.job.rank} cannot go on with its GPU: {problem}")


def _reach(address: Address, lineage: Lineage, seconds: float) -> Store | None:
    task, deadline = Task("connect", lambda: chair.connect(address)), Deadline(seconds)
    while not task.poll(SLICE):
        # If the host dies under it, torch's client keeps trying.
        if not deadline.remaining or lineage.roster.ended(lineage.members[:1]):
            return None
    return None if task.error is not None else task.result()
