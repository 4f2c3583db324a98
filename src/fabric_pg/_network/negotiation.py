"""How the ranks of a job agree on Gloo's addresses, before any of them connects."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import psutil
from torch.distributed import PrefixStore, Store

from fabric_pg._c10d.backends import Backend, GlooDevice
from fabric_pg._c10d.stores import own_connection
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import decode_each, exchange, run_interruptibly
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._errors import CollectiveError
from fabric_pg._network import pairs
from fabric_pg._network.agreement import Fault, Offers
from fabric_pg._network.offers import Binding, Offer, make_offer
from fabric_pg._network.options import NetworkOptions
from fabric_pg._network.probe import CONNECT_SECONDS, ConnectionProbe, blame_for_failures, representatives_of
from fabric_pg._network.routes import RouteProbe, find_route, route_by_name
from fabric_pg._process.limits import require_descriptors
from fabric_pg._process.logs import log
from fabric_pg._process.threads import Task

T = TypeVar("T")


_PAIR_SECONDS = 3.0
# A job that could do without Gloo talks to few ranks over it.
_FEW_PEERS = 32


class _Attempt(NamedTuple):
    """One way to choose an interface."""

    # The variable that names the interface in place of Gloo's own. The empty one leaves it to the route.
    variable: str | None = None
    # Whether the host's name stands in for the route, as in torch.
    by_name: bool = False


_ATTEMPTS = (_Attempt(), _Attempt(by_name=True))
_FURTHER_ATTEMPTS = (_Attempt(""), _Attempt("", by_name=True), _Attempt("NCCL_SOCKET_IFNAME"))


class Negotiation:
    """One rank's part in choosing the addresses. Every rank makes the same calls on it."""

    def __init__(
        self, control: ControlPlane, options: NetworkOptions, store: Store | None, prefix: str, timeout: float
    ) -> None:
        self._control = control
        self._options = options
        self._store = store
        self._prefix = prefix
        self._timeout = timeout
        self._rounds = 0
        self._route_probes: Mapping[int, RouteProbe] = {}
        self._own_problem = ""
        self._tried: dict[Binding, list[GlooDevice]] = {}

    def probe_routes(self, main_address: str | None) -> list[int]:
        """The first step. Returns the ranks on the main host."""
        own = self._without_blocking(lambda: RouteProbe.take(main_address))
        self._route_probes = decode_each(self.exchange(own), RouteProbe._make)
        return [rank for rank, probe in self._route_probes.items() if probe.is_on_main_host]

    def own_route(self) -> str:
        return self._without_blocking(
            lambda: find_route(self._route_probes[self._control.rank], self._route_probes.values())
        ).address

    def require_binding(self) -> Binding:
        """A rank whose own settings cannot work raises `ValueError`, and the others the job's failure."""
        try:
            if isinstance(found := self._search(_ATTEMPTS, is_optional=False), Binding):
                return found
            raise (self._control.fail(found) if self._control.size > 1 else found).error()
        except CollectiveError as error:
            if problem := self._own_problem:
                raise ValueError(str(error) if self._control.size > 1 and problem in str(error) else problem) from None
            raise

    def find_binding(self) -> Binding | Cause:
        """For a job that could run without Gloo, and so must not fail for its sake."""
        if isinstance(found := self._search((*_ATTEMPTS, *_FURTHER_ATTEMPTS), is_optional=True), Cause):
            self._warn(
                "The job continues with NCCL alone: no call is checked, and CPU tensors and objects raise", found
            )
        return found

    def take_devices(self, choice: Binding | Cause | None) -> list[GlooDevice]:
        """Those that were opened as a test, if they are the chosen ones. It closes the others."""
        tried, self._tried = self._tried, {}
        return tried.get(choice, []) if isinstance(choice, Binding) else []

    def exchange_offers(self, attempt: _Attempt = _ATTEMPTS[0], is_optional: bool = False) -> Offers:
        own = self._without_blocking(lambda: self._make_offer(attempt, is_optional))
        self._own_problem = self._own_problem or own.problem
        offers = decode_each(self.exchange(own), Offer.decode)
        return Offers(
            offers, self._control.processes.hosts(), {rank: probe.network for rank, probe in self._route_probes.items()}
        )

    def exchange(self, value: Any) -> dict[int, Any]:
        """An all-gather through the store."""
        self._rounds += 1
        # Some ranks may first have to finish a connection probe.
        timeout = max(self._timeout, 2 * CONNECT_SECONDS)
        op = PendingOp.on_world(f"network-{self._rounds}", "setup", self._control.size, timeout)
        return exchange(self._control, op, value)

    def connect_pairs(
        self, offers: Offers, ranks: Sequence[int], seconds: float
    ) -> tuple[dict[int, Task[Backend]], dict[pairs.Pair, str]]:
        store_for = functools.partial(self._store_for, self._rounds)
        return pairs.connect(
            self._control, ranks, offers.binding(self._control.rank), store_for, self.exchange, seconds
        )

    def _search(self, attempts: Sequence[_Attempt], is_optional: bool) -> Binding | Cause:
        """The first binding that works for all ranks, or else why the first attempt has failed."""
        first: Cause | None = None
        tried: list[object] = []
        for attempt in attempts:
            offers = self.exchange_offers(attempt, is_optional)
            if (choices := [offer._replace(reason="") for offer in offers.offers.values()]) in tried:
                continue
            tried.append(choices)
            if (fault := offers.find_fault() or self._try_connecting(offers, is_optional, first is None)) is None:
                if first is not None:
                    self._warn(f"Gloo goes by {offers.describe(0)} instead", first)
                return offers.binding(self._control.rank)
            first = first or offers.explain(fault)
        assert first is not None
        return first

    def _make_offer(self, attempt: _Attempt, is_optional: bool) -> Offer:
        try:
            route = (
                attempt.by_name
                and len({probe.network for probe in self._route_probes.values()}) > 1
                and route_by_name()
            )
            route = route or find_route(self._route_probes[self._control.rank], self._route_probes.values())
            offer = make_offer(self._options, route, attempt.variable, self._tried)
            if not (offer.problem or offer.is_lazy):
                peers = min(self._control.size, _FEW_PEERS) if is_optional else self._control.size
                require_descriptors(peers * len(offer.binding().endpoints))
        except (OSError, ValueError, psutil.Error) as error:
            return Offer.refusal(str(error))
        return offer

    def _try_connecting(self, offers: Offers, is_optional: bool, wants_blame: bool) -> Fault | None:
        if self._control.size == 1 or len(representatives := representatives_of(offers, is_optional)) == 1:
            return None
        store = functools.partial(self._store_for, self._rounds)
        attempt = ConnectionProbe(self._control, offers, representatives, f"probe-{self._rounds}", store)
        if not (failures := {rank: value for rank, value in self.exchange(attempt.wait()).items() if value}):
            return None
        suspects = []
        if wants_blame and len(representatives) > 2:
            _, errors = self.connect_pairs(offers, representatives, _PAIR_SECONDS)
            suspects = pairs.most_broken(errors, (pair for pair, error in errors.items() if error))
        return blame_for_failures(failures, offers, suspects)

    def _store_for(self, round_number: int, key: str) -> Store:
        """Gloo blocks its store's connection while it connects."""
        assert self._store is not None
        return PrefixStore(f"{self._prefix}/network-{round_number}/{key}", own_connection(self._store))

    def _without_blocking(self, function: Callable[[], T]) -> T:
        return function() if self._control.worker is None else run_interruptibly(self._control, "probe", function)

    def _warn(self, consequence: str, cause: Cause) -> None:
        if self._control.rank == 0 and self._control.size > 1:
            log.warning("%s, because %s", consequence, cause.message)
