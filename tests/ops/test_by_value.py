"""The operations that return new values, against what one process computes."""

import collections
import dataclasses
import math
import threading

import numpy as np
import pytest
import torch
from harness import endings_of, error_of, exchanges, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_pg import MismatchError, NotAMemberError, PeerFailedError
from fabric_pg._ops.values import scalars

pytestmark = pytest.mark.usefixtures("either_transport")

Point = collections.namedtuple("Point", "x y")
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
]


@dataclasses.dataclass(frozen=True)
class Scores:
    loss: object
    count: int = dataclasses.field(default=1, init=False)


def value_of(rank, dtype, *shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(rank)) * 250).to(dtype)


@pytest.mark.sample("shm-1-auto", "shm-2-False", "tcp-3-auto")
@pytest.mark.parametrize("check", ["auto", False])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_reductions_equal_one_process(world_size, check):
    def values(rank):
        tensors = [value_of(rank, dtype, *shape) for dtype in DTYPES for shape in [(), (0, 2), (2, 3), (70, 70)]]
        return [tensor.mT if tensor.ndim else tensor for tensor in tensors]

    def work(collective):
        own = values(collective.rank)
        stacks = [torch.stack(each) for each in zip(*map(values, range(world_size)), strict=True)]
        means = [it.double().mean(0).to(it.dtype if it.is_floating_point() else torch.float32) for it in stacks]
        torch.testing.assert_close(collective.sum(own), [it.sum(0) for it in stacks])
        torch.testing.assert_close(collective.mean(own), means)
        torch.testing.assert_close(collective.min(own), [it.amin(0) for it in stacks], rtol=0, atol=0)
        torch.testing.assert_close(collective.max(own), [it.amax(0) for it in stacks], rtol=0, atol=0)
        for tensor in own:
            for op in (collective.sum, collective.mean, collective.min):
                op(tensor).zero_()
        torch.testing.assert_close(own, values(collective.rank), rtol=0, atol=0)

    on_ranks(work, world_size, check=check)


def test_containers_keep_their_type_and_order():
    def work(collective):
        rank = collective.rank
        pairs = [("a", 1), (7, 100), (("t", 1), [Point(rank, 0.5), Scores(np.float32(rank))])]
        return collective.sum(collections.defaultdict(list, pairs[::-1] if rank else pairs)), collective.sum({})

    for rank, (total, nothing) in enumerate(on_ranks(work, 2)):
        point, scores = total["t", 1]
        assert (total["a"], total[7], point.x, point.y, scores.loss, scores.count, nothing) == (2, 200, 1, 1, 1, 2, {})
        assert (total.default_factory, next(iter(total))) == (list, ("t", 1) if rank else "a")


def test_numbers_keep_every_bit_and_their_kind():
    def work(collective):
        rank = collective.rank
        mixed, large = (0, 1.5, 2)[rank], 2**62 + rank
        return [
            *collective.sum([large, mixed, 0.1, True, 1j, -(2**63)]),
            *collective.mean([(0, 1, 4)[rank], np.int8(100)]),
            *collective.max([large, mixed, rank == 1, -math.inf]),
            *collective.min([-large, mixed, math.nan if rank == 1 else 0]),
        ]

    expected = [3 * 2**62 + 3, 3.5, 0.1 + 0.1 + 0.1, 3, 3j, -3 * 2**63, 5 / 3, 100.0]
    expected += [2**62 + 2, 2, True, -math.inf, -(2**62) - 2, 0, math.nan]
    assert [repr(found) for found in on_ranks(work, 3)] == [repr(expected)] * 3


@settings(max_examples=200)
@given(st.lists(st.integers(scalars.LOWEST, scalars.HIGHEST) | st.floats(allow_nan=False), min_size=1, max_size=4))
def test_the_lanes_of_any_numbers(numbers):
    for op, fold in (("min", min), ("max", max)):
        spread = [scalars.spread_for_extreme([number], op) for number in numbers]
        assert scalars.read_extremes([fold(lane) for lane in zip(*spread, strict=True)], op) == [fold(numbers)]
    integers = [number for number in numbers if isinstance(number, int)]
    wire = torch.tensor([scalars.spread_for_sum([number]) for number in [0, *integers]], dtype=torch.float64)
    assert scalars.read_sums(wire.sum(0).tolist()) == [sum(integers)]


def test_numpy_arrays_come_back_as_arrays():
    def work(collective):
        array = np.arange(6, dtype=">i2").reshape(2, 3)[:, ::-1] + collective.rank
        array.flags.writeable = False
        return collective.sum(array), collective.mean(array), collective.max(np.array(2.5, dtype=np.float32))

    total, mean, largest = on_ranks(work, 2)[0]
    assert (total.tolist(), total.dtype) == ([[5, 3, 1], [11, 9, 7]], np.int64)
    assert (mean.tolist(), mean.dtype) == ([[2.5, 1.5, 0.5], [5.5, 4.5, 3.5]], np.float64)
    assert (largest.shape, largest.dtype) == ((), np.float32)


