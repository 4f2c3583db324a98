"""Gradients through the operations that return new values, against one process."""

import math

import pytest
import torch
from harness import endings_of, in_processes, on_ranks
from models import new_fabric

from fabric_pg import MismatchError

WEIGHTS, LENGTHS = [2, 0, 1], [2, 0, 3]

# For each: the shape on a member, the call, and the same on the list of all members' tensors.
OPERATIONS = {
    "sum": ((2,), lambda group, x, **grad: group.sum({"x": x, "n": 1}, **grad)["x"], sum),
    "two": (
        (2,),
        lambda group, x, **grad: math.prod(group.sum([x, x.exp()], **grad)),
        lambda xs: sum(xs) * sum(map(torch.exp, xs)),
    ),
    "mean": ((2,), lambda group, x, **grad: group.mean(x, **grad), lambda xs: sum(xs) / len(xs)),
    "weighted": (
        (2000,),
        lambda group, x, **grad: group.mean(x, WEIGHTS[group.rank], **grad),
        lambda xs: sum(map(torch.mul, xs, WEIGHTS)) / sum(WEIGHTS[: len(xs)]),
    ),
    "cat": ((2, None), lambda group, x, **grad: group.cat(x, 1, **grad), lambda xs: torch.cat(xs, 1)),
    "stack": ((), lambda group, x, **grad: group.stack(x, **grad), torch.stack),
    "share": ((2,), lambda group, x, **grad: group.share(["a", {"x": x}], **grad)[1]["x"], lambda xs: xs[0]),
    "max": (
        (9,),
        lambda group, x, **_: group.max(x + (x.round() - x).detach()),
        lambda xs: torch.stack([x + (x.round() - x).detach() for x in xs]).amax(0),
    ),
}


def draw(seed, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def loss_of(seed, result):
    return (result * draw(seed + 100, result.shape)).sin().sum()


def compare(group, name, grad, wrap=lambda function: function):
    shape, operation, reference = OPERATIONS[name]
    members = range(group.world_size)
    inputs = [draw(it, [size or LENGTHS[it] for size in shape]).requires_grad_() for it in members]
    seeds = members if grad == "sum" else [0]
    expected = torch.autograd.grad(sum(loss_of(it, reference(inputs)) for it in seeds), inputs, materialize_grads=True)
    own = inputs[group.rank]
    result = wrap(lambda x: operation(group, x * 1, grad=grad).mul_(1))(own)
    torch.testing.assert_close(result, reference(inputs))
    loss_of(group.rank if grad == "sum" else 0, result).backward()
    torch.testing.assert_close(own.grad, expected[group.rank])


@pytest.mark.parametrize("ranks", [[0], [1, 0], [3, 0, 2]])
def test_gradients_equal_one_process(ranks):
    def work(collective):
        cases = [(name, grad) for name in OPERATIONS for grad in ("sum", "local") if (name, grad) != ("max", "local")]
        if (group := collective["some"]).is_member:
            for name, grad in cases:
                compare(group, name, grad)
        return len(cases) * group.is_member

    assert sum(on_ranks(work, max(ranks) + 1, groups={"some": ranks})) == 15 * len(ranks)


def test_inside_a_compiled_function():
    def work(collective):
        for name in ("sum", "weighted", "cat", "stack", "share"):
            torch.compiler.reset()
            compare(collective["world"], name, "sum", lambda function: torch.compile(function, backend="aot_eager"))

    on_ranks(work, 2)


def test_a_receiver_without_a_tensor_of_its_own_gives_its_gradient():
    def work(collective):
        x = torch.nn.Parameter(torch.ones(2)) if collective.rank == 1 else None
        (collective.share(x, src=1).sum() * (collective.rank + 1)).backward()
        with torch.no_grad():
            assert not collective.share(x, src=1).requires_grad
        return None if x is None else x.grad.tolist()

    assert on_ranks(work, 3) == [None, [6, 6], None]


def test_a_receiver_that_records_no_gradient_is_a_mismatch():
    def work(collective):
        with torch.set_grad_enabled(collective.rank == 0):
            shared = collective.share(torch.ones(1, requires_grad=True))
        shared.backward()

    assert [(type(it.error), it.error.ranks) for it in endings_of(work, 2)] == [(MismatchError, (1,))] * 2


def test_backward_passes_of_different_calls_are_not_paired():
    def work(collective):
        x = torch.ones(1, requires_grad=True)
        [collective.sum(x), collective.sum(x)][collective.rank].backward()

    for ending in endings_of(work, 2):
        assert type(ending.error) is MismatchError
        assert "sum.backward(of call 1)" in str(ending.error)
        assert "sum.backward(of call 2)" in str(ending.error)


def test_a_second_derivative_is_refused():
    def work(collective):
        x = torch.ones(1, requires_grad=True)
        (slope,) = torch.autograd.grad(collective.sum(x).square(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="once_differentiable"):
            slope.backward()

    on_ranks(work, 1)


def test_a_pairwise_loss_under_ddp_has_the_gradients_of_one_process():
    def gradient(fabric=None):
        torch.manual_seed(0)
        layer, samples = torch.nn.Linear(3, 2), torch.randn(6, 3)
        if fabric is None:
            torch.pdist(layer(samples)).sum().backward()
        else:
            own = fabric.setup(layer)(samples.split([1, 2, 3])[fabric.global_rank])
            fabric.backward(torch.pdist(fabric.collective.cat(own)).sum())
        return layer.weight.grad

    torch.testing.assert_close(in_processes(lambda _: new_fabric(3).launch(gradient), 3), [gradient()] * 3)
