"""`max_restarts`: an unchanged LightningModule under faults, beside the same program without the plugin."""

import csv
import functools
import gc
import threading
import time

import lightning as L
import pytest
import torch
from elastic import (
    DISMISSED,
    KILLED,
    Faults,
    Injected,
    Regression,
    assert_same,
    finishers,
    launch,
    results_of,
    samples,
    with_trainer,
)
from harness import in_processes, needs_fsdp
from insight import warnings_logged
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    RichProgressBar,
    StochasticWeightAveraging,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from models import new_trainer
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanSquaredError

from fabric_pg import MismatchError, PeerFailedError, TorchCollective, restartable


class Counting(L.Callback):
    """`calls` is not part of its state."""

    def __init__(self):
        self.batches, self.calls = 0, []

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


for hook in ("setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_fit_end"):
    setattr(Counting, hook, lambda self, *_, hook=hook, **__: self.calls.append(hook))
Counting.on_exception = lambda self, *_: self.calls.append("on_exception")


def summary(trainer):
    counting = next(one for one in trainer.callbacks if isinstance(one, Counting))
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    progress = (trainer.global_step, trainer.current_epoch, trainer.estimated_stepping_batches, counting.batches)
    return {"progress": progress, "metrics": metrics, "calls": counting.calls, "status": trainer.state.status}


def counted(**options):
    return lambda: {"callbacks": [Counting()], **options}


class Measuring(Regression):
    def __init__(self, *arguments, **net):
        super().__init__(*arguments, **net)
        self.metric = MeanSquaredError()

    def training_step(self, batch):
        self.metric(batch[0][:, :1], batch[1])
        self.log("metric", self.metric, on_step=False, on_epoch=True)
        return super().training_step(batch)


@pytest.mark.sample("spare")
@pytest.mark.parametrize(
    ("spares", "faults"),
    [
        (1, [(20, [0], "kill")]),
        (0, [(0, [1], "raise"), (8, [2], "raise"), ("validation 1", [0], "raise")]),
        (2, [(7, [1], "kill"), ("validation 2", [2], "kill")]),
    ],
    ids=["spare", "exceptions", "two spares"],
)
def test_a_fit_ends_as_if_nothing_had_happened(spares, faults):
    model = functools.partial(Measuring, dropout=0.3, norm=True)
    stock = with_trainer(3, model, options=counted(), extra=summary)[0]
    expected = with_trainer(3, model, plugin={}, options=counted(), extra=summary)[0]
    torch.testing.assert_close(expected.weights, stock.weights, rtol=0, atol=1e-2)
    assert [expected.extra[name] for name in ("progress", "calls")] == [stock.extra["progress"], stock.extra["calls"]]
    struck = functools.partial(model, Faults(*faults))
    results = with_trainer(3 + spares, struck, plugin={"spares": spares}, options=counted(), extra=summary)
    assert_same(results, expected, 3, is_exact=True)
    for outcome in finishers(results):
        assert outcome.extra | {"calls": None} == expected.extra | {"calls": None}
        assert "on_exception" not in outcome.extra["calls"]
        assert spares or outcome.extra["calls"] == expected.extra["calls"]


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "accumulation"), [(1, 1), (0, 4)])
def test_with_fewer_ranks_it_is_the_same_run_to_rounding(victim, accumulation):
    options = counted(accumulate_grad_batches=accumulation, max_epochs=4)
    expected = with_trainer(4, options=options, extra=summary)[0]
    model = functools.partial(Regression, Faults((3, [victim], "kill")))
    results = with_trainer(4, model, plugin={}, options=options, extra=summary)
    assert_same(results, expected, 3, is_exact=False)
    assert finishers(results)[0].extra["progress"] == expected.extra["progress"]


@pytest.mark.slow
@pytest.mark.parametrize(("spares", "bar"), [(0, TQDMProgressBar), (1, RichProgressBar), (1, TQDMProgressBar)])
def test_a_new_rank_0_goes_on_with_the_same_log_and_checkpoints(spares, bar, tmp_path, capfd):
    def options():
        callbacks = [ModelCheckpoint(monitor="error", save_top_k=-1), EarlyStopping("error", patience=9), bar()]
        shown = {"enable_checkpointing": True, "enable_progress_bar": True, "log_every_n_steps": 1}
        return {"logger": CSVLogger(tmp_path), "callbacks": callbacks, **shown}

    model = functools.partial(Regression, Faults((12, [0], "kill")))
    with_trainer(3 + spares, model, plugin={"spares": spares}, options=options)
    (version,) = (tmp_path / "lightning_logs").iterdir()
    names = sorted(path.name for path in (version / "checkpoints").iterdir())
    assert names == ["epoch=0-step=8.ckpt", "epoch=1-step=16.ckpt", "epoch=2-step=24.ckpt"]
    rows = list(csv.DictReader((version / "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["loss"]] == ["7", "15", "23"]
    assert "Epoch 2" in "".join(capfd.readouterr())


class Sharded(Regression):
    def configure_model(self):
        if getattr(self, "is_sharded", False):
            return
        self.is_sharded, mesh = True, self.device_mesh
        if mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "4": RowwiseParallel()})
        fully_shard(self.net, mesh=mesh["data_parallel"])


@needs_fsdp
@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width", "left"), [(2, 2, 2), (4, 1, 3)])
def test_a_model_parallel_fit_is_sharded_again_over_a_new_mesh(rows, width, left):
    def options():
        return {"strategy": ModelParallelStrategy(rows, width), "max_epochs": 2}

    expected = with_trainer(4, Sharded, plugin={}, options=options)[0]
    faults = [(3, [3], "raise"), (8, [1], "kill")]
    results = with_trainer(5, functools.partial(Sharded, Faults(*faults)), plugin={"spares": 1}, options=options)
    assert_same(results, expected, 4, is_exact=True)
    results = with_trainer(4, functools.partial(Sharded, Faults(*faults)), plugin={}, options=options)
    assert_same(results, expected, left, is_exact=False)
    assert results[:2] == [DISMISSED, KILLED] or left == 3


class WithZero(Regression):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)


