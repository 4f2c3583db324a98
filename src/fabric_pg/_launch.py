"""The start of a job: the ranks meet, compare their arguments, settle on a network, and get a default group."""

import contextlib
import functools
import math
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store

from fabric_pg import _compat
from fabric_pg._compat import GlooRequest
from fabric_pg._connector import connect_natively
from fabric_pg._control import blame
from fabric_pg._control.board import Board, count_jobs
from fabric_pg._control.cause import Cause, name_ranks
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.roster import Identity, Roster
from fabric_pg._control.waiting import failing_the_job, meet
from fabric_pg._errors import PeerFailedError
from fabric_pg._network import standby
from fabric_pg._network.negotiation import Negotiation
from fabric_pg._network.offers import Binding
from fabric_pg._network.steering import Steer, steering_gloo
from fabric_pg._network.transports import variable_asks_for_tls
from fabric_pg._settings import WORLD, Settings
from fabric_pg._site import Site
from fabric_pg._threads import Deadline
from fabric_pg._transports.gloo_lazy import Anchors
from fabric_pg._transports.nccl_watchdog import muzzled_watchdog
from fabric_pg._watch import Watch

# Connecting to the store once more can wait for DNS, which gives up after 5 s.
_ARRIVAL_SECONDS = 10.0


class Launch:
    """Every rank takes the same steps, in the order of the methods."""

    def __init__(self, job: Job, settings: Settings, watch: Watch) -> None:
        self._job = job
        self._settings = settings
        self._watch = watch
        self._until_closed = contextlib.ExitStack()
        # Of the job's keys in its store.
        self.prefix = "alone"
        # A cause says why an NCCL job has no Gloo.
        self.binding: Binding | Cause | None = None
        self.own_default_group: ProcessGroup | None = None
        self.anchors = Anchors()
        # By rank, in the first generation.
        self.standby_addresses: dict[int, standby.Address] = {}
        self.token = ""
        self._negotiation: Negotiation | None = None
        self._older_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()

    def is_anchored(self, group: ProcessGroup) -> bool:
        return isinstance(self.binding, Binding) and self.binding.is_lazy and group not in self._older_groups

    def meet(self, site: Site) -> Negotiation:
        """A second call does nothing."""
        self._negotiation = self._negotiation or self._meet(site)
        return self._negotiation

    def _meet(self, site: Site) -> Negotiation:
        job, patience = self._job, site.launch_timeout
        wait = Wait.at_launch("launch", site.size, patience if site.default_group == "borrowed" else site.timeout)
        if job.line is not None:
            self.prefix = self._reach_store(patience)
        negotiation = Negotiation(job, self._settings.network, site.store, self.prefix, patience)
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            self._watch.start(site)
            if job.line is not None:
                note = [Identity.of_this_process(), self._settings.shared_part(), site.size]
                self._compare(meet(job, wait, note, _Absentees(job, site, wait, self._settings.heartbeat_timeout).look))
            job.ledger.end(wait)
            negotiation.look_around(site.main_address)
        if job.rank not in (neighbours := negotiation.ranks_on_main_host()):
            job.store_neighbours = tuple(neighbours)
        return negotiation

    def settle_network(self, site: Site, needs_gloo: bool) -> None:
        # It holds the store, which must close with the job.
        negotiation, self._negotiation = self.meet(site), None
        self._bind(site, negotiation.require_binding() if needs_gloo else negotiation.find_binding())
        host = self.binding.endpoints[0].address if isinstance(self.binding, Binding) else ""
        own = self._reserve(standby.Address(host or negotiation.own_route(), 0)) if site.size > 1 else ("127.0.0.1", 0)
        notes = negotiation.exchange([*own, secrets.token_hex(16)])
        self.standby_addresses = {rank: standby.Address(*note[:2]) for rank, note in notes.items()}
        self.token = notes[0][2]

    def resume(self, site: Site) -> None:
        """In place of `meet` and `settle_network`, for a generation after the first."""
        assert site.heritage is not None
        job, wait = self._job, Wait.at_launch("launch", site.size, site.launch_timeout)
        job.roster, job.generation = site.heritage.roster, site.heritage.generation
        self._bind(site, site.heritage.binding)
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            self._watch.start(site)
            self._watch.watch_peers()
            if job.line is not None:
                self.prefix = self._reach_store(site.launch_timeout)
                meet(job, wait, None)
        job.ledger.end(wait)

    def _reserve(self, address: standby.Address) -> standby.Address:
        holder = self._until_closed.enter_context(standby.reserve(address))
        return address._replace(port=holder.getsockname()[1])

    def keep_until_closed(self, release: Callable[[], None]) -> None:
        self._until_closed.callback(release)

    def build_for_lightning(self, site: Site, request: GlooRequest) -> None:
        self._connect(site, lambda: self._steer(request))

    def create_default_group(self, site: Site) -> None:
        assert site.store is not None
        arguments, store = dict(site.init_arguments), PrefixStore(f"{self.prefix}/default", site.store)
        # Like torch's own default, it takes CPU tensors in an NCCL job too.
        takes_both = site.backend == "nccl" and isinstance(self.binding, Binding)
        arguments["backend"] = arguments["backend"] or ("cpu:gloo,cuda:nccl" if takes_both else site.backend)
        if site.heritage is None:
            self._connect(site, lambda: self.init_default_group(site, store, arguments))
            return
        # On this thread, but for Gloo's part: a call that was left behind could yet write to torch's tables.
        excepthook, site = sys.excepthook, replace(site, timeout=arguments.pop("seconds", None) or site.timeout)
        try:
            _compat.forget_all_groups()
            self.init_default_group(site, store, arguments, functools.partial(self._steer_with_a_way_out, site))
        finally:
            # torch wraps it anew each time.
            sys.excepthook = excepthook
        if site.default_group == "borrowed":
            self.own_default_group = None

    def init_default_group(
        self, site: Site, store: Store, arguments: dict[str, Any], steer: Steer | None = None
    ) -> None:
        timeout = timedelta(seconds=site.timeout)
        with (
            muzzled_watchdog() if site.backend == "nccl" else contextlib.nullcontext(),
            steering_gloo(steer or self._steer),
        ):
            dist.init_process_group(store=store, rank=site.rank, world_size=site.size, timeout=timeout, **arguments)
        self.own_default_group = dist.group.WORLD

    def close(self) -> None:
        self._negotiation = None
        self._until_closed.close()

    def _bind(self, site: Site, binding: Binding | Cause) -> None:
        self._older_groups.update(_compat.registered_groups())
        self.binding = binding
        if site.default_group == "owned" or (site.default_group == "borrowed" and site.is_attached):
            self._until_closed.enter_context(steering_gloo(self._steer))

    def _steer_with_a_way_out(self, site: Site, request: GlooRequest) -> bool:
        self._connect(site, lambda: self._steer(request))
        return isinstance(self.binding, Binding)

    def _reach_store(self, seconds: float) -> str:
        try:
            return self._job.ask(lambda board: board.prefix, Deadline(seconds))
        except TimeoutError as silence:
            self._job.lose_store(str(silence))
            self._job.raise_if_failed()
            raise

    def _compare(self, notes: dict[int, Any]) -> None:
        job = self._job
        job.roster = Roster(job.rank, {rank: Identity(*note[0]) for rank, note in notes.items()})
        if len(set((sizes := {rank: f"{note[2]} ranks" for rank, note in notes.items()}).values())) > 1:
            advice = "Give every host the same numbers of nodes and of processes."
            title = "ranks disagree on the world size"
            job.fail_and_raise(blame.for_disagreement(title, sizes, advice, group=WORLD, op="setup"))
        self._watch.watch_peers()
        texts = {rank: note[1] for rank, note in notes.items()}
        if len(set(texts.values())) > 1:
            title = "ranks disagree on the arguments of the collective"
            advice = "Give every rank the same `groups`, `mesh`, `data_parallel` and `check`."
            job.fail_and_raise(blame.for_disagreement(title, texts, advice, group=WORLD, op="setup"))

    def _steer(self, request: GlooRequest) -> bool:
        if isinstance(self.binding, Binding):
            self.binding.require_room(self._job.rank, request.size)
            backend = request.build(self.binding.open_devices())
            if self.binding.is_lazy:
                self.anchors.cast("torch", backend)
        elif self.binding is not None and variable_asks_for_tls():
            raise RuntimeError(f"Gloo was asked for TLS, and cannot be trusted with it, because {self.binding.message}")
        return isinstance(self.binding, Binding)

    def _connect(self, site: Site, connect: Callable[[], object]) -> None:
        job = self._job
        wait = Wait.at_launch("default-group", site.size, site.launch_timeout)
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            connect_natively(job, connect)
        job.ledger.end(wait)