@pytest.mark.parametrize("size", [1, 5000])
def test_a_member_of_weight_zero_does_not_count(size):
    def work(collective):
        value, weight = [(math.nan, 0), (1.0, torch.tensor(1)), (5.0, np.float32(3))][collective.rank]
        mean = collective.mean({"number": value, "tensor": torch.full((size,), value)}, weight=weight)
        return mean["number"], set(mean["tensor"].tolist()), math.isnan(collective.mean(1, weight=0))

    assert on_ranks(work, 3) == [(4.0, {4.0}, True)] * 3


def test_many_values_make_one_exchange():
    def work(collective):
        scalars = {f"key {index}": torch.tensor(index) if index % 2 else torch.ones(()) for index in range(20)}
        calls = [
            lambda: collective.mean({**scalars, "int": 1, "float": 0.5}, weight=2),
            lambda: collective.sum([1, 2.0, torch.ones(3)]),
            lambda: collective.max([1, 2.0]),
        ]
        return [exchanges(collective, call) for call in calls]

    assert on_ranks(work, 2) == [[1, 1, 1]] * 2


def test_any_and_all():
    def work(collective):
        flags = [False, collective.rank == 1, torch.tensor([collective.rank == 1]), np.True_, 1]
        return [(collective.any(flag), collective.all(flag)) for flag in flags]

    assert on_ranks(work, 3) == [[(False, False), (True, False), (True, False), (True, True), (True, True)]] * 3


@pytest.mark.sample("shm-lengths1-auto", "shm-lengths3-False")
@pytest.mark.parametrize("check", ["auto", False])
@pytest.mark.parametrize("lengths", [[3], [0, 2, 5], [0, 0], [4, 4], [300_000, 0, 1]])
def test_cat_and_stack_equal_one_process(lengths, check):
    def work(collective):
        group = collective["reversed"]
        for dtype in (torch.float32, torch.bool, torch.complex64):
            parts = [value_of(member, dtype, length, 2, 2) for member, length in enumerate(lengths)]
            for dim in (0, 1, -1):
                moved = [part.movedim(0, dim) for part in parts]
                joined = group.cat(moved[group.rank], dim)
                assert joined.is_contiguous()
                torch.testing.assert_close(joined, torch.cat(moved, dim), rtol=0, atol=0)
            for shape in [(), (0,), (3, 2)]:
                each = [value_of(member, dtype, *shape) for member in range(len(lengths))]
                torch.testing.assert_close(group.stack(each[group.rank]), torch.stack(each), rtol=0, atol=0)

    on_ranks(work, len(lengths), groups={"reversed": range(len(lengths))[::-1]}, check=check)


@pytest.mark.both_transports
def test_a_member_without_data_need_not_know_its_shape():
    def work(collective):
        own = torch.ones(2, 3, dtype=torch.int64) if collective.rank else torch.tensor([])
        return collective.cat(own, dim=1), collective.cat(torch.tensor([]))

    torch.testing.assert_close(on_ranks(work, 3), [(torch.ones(2, 6, dtype=torch.int64), torch.tensor([]))] * 3)


@pytest.mark.sample("shm-1-1", "shm-3000-3", "tcp-1-3")
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("size", [0, 1, 3000])
def test_collect_and_share_give_copies(world_size, size):
    def thing(rank):
        tensors = [value_of(rank, dtype, 4, size * rank)[::2].T for dtype in (torch.bfloat16, torch.complex64)]
        return {"tensors": [*tensors, tensors[1].conj(), torch.eye(2).to_sparse()], "rank": rank}

    def work(collective):
        own, last = thing(collective.rank), world_size - 1
        everything = collective.collect(own)
        torch.testing.assert_close(everything, [thing(rank) for rank in range(world_size)])
        torch.testing.assert_close(
            shared := collective.share(own if collective.rank == last else None, last), thing(last)
        )
        assert own is not shared
        assert all(own is not other for other in everything)
        layer = collective.share(torch.nn.Linear(1, 1))
        return collective.share(collective.rank), type(layer.weight), layer.weight.is_leaf

    assert on_ranks(work, world_size) == [(0, torch.nn.Parameter, True)] * world_size


def test_a_slice_travels_without_the_rest_of_its_storage():
    def work(collective):
        collective.collect(torch.zeros(1_000_000)[:2])
        return collective.collect(torch.zeros(1_000_000)[:2])[0].untyped_storage().nbytes()

    assert on_ranks(work, 2) == [8, 8]


