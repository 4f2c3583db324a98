"""Several real NCCL ranks on one GPU. Ranks are spawned, so their functions are at the top level."""

import functools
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
from gradients import CASES, compare
from harness import endings_of, error_of, isolated, on_ranks, soon, stay_away
from lightning.fabric.strategies import DDPStrategy
from lightning.pytorch import strategies
from models import QUIET
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from fabric_pg import AbortedError, CollectiveTimeoutError, MismatchError, PeerFailedError, TorchCollective

pytestmark = pytest.mark.nccl


def share_the_gpu(rank):
    """NCCL refuses two ranks on one card unless they claim to be on different hosts."""
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)


def conform(name, cases, collective):
    share_the_gpu(collective.rank)
    group = collective[name]
    return group.is_member and check_cases(group, cases, "cuda") + check_cases(group, cases[:20], "cpu")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("world", {}), ("some", {}), ("world", {"check": True}), ("world", {"check": False})],
    ids=["world", "subgroup", "check-first", "unchecked"],
)
def test_nccl_equals_one_process(name, arguments):
    cases = random_cases() + every_dtype_and_op((2, 3))
    counts = on_ranks(functools.partial(conform, name, cases), 3, backend="nccl", groups={"some": [2, 0]}, **arguments)
    assert counts[0] == counts[2] == len(cases) + 20


def test_gloo_takes_cuda_tensors():
    cases = random_cases()
    assert on_ranks(functools.partial(conform_on_gloo, cases), 2, backend="nccl") == [len(cases)] * 2


def conform_on_gloo(cases, collective):
    share_the_gpu(collective.rank)
    return check_cases(collective.groups.create("gloo", [0, 1], backend="gloo"), cases, "cuda")


def use_values(collective):
    share_the_gpu(rank := collective.rank)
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


def test_values_gradients_and_metrics_on_the_gpu():
    assert on_ranks(use_values, 2, backend="nccl") == [pytest.approx([5 / 3] * 3 + [0.75])] * 2


def weigh_at_extreme_scales(collective):
    share_the_gpu(collective.rank)
    x = torch.full([2000], 1.0 + 2 * collective.rank, device="cuda")
    return [collective.mean(x, weight)[0].item() for weight in (1e-50, 1e38, torch.tensor(1e-44, device="cuda"))]


def test_the_scale_of_the_weights_does_not_matter_on_the_gpu():
    assert on_ranks(weigh_at_extreme_scales, 2, backend="nccl") == [[2, 2, 2]] * 2


def weigh_without_end(collective):
    share_the_gpu(collective.rank)
    return collective.mean(1.0, torch.tensor(math.inf, device="cuda"))


def test_an_infinite_weight_on_the_gpu_gives_nan():
    assert [math.isnan(mean) for mean in on_ranks(weigh_without_end, 2, backend="nccl")] == [True, True]


def share_a_cuda_tensor(collective):
    tensor = collective.share(torch.ones(1, device="cuda") if collective.rank == 0 else None)
    return tensor.device.type, torch.cuda.is_initialized()


def test_an_object_makes_no_cuda_context_on_its_receiver():
    assert on_ranks(share_a_cuda_tensor, 2, backend="nccl") == [("cuda", True), ("cpu", False)]


def outlive(victim, is_killed, collective):
    share_the_gpu(collective.rank)
    groups = [collective["world"], collective["dp"]]

    def totals():
        dist.all_reduce(count := torch.ones((), device="cuda"))
        return [count.item(), *(group.all_reduce(torch.ones((), device="cuda"), timeout=30).item() for group in groups)]

    try:
        # The victim may be through with these while the others still confirm them.
        totals()
        if collective.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL) if is_killed else 1 / 0
        while True:
            totals()
    except Exception:
        return collective.recover().lost, totals()


@pytest.mark.parametrize(("victim", "is_killed"), [(1, False), (1, True), (0, True)])
def test_recovery(victim, is_killed):
    endings = endings_of(functools.partial(outlive, victim, is_killed), 3, backend="nccl", mesh={"dp": -1})
    assert endings[2].value == ((victim,) * is_killed, [3 - is_killed] * 3), endings[2].trace


def stuck_in_two_groups(collective):
    share_the_gpu(collective.rank)
    for name in ("world", "pair"):
        collective[name].all_reduce(torch.ones(1, device="cuda")).item()
    if collective.rank:
        stay_away(collective)
    else:
        timer = soon(collective.abort, 1)
        pending = [collective[name].all_reduce(torch.ones(1, device="cuda")) for name in ("world", "pair")]
        pending[-1].item()
        timer.join()
    return type(error_of(collective.barrier)[0])


def test_abort_frees_a_rank_that_is_stuck_in_two_groups():
    assert on_ranks(stuck_in_two_groups, 2, backend="nccl", groups={"pair": [0, 1]}) == [AbortedError] * 2


def miss_a_call(collective):
    share_the_gpu(collective.rank)
    collective.all_reduce(torch.ones(1, device="cuda")).item()
    if collective.rank:
        stay_away(collective)
        return error_of(collective.barrier) and None
    error, _ = error_of(lambda: collective.all_reduce(torch.ones(1, device="cuda"), timeout=2))
    return type(error), error.ranks


def test_a_timeout_names_the_missing_rank():
    assert on_ranks(miss_a_call, 2, backend="nccl")[0] == (CollectiveTimeoutError, (1,))


