"""`commit` and `restore` on real ranks: what comes back, what travels, faults in the middle, and bad input."""

import collections
import gc
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from elastic import FORK, KILLED, new_net, results_of, samples
from harness import die, error_of, in_processes, isolated, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from insight import warnings_logged
from models import new_fabric
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection, SumMetric

from fabric_pg import MismatchError, TorchCollective, restartable
from fabric_pg._state.partners import choose_partners
from fabric_pg._state.peers import Peers
from fabric_pg._state.snapshot import Capture


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def step(model, optimizer, scaler=None):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8, dtype=next(model.parameters()).dtype)).square().mean()
    if scaler is None:
        loss.backward()
        optimizer.step()
    else:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def everything(rank):
    model, generator = new_net(norm=True), torch.Generator().manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)
    return {
        "model": model,
        "optimizers": [optimizer],
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=1),
        "metrics": MetricCollection({"mean": MeanMetric(), "sum": SumMetric()}),
        "generator": generator,
        "average": torch.zeros(3),
        "history": {
            "losses": collections.deque([rank], 5),
            "array": np.arange(3) + rank,
            "sparse": torch.eye(2).to_sparse(),
        },
        "step": 0,
    }


def advance(state):
    step(state["model"], state["optimizers"][0], state["scaler"])
    state["scheduler"].step()
    state["metrics"].update(torch.rand(2, generator=state["generator"]))
    state["average"] += torch.rand(3)
    state["history"]["losses"].append(draw())
    state["step"] += 1


def view(state):
    tensors = [*state["model"].state_dict().values(), state["average"], state["history"]["sparse"].to_dense()]
    tensors += [one for own in state["optimizers"][0].state.values() for one in own.values()]
    tensors += [state["metrics"]["mean"].mean_value, state["metrics"]["sum"].sum_value]
    others = (state["scheduler"].get_last_lr(), state["scaler"].get_scale(), state["step"])
    return [one.tolist() for one in tensors], others, list(state["history"]["losses"]), list(state["history"]["array"])


def test_a_restored_run_goes_on_exactly_like_the_committed_one():
    def work(collective):
        state = everything(collective.rank)
        torch.manual_seed(collective.rank)
        assert not collective.restore(state)
        for _ in range(3):
            advance(state)
            collective.commit(state)
        advance(state)
        expected, views = view(state), []
        # Into objects that have moved on, and into new ones. Neither may change the commit.
        for target in (state, everything(9), state):
            average = target["average"]
            assert collective.restore(target)
            assert target["average"] is average
            advance(target)
            views.append(view(target))
        return views == [expected] * 3

    assert on_ranks(work, 3) == [True] * 3


@isolated
def test_one_device_commits_too_and_a_later_run_does_not_see_it():
    fabric, attempts = new_fabric(1), []

    def train(fabric):
        state = {"step": 0}
        attempts.append((fabric.collective.restore(state), state["step"]))
        fabric.collective.commit({"step": 5})
        if len(attempts) == 1:
            raise OSError

    fabric.launch(restartable(train))
    fabric.launch(restartable(train))
    assert attempts == [(False, 0), (True, 5), (False, 0)]


def test_the_state_of_a_16_bit_model_is_not_rounded():
    def work(collective):
        model = nn.Linear(2, 2, dtype=torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        optimizer.state[model.bias]["momentum_buffer"] = torch.tensor([1.0001, 2.0001])
        collective.commit({"optimizer": optimizer})
        collective.restore({"optimizer": optimizer})
        return optimizer.state[model.bias]["momentum_buffer"].tolist()

    assert on_ranks(work, 2) == [torch.tensor([1.0001, 2.0001]).tolist()] * 2


def bytes_sent(collective, call):
    def total():
        return sum(comm.totals().bytes for comm in collective._runtime.current._comms())

    before = total()
    call()
    return total() - before


def test_only_what_the_partner_lacks_is_sent_and_there_are_two_copies():
    def work(_):
        with TorchCollective(backend="gloo").setup() as collective:
            model = DistributedDataParallel(nn.Linear(8, 100_000))
            optimizer = torch.optim.Adam(model.parameters())
            step(model, optimizer)
            replicated = {"model": model, "optimizer": optimizer, "average": torch.ones(1_000_000)}
            own = {"shard": torch.full([1_000_000], float(collective.rank))}
            sent = [bytes_sent(collective, lambda state=state: collective.commit(state)) for state in (own, replicated)]
            for _ in range(4):
                collective.commit(replicated)
            gc.collect()
            copies = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.shape == (1_000_000,)]
            return sent, len({one.data_ptr() for one in copies} - {own["shard"].data_ptr()})

    for (own, replicated), copies in in_processes(work, 3):
        assert own > 4_000_000
        assert replicated < 100_000
        assert copies == 3


POINTS = [
    (Peers, "gather", 1),
    (Capture, "copy", 1),
    (Peers, "swap_objects", 1),
    (Peers, "transfer", 1),
    (Peers, "gather", 2),
]


