"""The classic mistakes in plain Lightning programs, and what the error says."""

import os
import re
import signal
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import endings_of_processes, in_processes, needs, soon
from lightning.pytorch.callbacks import TQDMProgressBar
from models import QUIET, new_fabric
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric

from fabric_pg import MismatchError, PeerFailedError, TorchCollective
from fabric_pg._c10d.invocation import shows_reductions
from fabric_pg._process.stacks import is_users

HERE = r"test_mistakes\.py:\d+"


class Rows(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.ones(self.count, 2))


class Plain(L.LightningModule):
    def __init__(self, in_step=lambda module, index: None, **hooks):
        super().__init__()
        self.layer, self.seen, self.other, self.in_step = torch.nn.Linear(2, 1), SumMetric(), SumMetric(), in_step
        for name, hook in hooks.items():
            setattr(self, name, lambda *_, hook=hook: hook(self))

    def training_step(self, batch, index):
        self.seen.update(1)
        self.other.update(100)
        self.in_step(self, index)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, size=2, rows=3, has_plugin=True, **arguments):
    plugins = [TorchCollective()] if has_plugin else []
    trainer = L.Trainer(accelerator="cpu", devices=size, plugins=plugins, **{**QUIET, "max_epochs": 2, **arguments})
    trainer.fit(module, DataLoader(Rows(rows)))
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def mismatch(work, size=2):
    errors = [ending.error for ending in endings_of_processes(work, size)]
    assert {(type(error), str(error)) for error in errors} == {(MismatchError, str(errors[0]))}, errors
    assert not re.search(r"(fabric|module|distributed_c10d|guards|call|ddp)\.py:", str(errors[0]))
    return errors[0]


def assert_matches(error, *patterns):
    assert [pattern for pattern in patterns if not re.search(pattern, str(error))] == [], str(error)


def test_a_checkpoint_on_rank_0_alone(tmp_path):
    def save(module):
        if module.global_rank == 0 and module.global_step == 5:
            module.trainer.save_checkpoint(tmp_path / "own.ckpt")

    error = mismatch(lambda _: fit(Plain(on_train_batch_end=save), size=3), 3)
    assert error.ranks == (0,)
    assert_matches(
        error,
        rf"rank 0 +trainer.save_checkpoint +on_train_batch_end, epoch 1, batch 1 +{HERE}",
        r"ranks 1, 2 .*epoch 1, batch 2",
        "Every rank must call save_checkpoint",
        r"last collectives before that:\n(.*\n)* .*DDP's gradient all-reduce +training_step, epoch 1, batch 1",
        r"  call \d+ of the default group\n",
    )


def test_fabric_save_on_rank_0_alone_is_found_although_it_pairs_with_a_barrier(tmp_path):
    def train(fabric):
        model = fabric.setup(torch.nn.Linear(1, 1))
        if fabric.is_global_zero:
            fabric.save(tmp_path / "own.ckpt", {})
        fabric.barrier()
        fabric.backward(model(torch.ones(1)).sum())

    error = mismatch(lambda _: new_fabric().launch(train))
    assert_matches(
        error,
        r"^ranks disagree on collective \d+ of the default group",
        rf"rank 0 +fabric.barrier +{HERE}",
        rf"rank 1 +DDP's gradient all-reduce +{HERE}",
        "Every rank must call fabric.save",
    )


def log(module, key, value=1.0, **arguments):
    module.log(key, value, sync_dist=True, batch_size=1, **arguments)


def in_turn(module, items):
    return items[:: 1 - 2 * module.global_rank]


