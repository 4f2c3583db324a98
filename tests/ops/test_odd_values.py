"""Odd tensors and values give the right result, or are refused."""

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from harness import endings_of, on_ranks
from torch.distributed.tensor import Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # torch 2.16 has no public name for it.
from torchmetrics import MetricCollection, SumMetric

from fabric_pg import MismatchError, PeerFailedError
from fabric_pg.testing import run

READERS = {
    "sum": lambda it, x: it.sum({"x": x}),
    "max": lambda it, x: it.max(x),
    "cat": lambda it, x: it.cat(x),
    "stack": lambda it, x: it.stack(x),
    "all_gather": lambda it, x: torch.cat(it.all_gather([torch.ones(4), torch.ones(4)], x)),
    "reduce_scatter": lambda it, x: it.reduce_scatter(torch.ones(4), [x, x]),
    "all_reduce": lambda it, x: it.all_reduce(x),
}


def warm(collective):
    """So that a call like these would be repeated from the cache."""
    for call in [*READERS.values()] * 2:
        call(collective, torch.ones(4))


def test_dual_tensors_are_refused(either_transport):
    def work(collective):
        warm(collective)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(4), torch.ones(4))
            for call in (*READERS.values(), lambda it, x: it.mean(1.0, weight=x[0])):
                with pytest.raises(TypeError, match="forward-mode"):
                    call(collective, dual)
            return collective.all_reduce(torch.ones(4)).tolist()

    assert on_ranks(work, 2) == [[2] * 4] * 2


def test_sharing_a_dual_tensor_is_refused():
    def work(collective):
        with forward_ad.dual_level():
            collective.share([forward_ad.make_dual(torch.ones(1), torch.ones(1))])

    root, other = endings_of(work, 2)
    assert (type(root.error), type(other.error), "forward-mode" in str(other.error)) == (
        TypeError,
        PeerFailedError,
        True,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [jit_trace, lambda function, x: make_fx(function)(x)], ids=["jit", "make_fx"])
def test_a_trace_is_refused(trace):
    def work(collective):
        warm(collective)
        for _ in range(2):
            collective.all_reduce(torch.ones(()))
        for call in (*READERS.values(), lambda it, x: it.all_reduce(x.sum()), lambda it, x: it.collect(x)[0]):
            with pytest.raises(TypeError, match="being traced"):
                trace_call(call, collective)
        return collective.sum(1)

    def trace_call(call, collective):
        trace(lambda x: call(collective, x), torch.ones(4))

    assert on_ranks(work, 2) == [2, 2]


@pytest.mark.parametrize(("offset", "left"), [(0, 0), (0, 15), (4, 0), (4, 16), (4, 31)])
def test_a_freed_or_shrunken_storage_is_refused(offset, left, either_transport):
    def work(collective):
        warm(collective)
        tensor, flag = torch.ones(offset + 4)[offset:], torch.ones(1)
        tensor.untyped_storage().resize_(left)
        flag.untyped_storage().resize_(0)
        others = [lambda it, _: it.any(flag), lambda it, _: it.mean(1.0, flag), lambda it, x: it.broadcast(x)]
        for call in (*READERS.values(), *others):
            with pytest.raises(RuntimeError, match="out of bounds of its storage"):
                call(collective, tensor)
        for obj in (tensor, {"weight": tensor}):
            with pytest.raises(TypeError, match="out of bounds of its storage"):
                collective.collect(obj)
        return collective.sum(1)

    assert on_ranks(work, 2) == [2, 2]


def gradient_of_sign(length):
    x = torch.ones(length, requires_grad=True)
    return torch.autograd.grad(x.sgn().sum(), x)[0]


@pytest.mark.parametrize("offset", [0, 2])
def test_autograds_zero_tensors_are_read_and_never_written(offset, either_transport):
    def work(collective):
        warm(collective)
        zeros = gradient_of_sign(offset + 4)[offset:]
        with pytest.raises(ValueError, match="zero tensors"):
            collective.all_reduce(zeros)
        results = [call(collective, zeros) for name, call in READERS.items() if name not in ("sum", "all_reduce")]
        results += [collective.sum(zeros), collective.mean([zeros, zeros], 2)[1], *collective.collect(zeros)]
        x = torch.ones(4, requires_grad=True)
        for name in ("sum", "max", "cat", "share"):
            results.append(torch.autograd.grad(getattr(collective, name)(x).sgn().sum(), x, materialize_grads=True)[0])
        return {value for result in results for value in result.clone().flatten().tolist()}

    assert on_ranks(work, 2) == [{0}] * 2


