"""Ranks on torch's own NCCL backend, with real or simulated GPUs."""

import itertools
import math
import os
import signal
import time
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from conformance import check_cases, every_dtype_and_op, random_cases
from gpus import contexts, device_of, endings_on_gpus, gpu_fabric, gpu_trainer, on_gpus
from gradients import CASES, compare
from harness import die, error_of, in_processes, isolated, soon, stay_away
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from fabric_pg import AbortedError, CollectiveTimeoutError, MismatchError, PeerFailedError, TorchCollective

pytestmark = pytest.mark.nccl


def connect(group):
    group.all_reduce(torch.ones(1, device="cuda")).item()


def launch(fn):
    """What `fn(fabric)` returns on rank 0 of two."""
    return in_processes(lambda _: gpu_fabric(2).launch(fn), 2)[0]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("world", {}), ("some", {}), ("world", {"check": True}), ("world", {"check": False})],
    ids=["world", "subgroup", "check-first", "unchecked"],
)
def test_nccl_equals_one_process(name, arguments):
    cases = random_cases() + every_dtype_and_op((2, 3))

    def conform(collective):
        group = collective[name]
        return group.is_member and check_cases(group, cases, "cuda") + check_cases(group, cases[:20], "cpu")

    counts = on_gpus(conform, 3, deadline=200, groups={"some": [2, 0]}, **arguments)
    assert counts[0] == counts[2] == len(cases) + 20


def test_gloo_takes_cuda_tensors():
    cases = random_cases()

    def conform(collective):
        return check_cases(collective.groups.create("gloo", [0, 1], backend="gloo"), cases, "cuda")

    assert on_gpus(conform, 2) == [len(cases)] * 2


def test_values_gradients_and_metrics_on_the_gpu():
    def use_values(collective):
        rank = collective.rank
        for name, grad in CASES:
            compare(collective["world"], name, grad, device="cuda")
        own = torch.tensor(rank + 1.0, device="cuda")
        means = collective.mean({"gpu": own, "cpu": own.cpu(), "number": rank + 1}, weight=own)
        assert [means["gpu"].is_cuda, means["cpu"].is_cpu] == [True, True]
        assert {it.device for it in collective.collect(own)} == {own.device}
        metric = collective.bind_metric(BinaryAUROC(compute_on_cpu=True).cuda())
        if rank:
            metric.update(torch.tensor([0.1, 0.4, 0.35, 0.8], device="cuda"), torch.tensor([0, 0, 1, 1], device="cuda"))
        return [float(it) for it in (*means.values(), metric.compute())]

    assert on_gpus(use_values, 2) == [pytest.approx([5 / 3] * 3 + [0.75])] * 2


def test_the_scale_of_the_weights_does_not_matter_on_the_gpu():
    def weigh(collective):
        x = torch.full([2000], 1.0 + 2 * collective.rank, device="cuda")
        return [collective.mean(x, weight)[0].item() for weight in (1e-50, 1e38, torch.tensor(1e-44, device="cuda"))]

    assert on_gpus(weigh, 2) == [[2, 2, 2]] * 2


def test_an_infinite_weight_on_the_gpu_gives_nan():
    means = on_gpus(lambda collective: collective.mean(1.0, torch.tensor(math.inf, device="cuda")), 2)
    assert list(map(math.isnan, means)) == [True, True]


def test_an_object_makes_no_cuda_context_on_its_receiver():
    # Not `on_gpus`, which makes a context on each rank.
    def share(rank):
        device_of(rank)
        with TorchCollective(backend="nccl").setup() as collective:
            # `nccl2` connects the default group at once.
            own_before = contexts() & {device_of(rank).index}
            tensor = collective.share(torch.ones(1, device=device_of(rank)) if rank == 0 else None)
            return tensor.device.type, torch.cuda.is_initialized(), contexts() - own_before

    assert in_processes(share, 2)[1] == ("cpu", False, set())


