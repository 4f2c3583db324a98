"""How the ranks of a job settle on Gloo's addresses, before any of them connects."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.distributed import PrefixStore, Store

from fabric_pg._control.board import own_connection
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, meet
from fabric_pg._errors import CollectiveError
from fabric_pg._network import trial
from fabric_pg._network.agreement import Fault, Offers
from fabric_pg._network.offers import Binding, Offer, make_offer
from fabric_pg._network.options import NetworkOptions
from fabric_pg._network.routes import Sighting, find_route
from fabric_pg._threads import Task

T = TypeVar("T")

log = logging.getLogger("fabric_pg")

# The variables that may name the interface once Gloo's own have failed. The empty one leaves it to the route.
_STAND_INS = ("", "NCCL_SOCKET_IFNAME")


class Negotiation:
    """Every rank makes the same calls on it."""

    def __init__(self, job: Job, options: NetworkOptions, store: Store | None, prefix: str, timeout: float) -> None:
        self._job = job
        self._options = options
        self._store = store
        self._prefix = prefix
        self._timeout = timeout
        self._rounds = 0
        self._sightings: Mapping[int, Sighting] = {}
        self._own: Offer | None = None

    def look_around(self, main_address: str | None) -> None:
        own = self._without_blocking(lambda: Sighting.take(main_address))
        self._sightings = {rank: Sighting(*note) for rank, note in self.exchange(own).items()}

    def ranks_on_main_host(self) -> list[int]:
        return [rank for rank, sighting in self._sightings.items() if sighting.is_on_main_host]

    def require_binding(self) -> Binding:
        """A rank whose own settings cannot work raises `ValueError`, and the others the job's failure."""
        try:
            offers = self.exchange_offers()
            if cause := self._judge(offers):
                if self._job.size == 1:
                    raise cause.error()
                self._job.fail_and_raise(cause)
        except CollectiveError as error:
            if self._own is not None and (problem := self._own.problem):
                raise ValueError(str(error) if self._job.size > 1 and problem in str(error) else problem) from None
            raise
        return offers.binding(self._job.rank)

    def find_binding(self) -> Binding | Cause:
        """For a job that could run without Gloo, and so must not fail for its sake. Else returns the first cause."""
        causes: list[Cause] = []
        tried: list[object] = []
        for stand_in in (None, *_STAND_INS):
            offers = self.exchange_offers(stand_in)
            if (choices := [offer._replace(reason="") for offer in offers.offers.values()]) in tried:
                continue
            tried.append(choices)
            if cause := self._judge(offers):
                causes.append(cause)
                continue
            if causes:
                self._warn(f"CPU tensors go by {offers.describe(0)} instead", causes[0])
            return offers.binding(self._job.rank)
        self._warn("The job goes on with NCCL alone: no call is checked, and CPU tensors and objects raise", causes[0])
        return causes[0]

    def exchange_offers(self, stand_in: str | None = None) -> Offers:
        job, sightings = self._job, self._sightings
        route = find_route(sightings[job.rank], sightings.values())
        self._own = self._without_blocking(lambda: make_offer(self._options, route, stand_in))
        offers = {rank: Offer.decode(note) for rank, note in sorted(self.exchange(self._own).items())}
        return Offers(offers, job.roster.hosts(), {rank: it.network for rank, it in sightings.items()})

    def exchange(self, note: Any) -> dict[int, Any]:
        """Everybody's note, by way of the store."""
        job = self._job
        if job.line is None:
            return {job.rank: note}
        self._rounds += 1
        wait = Wait.at_launch(f"network-{self._rounds}", job.size, self._timeout)
        job.ledger.begin(wait)
        try:
            return meet(job, wait, note)
        finally:
            job.ledger.end(wait)

    def store_for(self, key: str) -> Store:
        """Gloo blocks its store's connection while it connects."""
        assert self._store is not None
        return PrefixStore(f"{self._prefix}/{key}", own_connection(self._store))

    def _judge(self, offers: Offers) -> Cause | None:
        fault = offers.find_fault() or self._try_connecting(offers)
        return None if fault is None else offers.explain(fault)

    def _try_connecting(self, offers: Offers) -> Fault | None:
        if self._job.size == 1 or len(trial.delegates_of(offers)) == 1:
            return None
        key = f"trial-{self._rounds}"
        attempt = trial.Trial(self._job, offers, key, lambda: self.store_for(key))
        complaints = {rank: note for rank, note in self.exchange(attempt.see_through()).items() if note}
        return trial.blame_for(complaints, offers) if complaints else None

    def _without_blocking(self, function: Callable[[], T]) -> T:
        if self._job.line is None:
            return function()
        task = Task("network", function)
        await_transfer(self._job, task)
        return task.result()

    def _warn(self, consequence: str, cause: Cause) -> None:
        if self._job.rank == 0 and self._job.size > 1:
            log.warning("%s, because %s", consequence, cause.message)
