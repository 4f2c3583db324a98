"""Faults that meet a rank in a call that is not ours: Lightning's, DDP's, or plain `torch.distributed`."""

import copy
import io
import os
import re
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import (
    FOREVER,
    die,
    endings_of_processes,
    error_of,
    event,
    in_processes,
    logged,
    soon,
    stay_away,
)
from lightning.fabric.strategies import DDPStrategy
from models import Model, new_fabric, new_trainer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from waits import WAITS, backward, rank_zero_first

from fabric_pg import AbortedError, CollectiveTimeoutError, MismatchError, PeerFailedError
from fabric_pg._c10d.backends import backends_of
from fabric_pg._c10d.invocation import shows_reductions

pytestmark = pytest.mark.usefixtures("either_transport")


def verdicts(endings):
    return [(type(ending.error), getattr(ending.error, "ranks", None)) for ending in endings]


@pytest.mark.parametrize("wait", WAITS)
def test_a_killed_rank_is_named_in_lightnings_calls(wait):
    def work(rank):
        fabric = new_fabric(3)
        fabric.launch()
        call = WAITS[wait](fabric)
        if rank == 2:
            time.sleep(0.3)
            die()
        # A broadcast need not wait for every rank, so the first call may return.
        error, _ = error_of(lambda: [call() for _ in range(1000)])
        return type(error), getattr(error, "ranks", error)

    assert [ending.value for ending in endings_of_processes(work, 3)[:2]] == [(PeerFailedError, (2,))] * 2


@pytest.mark.sample("tcp-backward")
@pytest.mark.parametrize("traffic", ["backward", "all_reduce", "broadcast"])
def test_a_rank_that_dies_in_the_middle_of_a_large_transfer(traffic):
    def train(fabric):
        model, data = fabric.setup(torch.nn.Embedding(10_000, 1000)), torch.ones(10_000_000)
        fabric.barrier()
        if fabric.global_rank == 1:
            soon(die, 0.7)
        step = {
            "backward": lambda: fabric.backward(model(torch.tensor(1)).sum()),
            "all_reduce": lambda: fabric.all_reduce(data),
            "broadcast": lambda: fabric.broadcast(data if fabric.global_rank == 1 else None, src=1),
        }[traffic]
        while True:
            step()

    endings = endings_of_processes(lambda _: new_fabric(3).launch(train), 3)
    assert verdicts(endings[::2]) == [(PeerFailedError, (1,))] * 2


@pytest.mark.both_transports
def test_backward_raises_even_if_no_socket_closes():
    def train(fabric):
        call = backward(fabric)
        fabric.collective._runtime.current.process_groups.in_scope = list
        if fabric.global_rank:
            time.sleep(0.3)
            fabric.collective.abort()
            freed.wait(FOREVER)
            return None
        error, _ = error_of(call)
        freed.set()
        return type(error)

    freed = event()
    assert in_processes(lambda _: new_fabric().launch(train), 2)[0] is AbortedError


@pytest.mark.sample("shm-backward")
@pytest.mark.parametrize("wait", ["barrier", "backward", "plain"])
def test_torchs_own_timeout_names_the_rank_that_never_arrived(wait):
    def train(fabric):
        call = WAITS.get(wait, lambda _: lambda: dist.all_reduce(torch.ones(1)))(fabric)
        dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=2))
        if fabric.global_rank == 1:
            stay_away(fabric.collective)
        call()

    strategy = DDPStrategy(timeout=timedelta(seconds=30))
    endings = endings_of_processes(lambda _: new_fabric(3, strategy=strategy).launch(train), 3)
    assert verdicts(endings) == [(CollectiveTimeoutError, (1,))] * 3
    assert "timed out after 2 s" in str(endings[0].error)


def test_a_chain_leads_through_torchs_calls():
    def train(fabric):
        theirs = dist.new_group([1, 2])
        if fabric.global_rank == 0:
            fabric.collective["pair"].barrier(timeout=1)
        if fabric.global_rank == 1:
            dist.barrier(theirs)
        stay_away(fabric.collective)

    endings = endings_of_processes(lambda _: new_fabric(3, groups={"pair": [0, 1]}).launch(train), 3)
    assert verdicts(endings) == [(CollectiveTimeoutError, (2,))] * 3
    assert "rank 1 waits for rank 2 in torch's barrier" in str(endings[0].error)
    assert "rank 2: at harness.py:" in str(endings[0].error)