@pytest.mark.parametrize(("victim", "is_killed"), [(1, False), (1, True), (0, True)])
def test_recovery(victim, is_killed):
    def outlive(collective):
        groups = [collective["world"], collective["dp"]]

        def totals():
            dist.all_reduce(count := torch.ones((), device="cuda"))
            sums = (group.all_reduce(torch.ones((), device="cuda"), timeout=30) for group in groups)
            return [count.item(), *(total.item() for total in sums)]

        try:
            # The victim may be through with these while the others still confirm them.
            totals()
            if collective.rank == victim:
                die() if is_killed else 1 / 0
            while True:
                totals()
        except Exception:
            return collective.recover().lost, totals()

    endings = endings_on_gpus(outlive, 3, mesh={"dp": -1})
    assert endings[2].value == ((victim,) * is_killed, [3 - is_killed] * 3), endings[2].trace


def test_abort_frees_a_rank_that_is_stuck_in_two_groups():
    def get_stuck(collective):
        groups = [collective["world"], collective["pair"]]
        for group in groups:
            connect(group)
        if collective.rank:
            stay_away(collective)
        else:
            timer = soon(collective.abort, 1)
            pending = [group.all_reduce(torch.ones(1, device="cuda")) for group in groups]
            pending[-1].item()
            timer.join()
        return type(error_of(collective.barrier)[0])

    assert on_gpus(get_stuck, 2, groups={"pair": [0, 1]}) == [AbortedError] * 2


def test_a_timeout_names_the_missing_rank():
    def miss_a_call(collective):
        connect(collective)
        if collective.rank:
            stay_away(collective)
            error, _ = error_of(collective.barrier)
        else:
            error, _ = error_of(lambda: collective.all_reduce(torch.ones(1, device="cuda"), timeout=2))
        return type(error), error.ranks

    assert on_gpus(miss_a_call, 2)[0] == (CollectiveTimeoutError, (1,))


@pytest.mark.parametrize("check", ["auto", True])
def test_a_mismatch_is_found(check):
    def disagree(collective):
        def call_and_go_on():
            collective.all_reduce(torch.ones(4, device="cuda"), "max" if collective.rank else "sum")
            time.sleep(1)
            collective.barrier()

        connect(collective)
        return type(error_of(call_and_go_on)[0])

    assert on_gpus(disagree, 2, check=check) == [MismatchError] * 2


def test_a_survivor_that_was_blocked_in_item_lives(monkeypatch):
    def lose_a_peer(collective):
        connect(collective)
        if collective.rank:
            time.sleep(1)
            die()
        total = torch.ones(1, device="cuda")
        error, _ = error_of(lambda: (collective.all_reduce(total).item(), collective.barrier()))
        # torch's watchdog would end this process.
        time.sleep(5)
        return type(error), error.ranks

    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    assert endings_on_gpus(lose_a_peer, 2)[0].value == (PeerFailedError, (1,))


def test_fabric_shares_its_communicator():
    def use(fabric):
        collective = fabric.collective
        assert collective.group is dist.group.WORLD
        objects = collective.all_gather_object([None] * 2, torch.ones(1, device=fabric.device))
        totals = [collective.all_reduce(torch.ones(1, device=device)).item() for device in ("cpu", fabric.device)]
        return totals, [tensor.device == fabric.device for tensor in objects]

    assert launch(use) == ([2, 2], [True, True])


@pytest.mark.parametrize(("fault", "kind"), [("abort", AbortedError), ("sleep", CollectiveTimeoutError)])
def test_unreduced_gradients_reach_no_step(fault, kind):
    def step_alone(fabric):
        net = torch.nn.Linear(1, 1)
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=1))

        def step():
            fabric.backward(model(torch.ones(1, device=fabric.device)).sum())
            optimizer.step()

        for _ in range(3):
            step()
        before = net.weight.item()
        if fabric.global_rank:
            time.sleep(1)
            fabric.collective.abort() if fault == "abort" else stay_away(fabric.collective)
            return error_of(fabric.barrier) and None
        error, _ = error_of(step)
        return type(error), error.ranks, net.weight.item() == before

    def main(_):
        # Only `check=True` makes an optimizer step wait for the gradients' all-reduce.
        return gpu_fabric(2, DDPStrategy(timeout=timedelta(seconds=8)), check=True).launch(step_alone)

    assert in_processes(main, 2)[0] == (kind, (1,), True)


