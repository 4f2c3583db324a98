"""Groups large enough for the check to pass through more than one level."""

import pytest
import torch
from conformance import check_cases, random_cases
from harness import error_of, on_ranks

from fabric_pg import MismatchError
from fabric_pg._transports.tree.shape import place_of


@pytest.mark.parametrize("per_host", [1, 3])
@pytest.mark.parametrize("count", [1, 2, 9, 10, 73, 74, 300])
def test_walking_the_tree_meets_every_member_once_and_only_leaders_leave_their_host(count, per_host):
    hosts = [list(range(first, count * per_host, count)) for first in range(count)]

    def walk(member, parent):
        place = place_of(member, hosts)
        abroad = [child for child in place.children if child % count != member % count]
        assert (place.parent, len(abroad) <= 8, max(abroad, default=0) < count) == (parent, True, True)
        return [member, *(below for child in place.children for below in walk(child, member))]

    twin = place_of(0, hosts).twin
    assert sorted(walk(0, None) + (walk(twin, None) if twin else [])) == list(range(count * per_host))


@pytest.mark.sample("tcp")
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_eleven_ranks_compute_and_disagree(transport):
    cases = random_cases()[:40]

    def work(collective):
        count = check_cases(collective["world"], cases)
        error, _ = error_of(lambda: collective.all_reduce(torch.ones(1 + (collective.rank == 10))))
        return count, type(error), error.ranks

    assert on_ranks(work, 11, transport=transport) == [(len(cases), MismatchError, (10,))] * 11


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_all_reduce_on_both_sides_of_each_change_of_algorithm(transport, check):
    def work(collective):
        for length in (0, 1, 4096, 4097, 100_001, 1 << 20, (1 << 20) + 1):
            values = torch.arange(length, dtype=torch.int32)
            assert torch.equal(collective.all_reduce(values * collective.rank), values * 3)
        return collective.all_reduce(torch.rand(100_001, generator=torch.manual_seed(collective.rank)))

    first, *others = on_ranks(work, 3, transport=transport, check=check)
    assert all(torch.equal(first, other) for other in others)