@pytest.mark.parametrize("wait", ["barrier", "all_reduce"])
def test_our_barrier_against_lightnings_call_is_a_cycle(wait):
    def train(fabric):
        WAITS[wait](fabric)() if fabric.global_rank else fabric.collective.barrier(timeout=1)

    endings = endings_of_processes(lambda _: new_fabric().launch(train), 2)
    assert verdicts(endings) == [(CollectiveTimeoutError, (0, 1))] * 2
    assert "cycle: 0 -> 1 -> 0" in str(endings[0].error)


@pytest.mark.parametrize("stray", ["ours", "lightning's"])
def test_a_stray_barrier_against_backward_blames_no_bystander(stray):
    def train(fabric):
        call = backward(fabric)
        if fabric.global_rank == 1:
            fabric.collective.barrier() if stray == "ours" else fabric.barrier()
        call()

    error = endings_of_processes(lambda _: new_fabric(3).launch(train), 3)[0].error
    assert (type(error), error.ranks) == (MismatchError, (1,))
    assert re.search(r"ranks 0, 2 +DDP's gradient all-reduce .*\n  rank 1 .*test_torch_calls.py.* barrier", str(error))


def test_the_stores_host_is_missed_although_its_child_holds_its_sockets():
    def train(fabric):
        if fabric.global_rank == 0:
            if os.fork() == 0:
                freed.wait(FOREVER)
                os._exit(0)
            die()
        error, seconds = error_of(fabric.collective.barrier)
        freed.set()
        assert seconds < FOREVER / 2
        raise error

    freed = event()
    assert verdicts(endings_of_processes(lambda _: new_fabric().launch(train), 2))[1] == (PeerFailedError, (0,))


def test_a_rank_whose_function_has_returned_is_not_waited_for():
    freed = event()

    def work(rank):
        try:
            new_fabric().launch(lambda fabric: rank or fabric.barrier())
            return freed.wait(FOREVER)
        except PeerFailedError as error:
            freed.set()
            return error.ranks

    assert in_processes(work, 2) == [(1,), True]


def test_a_rank_that_has_only_torn_down_is_waited_for():
    def work(rank):
        fabric = new_fabric()
        fabric.launch()
        if rank:
            fabric.collective.teardown()
            time.sleep(4)
        return fabric.all_reduce(1.0, reduce_op="sum").item()

    assert in_processes(work, 2) == [2, 2]


def test_rank_zero_first_keeps_its_order_and_has_no_deadline(tmp_path, caplog):
    def train(fabric):
        with fabric.rank_zero_first():
            if fabric.global_rank == 0:
                time.sleep(3)
                (tmp_path / "data").touch()
            return (tmp_path / "data").exists(), logged(caplog)

    assert in_processes(lambda _: new_fabric(timeout=2, warn_after=1).launch(train), 2) == [(True, [])] * 2


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_in_rank_zero_first_leaves_it(culprit):
    def train(fabric):
        with fabric.rank_zero_first():
            if fabric.global_rank == culprit:
                raise KeyError("no such file")

    found = verdicts(endings_of_processes(lambda _: new_fabric().launch(train), 2))
    assert (found[culprit], found[1 - culprit]) == ((KeyError, None), (PeerFailedError, (culprit,)))


def test_rank_zero_first_on_one_rank_only_is_a_mismatch():
    def train(fabric):
        fabric.collective.barrier() if fabric.global_rank else rank_zero_first(fabric)()

    assert verdicts(endings_of_processes(lambda _: new_fabric().launch(train), 2)) == [(MismatchError, (0, 1))] * 2


def test_an_exception_in_prepare_data():
    class Downloads(Model):
        def prepare_data(self):
            raise KeyError("no such file")

    endings = endings_of_processes(lambda _: new_trainer().fit(Downloads()), 2)
    assert verdicts(endings) == [(KeyError, None), (PeerFailedError, (0,))]


def test_a_killed_rank_is_named_in_fit_and_the_hooks_run():
    class Dies(Model):
        def on_before_backward(self, loss):
            if self.global_rank == 1 and self.global_step == 1:
                die()

    def work(rank):
        seen = []

        class Witness(L.Callback):
            def on_exception(self, trainer, module, exception):
                seen.append((type(exception), exception.ranks))

        error_of(lambda: new_trainer(3, callbacks=[Witness()]).fit(Dies()))
        return seen

    assert [ending.value for ending in endings_of_processes(work, 3)[::2]] == [[(PeerFailedError, (1,))]] * 2