@pytest.mark.sample("order", "compute", "metrics")
@pytest.mark.parametrize(
    ("in_step", "patterns"),
    [
        pytest.param(
            lambda module, _: [log(module, key) for key in in_turn(module, ["accuracy", "loss"])],
            [rf"rank 0 +self.log +training_step, epoch 0, batch 0 +{HERE} .*'accuracy'", "'loss'", "same keys"],
            id="order",
        ),
        pytest.param(
            lambda module, _: [log(module, key, on_step=False, on_epoch=True) for key in in_turn(module, ["a", "b"])],
            ["rank 0 +self.log +epoch 0, after batch 2 .*'a'", "'b'", "same keys"],
            id="order at the end of an epoch",
        ),
        pytest.param(lambda module, _: module.global_rank or log(module, "a"), ["rank_zero_only=True"], id="log"),
        pytest.param(
            lambda module, _: module.global_rank or module.trainer.log_dir, ["`trainer.log_dir`"], id="log_dir"
        ),
        pytest.param(
            lambda module, _: module.global_rank or module.seen.compute(),
            [rf"rank 0 +metric.compute .*{HERE} .*SumMetric 'seen'", "sync_on_compute=False"],
            id="compute",
        ),
        pytest.param(
            lambda module, _: [metric.compute() for metric in in_turn(module, [module.seen, module.other])],
            ["SumMetric 'seen'", "SumMetric 'other'", "same metrics"],
            id="metrics",
        ),
    ],
)
def test_a_mistake_in_a_step(in_step, patterns):
    assert_matches(mismatch(lambda _: fit(Plain(in_step))), *patterns)


@pytest.mark.slow
def test_the_progress_bars_early_sync_and_its_cure():
    def work(reads_first):
        def end_epoch(module):
            assert not reads_first or "a" in module.trainer.callback_metrics
            module.seen.compute()

        module = Plain(lambda module, _: log(module, "a", on_step=False, on_epoch=True), on_train_epoch_end=end_epoch)
        return fit(module, enable_progress_bar=True, callbacks=[TQDMProgressBar()])

    assert_matches(mismatch(lambda _: work(False)), "rank 0 +the progress bar's sync", "callback_metrics")
    assert in_processes(lambda _: work(True), 2) == [{"a": 1}] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "kind"), [("on_train_epoch_end", MismatchError), ("on_fit_end", PeerFailedError)])
def test_a_checkpoint_on_rank_0_after_the_batches(hook, kind, tmp_path):
    def save(module):
        module.global_rank or module.trainer.save_checkpoint(tmp_path / "own.ckpt")

    error = endings_of_processes(lambda _: fit(Plain(**{hook: save})), 2)[0].error
    assert type(error) is kind
    assert_matches(error, hook, "Every rank must call save_checkpoint")


@pytest.mark.slow
def test_a_logged_metric_on_rank_0_alone_is_no_case_for_rank_zero_only():
    def in_step(module, _):
        module.global_rank or module.log("seen", module.seen, on_step=False, on_epoch=True, rank_zero_only=True)

    assert_matches(mismatch(lambda _: fit(Plain(in_step))), "sync_on_compute=False")


def test_uneven_data():
    def work(rank):
        fit(Plain(on_train_epoch_end=lambda module: log(module, "a")), rows=3 + rank)

    assert_matches(mismatch(work), "epoch 0, after batch 2", "epoch 0, batch 3", "different numbers of batches")


def test_a_skipped_batch():
    def train(fabric):
        model = fabric.setup(torch.nn.Linear(1, 1))
        for step in range(4):
            if (fabric.global_rank, step) != (1, 3):
                fabric.backward(model(torch.ones(1)).sum())
        fabric.all_reduce(1.0)

    error = mismatch(lambda _: new_fabric(3).launch(train), 3)
    assert error.ranks == (1,)
    assert_matches(error, "skipped a batch")


def test_an_epochs_mean_of_uneven_counts_is_right():
    def in_step(module, index):
        if index <= module.global_rank:
            log(module, "one", on_step=False, on_epoch=True)

    def work(has_plugin):
        return fit(Plain(in_step), has_plugin=has_plugin)["one"]

    assert (in_processes(lambda _: work(True), 2), in_processes(lambda _: work(False), 2)) == ([1, 1], [1.5, 1.5])


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


