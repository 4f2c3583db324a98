"""Groups large enough for the check to pass through more than one level."""

import pytest
import torch
from conformance import check_cases, random_cases
from harness import error_of, on_ranks

from fabric_pg import MismatchError
from fabric_pg._transports.gloo.tree import _place_in_tree


@pytest.mark.parametrize("size", [1, 2, 9, 10, 73, 74, 1000])
def test_walking_the_tree_meets_every_rank_in_order(size):
    def walk(rank, parent):
        own_parent, subtrees = _place_in_tree(rank, size)
        assert (own_parent, len(subtrees) <= 8) == (parent, True)
        return [rank, *(below for ranks in subtrees for below in walk(ranks.start, rank))]

    assert walk(0, None) == list(range(size))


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
