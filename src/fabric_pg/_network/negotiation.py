"""How the ranks of a job settle on Gloo's addresses, before any of them connects."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import psutil
from torch.distributed import PrefixStore, Store

from fabric_pg._compat import Backend
from fabric_pg._control.board import own_connection
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, meet
from fabric_pg._errors import CollectiveError
from fabric_pg._limits import require_descriptors
from fabric_pg._network import pairs, trial
from fabric_pg._network.agreement import Fault, Offers
from fabric_pg._network.offers import Binding, Offer, make_offer
from fabric_pg._network.options import NetworkOptions
from fabric_pg._network.routes import Sighting, find_route, route_by_name
from fabric_pg._threads import Task

T = TypeVar("T")

log = logging.getLogger("fabric_pg")

_PAIR_SECONDS = 3.0


class _Attempt(NamedTuple):
    # The variable that names the interface in place of Gloo's own. The empty one leaves it to the route.
    stand_in: str | None = None
    # Whether the host's name stands in for the route, as in torch.
    by_name: bool = False


_ATTEMPTS = (_Attempt(), _Attempt(by_name=True))
_FURTHER_ATTEMPTS = (_Attempt(""), _Attempt("", by_name=True), _Attempt("NCCL_SOCKET_IFNAME"))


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
        self._own_problem = ""

    def look_around(self, main_address: str | None) -> None:
        own = self._without_blocking(lambda: Sighting.take(main_address))
        self._sightings = {rank: Sighting(*note) for rank, note in self.exchange(own).items()}

    def ranks_on_main_host(self) -> list[int]:
        return [rank for rank, sighting in self._sightings.items() if sighting.is_on_main_host]

    def own_route(self) -> str:
        return self._without_blocking(
            lambda: find_route(self._sightings[self._job.rank], self._sightings.values())
        ).address

    def require_binding(self) -> Binding:
        """A rank whose own settings cannot work raises `ValueError`, and the others the job's failure."""
        try:
            if isinstance(found := self._search(_ATTEMPTS, is_optional=False), Binding):
                return found
            raise (self._job.fail(found) if self._job.size > 1 else found).error()
        except CollectiveError as error:
            if problem := self._own_problem:
                raise ValueError(str(error) if self._job.size > 1 and problem in str(error) else problem) from None
            raise

    def find_binding(self) -> Binding | Cause:
        """For a job that could run without Gloo, and so must not fail for its sake."""
        if isinstance(found := self._search((*_ATTEMPTS, *_FURTHER_ATTEMPTS), is_optional=True), Cause):
            self._warn("The job goes on with NCCL alone: no call is checked, and CPU tensors and objects raise", found)
        return found

    def exchange_offers(self, attempt: _Attempt = _ATTEMPTS[0]) -> Offers:
        own = self._without_blocking(lambda: self._make_offer(attempt))
        self._own_problem = self._own_problem or own.problem
        offers = {rank: Offer.decode(note) for rank, note in sorted(self.exchange(own).items())}
        return Offers(offers, self._job.roster.hosts(), {rank: it.network for rank, it in self._sightings.items()})

    def exchange(self, note: Any) -> dict[int, Any]:
        """Everybody's note, by way of the store."""
        job = self._job
        if job.line is None:
            return {job.rank: note}
        self._rounds += 1
        # Some ranks may first have to see a trial through.
        wait = Wait.at_launch(f"network-{self._rounds}", job.size, max(self._timeout, 2 * trial.CONNECT_SECONDS))
        job.ledger.begin(wait)
        try:
            return meet(job, wait, note)
        finally:
            job.ledger.end(wait)

    def connect_pairs(
        self, offers: Offers, ranks: Sequence[int], seconds: float
    ) -> tuple[dict[int, Task[Backend]], dict[pairs.Pair, str]]:
        store_for = functools.partial(self._store_for, self._rounds)
        return pairs.connect(self._job, ranks, offers.binding(self._job.rank), store_for, self.exchange, seconds)

    def _search(self, attempts: Sequence[_Attempt], is_optional: bool) -> Binding | Cause:
        """The first binding that works for all ranks, or else why the first attempt has failed."""
        first: Cause | None = None
        tried: list[object] = []
        for attempt in attempts:
            offers = self.exchange_offers(attempt)
            if (choices := [offer._replace(reason="") for offer in offers.offers.values()]) in tried:
                continue
            tried.append(choices)
            if (fault := offers.find_fault() or self._try_connecting(offers, is_optional, first is None)) is None:
                if first is not None:
                    self._warn(f"Gloo goes by {offers.describe(0)} instead", first)
                return offers.binding(self._job.rank)
            first = first or offers.explain(fault)
        assert first is not None
        return first

    def _make_offer(self, attempt: _Attempt) -> Offer:
        try:
            route = attempt.by_name and len({it.network for it in self._sightings.values()}) > 1 and route_by_name()
            route = route or find_route(self._sightings[self._job.rank], self._sightings.values())
            offer = make_offer(self._options, route, attempt.stand_in)
            if not (offer.problem or offer.is_lazy):
                require_descriptors(self._job.size * len(offer.binding().endpoints))
        except (OSError, ValueError, psutil.Error) as error:
            return Offer.refusal(str(error))
        return offer

    def _try_connecting(self, offers: Offers, is_optional: bool, wants_blame: bool) -> Fault | None:
        if self._job.size == 1 or len(delegates := trial.delegates_of(offers, is_optional)) == 1:
            return None
        store = functools.partial(self._store_for, self._rounds, "trial")
        attempt = trial.Trial(self._job, offers, delegates, f"trial-{self._rounds}", store)
        if not (complaints := {rank: note for rank, note in self.exchange(attempt.see_through()).items() if note}):
            return None
        suspects = []
        if wants_blame and len(delegates) > 2:
            _, errors = self.connect_pairs(offers, delegates, _PAIR_SECONDS)
            suspects = pairs.most_broken(errors, (pair for pair, error in errors.items() if error))
        return trial.blame_for(complaints, offers, suspects)

    def _store_for(self, round_number: int, key: str) -> Store:
        """Gloo blocks its store's connection while it connects."""
        assert self._store is not None
        return PrefixStore(f"{self._prefix}/network-{round_number}/{key}", own_connection(self._store))

    def _without_blocking(self, function: Callable[[], T]) -> T:
        if self._job.line is None:
            return function()
        task = Task("network", function)
        await_transfer(self._job, task)
        return task.result()

    def _warn(self, consequence: str, cause: Cause) -> None:
        if self._job.rank == 0 and self._job.size > 1:
            log.warning("%s, because %s", consequence, cause.message)
