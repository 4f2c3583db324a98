"""Gradients through the operations that return new values, against one process."""

from types import SimpleNamespace

import pytest
import torch
from gradients import CASES, compare
from harness import endings_of, in_processes, on_ranks
from models import new_fabric

from fabric_pg import MismatchError
from fabric_pg.testing import run

pytestmark = pytest.mark.usefixtures("either_transport")


@pytest.mark.both_transports
@pytest.mark.parametrize("ranks", [[0], [1, 0], [3, 0, 2]])
def test_gradients_equal_one_process(ranks):
    def work(collective):
        if (group := collective["some"]).is_member:
            for name, grad in CASES:
                compare(group, name, grad)
        return len(CASES) * group.is_member

    assert sum(on_ranks(work, max(ranks) + 1, groups={"some": ranks})) == 15 * len(ranks)


@pytest.mark.slow
def test_inside_a_compiled_function():
    def work(collective):
        for name in ("sum", "weighted", "cat", "stack", "share"):
            torch.compiler.reset()
            compare(collective["world"], name, "sum", lambda function: torch.compile(function, backend="aot_eager"))

    # No leak check, because the compiler keeps a thread.
    run(work, 2)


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


@pytest.mark.parametrize("op", ["mean", "max", "share"])
def test_only_results_that_some_member_uses_have_a_gradient(op):
    def work(collective):
        x = torch.zeros(2, requires_grad=True)
        results = getattr(collective, op)({"first": x[0], "second": x[1], "steep": x.sqrt()})
        results[["first", "second"][collective.rank]].backward()
        return collective.sum(torch.zeros(2) if x.grad is None else x.grad).tolist()

    assert on_ranks(work, 2) == [[1, 1]] * 2


def test_ddp_goes_on_where_share_gives_no_gradient():
    def train(fabric):
        model = fabric.setup(torch.nn.Linear(1, 1, bias=False))
        for _ in range(2):
            fabric.backward(fabric.collective.share(model(torch.tensor([1.0 + fabric.global_rank]))).sum())
        return model.weight.grad.item()

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [2, 2]


class Key:
    pass


def test_share_pairs_gradients_with_keys_that_have_no_order():
    def work(collective):
        values = {Key(): torch.ones((), requires_grad=True) for _ in range(20)}
        sum(index * it for index, it in enumerate(collective.share(values).values())).backward()
        return [it.grad.item() for it in values.values()]

    assert on_ranks(work, 1) == [list(range(20))]


def test_share_refuses_a_gradient_that_it_would_lose():
    def work(collective):
        with pytest.raises(TypeError, match="gradient would be lost"):
            collective.share(SimpleNamespace(x=torch.ones(1, requires_grad=True) * 2))
        return collective.share(torch.nn.Linear(1, 1)).weight.requires_grad

    assert on_ranks(work, 1) == [True]


def test_results_can_be_changed_in_place_one_by_one():
    def work(collective):
        x = torch.ones((), requires_grad=True)
        totals, alone = collective.sum([torch.tensor(1.0), torch.tensor(2.0)]), collective.sum(torch.tensor(3.0))
        loss = x / totals[0]
        totals[1] *= x
        alone *= x
        (loss + totals[1] + alone).backward()
        return x.grad.item()

    assert on_ranks(work, 2) == [10.5] * 2


def test_a_second_derivative_is_refused():
    def work(collective):
        x = torch.ones(1, requires_grad=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(collective.sum(x).square(), x, create_graph=True)

    on_ranks(work, 1)


def test_a_pairwise_loss_under_ddp_has_the_gradients_of_one_process():
    def gradient(fabric=None):
        torch.manual_seed(0)
        layer, samples = torch.nn.Linear(3, 2), torch.randn(6, 3)
        if fabric is None:
            torch.pdist(layer(samples)).sum().backward()
        else:
            model = fabric.setup(layer)
            own = model(samples.split([1, 2, 3])[fabric.global_rank])
            fabric.backward(torch.pdist(fabric.collective.cat(own)).sum())
        return layer.weight.grad

    torch.testing.assert_close(in_processes(lambda _: new_fabric(3).launch(gradient), 3), [gradient()] * 3)