@pytest.mark.sample("transfer-1-kill-False")
@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("kind", ["kill", "raise"])
@pytest.mark.parametrize("point", POINTS, ids=lambda point: f"{point[1]}-{point[2]}")
def test_a_fault_at_any_point_of_a_commit_leaves_a_whole_one(point, kind, is_after):
    (owner, name, call), has_struck = point, FORK.RawValue("b")

    def arm():
        original, calls = getattr(owner, name), iter(range(1, 99))

        def strike(*arguments):
            if next(calls) == call:
                if is_after:
                    original(*arguments)
                has_struck.value = True
                die() if kind == "kill" else 1 / 0
            return original(*arguments)

        setattr(owner, name, strike)

    def train(collective):
        state = {"step": 0, "shard": torch.zeros(100_000)}
        if collective.restore(state):
            return state["step"], state["shard"].unique().tolist() == [100 * state["step"] + collective.rank]
        for state["step"] in range(1, 9):
            state["shard"].fill_(100 * state["step"] + collective.rank)
            if state["step"] == 4 and collective.rank == 1:
                arm()
            collective.commit(state)
        return None

    def main(_):
        with TorchCollective(backend="gloo", spares=1).setup() as collective:
            return restartable(train)(collective)

    results = [one for one in results_of(main, 4) if not isinstance(one, str)]
    assert has_struck.value
    assert results in ([(3, True)] * 3, [(4, True)] * 3)
    if point == POINTS[-1] and is_after:
        assert results[0][0] == 4


@pytest.mark.slow
def test_a_commit_that_has_not_reached_the_partners_is_passed_over():
    all_have_copied = FORK.Barrier(3)

    def fail(*_):
        all_have_copied.wait(60)
        raise OSError

    def train(collective):
        state, generation = {"step": 0, "own": collective.rank}, collective.status().generation
        if generation == 0:
            collective.commit(state | {"step": 1})
            Peers.swap_objects = fail
            collective.commit(state | {"step": 2})
        collective.restore(state)
        if generation == 1 and collective.rank == 2:
            die()
        return collective.collect(state["step"])

    def main(_):
        with TorchCollective(backend="gloo").setup() as collective:
            return restartable(train)(collective)

    assert results_of(main, 3) == [[1, 1], [1, 1], KILLED]


def lose(victims, state_of, size=4, **arguments):
    """Commit, lose these ranks at once, and restore into the state of a rank -1."""
    together = FORK.Barrier(len(victims))

    def train(collective):
        if collective.status().generation == 0:
            collective.commit(state_of(collective.rank))
            if collective.rank in victims:
                together.wait(60)
                die()
            collective.barrier()
        state = state_of(-1)
        with warnings_logged() as warnings:
            return collective.rank, collective.restore(state), state, warnings

    def main(_):
        with TorchCollective(backend="gloo", **arguments).setup() as collective:
            return restartable(train)(collective)

    return sorted(one for one in results_of(main, size) if one != KILLED)


def test_without_a_rank_and_its_partner_it_says_why_and_changes_nothing():
    results = lose([1, 2], lambda rank: {"own": rank})
    assert [result[1:3] for result in results] == [(False, {"own": -1})] * 2
    assert "the state of rank 1 was lost, and so was the copy" in results[0][3][0]


@pytest.mark.slow
def test_ranks_that_are_not_partners_may_be_lost_together():
    results = lose([0, 2], lambda rank: {"own": rank}, size=6, spares=2)
    assert [result[:3] for result in results] == [(rank, True, {"own": rank}) for rank in range(4)]


@pytest.mark.slow
def test_replicated_state_outlives_all_ranks_but_one():
    results = lose([0, 1, 2], lambda rank: {"step": 7 if rank >= 0 else 0}, size=6, spares=2)
    assert [result[1:3] for result in results] == [(True, {"step": 7})] * 3
    assert "but for the random generators" in results[0][3][0]


@pytest.mark.slow
def test_a_whole_host_may_be_lost(cluster):
    def train(collective):
        state = {"shard": torch.full([9], collective.rank)}
        if collective.restore(state):
            snapshots = collective.collect(set(collective._runtime.commits.snapshots[0].indexes))
            return state["shard"].unique().item(), set().union(*snapshots)
        collective.commit(state)
        if collective.rank > 1:
            die()
        return collective.barrier()

    def main(_):
        with TorchCollective(backend="gloo", heartbeat_timeout=3).setup() as collective:
            return restartable(train, timeout=8)(collective)

    assert [ending.value for ending in cluster.endings(main, "aabb")[:2]] == [(0, {0, 1, 2, 3}), (1, {0, 1, 2, 3})]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 4))