@pytest.mark.parametrize("length", [4, 300_000])
def test_inputs_and_outputs_that_share_memory_but_no_storage(length, either_transport):
    def work(collective):
        def views():
            array = np.arange(2.0 * length) + 1e7 * collective.rank
            return list(torch.from_numpy(array).view(2, length)), torch.from_numpy(array[length // 2 :][:length])

        middles = [torch.arange(length).double() + length // 2 + 1e7 * rank for rank in range(2)]
        halves, middle = views()
        assert all(map(torch.equal, collective.all_gather(halves, middle), middles))
        halves, middle = views()
        assert all(map(torch.equal, collective.all_to_all(halves, [middle, middle]), middles))
        halves, middle = views()
        expected = 2 * (torch.arange(length).double() + length * collective.rank) + 1e7
        assert torch.equal(collective.reduce_scatter(middle, halves), expected)

    on_ranks(work, 2)


def test_an_output_whose_elements_overlap_is_refused():
    def work(collective):
        with pytest.raises(ValueError, match="share memory"):
            collective.all_reduce(torch.ones(6).unfold(0, 3, 1))
        # These strides interleave, and no two elements meet.
        return collective.all_reduce(torch.ones(8).as_strided((3, 2), (2, 3))).tolist()

    assert on_ranks(work, 2) == [[[2, 2]] * 3] * 2


def test_keys_that_print_alike_are_refused():
    def work(collective):
        first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        with pytest.raises(ValueError, match=r"`x\['losses'\]` has several keys that print as Linear"):
            collective.sum({"losses": {first: 1, second: 100}})
        shared = collective.share({first: torch.ones(1, requires_grad=True) * 2, second: 100}, grad="local")
        return collective.sum({first: 1, "Linear": 2})[first], [float(it) for it in shared.values()]

    assert on_ranks(work, 2) == [(2, [2, 100])] * 2


def test_the_metrics_of_a_collection_are_matched_by_name():
    def work(collective, names):
        metrics = collective.bind_metric(MetricCollection([], compute_groups=False))
        for name in names[collective.rank]:
            metrics.add_metrics({name: SumMetric()})
            metrics[name].update({"a": 1.0, "b": 100.0, "c": 5.0}[name])
        return {name: value.item() for name, value in metrics.compute().items()}

    assert on_ranks(lambda it: work(it, ["ab", "ba"]), 2) == [{"a": 2, "b": 200}] * 2
    assert [type(it.error) for it in endings_of(lambda it: work(it, ["ab", "ac"]), 2)] == [MismatchError] * 2


def test_the_scale_of_the_weights_does_not_matter():
    def work(collective):
        for scale in (5e-324, 1e-50, 1e-44, 1e-7, 1, 1e12, 1e38, 1e300, 5e307):
            for size in (1e-30, 1.0, 1e25):
                value, weight = size * (1 + 4 * collective.rank), scale * (3 - 2 * collective.rank)
                x = torch.full([2000], value, requires_grad=True)
                values = [value, x, x[:2].detach().double(), x[:2].detach().cfloat()]
                means = collective.mean(values, weight)
                for mean in means:
                    first = mean if isinstance(mean, float) else mean[0].abs().item()
                    assert first == pytest.approx(2 * size, rel=1e-6, abs=0), (scale, size)
                means[1].sum().backward()
                assert x.grad[0].item() == pytest.approx(1.5 - collective.rank)
        return collective.mean(1.0 + collective.rank, [1e-300, 1e300][collective.rank])

    assert on_ranks(work, 2) == [2, 2]


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_autocast_changes_no_result(autocast):
    def work(collective):
        def results():
            pairs = [[torch.full([2], 1.001, dtype=dtype)] * 2 for dtype in (torch.half, torch.bfloat16, torch.float)]
            values = [*(it for pair in collective.mean(pairs) for it in pair), *collective.max(pairs[0])]
            return [(it.dtype, it.tolist()) for it in (*values, collective.cat(pairs[0][0]))]

        with torch.autocast("cpu", dtype=autocast):
            inside = results()
            assert torch.is_autocast_enabled("cpu")
        assert inside == results()

    on_ranks(work, 2)


def test_objects_may_hold_dtensors():
    def work(collective):
        weight = distribute_tensor(torch.arange(4.0), collective.device_mesh, [Shard(0)])
        state = {"weight": torch.nn.Parameter(weight, requires_grad=False), "step": weight}
        copies = [*collective.collect(state), collective.share(state), collective.all_gather_object([0, 0], state)[1]]
        return [[it.to_local().tolist() for it in copy.values()] for copy in copies]

    # DTensor's caches keep the mesh's sockets open.
    assert run(work, 2, mesh={"dp": 2}) == [[[it] * 2 for it in ([0, 1], [2, 3], [0, 1], [2, 3])]] * 2
