"""The start of a job: the ranks meet, compare their arguments, settle on a network, and get a default group."""

import contextlib
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store

from fabric_pg import _compat
from fabric_pg._compat import GlooRequest
from fabric_pg._connector import connect_natively
from fabric_pg._control import blame
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.roster import Identity, Roster
from fabric_pg._control.waiting import failing_the_job, meet
from fabric_pg._network.negotiation import Negotiation
from fabric_pg._network.offers import Binding
from fabric_pg._network.steering import steering_gloo
from fabric_pg._network.transports import variable_asks_for_tls
from fabric_pg._settings import WORLD, Settings
from fabric_pg._site import Site
from fabric_pg._threads import Deadline
from fabric_pg._transports.gloo_lazy import Anchors
from fabric_pg._transports.nccl_watchdog import muzzled_watchdog
from fabric_pg._watch import Watch

# Ranks start at different times, which says nothing about how long one operation may take.
_LAUNCH_SECONDS = 60.0


class Launch:
    """Every rank takes the same steps, in the order of the methods."""

    def __init__(self, job: Job, settings: Settings, watch: Watch) -> None:
        self._job = job
        self._settings = settings
        self._watch = watch
        self._steering = contextlib.ExitStack()
        # Of the job's keys in its store.
        self.prefix = "alone"
        # A cause says why an NCCL job has no Gloo.
        self.binding: Binding | Cause | None = None
        self.own_default_group: ProcessGroup | None = None
        self.anchors = Anchors()
        self._older_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()

    def is_anchored(self, group: ProcessGroup) -> bool:
        return isinstance(self.binding, Binding) and self.binding.is_lazy and group not in self._older_groups

    def meet(self, site: Site) -> Negotiation:
        job, patience = self._job, max(site.timeout, _LAUNCH_SECONDS)
        wait = Wait.at_launch("launch", site.size, patience if site.default_group == "borrowed" else site.timeout)
        if job.line is not None:
            self.prefix = self._reach_store(patience)
        negotiation = Negotiation(job, self._settings.network, site.store, self.prefix, patience)
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            self._watch.start(site)
            if job.line is not None:
                self._compare(meet(job, wait, [Identity.of_this_process(), self._settings.shared_part(), site.size]))
            job.ledger.end(wait)
            negotiation.look_around(site.main_address)
        if job.rank not in (neighbours := negotiation.ranks_on_main_host()):
            job.store_neighbours = tuple(neighbours)
        return negotiation

    def settle_network(self, site: Site, negotiation: Negotiation, needs_gloo: bool) -> None:
        self._older_groups.update(_compat.registered_groups())
        self.binding = negotiation.require_binding() if needs_gloo else negotiation.find_binding()
        if site.default_group == "owned" or (site.default_group == "borrowed" and site.is_attached):
            self._steering.enter_context(steering_gloo(self._steer))

    def build_for_lightning(self, site: Site, request: GlooRequest) -> None:
        self._connect(site, lambda: self._steer(request))

    def create_default_group(self, site: Site) -> None:
        assert site.store is not None
        arguments, store = dict(site.init_arguments), PrefixStore(f"{self.prefix}/default", site.store)
        # Like torch's own default, it takes CPU tensors in an NCCL job too.
        takes_both = site.backend == "nccl" and isinstance(self.binding, Binding)
        arguments["backend"] = arguments["backend"] or ("cpu:gloo,cuda:nccl" if takes_both else site.backend)
        self._connect(site, lambda: self.init_default_group(site, store, arguments))

    def init_default_group(self, site: Site, store: Store, arguments: dict[str, Any]) -> None:
        timeout = timedelta(seconds=site.timeout)
        with muzzled_watchdog() if site.backend == "nccl" else contextlib.nullcontext(), steering_gloo(self._steer):
            dist.init_process_group(store=store, rank=site.rank, world_size=site.size, timeout=timeout, **arguments)
        self.own_default_group = dist.group.WORLD

    def close(self) -> None:
        self._steering.close()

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
            backend = request.build(self.binding.open_devices())
            if self.binding.is_lazy:
                self.anchors.cast("torch", backend)
        elif self.binding is not None and variable_asks_for_tls():
            raise RuntimeError(f"Gloo was asked for TLS, and cannot be trusted with it, because {self.binding.message}")
        return isinstance(self.binding, Binding)

    def _connect(self, site: Site, connect: Callable[[], object]) -> None:
        job = self._job
        wait = Wait.at_launch("default-group", site.size, max(site.timeout, _LAUNCH_SECONDS))
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            connect_natively(job, connect)
        job.ledger.end(wait)
