"""From the offers of all ranks to a common address family, or to whose fault it is that there is none. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fabric_pg._control.cause import Cause, name_ranks
from fabric_pg._errors import CollectiveError, MismatchError, PeerFailedError
from fabric_pg._network.interfaces import is_loopback
from fabric_pg._network.offers import Binding, Offer

_MOST_ROWS = 20
_CURE = "Name the right interface in `GlooCollective(interface=)` or GLOO_SOCKET_IFNAME, or leave both out."


class Fault(NamedTuple):
    title: str
    ranks: list[int]
    advice: str = ""
    kind: type[CollectiveError] = MismatchError


@dataclass(frozen=True)
class Offers:
    """All three are by rank."""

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
        return [it.address for it in self.binding(rank).endpoints if it.address]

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
            return Fault(f"{name_ranks(unable)} cannot set up Gloo", unable, kind=PeerFailedError)
        if odd := self._minority(lambda offer: (offer.transport, offer.is_lazy)):
            advice = "Give every rank the same `transport` and `lazy_init`, and the same variables for them."
            return Fault("ranks disagree on Gloo's transport", odd, advice)
        if self.family is None:
            odd = self._minority(lambda offer: next(iter(offer.endpoints)))
            return Fault("ranks bind IPv4 and IPv6, and Gloo cannot mix them", odd, _CURE)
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
        shown = sorted(rows.items(), key=lambda row: culprits.isdisjoint(row[1]))[:_MOST_ROWS]
        table = [(name_ranks(who), host, choice) for (host, choice), who in sorted(shown, key=lambda row: row[1])]
        widths = [max(len(row[column]) for row in table) for column in (0, 1)]
        lines = [f"  {who:{widths[0]}}  host {host:{widths[1]}}  {choice}" for who, host, choice in table]
        if len(rows) > len(shown):
            lines.append(f"  and {len(rows) - len(shown)} more")
        message = "\n".join(filter(None, [fault.title, *lines, fault.advice]))
        return Cause(fault.kind, message, tuple(sorted(culprits)), "world", "setup")

    def describe(self, rank: int) -> str:
        return self.offers[rank].describe(self.family)

    def _minority(self, trait: Callable[[Offer], Hashable]) -> list[int]:
        """All ranks on a tie, and none if they agree."""
        (commonest, votes), *others = Counter(map(trait, self.offers.values())).most_common(2)
        is_tie = any(count == votes for _, count in others)
        return [rank for rank, offer in self.offers.items() if is_tie or trait(offer) != commonest]

    def _find_private_addresses(self) -> Fault | None:
        if local := [rank for rank in self.offers if any(map(is_loopback, self.addresses(rank)))]:
            title = f"the job spans several hosts, and no other can reach {name_ranks(local)} on loopback"
            return Fault(title, local, _CURE)
        holders: dict[str, set[str]] = defaultdict(set)
        for rank, network in self.networks.items():
            for address in self.addresses(rank):
                holders[address].add(network)
        if twins := [rank for rank in self.offers if any(len(holders[it]) > 1 for it in self.addresses(rank))]:
            title = "several hosts bind the same address, as on a bridge for containers"
            return Fault(title, twins, _CURE)
        return None