def disagree(collective):
    share_the_gpu(collective.rank)
    collective.all_reduce(torch.ones(1, device="cuda")).item()

    def call_and_go_on():
        collective.all_reduce(torch.ones(4, device="cuda"), "max" if collective.rank else "sum")
        time.sleep(1)
        collective.barrier()

    return type(error_of(call_and_go_on)[0])


@pytest.mark.parametrize("check", ["auto", True])
def test_a_mismatch_is_found(check):
    assert on_ranks(disagree, 2, backend="nccl", check=check) == [MismatchError] * 2


def lose_a_peer(collective):
    share_the_gpu(collective.rank)
    collective.all_reduce(torch.ones(1, device="cuda")).item()
    if collective.rank:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    total = torch.ones(1, device="cuda")
    error, _ = error_of(lambda: (collective.all_reduce(total).item(), collective.barrier()))
    # torch's watchdog would end this process.
    time.sleep(5)
    return type(error), error.ranks


def test_a_survivor_that_was_blocked_in_item_lives(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    assert endings_of(lose_a_peer, 2, backend="nccl")[0].value == (PeerFailedError, (1,))
    monkeypatch.undo()


def use_fabric(fabric):
    collective = fabric.collective
    assert collective.group is dist.group.WORLD
    objects = collective.all_gather_object([None] * 2, torch.ones(1, device=fabric.device))
    totals = [collective.all_reduce(torch.ones(1, device=device)).item() for device in ("cpu", fabric.device)]
    return totals, [tensor.device == fabric.device for tensor in objects]


class OnOneCard(DDPStrategy):
    def setup_environment(self):
        share_the_gpu(self.local_rank)
        super().setup_environment()


def on_one_card(**arguments):
    strategy = OnOneCard(parallel_devices=[torch.device("cuda", 0)] * 2, start_method="spawn", **arguments)
    return L.Fabric(accelerator="cuda", strategy=strategy, plugins=[TorchCollective()])


@isolated
def test_fabric_shares_its_communicator():
    assert on_one_card().launch(use_fabric) == ([2, 2], [True, True])


def step_alone(fabric, fault):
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
    return type(error).__name__, error.ranks, net.weight.item() == before


@pytest.mark.parametrize(("fault", "kind"), [("abort", "AbortedError"), ("sleep", "CollectiveTimeoutError")])
@isolated
def test_unreduced_gradients_reach_no_step(fault, kind):
    assert on_one_card(timeout=timedelta(seconds=20)).launch(step_alone, fault) == (kind, (1,), True)


def save_alone(fabric, path):
    total = fabric.collective.all_reduce(torch.ones(1, device=fabric.device))
    total.item()
    if fabric.global_rank:
        time.sleep(1)
        return fabric.collective.abort()
    fabric.collective.all_reduce(total).item()
    return type(error_of(lambda: fabric.save(path, {"total": total}))[0]).__name__


@isolated
def test_unreduced_data_reaches_no_checkpoint(tmp_path):
    assert on_one_card().launch(save_alone, tmp_path / "last.ckpt") == "AbortedError"
    assert not (tmp_path / "last.ckpt").exists()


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


@isolated
def test_torchs_own_calls_stay_right():
    assert on_one_card().launch(call_torch) == [3, 3, 2, 2, 3, 1.5]


def err_in_torch(fabric, mistake, path):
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
        fabric.save(path, {"total": total})

    error, _ = error_of(make_mistake_and_save)
    return type(error).__name__, str(error)


@pytest.mark.parametrize(("mistake", "words"), [("dtype", "int32"), ("message", "int32"), ("order", "deadlocked")])
@isolated
def test_a_mistake_in_torchs_own_calls_reaches_no_checkpoint(mistake, words, tmp_path):
    kind, message = on_one_card().launch(err_in_torch, mistake, tmp_path / "last.ckpt")
    assert (kind, words in message, os.listdir(tmp_path)) == ("MismatchError", True, []), message


def return_early(fabric):
    dist.all_reduce(total := torch.ones(1, device=fabric.device))
    total.item()
    if fabric.global_rank == 0:
        error, _ = error_of(lambda: (dist.all_reduce(total), total.item(), fabric.barrier()))
        return type(error).__name__, error.ranks
    return None


@isolated
def test_a_rank_whose_function_has_returned_is_named_in_torchs_call():
    assert on_one_card().launch(return_early) == ("PeerFailedError", (1,))


class TrainingOnOneCard(strategies.DDPStrategy):
    def setup_environment(self):
        share_the_gpu(self.local_rank)
        super().setup_environment()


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
    strategy = TrainingOnOneCard(parallel_devices=[torch.device("cuda", 0)] * 2, start_method="spawn")
    trainer = L.Trainer(accelerator="cuda", strategy=strategy, plugins=[TorchCollective()], max_epochs=1, **QUIET)
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="143"):
        trainer.fit(Signalled(tmp_path), DataLoader(torch.ones(400, 2)))
    counts, peers = (torch.load(tmp_path / str(rank)) for rank in range(2))
    # A host may be some steps ahead of its peer's. DDP settles its buckets in the second step.
    assert (counts == peers, 5 < len(counts) < 200) == (True, True)
    assert {later - earlier for earlier, later in itertools.pairwise(counts[2:])} == {1}