@pytest.mark.parametrize("op", ["collect", "share"])
def test_an_object_that_one_rank_cannot_pickle_leaves_nobody_waiting(op):
    def work(collective):
        error, _ = error_of(lambda: getattr(collective, op)(threading.Lock() if collective.rank == 0 else 1))
        return type(error), getattr(error, "ranks", None), "cannot be pickled" in str(error)

    assert on_ranks(work, 3) == [(TypeError, None, True), *[(PeerFailedError, (0,), True)] * 2]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda it: it.mean({"a": [1, Scores("text")]}), TypeError, r"`x\['a'\]\[1\].loss` is a str, which cannot"),
        (lambda it: it.sum([None]), TypeError, r"`x\[0\]` is None"),
        (lambda it: it.sum(np.array(["a"])), TypeError, "`x` is a ndarray of <U1"),
        (lambda it: it.sum({"n": 2**63}), ValueError, r"`x\['n'\]` does not fit in 64 bits"),
        (lambda it: it.max([1j]), TypeError, r"`x\[0\]` is torch.complex128: complex numbers have no order"),
        (lambda it: it.sum([torch.eye(2).to_sparse()]), TypeError, r"`x\[0\]` must be a dense tensor"),
        (lambda it: it.sum((loop := [], loop.append(loop))), ValueError, "Does it contain itself"),
        (lambda it: it.mean(1, weight=-1), ValueError, "`weight` must be 0 or more"),
        (lambda it: it.mean(1, weight=torch.ones(2)), TypeError, "`weight` must be one number"),
        (lambda it: it.mean(1, torch.ones((), requires_grad=True)), ValueError, "`weight` requires grad"),
        (lambda it: it.sum(1, grad="mean"), ValueError, "`grad` must be 'sum'"),
        (lambda it: it.sum(1, timeout=0), ValueError, "`timeout` must be longer"),
        (lambda it: it.any([False]), TypeError, "`flag` must be one truth value, not a list"),
        (lambda it: it.cat(torch.ones(())), ValueError, "Use `stack`"),
        (lambda it: it.cat(torch.ones(2), dim=1), ValueError, "`dim` is 1"),
        (lambda it: it.stack([1]), TypeError, "`tensor` must be a tensor"),
        (lambda it: it.share(1, src=5), ValueError, "`src` is 5"),
        (lambda it: it.collect(lambda: 1), TypeError, "`obj` cannot be pickled"),
        (lambda it: it.bind_metric(torch.nn.ReLU()), TypeError, "must be a torchmetrics"),
    ],
)
def test_bad_input_on_all_ranks_harms_nothing(call, kind, message):
    def work(collective):
        with pytest.raises(kind, match=message):
            call(collective)
        return collective.sum(1)

    assert on_ranks(work, 2, threads=True) == [2, 2]


TWENTY = dict.fromkeys(range(20), 1.0)


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (lambda it: it.mean({"a": 1, "b": 100}), lambda it: it.mean({"a": 1}), "x['b']: number"),
        (lambda it: it.mean(TWENTY), lambda it: it.mean(TWENTY | {"f1": 1}), "mean(x['f1']: number, 20 more alike)"),
        (lambda it: it.sum({"a": 1}), lambda it: it.sum({}), "sum()"),
        (lambda it: it.sum(1), lambda it: it.mean(1), "mean(x: number)"),
        (lambda it: it.sum(torch.ones(1)), lambda it: it.sum(torch.ones(1).requires_grad_()), "float32[1] with grad"),
        (lambda it: it.cat(torch.ones(1)), lambda it: it.cat(torch.ones(1).requires_grad_()), "grad='sum'"),
        (lambda it: it.cat(torch.ones(1, 2)), lambda it: it.cat(torch.ones(1, 3)), "cat(float32[*, 3])"),
        (lambda it: it.stack(torch.ones(1)), lambda it: it.stack(torch.ones(())), "stack(float32[])"),
        (lambda it: it.any(True), lambda it: it.all(True), "all()"),
        (lambda it: it.sum(1), lambda it: (error_of(lambda: it.sum("a")), it.sum(1)), "its call 2"),
    ],
)
def test_a_rank_that_differs_is_named(usual, odd, words):
    for ending in endings_of(lambda collective: (odd if collective.rank == 1 else usual)(collective), 3):
        assert (type(ending.error), ending.error.ranks) == (MismatchError, (1,))
        assert words in str(ending.error)
        assert "test_by_value.py:" in str(ending.error)


def test_a_non_member_is_refused():
    def work(collective):
        group = collective["first"]
        calls = [group.sum, group.any, group.collect, group.share, lambda _: group.cat(torch.ones(1))]
        return [type(error_of(lambda call=call: call(1))[0]) for call in calls] if collective.rank else group.share(7)

    assert on_ranks(work, 2, groups={"first": [0]}) == [7, [NotAMemberError] * 5]