@pytest.mark.slow
def test_without_a_whole_commit_it_goes_on_from_its_newest_checkpoint(tmp_path):
    def options():
        return {
            "enable_checkpointing": True,
            "callbacks": [ModelCheckpoint(tmp_path, every_n_train_steps=4)],
        }

    expected = with_trainer(4, WithZero)[0]
    results = with_trainer(4, functools.partial(WithZero, Faults((10, [1, 2], "kill"))), plugin={}, options=options)
    assert_same(results, expected, 2, is_exact=False)


@pytest.mark.slow
def test_without_a_checkpoint_either_it_raises_the_first_error():
    model = functools.partial(WithZero, Faults((10, [1, 2], "kill")))
    endings = with_trainer(4, model, plugin={}, run=launch)
    assert [type(endings[rank].error) for rank in (0, 3)] == [PeerFailedError] * 2


@pytest.mark.slow
def test_it_gives_up_with_the_first_error_and_the_spare_says_why():
    faults = Faults((2, [0], "raise"), (4, [1], "raise"), (6, [1], "raise"))
    model = functools.partial(Regression, faults)
    first, second, spare = with_trainer(3, model, plugin={"max_restarts": 2, "spares": 1}, run=launch)
    assert (type(first.error), str(first.error)) == (Injected, "in step 2")
    assert (type(second.error), second.error.ranks) == (PeerFailedError, (0,))
    assert type(spare.error) is PeerFailedError
    assert "stood by as a spare" in str(spare.error)


class Waiting(Regression):
    def on_train_batch_start(self, *_):
        if self.trainer.world_size < 3:
            time.sleep(0.5)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_fit_grows_back_when_the_killed_process_is_started_again(victim):
    options = counted(max_epochs=6)
    expected = with_trainer(3, options=options)[0]
    model = functools.partial(Waiting, Faults((2, [victim], "kill")))
    results = with_trainer(3, model, plugin={"max_restarts": 1}, options=options, replaces=1)
    assert_same(results, expected, 3, is_exact=False)


