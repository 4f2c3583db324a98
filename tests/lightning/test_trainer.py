import lightning as L
import pytest
import pytorch_lightning
import torch
from harness import endings_of_processes, in_processes, isolated, logged, needs
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from models import QUIET, Hooks, Model, Remembering, new_trainer

from fabric_pg import PeerFailedError, TorchCollective


class OtherModel(Hooks, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("kind", "module"), [(L.Trainer, Model), (pytorch_lightning.Trainer, OtherModel)], ids=["lightning", "pl"]
)
def test_groups_are_open_in_every_hook_and_across_runs(kind, module, devices):
    def work(rank):
        trainer, model = new_trainer(devices, kind=kind), module()
        trainer.fit(model)
        made = trainer.collective.groups.create("made", range(devices))
        trainer.test(model)
        new_trainer(devices, kind=kind, plugin=trainer.collective).fit(model)
        return model.totals, made.all_reduce(torch.ones(1)).item()

    totals = dict.fromkeys(["setup", "on_train_epoch_end", "test_step", "teardown"], devices)
    assert in_processes(work, devices) == [(totals, devices)] * devices


def test_model_parallel_strategy():
    class Configured(Model):
        def configure_model(self):
            self.count("configure_model")

    def work(rank):
        new_trainer(strategy=ModelParallelStrategy()).fit(model := Configured())
        return model.totals["configure_model"]

    assert in_processes(work, 2) == [2, 2]


@isolated
def test_the_plugin_takes_no_other_plugins_place():
    layer_sync, collective = TorchSyncBatchNorm(), TorchCollective()
    trainer = L.Trainer(accelerator="cpu", devices=2, plugins=[collective, layer_sync], **QUIET)
    assert (trainer.collective, trainer.strategy._layer_sync) == (collective, layer_sync)
    assert new_trainer().strategy._layer_sync is None
    assert not hasattr(L.Trainer(**QUIET), "collective")


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_frees_the_others_and_its_hooks_still_save(culprit, tmp_path):
    def work(rank):
        new_trainer(callbacks=[OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True).fit(Model(culprit))

    endings = endings_of_processes(work, 2)
    assert type(endings[culprit].error) is KeyError
    assert (type(endings[1 - culprit].error), endings[1 - culprit].error.ranks) == (PeerFailedError, (culprit,))
    assert (tmp_path / "on_exception.ckpt").exists()


@isolated
def test_one_device_runs_again_after_an_exception():
    causes = []
    trainer = new_trainer(1, plugin=TorchCollective(on_abort=causes.append))
    handle = trainer.collective["world"]
    with pytest.raises(KeyError):
        trainer.fit(Model(failing_rank=0))
    trainer.test(Model())
    assert (len(causes), handle.all_reduce(torch.ones(1)).item()) == (1, 1)


@isolated
def test_the_tuners_exception_is_no_failure(tmp_path):
    causes, model = [], Model()
    model.lr = 0.1
    trainer = new_trainer(1, plugin=TorchCollective(on_abort=causes.append), default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, num_training=3)
    assert (causes, "world" in trainer.collective) == ([], True)


def test_a_collective_that_is_open_for_another_world_is_refused(tmp_path):
    def work(rank):
        store = torch.distributed.FileStore(str(tmp_path / "store"))
        plugin = TorchCollective().setup(store=store, rank=1 - rank, world_size=2)
        with pytest.raises(RuntimeError, match=f"is open as rank {1 - rank} of 2, but this run is rank {rank} of 2"):
            new_trainer(plugin=plugin).fit(Model())

    assert in_processes(work, 2) == [None, None]


def test_a_checkpoint_with_our_objects_in_its_hyperparameters(tmp_path):
    path = tmp_path / "model.ckpt"

    def save(rank):
        plugin = TorchCollective(groups={"team": [0, 1]}, on_abort=lambda state: None)
        trainer = new_trainer(plugin=plugin, logger=L.pytorch.loggers.CSVLogger(tmp_path))
        trainer.fit(Remembering(plugin, plugin["team"]))
        trainer.save_checkpoint(path)

    def load(rank):
        model = Remembering.load_from_checkpoint(path, weights_only=True)
        new_trainer(3, plugin=TorchCollective(groups={"team": [0, 1, 2]})).test(model)
        return [model.hparams[name].all_reduce(torch.ones(1)).item() for name in ("collective", "group")]

    in_processes(save, 2)
    assert in_processes(load, 3) == [[3, 3]] * 3


@needs("lightning>=2.5.3", "`save_on_exception`")
def test_model_checkpoint_saves_on_an_exception_of_one_rank(tmp_path):
    class FailsLater(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.failing_rank = 1 if batch_idx else -1

    def work(rank):
        saver = ModelCheckpoint(tmp_path, save_on_exception=True, save_last=True)
        callbacks = [saver, OnExceptionCheckpoint(tmp_path)]
        new_trainer(callbacks=callbacks, enable_checkpointing=True).fit(FailsLater())

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError, KeyError]
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 1
    assert (tmp_path / "on_exception.ckpt").exists()


def test_saving_after_a_caught_failure_writes_and_then_raises(tmp_path):
    def work(rank):
        trainer = new_trainer()
        with pytest.raises((KeyError, PeerFailedError)):
            trainer.fit(Model(failing_rank=1))
        trainer.save_checkpoint(tmp_path / "rescue.ckpt")

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError] * 2
    assert "state_dict" in torch.load(tmp_path / "rescue.ckpt")


@isolated
def test_an_unhashable_trainer_keeps_the_users_exception():
    class Unhashable(L.Trainer):
        __hash__ = None

    with pytest.raises(KeyError, match="no such batch"):
        new_trainer(1, kind=Unhashable).fit(Model(failing_rank=0))


def test_predict_logs_nothing(caplog):
    class Predicting(Model):
        def predict_step(self, batch):
            return self.layer(batch)

        def teardown(self, stage):
            self.trainer.strategy.barrier()

    def work(rank):
        new_trainer().predict(Predicting(), torch.utils.data.DataLoader(torch.ones(4, 2)))
        return logged(caplog)

    assert in_processes(work, 2) == [[], []]
