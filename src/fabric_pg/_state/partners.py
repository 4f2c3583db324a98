"""Chooses the rank that keeps a copy of each rank's state. A pure function."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def choose_partners(hosts: Sequence[Hashable], rows: Sequence[int]) -> list[int]:
    """Given the host and the mesh's row of each rank: one on another host and in another row, as far as there is one.

    A host fails as a whole, and a row that has lost a rank is dropped as a whole.
    """
    for labels in (_joined(hosts, rows), hosts, rows, range(len(hosts))):
        domains: dict[Hashable, list[int]] = defaultdict(list)
        for rank, label in enumerate(labels):
            domains[label].append(rank)
        if len(domains) > 1:
            break
    ring, partners = list(domains.values()), dict[int, int]()
    for own, following in zip(ring, ring[1:] + ring[:1], strict=True):
        partners |= {rank: following[place % len(following)] for place, rank in enumerate(own)}
    return [partners[rank] for rank in range(len(hosts))]


def _joined(hosts: Sequence[Hashable], rows: Sequence[int]) -> list[int]:
    """A label for each rank, equal for ranks that a chain of common hosts and rows connects."""
    parents = {row: row for row in rows}

    def root(row: int) -> int:
        while parents[row] != row:
            row = parents[row]
        return row

    first_rows: dict[Hashable, int] = {}
    for host, row in zip(hosts, rows, strict=True):
        parents[root(row)] = root(first_rows.setdefault(host, row))
    return list(map(root, rows))