class Stream(IterableDataset):
    def __init__(self, rank):
        self.rank, self.at = rank, 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield samples()[self.rank * 10 + self.at]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Streaming(Regression):
    def train_dataloader(self):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Stream(self.global_rank), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class TwoLoaders(Regression):
    def train_dataloader(self):
        return [DataLoader(samples(count), batch_size=2, shuffle=True, num_workers=count // 20) for count in (24, 8)]

    def training_step(self, batch):
        return super().training_step([torch.cat(pair) for pair in zip(*batch, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Streaming, TwoLoaders])
def test_streams_and_combined_loaders_go_on_where_they_were(kind):
    expected = with_trainer(2, functools.partial(kind, dropout=0.3))[0]
    model = functools.partial(kind, Faults((4, [0], "raise"), (8, [1], "kill"), (10, [0], "raise")), dropout=0.3)
    assert_same(with_trainer(3, model, plugin={"spares": 1}), expected, 2, is_exact=True)


class CollectsInWorkers(Regression):
    def train_dataloader(self):
        # So that the old wrappers and their groups are still there when a worker is forked.
        gc.disable()
        return DataLoader(samples(24), batch_size=2, num_workers=1, worker_init_fn=lambda _: gc.collect())


def test_a_loaders_worker_survives_the_garbage_of_earlier_generations():
    expected = with_trainer(2, CollectsInWorkers)[0]
    model = functools.partial(CollectsInWorkers, Faults(*((step, [0], "raise") for step in (2, 4, 8))))
    assert_same(with_trainer(2, model, plugin={"max_restarts": 3}), expected, 2, is_exact=True)


class DividesItsBatch(Regression):
    def train_dataloader(self):
        return DataLoader(samples(48), batch_size=12 // self.trainer.world_size, shuffle=True)


@pytest.mark.slow
def test_a_program_that_divides_its_global_batch_itself_keeps_it():
    expected = with_trainer(3, DividesItsBatch)[0]
    results = with_trainer(3, functools.partial(DividesItsBatch, Faults((5, [1], "kill"))), plugin={})
    assert_same(results, expected, 2, is_exact=False)


class Unusual(Regression):
    """Saves a rounded part of itself, reads and trims its checkpoints, and holds its parameters in a list."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.listed, self.scale, self.strict_loading = list(self.parameters()), 1.0, False

    def configure_model(self):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.listed, lr=0.01)

    def training_step(self, batch):
        self.scale *= 0.9
        return super().training_step(batch) * self.scale

    def state_dict(self):
        return {name: value.half() for name, value in super().state_dict().items() if "bias" in name}

    def on_save_checkpoint(self, checkpoint):
        sizes = [value.numpy().size for value in checkpoint["state_dict"].values()]
        checkpoint["own"] = (self.scale, sizes, checkpoint["optimizer_states"][0]["param_groups"][0]["lr"])
        del checkpoint["loops"], checkpoint["callbacks"]

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["own"][0]


@pytest.mark.slow
def test_a_module_with_checkpoints_of_its_own_kind_is_restored_whole():
    expected = with_trainer(2, Unusual)[0]
    model = functools.partial(Unusual, Faults((3, [0], "raise"), (14, [1], "kill")))
    assert_same(with_trainer(3, model, plugin={"spares": 1}), expected, 2, is_exact=True)


@pytest.mark.slow
def test_a_state_that_cannot_be_copied_is_a_warning_and_the_fit_goes_on():
    class Locking(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["lock"] = threading.Lock()

    def work(_):
        with warnings_logged() as warnings:
            (trainer := new_trainer(plugin=TorchCollective(max_restarts=1, commit_every=1))).fit(Locking())
        return trainer.global_step, [text for text in warnings if "`state['checkpoint']` cannot be copied" in text]

    assert [(steps, len(warnings)) for steps, warnings in in_processes(work, 2)] == [(12, 1), (12, 0)]


@pytest.mark.slow
def test_a_later_fit_recovers_after_the_spares_have_left():
    faults = Faults((3, [2], "raise"))

    def work(_):
        trainer = new_trainer(4, plugin=TorchCollective(max_restarts=1, spares=1))
        trainer.fit(Regression())
        trainer = new_trainer(4, plugin=trainer.collective)
        trainer.fit(Regression(lambda step, rank: time.sleep((step, rank) == (3, 0)) or faults(step, rank)))
        return trainer.global_rank, trainer.world_size, trainer.global_step

    assert results_of(work, 4, deadline=50) == [(0, 3, 8), (1, 3, 8), (2, 3, 8), DISMISSED]


@pytest.mark.slow
@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_spare_joins_a_function_that_makes_a_new_trainer_each_time(max_restarts):
    faults = Faults(*[(2, [0], "raise")] * max_restarts, (4, [1], "kill"))

    def fit(collective):
        (trainer := new_trainer(3, plugin=collective)).fit(Regression(faults))
        return trainer.global_rank, trainer.world_size, trainer.global_step

    def work(_):
        return restartable(fit, max_restarts=3)(TorchCollective(spares=1, max_restarts=max_restarts))

    assert results_of(work, 3) == [(0, 2, 12), KILLED, (1, 2, 12)]


@pytest.mark.slow
def test_a_failure_that_is_never_retried_is_not_hidden_by_an_earlier_one():
    class Mismatched(Regression):
        def on_train_epoch_end(self):
            self.trainer.collective.all_reduce(torch.ones(1 + self.global_rank))

    endings = with_trainer(2, functools.partial(Mismatched, Faults((2, [1], "raise"))), plugin={}, run=launch)
    assert [type(ending.error) for ending in endings] == [MismatchError] * 2


class Everyday(Regression):
    """It has a buffer that no checkpoint has, persistent workers for validation, and a learning rate to find."""

    def __init__(self, *arguments):
        super().__init__(*arguments, dropout=0.3, norm=True)
        self.lr = 0.01
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def on_train_start(self):
        if self.trainer.progress_bar_callback is not None:
            self.faults(f"start {self.global_step}", self.global_rank)

    def training_step(self, batch):
        return super().training_step(batch) * self.scale.mul_(0.99).clone()

    def train_dataloader(self):
        return DataLoader(samples(48), batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(samples(12), batch_size=2, num_workers=1, persistent_workers=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


CALLBACKS = {
    "accumulation": lambda: GradientAccumulationScheduler({0: 1, 1: 2}),
    "averaging": lambda: StochasticWeightAveraging(0.02, swa_epoch_start=2, device=None),
    "finder": lambda: LearningRateFinder(num_training_steps=12),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLBACKS)
def test_lightnings_callbacks_go_on_as_in_one_run(name, tmp_path):
    def options():
        shown = {"enable_progress_bar": True, "default_root_dir": tmp_path}
        return {"callbacks": [CALLBACKS[name](), RichProgressBar()], "max_epochs": 4, **shown}

    expected = with_trainer(2, Everyday, options=options)[0]
    faults = Faults((14, [0], "kill"), ("start 14", [1], "raise"), (16, [1], "raise"))
    results = with_trainer(3, functools.partial(Everyday, faults), plugin={"spares": 1}, options=options)
    assert_same(results, expected, 2, is_exact=True)
    assert all(faults.struck)
