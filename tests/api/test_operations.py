"""What the conformance body does not draw: extreme values, aliasing, order, objects, messages."""

import math
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import event, on_ranks
from lightning.fabric.plugins.collectives import Collective

from fabric_pg import GlooCollective, TorchCollective

pytestmark = pytest.mark.usefixtures("either_transport")

SMALL_AND_LARGE = pytest.mark.parametrize("length", [1, 5000])


def test_the_classes_implement_lightnings_interface():
    assert isinstance(TorchCollective(), Collective)
    assert isinstance(GlooCollective(), TorchCollective)
    assert on_ranks(lambda collective: isinstance(collective["world"], Collective), 1) == [True]


def test_the_middle_column_of_a_matrix():
    def work(collective):
        reduced, copied = (torch.arange(9.0).view(3, 3) + 10 * collective.rank for _ in range(2))
        collective.all_reduce(reduced[:, 1])
        collective.broadcast(copied[:, 1], src=0)
        return reduced.tolist(), copied.tolist()

    assert on_ranks(work, 2)[1] == (
        [[10, 12, 12], [13, 18, 15], [16, 24, 18]],
        [[10, 1, 12], [13, 4, 15], [16, 7, 18]],
    )


def test_every_spelling_of_an_op():
    ops = ["SUM", "Avg", "mean", "product", "PROD", dist.ReduceOp.AVG, dist.ReduceOp(dist.ReduceOp.MAX)]
    results = on_ranks(lambda it: [it.all_reduce(torch.tensor(2.0 + it.rank), op).item() for op in ops], 2)
    assert results == [[5, 2.5, 2.5, 6, 6, 2.5, 3]] * 2


@SMALL_AND_LARGE
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_a_nan_on_any_rank_reaches_min_and_max(dtype, length):
    def work(collective):
        row = torch.tensor([-1.5, -1.5, -1.5, -math.inf, math.inf], dtype=dtype) * (collective.rank + 1)
        row[collective.rank] = math.nan
        return [collective.all_reduce(row.repeat(length), op)[-5:].tolist() for op in ("min", "max")]

    for result in on_ranks(work, 3):
        assert str(result) == str([[math.nan] * 3 + [-math.inf, math.inf]] * 2)


@SMALL_AND_LARGE
def test_values_at_the_ends_of_their_type(length):
    def work(collective):
        def reduce(values, dtype, op):
            tensor = torch.tensor([values[collective.rank]] * length, dtype=dtype)
            return collective.all_reduce(tensor, op).tolist()[-1]

        return [
            reduce([60000, 60000], torch.float16, "mean"),
            reduce([2**63 + 5, 7], torch.uint64, "max"),
            reduce([2**63 + 5, 7], torch.uint64, "min"),
            reduce([2**32 - 1, 7], torch.uint32, "max"),
            reduce([2**62 + 1, 2], torch.int64, "sum"),
            reduce([32767, 1], torch.int16, "sum"),
        ]

    assert on_ranks(work, 2) == [[60000, 2**63 + 5, 7, 2**32 - 1, 2**62 + 3, -32768]] * 2


@SMALL_AND_LARGE
def test_all_ranks_get_the_same_bits(length):
    def work(collective):
        generator = torch.Generator().manual_seed(collective.rank)
        return collective.all_reduce(torch.randn(length * 100, generator=generator) * 10**collective.rank)

    first, *others = on_ranks(work, 4)
    assert all(torch.equal(first, other) for other in others)


@SMALL_AND_LARGE
def test_outputs_may_be_the_inputs(length):
    def work(collective):
        rows = [torch.full((length,), 10.0 * collective.rank + member) for member in range(3)]
        swapped = [row[-1].item() for row in collective.all_to_all(rows, rows)]
        gathered = [row[-1].item() for row in collective.all_gather(rows, rows[0])]
        return swapped, gathered, collective.reduce_scatter(rows[0], rows)[-1].item()

    assert on_ranks(work, 3)[1] == ([1, 11, 21], [0, 1, 2], 3)