DIFFERENCES = {
    "dtype": lambda odd: dist.all_reduce(ones(2, dtype=torch.int32 if odd else torch.float32)),
    "shape": lambda odd: dist.all_reduce(ones(3, 2) if odd else ones(2, 3)),
    "reduction": lambda odd: dist.all_reduce(ones(2), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
    "root": lambda odd: dist.broadcast(ones(2), int(odd)),
    "operation": lambda odd: dist.broadcast(ones(2), 0) if odd else dist.all_reduce(ones(2)),
    "length": lambda odd: dist.all_gather([ones(2 + odd) for _ in range(3)], ones(2 + odd)),
    "sparse": lambda odd: dist.all_reduce(ones(2).to_sparse() if odd else ones(2)),
    "pieces": lambda odd: dist.all_to_all_single(ones(3 + 3 * odd), ones(3 + 3 * odd)),
    "async": lambda odd: dist.all_reduce(ones(2 + odd), async_op=True).wait(),
}


@pytest.mark.sample("shm-reduction", "shm-async", "tcp-length")
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_plain_call_that_differs(difference, either_transport):
    if difference == "reduction" and not shows_reductions():
        pytest.skip("torch 2.7 does not show a kernel the reduction")

    def train(fabric):
        for step in range(3):
            DIFFERENCES[difference](step == 2 and fabric.global_rank == 1)

    error = mismatch(lambda _: new_fabric(3).launch(train), 3)
    assert (error.ranks, error.group) == ((1,), "world")
    assert_matches(error, HERE, "same calls" if difference == "operation" else "same dtype|Each piece")


def test_no_data_moves_in_a_call_that_differs():
    def train(fabric):
        tensor = ones(2 + fabric.global_rank)
        with pytest.raises(MismatchError):
            dist.all_reduce(tensor)
        return tensor.unique().tolist()

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [[1], [1]]


def test_a_message_that_differs_from_its_receive():
    def train(fabric):
        dist.recv(ones(2), 0) if fabric.global_rank else dist.send(ones(3), 1)

    assert_matches(
        mismatch(lambda _: new_fabric().launch(train)), rf"send\(float32\[3\].*{HERE}", r"recv\(float32\[2\]"
    )


def test_ranks_may_make_one_call_from_different_places(tmp_path):
    def train(fabric):
        fabric.save(tmp_path / "own.ckpt", {}) if fabric.is_global_zero else dist.barrier()
        return fabric.all_reduce(1.0, reduce_op="sum").item()

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [2, 2]


@pytest.mark.sample("shm")
@needs("torch>=2.8", "telling a blocking call from an asynchronous one")
def test_a_signal_handler_may_make_a_call_while_its_thread_waits_in_another(either_transport):
    def train(fabric):
        totals = []

        def call(*_):
            totals.append(fabric.all_reduce(1.0, reduce_op="sum").item())

        signal.signal(signal.SIGUSR1, call)
        call(), call()
        if fabric.global_rank:
            time.sleep(0.6), fabric.barrier(), call()
        else:
            soon(lambda: os.kill(os.getpid(), signal.SIGUSR1)), fabric.barrier()
        return totals

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [[2] * 3] * 2


@pytest.mark.parametrize(
    ("module", "file", "expected"),
    [
        ("__main__", "<stdin>", True),
        ("my_package.model", os.path.join(os.path.dirname(torch.__path__[0]), "my_package/model.py"), True),
        ("profile", "/home/someone/profile.py", True),
        ("lightning.fabric.fabric", "/home/someone/lightning/fabric/fabric.py", False),
        ("os", os.__file__, False),
    ],
)
def test_the_users_code_is_known_wherever_it_is_installed(module, file, expected):
    frame = eval(compile("__import__('sys')._getframe()", file, "eval"), {"__name__": module})
    assert is_users(frame) is expected