@pytest.mark.sample("shm-plain", "shm-hook")
@pytest.mark.parametrize("variant", ["plain", "sparse", "unused", "static", "hook", "join"])
def test_ddp_computes_the_same_as_without_the_plugin(variant):
    options = {"unused": {"find_unused_parameters": True}, "static": {"static_graph": True}}.get(variant, {})

    def train(fabric):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Embedding(5, 3, sparse=variant == "sparse"), torch.nn.Linear(3, 1))
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        ddp, is_uneven = model._forward_module, variant == "join"
        if variant == "hook":
            ddp.register_comm_hook(None, fp16_compress_hook)
        with ddp.join(divide_by_initial_world_size=False, enable=is_uneven):
            for _ in range(3 + is_uneven * fabric.global_rank):
                optimizer.zero_grad()
                fabric.backward(model(torch.tensor([fabric.global_rank])).square().sum())
                optimizer.step()
        return [parameter.detach() for parameter in net.parameters()]

    ours = in_processes(lambda _: new_fabric(3, strategy=DDPStrategy(**options)).launch(train), 3)
    stock = in_processes(
        lambda _: L.Fabric(accelerator="cpu", strategy=DDPStrategy(**options), devices=3).launch(train), 3
    )
    # Our transports add in another order, and shared memory rounds fp16 only once.
    torch.testing.assert_close(ours, stock, atol=0, rtol=2e-3 if variant == "hook" else 1e-5)


def test_two_models_in_one_backward_pass_keep_their_gradients_apart():
    def train(fabric):
        models, found = [fabric.setup(torch.nn.Linear(1, 50_000, bias=False)) for _ in range(2)], set()
        for _ in range(100):
            (models[0](torch.ones(1)) + models[1](torch.full([1], 100.0))).sum().backward()
            found.add(tuple(model.weight.grad.mean().item() for model in models))
            for model in models:
                model.zero_grad()
        return found

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [{(1, 100)}] * 2


@pytest.mark.parametrize("hook", [None, "python", "built-in"])
def test_ddp_leaves_gloo_out_where_it_can(hook, either_transport):
    def train(fabric):
        model, gloo = fabric.setup(torch.nn.Linear(1, 1)), backends_of(dist.group.WORLD)[0]
        if hook == "built-in":
            model._forward_module._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        if hook == "python":
            model._forward_module.register_comm_hook(None, fp16_compress_hook)
        loss, before = model(torch.tensor([2.0 * fabric.global_rank])), gloo._get_sequence_number_for_group()
        fabric.backward(loss)
        return model.weight.grad.item(), gloo._get_sequence_number_for_group() - before

    is_on_gloo = (bool(hook) and either_transport == "tcp") or not shows_reductions()
    assert in_processes(lambda _: new_fabric().launch(train), 2) == [(1, is_on_gloo)] * 2


def test_a_ddp_module_can_be_copied_saved_and_freed():
    def train(fabric):
        model, file = fabric.setup(torch.nn.Linear(1, 1)), io.BytesIO()
        torch.save(model._forward_module, file)
        twin = copy.deepcopy(model._forward_module)
        twin(torch.full((1,), float(fabric.global_rank))).backward()
        ddp = weakref.ref(model._forward_module)
        del model
        return b"fabric_pg" in file.getvalue(), twin.module.weight.grad.item(), ddp()

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [(False, 0.5, None)] * 2


@pytest.mark.parametrize("gets_sigterm", [False, True])
def test_the_last_resort_ends_a_rank_that_no_abort_reaches(gets_sigterm, capfd):
    def train(fabric):
        if fabric.global_rank:
            time.sleep(0.3)
            raise KeyError("no such batch")
        if gets_sigterm:
            threading.Thread(target=lambda: (stay_away(fabric.collective), signal.raise_signal(signal.SIGTERM))).start()
        dist.new_group([0, 1])

    stuck, _ = endings_of_processes(lambda _: new_fabric(teardown_timeout=1).launch(train), 2)
    output = capfd.readouterr().err
    assert "exit code 1" in str(stuck.error)
    for part in ("PeerFailedError: rank 1", "no such batch", "is still stuck at test_torch_calls.py:", "in new_group"):
        assert part in output


def test_the_last_resort_spares_a_rank_that_cleans_up():
    def train(fabric):
        call = backward(fabric)
        if fabric.global_rank:
            time.sleep(0.3)
            return fabric.collective.abort()
        error, _ = error_of(call)
        time.sleep(2)
        return type(error)

    assert in_processes(lambda _: new_fabric(teardown_timeout=0.5).launch(train), 2)[0] is AbortedError


def test_a_rank_that_makes_no_more_calls_still_fails():
    def train(fabric):
        if fabric.global_rank:
            raise KeyError("no such batch")
        stay_away(fabric.collective)

    def work(rank):
        try:
            new_fabric(teardown_timeout=2).launch(train)
        except KeyError:
            # As Python does for an exception that nobody catches.
            sys.excepthook(*sys.exc_info())

    assert verdicts(endings_of_processes(work, 2))[0] == (PeerFailedError, (1,))