class _Absentees:
    """Tells the ranks that will never come to the first meeting from those that are late."""

    def __init__(self, job: Job, site: Site, wait: Wait, heartbeat_timeout: float | None) -> None:
        self._job = job
        self._site = site
        self._wait = wait
        self._patience = max(heartbeat_timeout or math.inf, _ARRIVAL_SECONDS)
        self._looked_at = -math.inf
        self._suspects: set[int] = set()

    def look(self) -> None:
        wait, roster = self._wait, self._site.former_roster
        if roster is not None and (ended := roster.ended(wait.peers)):
            self._fail(ended, f"{roster.describe(ended)} is gone: its process has ended since the last run.")
        if self._job.rank != 0 or wait.waited < self._looked_at + self._patience or self._patience == math.inf:
            return
        # A rank that has reached the store comes to the meeting at once.
        earlier, self._suspects, self._looked_at = self._suspects, self._job.ask(self._find_suspects), wait.waited
        if lost := earlier & self._suspects:
            how = f"reached the store and then died or froze: no word for {self._patience:g} s."
            self._fail(lost, f"{name_ranks(lost)} {how}")

    def _find_suspects(self, board: Board) -> set[int]:
        store, missing = self._site.store, set(self._wait.peers) - board.arrivals(self._wait.key)
        assert store is not None
        own = count_jobs(store, 0)
        return {rank for rank in missing if self._site.all_have_connected or count_jobs(store, rank) >= own}

    def _fail(self, ranks: Iterable[int], message: str) -> NoReturn:
        self._job.fail_and_raise(Cause(PeerFailedError, message, tuple(sorted(ranks)), WORLD, "setup", is_loss=True))
