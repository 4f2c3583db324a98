"""From the links between ranks to the ranks at fault. Pure functions."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fabric_pg._cli.findings import Link, Problem
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._network.pairs import most_broken

_SLOW_FACTOR = 5
# Below this, a difference in latency is the scheduler's noise.
_NOISE_US = 2000


def best_figures(links: Sequence[Link]) -> dict[int, tuple[float, float]]:
    """By rank, its lowest latency and highest bandwidth. A slow peer spoils some links of a rank, but not all."""
    is_one_host = all(link.is_local for link in links)
    figures: dict[int, tuple[float, float]] = {}
    for link in links:
        if link.is_local == is_one_host and link.latency_us is not None and link.megabytes_per_second is not None:
            for rank in link.ranks:
                latency, rate = figures.get(rank, (link.latency_us, 0.0))
                figures[rank] = (min(latency, link.latency_us), max(rate, link.megabytes_per_second))
    return figures


def find_slow(figures: Mapping[int, tuple[float, float]], hosts: Mapping[int, str]) -> list[Problem]:
    if not figures:
        return []
    latency = statistics.median_low(figure[0] for figure in figures.values())
    rate = statistics.median_high(figure[1] for figure in figures.values())
    slow: dict[str, list[int]] = defaultdict(list)
    for rank, own in sorted(figures.items()):
        if own[0] > max(latency * _SLOW_FACTOR, latency + _NOISE_US) or own[1] < rate / _SLOW_FACTOR:
            slow[hosts[rank]].append(rank)
    return [
        Problem(
            f"Slow: {name_ranks(ranks)} on host {host}, with {figures[ranks[0]][0]:,.0f} µs and "
            f"{figures[ranks[0]][1]:,.1f} MB/s at best. The median is {latency:,.0f} µs and {rate:,.1f} MB/s.",
            "Check that host's load, cable and link speed, and that it binds the fast interface. Or leave it out.",
            ranks,
        )
        for host, ranks in slow.items()
    ]


def find_unreachable(links: Sequence[Link], hosts: Mapping[int, str]) -> list[Problem]:
    """Blame the hosts with the largest share of broken links to others. Between two hosts that is both."""
    if not (broken := [link for link in links if link.error]):
        return []
    is_local = all(link.is_local for link in broken)
    tried = [link for link in links if link.is_local == is_local]
    ranks = most_broken((link.ranks for link in tried), (link.ranks for link in tried if link.error))
    names = list(dict.fromkeys(hosts[rank] for rank in ranks))
    example = max(broken, key=lambda link: len(link.error or ""))
    what = (
        f"{'Cannot reach each other' if len(names) > 1 else 'Cannot be reached'}: {name_ranks(ranks)} "
        f"on host{'s' * (len(names) > 1)} {', '.join(names[:8])}. "
        f"{len(broken)} of {len(links)} links failed, such as that of {name_ranks(example.ranks)}: {example.error}"
    )
    cure = "Let the ranks' addresses reach each other on all TCP ports, or name another interface with --interface."
    if "SSL" in (example.error or ""):
        cure = "Give every rank a CA that has signed the certificates of all."
    return [Problem(what, cure, ranks)]


def find_odd_versions(versions: Mapping[int, Mapping[str, str]]) -> list[Problem]:
    problems = []
    for package in ("torch", "lightning", "fabric-pg"):
        holders: dict[str, list[int]] = defaultdict(list)
        for rank, own in sorted(versions.items()):
            holders[own[package]].append(rank)
        if len(holders) > 1:
            listing = "; ".join(f"{version} on {name_ranks(ranks)}" for version, ranks in holders.items())
            odd = sorted(rank for ranks in sorted(holders.values(), key=len, reverse=True)[1:] for rank in ranks)
            problems.append(
                Problem(f"Versions of {package} differ: {listing}.", "Install one version everywhere.", odd)
            )
    return problems
