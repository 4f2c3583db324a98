"""What users save holds no private name, and what an earlier release has saved still opens."""

import copy
import pickle
import pickletools
import threading

import lightning as L
import pytest
import torch
import torchmetrics
from harness import ROOT, in_processes, isolated, message_of, needs
from models import Model, Remembering, new_fabric, new_trainer

from fabric_pg import CollectiveTimeoutError, GlooCollective, TorchCollective, restartable

FORMAT_1 = ROOT / "tests/saved/format1"


def load(name, **options):
    return torch.load(FORMAT_1 / name, **{"weights_only": False, **options})


def our_modules_in(value):
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(value)) if isinstance(text, str)}
    return {text for text in texts if "fabric_pg" in message_of(text)}


@pytest.mark.parametrize("devices", [1, 2])
def test_a_wrapped_module_holds_nothing_of_the_plugin(devices):
    def work(rank):
        fabric = new_fabric(devices, mesh={"dp": -1})
        # Stock does not save the Fabric with the module.
        fabric.unpicklable = threading.Lock()
        fabric.launch()
        model = fabric.setup(torch.nn.Linear(2, 1))
        twin = pickle.loads(pickle.dumps(model))
        return our_modules_in(model), twin(torch.ones(2)) == model(torch.ones(2)) == copy.deepcopy(model)(torch.ones(2))

    assert in_processes(work, devices) == [(set(), True)] * devices


def test_all_else_holds_public_names_alone():
    def work(rank):
        plugin = TorchCollective(mesh={"dp": -1}, data_parallel="dp")
        (trainer := new_trainer(plugin=plugin)).fit(fitted := Remembering(plugin, plugin["dp"]))
        plugin.recover()
        (fabric := L.Fabric(accelerator="cpu", devices=2, plugins=[plugin])).launch()
        fabric.setup(module := Model())
        metric = plugin.bind_metric(torchmetrics.MinMaxMetric(torchmetrics.SumMetric()))
        trainer.strategy.model = fitted
        return our_modules_in(
            [trainer, fitted, fabric, module, metric, plugin.status(), plugin.report(), plugin.recover()]
        )

    assert in_processes(work, 2) == [{"fabric_pg"}] * 2


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"]
)
def test_a_duplicate_of_a_fabric_or_a_trainer_keeps_its_plugin(duplicate):
    def train(fabric):
        fabric.setup(module := Model())
        twin = duplicate(module)
        return twin.all_gather(torch.tensor(1.0), group="dp").tolist(), fabric.collective["dp"].sum(1)

    def work(rank):
        duplicate(duplicate(new_trainer())).fit(model := Model())
        return model.totals["setup"], duplicate(new_fabric(mesh={"dp": -1})).launch(train)

    assert in_processes(work, 2) == [(2, ([1, 1], 2))] * 2


class Logging(Model):
    def test_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)


def test_a_copy_of_a_trainer_that_has_logged_logs_again():
    def work(rank):
        (trainer := new_trainer()).test(Logging(), verbose=False)
        return copy.deepcopy(trainer).test(Logging(), verbose=False)

    assert in_processes(work, 2) == [[{"rank": 0.5}]] * 2


@pytest.mark.parametrize("name", ["wrapped_module.pt", "recovered_module.pt"])
@isolated
def test_format_1_wrapped_module(name):
    assert load(name)(torch.ones(2)).item() == 6


@needs("torch>=2.13", "this pickle of DDP")
def test_format_1_module_under_ddp():
    def work(rank):
        L.Fabric(accelerator="cpu", devices=2).launch()
        model = load("ddp_module.pt")
        model(torch.full([2], float(rank))).backward()
        return model.weight.grad.tolist(), our_modules_in(model)

    assert in_processes(work, 2) == [([[0.5, 0.5]], set())] * 2


@isolated
def test_format_1_lightning_module():
    module = load("lightning_module.pt")
    assert (module.layer(torch.ones(2)).item(), our_modules_in(module)) == (6, {"fabric_pg"})
    assert module.fabric.launch(lambda it: it.all_reduce(torch.ones(1), group="dp").item()) == 1


@needs("lightning>=2.6", "this pickle of a Trainer")
@isolated
def test_format_1_trainer():
    trainer = load("trainer.pt")
    assert (trainer.global_step, our_modules_in(trainer)) == (4, {"fabric_pg"})
    trainer.test(model := Model(), verbose=False)
    assert model.totals["test_step"] == 1


def test_format_1_checkpoint():
    def work(rank):
        model = Remembering.load_from_checkpoint(FORMAT_1 / "trainer.ckpt", weights_only=True)
        trainer = new_trainer(plugin=TorchCollective(groups={"team": [0, 1]}), max_epochs=2)
        trainer.fit(model, ckpt_path=FORMAT_1 / "trainer.ckpt")
        return trainer.global_step, model.hparams.group.sum(1), model.hparams.collective.sum(1)

    assert in_processes(work, 2) == [(6, 2, 2)] * 2


def test_format_1_metric_handle_and_collective():
    def train(fabric):
        handle, collective = (load(name, weights_only=True) for name in ("handle.pt", "collective.pt"))
        return load("metric.pt").compute()["raw"].item(), handle.sum(1), type(collective), collective["dp"].sum(1)

    assert in_processes(lambda _: new_fabric(mesh={"dp": -1}).launch(train), 2) == [(6, 2, GlooCollective, 2)] * 2


def test_format_1_error_and_status():
    error = pickle.loads((FORMAT_1 / "error.pickle").read_bytes())
    assert (type(error), str(error)) == (CollectiveTimeoutError, "rank 1 never arrived")
    assert (error.ranks, error.group, error.op) == ((1,), "dp", "sum")
    assert load("status.pt").groups["dp"].ranks == (0,)


def test_a_restartable_function_of_the_first_release_opens():
    saved = pickle.dumps(restartable(print, max_restarts=7), protocol=2)
    former = saved.replace(b"fabric_pg._api.restartable", b"fabric_pg._restartable")
    assert (former != saved, pickle.loads(former)._max_restarts) == (True, 7)
