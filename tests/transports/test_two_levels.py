"""Groups on several hosts, whose ranks combine in shared memory before one of them talks to the other hosts."""

import psutil
import pytest
import torch
from conformance import MOVES, REDUCTIONS, Case, check_cases, every_dtype_and_op, random_cases
from harness import die, endings_of, error_of, on_ranks, stay_away

from fabric_pg import CollectiveTimeoutError, MismatchError, PeerFailedError, TorchCollective
from fabric_pg._process.processes import ProcessTable
from fabric_pg._transports.tree import two_levels


@pytest.fixture
def on_hosts(monkeypatch):
    """Takes the host of each rank, such as "aabb", and returns the world size."""

    def place(layout):
        monkeypatch.setattr(ProcessTable, "machine_of", lambda self, rank: layout[rank])
        return len(layout)

    return place


@pytest.mark.sample("abab-True")
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("layout", ["aabb", "abab", "abb", "abcbb"])
def test_the_world_equals_one_process(layout, check, on_hosts):
    cases = random_cases()
    assert on_ranks(lambda it: check_cases(it["world"], cases), on_hosts(layout), check=check) == [150] * len(layout)


@pytest.mark.sample("abbca")
@pytest.mark.parametrize("layout", ["aabb", "abbca"])
def test_large_data_from_every_root(layout, on_hosts, monkeypatch):
    monkeypatch.setattr(two_levels, "_PART_BYTES", 500_000)
    cases = [
        Case(kind, torch.float32, shape, uneven=uneven, root=root)
        for kind in (*MOVES, *REDUCTIONS)
        for shape, uneven in (((40_000,), False), ((40_000,), True), ((300_001,), False))
        for root in range(len(layout) if kind in ("broadcast", "reduce", "gather") else 1)
    ]
    assert on_ranks(lambda it: check_cases(it["world"], cases), on_hosts(layout)) == [len(cases)] * len(layout)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3), (140_000,)], ids=["small", "large"])
def test_every_dtype_and_reduction(shape, on_hosts):
    cases = every_dtype_and_op(shape)
    assert on_ranks(lambda it: check_cases(it["world"], cases), on_hosts("abb")) == [len(cases)] * 3


@pytest.mark.parametrize("layout", ["aabb", "aabbc"])
def test_all_ranks_get_the_same_bits(layout, on_hosts):
    def work(collective):
        draw = torch.Generator().manual_seed(collective.rank)
        lengths = (7, 32_768, 32_769, 2_500_000)
        return [collective.all_reduce(torch.randn(length, generator=draw)).numpy().tobytes() for length in lengths]

    first, *others = on_ranks(work, on_hosts(layout))
    assert all(other == first for other in others)


def test_on_real_hosts_only_the_leaders_have_sockets_between_them(cluster):
    def work(rank):
        store = next(torch.distributed.rendezvous("env://"))[0]
        with TorchCollective().setup(store=store, rank=rank, world_size=4, backend="gloo") as collective:
            totals = [collective.all_reduce(torch.ones(length)).unique().item() for length in (1, 1_000_000)]
            results = (totals, collective.any(rank == 3), collective.collect(rank), collective.transport)
            links = [link for link in psutil.Process().net_connections("tcp") if link.raddr]
            to_peers = sum(29500 not in (link.raddr.port, link.laddr.port) for link in links)
            collective.barrier()
            return results, to_peers

    results = ([4, 4], True, [0, 1, 2, 3], "tcp")
    # One for the tree and for messages, and one for large data.
    assert [ending.value for ending in cluster.endings(work, "aabb")] == [(results, count) for count in (2, 0, 2, 0)]


@pytest.mark.parametrize("odd", [0, 3])
def test_a_mismatch_is_found_at_any_level(odd, on_hosts):
    def work(collective):
        tensor = torch.ones(1 + (collective.rank == odd))
        error, _ = error_of(lambda: collective.all_reduce(tensor))
        return type(error), error.ranks, tensor.unique().item()

    assert on_ranks(work, on_hosts("aabb")) == [(MismatchError, (odd,), 1)] * 4


@pytest.mark.sample("3-dies", "3-is late")
@pytest.mark.parametrize("fault", ["dies", "is late"])
@pytest.mark.parametrize("culprit", [2, 3])
def test_a_leader_is_not_blamed_for_its_neighbour(culprit, fault, on_hosts):
    def work(collective):
        collective.all_reduce(torch.ones(1_000_000))
        if collective.rank == culprit:
            return die() if fault == "dies" else stay_away(collective)
        return collective.all_reduce(torch.ones(1_000_000), timeout=3)

    errors = [ending.error for rank, ending in enumerate(endings_of(work, on_hosts("aabb"))) if rank != culprit]
    kind = PeerFailedError if fault == "dies" else CollectiveTimeoutError
    assert [(type(error), error.ranks) for error in errors] == [(kind, (culprit,))] * 3


def test_messages_take_either_way_and_any_source_hears_both(on_hosts):
    def work(collective):
        if collective.rank != 1:
            return collective.send(torch.full([100_000], collective.rank), 1)
        return sorted(collective.recv(torch.full([100_000], -1)).unique().item() for _ in range(3))

    assert on_ranks(work, on_hosts("aabb"))[1] == [0, 2, 3]