def test_gradients_are_never_silently_wrong():
    def work(collective):
        weight = torch.full((2,), collective.rank + 1.0, requires_grad=True)
        with pytest.raises(ValueError, match=r"`tensor` requires grad.*no_grad"):
            collective.all_reduce(weight)
        gathered = collective.all_gather([torch.empty(2), torch.empty(2)], weight)
        assert not any(tensor.requires_grad for tensor in gathered)
        loss = (weight * weight).sum()
        with torch.no_grad():
            collective.all_reduce(weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return weight.tolist()

    assert on_ranks(work, 2) == [[3, 3]] * 2


def test_modes_of_the_caller_do_not_reach_our_buffers():
    def work(collective):
        with torch.inference_mode():
            made_in_inference = torch.ones(2, 2)
        collective.all_reduce(made_in_inference[:, 0], async_op=True).wait()
        rows = [torch.empty(5000), torch.empty(5000)]
        ones = torch.ones(5000)
        with torch.device("meta"):
            collective.gather(ones, rows)
            objects = collective.all_gather_object([None, None], collective.rank)
        return made_in_inference.tolist(), objects

    assert on_ranks(work, 2) == [([[2, 1], [2, 1]], [0, 1])] * 2


def test_an_asynchronous_call_returns_before_its_peers_arrive():
    started = event()

    def work(collective):
        if collective.rank == 1:
            assert started.wait(30)
        works = [collective.all_reduce(torch.full((3000 * (n % 2) + 1,), float(n)), async_op=True) for n in range(40)]
        if collective.rank == 0:
            assert not works[0].is_completed()
            started.set()
        last = collective.all_reduce(torch.tensor(1.0))
        assert all(work.is_completed() for work in works)
        assert works[0].wait() is works[0].wait(timeout=1)
        return [work.wait()[-1].item() for work in reversed(works)], last.item()

    assert on_ranks(work, 2) == [([2.0 * n for n in reversed(range(40))], 2)] * 2


def test_our_calls_and_torchs_own_do_not_mix():
    def work(collective):
        ours, theirs = torch.ones(5000), torch.full((5000,), 10.0)
        calls = [
            lambda: collective["pair"].all_reduce(ours, async_op=True),
            lambda: dist.all_reduce(theirs, group=collective["pair"].group, async_op=True),
        ]
        for started in [call() for call in (calls if collective.rank else reversed(calls))]:
            started.wait()
        return ours[0].item(), theirs[0].item()

    assert on_ranks(work, 2, groups={"pair": [0, 1]}) == [(2, 20)] * 2


def test_a_barrier_holds_until_the_last_rank_comes():
    def work(collective):
        time.sleep(0.2 * collective.rank)
        came = time.monotonic()
        collective.monitored_barrier(timeout=timedelta(seconds=30), wait_all_ranks=True)
        return came, time.monotonic()

    came, left = zip(*on_ranks(work, 3), strict=True)
    assert max(came) <= min(left)


def test_messages_are_matched_by_tag_and_keep_their_order():
    def work(collective):
        peer = 1 - collective.rank
        receipts = [collective.recv(torch.empty(2), peer, tag, async_op=True) for tag in (2, 1, 1, 1)]
        collective.barrier()
        for value, tag in ((10, 1), (11, 1), (20, 2), (12, 1)):
            collective.send(torch.full((2,), float(value + 100 * collective.rank)), peer, tag)
        return [receipt.wait()[0].item() for receipt in receipts]

    assert on_ranks(work, 2) == [[120, 110, 111, 112], [20, 10, 11, 12]]


def test_receiving_from_any_sender():
    def work(collective):
        if collective.rank:
            return collective.send(torch.full((3000,), float(collective.rank)), dst=0)
        return sorted(collective.recv(torch.empty(3000)).mean().item() for _ in range(3))

    assert on_ranks(work, 4)[0] == [1, 2, 3]


def test_the_root_defaults_to_the_first_member():
    def work(collective):
        group = collective["pair"]
        return group.is_member and group.broadcast(torch.tensor(collective.rank)).item()

    assert on_ranks(work, 3, groups={"pair": [1, 2]}) == [False, 1, 1]


@pytest.mark.parametrize("ranks", [[1], [2, 0], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("check", [True, False])
def test_objects(ranks, check):
    def thing(rank):
        return {"rank": rank, "text": "é" * 5000 * rank, "none": None}

    def work(collective):
        group, last = collective["some"], ranks[-1]
        if not group.is_member:
            return False
        me, everything = collective.rank, [thing(rank) for rank in ranks]
        assert group.all_gather_object([None] * len(ranks), thing(me)) == everything
        assert group.broadcast_object_list([thing(me), me], last) == [thing(last), last]
        gathered = group.gather_object(thing(me), [None] * len(ranks) if me == last else None, last)
        assert gathered == (everything if me == last else None)
        assert group.scatter_object_list([None], everything if me == last else None, last) == [thing(me)]
        tensors = group.all_gather_object([None] * len(ranks), torch.tensor([me]).to(torch.float8_e5m2))
        return [tensor.item() for tensor in tensors] == ranks and not tensors[0].is_inference()

    assert sum(on_ranks(work, 3, groups={"some": ranks}, check=check)) == len(ranks)


def test_calls_inside_a_compiled_function():
    def work(collective):
        @torch.compile(backend="eager")
        def step(x):
            pending = collective["pair"].all_reduce(x * 3, async_op=True)
            collective.barrier()
            return collective.all_reduce(x * 2) + pending.wait() + collective.rank

        return [step(torch.ones(1)).item() for _ in range(2)]

    assert on_ranks(work, 2, groups={"pair": [0, 1]}) == [[10, 10], [11, 11]]


def test_the_columns_of_one_matrix_as_outputs():
    def work(collective):
        matrix = torch.zeros(2, 2)
        collective.all_gather(list(matrix.T), torch.full((2,), collective.rank + 1.0))
        return matrix.tolist()

    assert on_ranks(work, 2) == [[[1, 2], [1, 2]]] * 2