def test_unreduced_data_reaches_no_checkpoint(tmp_path):
    def save_alone(fabric):
        total = fabric.collective.all_reduce(torch.ones(1, device=fabric.device))
        total.item()
        if fabric.global_rank:
            time.sleep(1)
            return fabric.collective.abort()
        fabric.collective.all_reduce(total).item()
        return type(error_of(lambda: fabric.save(tmp_path / "last.ckpt", {"total": total}))[0])

    assert launch(save_alone) is AbortedError
    assert not (tmp_path / "last.ckpt").exists()


def test_torchs_own_calls_stay_right():
    def call_torch(fabric):
        peer, own = 1 - fabric.global_rank, torch.full([2], fabric.global_rank + 1.0, device=fabric.device)
        dist.all_reduce(blocking := own.clone())
        dist.all_reduce(waited := own.clone(), async_op=True).wait()
        swap = [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, taken := own.clone(), peer)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        traced = functional.all_reduce(own, "max", dist.group.WORLD).wait()
        dist.all_reduce(over_gloo := own.clone(), group=dist.new_group(backend="gloo"))
        return [tensor[0].item() for tensor in (blocking, waited, taken, traced, over_gloo, fabric.all_reduce(own))]

    assert launch(call_torch) == [3, 3, 2, 2, 3, 1.5]


@pytest.mark.parametrize(("mistake", "words"), [("dtype", "int32"), ("message", "int32"), ("order", "deadlocked")])
def test_a_mistake_in_torchs_own_calls_reaches_no_checkpoint(mistake, words, tmp_path):
    def err(fabric):
        rank, groups = fabric.global_rank, [dist.new_group() for _ in range(2)]
        total = torch.ones(1, device=fabric.device)
        for group in groups:
            dist.all_reduce(total, group=group)

        def make_mistake_and_save():
            if mistake == "dtype":
                dist.all_reduce(total.int() if rank else total)
            elif mistake == "message":
                dist.send(total.int(), 0) if rank else dist.recv(total, 1)
            else:
                dist.all_reduce(total, group=groups[rank])
                dist.all_reduce(total, group=groups[1 - rank])
            total.item()
            fabric.save(tmp_path / "last.ckpt", {"total": total})

        error, _ = error_of(make_mistake_and_save)
        return type(error), str(error)

    kind, message = launch(err)
    assert (kind, words in message, os.listdir(tmp_path)) == (MismatchError, True, []), message


def test_a_rank_whose_function_has_returned_is_named_in_torchs_call():
    def return_early(fabric):
        dist.all_reduce(total := torch.ones(1, device=fabric.device))
        total.item()
        if fabric.global_rank == 0:
            error, _ = error_of(lambda: (dist.all_reduce(total), total.item(), fabric.barrier()))
            return type(error), error.ranks
        return None

    assert launch(return_early) == (PeerFailedError, (1,))


class Signalled(L.LightningModule):
    """Rank 1 gets SIGTERM in step 4. Each rank notes how many NCCL calls it had made at each step, and at the end."""

    def __init__(self, folder):
        super().__init__()
        self.layer, self.folder, self.counts = torch.nn.Linear(2, 1), folder, []

    def count(self):
        self.counts.append(dist.group.WORLD._get_sequence_number_for_group())
        torch.save(self.counts, self.folder / str(self.global_rank))

    def training_step(self, batch):
        self.count()
        if (self.global_rank, self.global_step) == (1, 4):
            os.kill(os.getpid(), signal.SIGTERM)
        return self.layer(batch).sum()

    def configure_callbacks(self):
        return L.pytorch.callbacks.LambdaCallback(on_exception=lambda *_: self.count())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@isolated
def test_the_agreement_on_sigterm_makes_no_nccl_call(tmp_path):
    trainer = gpu_trainer(2)
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="143"):
        trainer.fit(Signalled(tmp_path), DataLoader(torch.ones(400, 2)))
    counts, peers = (torch.load(tmp_path / str(rank)) for rank in range(2))
    # A host may be some steps ahead of its peer's. DDP settles its buckets in the second step.
    assert (counts == peers, 5 < len(counts) < 200) == (True, True)
    assert {later - earlier for earlier, later in itertools.pairwise(counts[2:])} == {1}
