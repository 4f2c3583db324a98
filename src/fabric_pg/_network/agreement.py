"""From the offers of all ranks to a common address family, or to whose fault it is that there is none. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fabric_pg._control.tracker import WORLD
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.messages import MOST_ROWS, name_ranks
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import Comparison
from fabric_pg._network.interfaces import is_loopback
from fabric_pg._network.offers import Binding, Offer
from fabric_pg._text import clip

_ADVICE = "Name the right interface in `GlooCollective(interface=)` or GLOO_SOCKET_IFNAME, or leave both out."


class Fault(NamedTuple):
    """Why the ranks' offers do not work together."""

    title: str
    ranks: list[int]
    advice: str = ""
    reason: Reason = Reason.NETWORKS_DIFFER


@dataclass(frozen=True)
class Offers:
    """The offers of all ranks, with each rank's host and network namespace."""

    offers: Mapping[int, Offer]
    hosts: Mapping[int, str]
    networks: Mapping[int, str]

    @cached_property
    def family(self) -> str | None:
        """Of those that all ranks have, the one that most of them prefer."""
        votes = Counter(next(iter(offer.endpoints), "") for offer in self.offers.values())
        common = set.intersection(*(set(offer.endpoints) for offer in self.offers.values()))
        return min(common, key=lambda family: (-votes[family], family), default=None)

    def binding(self, rank: int) -> Binding:
        return self.offers[rank].binding(self.family)

    def addresses(self, rank: int) -> list[str]:
        return [endpoint.address for endpoint in self.binding(rank).endpoints if endpoint.address]

    def places(self) -> list[list[int]]:
        """The ranks that bind alike, in order."""
        places: dict[Hashable, list[int]] = defaultdict(list)
        for rank in sorted(self.offers):
            places[self.networks[rank], self.binding(rank)].append(rank)
        return list(places.values())

    def find_fault(self) -> Fault | None:
        """What can be known to be wrong without connecting."""
        offers = self.offers
        if unable := [rank for rank, offer in offers.items() if offer.problem]:
            return Fault(f"{name_ranks(unable)} cannot set up Gloo", unable, reason=Reason.NETWORK_FAILED)
        if odd := self._minority(lambda offer: (offer.transport, offer.is_lazy)):
            advice = "Give every rank the same `transport` and `lazy_init`, and the same variables for them."
            return Fault("ranks disagree on Gloo's transport", odd, advice)
        if self.family is None:
            odd = self._minority(lambda offer: next(iter(offer.endpoints)))
            return Fault("ranks bind IPv4 and IPv6, and Gloo cannot mix them", odd, _ADVICE)
        if odd := self._minority(lambda offer: len(offer.binding().endpoints)):
            advice = "Gloo pairs them off, so every rank must name as many."
            return Fault("ranks bind different numbers of interfaces", odd, advice)
        return self._find_private_addresses() if len(set(self.networks.values())) > 1 else None

    def explain(self, fault: Fault) -> Cause:
        """A cause that shows each host's choice, the culprits' first."""
        culprits = set(fault.ranks)
        rows: dict[tuple[str, str], list[int]] = defaultdict(list)
        for rank in sorted(self.offers):
            rows[self.hosts[rank], self.describe(rank)].append(rank)
        shown = sorted(rows.items(), key=lambda row: culprits.isdisjoint(row[1]))[:MOST_ROWS]
        table = sorted((ranks, f"host {host}", clip(choice, 2000)) for (host, choice), ranks in shown)
        choices = Comparison(rows=table, omitted=len(rows) - len(shown))
        facts = {"summary": fault.title, "choices": choices, "advice": fault.advice}
        return Cause(fault.reason, tuple(sorted(culprits)), facts, WORLD, "setup")

    def describe(self, rank: int) -> str:
        return self.offers[rank].describe(self.family)

    def _minority(self, trait: Callable[[Offer], Hashable]) -> list[int]:
        return blame.minority({rank: trait(offer) for rank, offer in self.offers.items()})

    def _find_private_addresses(self) -> Fault | None:
        if local := [rank for rank in self.offers if any(map(is_loopback, self.addresses(rank)))]:
            title = f"the job spans several hosts, and no other can reach {name_ranks(local)} on loopback"
            return Fault(title, local, _ADVICE)
        holders: dict[str, set[str]] = defaultdict(set)
        for rank, network in self.networks.items():
            for address in self.addresses(rank):
                holders[address].add(network)
        if twins := [
            rank for rank in self.offers if any(len(holders[address]) > 1 for address in self.addresses(rank))
        ]:
            title = "several hosts bind the same address, as on a bridge for containers"
            return Fault(title, twins, _ADVICE)
        return None