@settings(derandomize=True, deadline=None)
def test_a_partner_is_on_another_host_and_in_another_row_if_that_can_be(counts, width):
    hosts = [host for host, count in enumerate(counts) for _ in range(count)]
    rows = [rank // width for rank in range(len(hosts))]
    partners = choose_partners(hosts, rows)
    can_be_both = any(hosts[rank] != hosts[rank - 1] for rank in range(width, len(hosts), width))
    for rank, partner in enumerate(partners):
        assert partner != rank or len(hosts) == 1
        assert hosts[partner] != hosts[rank] or len(counts) == 1
        assert rows[partner] != rows[rank] or not (can_be_both or (len(counts) == 1 and rows[-1] > 0))


def test_bad_state_raises_on_all_ranks_and_the_last_commit_stays():
    def work(collective):
        rank = collective.rank
        collective.commit({"step": 1})
        bad = [{"step": 2, "lock": threading.Lock() if rank == 1 else None}, {"step": 2, f"loss {min(rank, 1)}": 0}]
        errors = [error_of(lambda state=state: collective.commit(state))[0] for state in bad]
        misfits = [{"step": 0, "epoch": 0}, {"step": nn.Linear(1, 1)}]
        errors += [error_of(lambda state=state: collective.restore(state))[0] for state in misfits]
        assert misfits[0] == {"step": 0, "epoch": 0}
        errors.append(error_of(lambda: collective.commit([1]))[0])
        collective.restore(state := {"step": 0})
        return state, [(type(error), str(error)) for error in errors]

    results = on_ranks(work, 3)
    assert results == [results[0]] * 3
    state, errors = results[0]
    assert state == {"step": 1}
    assert [kind for kind, _ in errors] == [TypeError, ValueError, ValueError, ValueError, TypeError]
    assert errors[0][1].startswith("On rank 1, `state['lock']` cannot be copied: TypeError: cannot pickle")
    assert "`state['loss 0']` on rank 0\n  `state['loss 1']` on ranks 1, 2" in errors[1][1]
    assert "does not fit `state['epoch']`: it has no such key" in errors[2][1]
    assert "`state` must be a dict" in errors[4][1]


def test_a_model_of_another_shape_is_refused_before_anything_changes():
    def work(collective):
        collective.commit({"step": 3, "model": new_net()})
        state = {"step": 0, "model": new_net(width=16 + collective.rank)}
        return str(error_of(lambda: collective.restore(state))[0]), state["step"]

    message = "On rank 1, the commit does not fit `state['model']`: '0.weight' was saved with the shape [16, 8]."
    assert [(text[: len(message)], step) for text, step in on_ranks(work, 2)] == [(message, 0)] * 2


@pytest.mark.sample("barrier")
@pytest.mark.parametrize("other", ["barrier", "torch"])
def test_a_commit_on_some_ranks_is_named_and_the_last_one_stays(other):
    def work(_):
        with TorchCollective(backend="gloo").setup() as collective:
            collective.commit({"step": 1})
            call = collective.barrier if other == "barrier" else dist.barrier
            error, _ = error_of(lambda: collective.commit({"step": 2}) if collective.rank == 0 else call())
            collective.recover()
            return error, collective.restore(state := {"step": 0}), state

    for error, *restored in in_processes(work, 3):
        assert isinstance(error, MismatchError)
        assert "commit" in str(error)
        assert restored == [True, {"step": 1}]


def test_each_loader_that_cannot_be_kept_is_named_once():
    def work(_):
        (fabric := new_fabric()).launch()
        unsharded = fabric.setup_dataloaders(DataLoader(samples()), use_distributed_sampler=False)
        state = {
            "unsharded": unsharded,
            "plain": DataLoader(samples()),
            "good": fabric.setup_dataloaders(DataLoader(samples())),
        }
        with warnings_logged() as warnings:
            for _ in range(2):
                fabric.collective.commit(state)
                assert fabric.collective.restore(state)
        return warnings

    first, second = in_processes(work, 2)
    assert ([text.partition(" cannot be kept")[0] for text in first], second) == (
        ["The position in `state['plain']`", "The position in the loader of TensorDataset"],
        [],
    )


def test_a_restore_inside_the_loop_takes_the_loader_back():
    def work(_):
        (fabric := new_fabric()).launch()
        loader = fabric.setup_dataloaders(DataLoader(range(10)))
        seen = []
        for batch in loader:
            seen.append(batch.item() // 2)
            if seen == [0, 1]:
                fabric.collective.commit({"loader": loader})
            if seen == [0, 1, 2, 3]:
                fabric.collective.restore({"loader": loader})
        return seen

    assert in_processes(work, 2) == [[0, 1, 2, 3, 2, 3, 4]] * 2


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RUN_ID", "SLURM_KILL_BAD_EXIT"])
def test_a_launcher_that_ends_all_workers_is_named_once(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")

    def work(collective):
        with warnings_logged() as warnings:
            collective.commit({})
            collective.commit({})
        return warnings

    (warning,), others = on_ranks(work, 2)
    assert ("torchrun" if "TORCH" in variable else "srun") in warning.partition("ends all workers when one dies")[0]
    assert others == []
