"""Every patch fails loudly without its target, and none outlasts its need."""

import gc
import multiprocessing
import re
import sys

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import ROOT, endings_of_processes, error_of, has, in_processes, isolated
from lightning.fabric.strategies.launchers import subprocess_script
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from models import Model, new_fabric, new_trainer
from running import python
from torch.distributed import distributed_c10d
from torchmetrics import Metric, MetricCollection, SumMetric
from torchmetrics.wrappers import MinMaxMetric

from fabric_pg import PeerFailedError, TorchCollective
from fabric_pg._patches.table import Patch


class Plain(Model):
    def teardown(self, stage):
        pass


def with_fabric(strike):
    def train(fabric):
        with fabric.rank_zero_first():
            model = torch.nn.Linear(1, 1)
        fabric.setup(model)
        fabric.collective.recover()

    strike(L.Fabric(accelerator="cpu", devices=2))
    new_fabric(mesh={"dp": -1}, data_parallel="dp").launch(train)


def with_trainer(strike):
    strike(L.Trainer(accelerator="cpu", devices=2, logger=False))
    saver = LambdaCallback(on_exception=lambda *_: None)
    plugin = TorchCollective(mesh={"dp": -1}, data_parallel="dp", max_restarts=1)
    new_trainer(plugin=plugin, callbacks=[saver]).fit(Plain())


def remove(target, name):
    for holder in (target, *getattr(target, "__mro__", type(target).__mro__)):
        if name in vars(holder):
            delattr(holder, name)


def assert_refused(patch, error):
    assert isinstance(error, RuntimeError), error
    assert re.search(rf"cannot attach to {patch.library} \d.* has no `\S*\.{patch.attribute}`", str(error)), error


OF_A_TRAINER = ("ON_EXCEPTION", "DECISION", "REDUCE", "SETUP_MODEL", "SETUP", "PRECISION_BACKWARD", "REMOVE_CHECKPOINT")
OF_A_TRAINER += ("TRAINING_STEP", "VALIDATION_STEP", "PROCESS_LOADER", "OPTIMIZER_STATE")
ON_INSTANCES = [patch for patch in Patch if patch.root in ("fabric", "trainer", "strategy")]
# Each Lightning has one of the first two, and the others are attributes of the instance alone.
ON_INSTANCES.remove(Patch.ADVANCE if has("lightning>=2.5.2") else Patch.SIGTERM_BROADCAST)
ON_INSTANCES.remove(Patch.DDP_ARGUMENTS)
ON_INSTANCES.remove(Patch.LOOP_ITERATION)
ON_INSTANCES.remove(Patch.LOADED_CHECKPOINT)
AFTER_A_RECOVERY = [Patch.GLOBAL_RANK, Patch.WORLD_SIZE, Patch.VALIDATE_SETTINGS]


@pytest.mark.parametrize("patch", sorted(set(ON_INSTANCES) - set(AFTER_A_RECOVERY), key=str), ids=str)
def test_a_missing_method_is_named(patch):
    def strike(owner):
        remove(patch.target(owner.strategy if patch.root == "strategy" else owner), patch.attribute)

    program = with_trainer if patch.root == "trainer" or patch.name in OF_A_TRAINER else with_fabric
    errors = [ending.error for ending in endings_of_processes(lambda _: program(strike), 2)]
    assert_refused(patch, next(error for error in errors if type(error) is not PeerFailedError))


@pytest.mark.parametrize("patch", AFTER_A_RECOVERY, ids=lambda patch: patch.name)
def test_a_recovery_that_cannot_renumber_raises(patch):
    all_have_launched = multiprocessing.get_context("fork").Barrier(2)

    def train(fabric):
        all_have_launched.wait(60)
        remove(fabric.strategy.cluster_environment, patch.attribute)
        return error_of(fabric.collective.recover)[0]

    for error in in_processes(lambda _: new_fabric().launch(train), 2):
        assert_refused(patch, error)


@pytest.mark.parametrize(
    ("patch", "holder", "program"),
    [
        (Patch.INFINITE_BARRIER, "lightning.fabric.fabric", with_fabric),
        (Patch.INFINITE_BARRIER, "lightning.pytorch.trainer.connectors.data_connector", with_trainer),
        (Patch.SYNC_MODULE_STATES, "lightning.pytorch.strategies.ddp", with_trainer),
        (Patch.LOG_STEP, _ResultCollection, with_trainer),
        (Patch.LOG_EPOCH, _ResultCollection, with_trainer),
        (Patch.METRIC_SYNC_DIST, Metric, with_fabric),
        (Patch.RENDEZVOUS, distributed_c10d.__name__, with_fabric),
    ],
)
def test_a_missing_name_in_a_module_or_class_is_named(patch, holder, program):
    def strike(_):
        delattr(sys.modules.get(holder, holder), patch.attribute)

    errors = [ending.error for ending in endings_of_processes(lambda _: program(strike), 2)]
    assert_refused(patch, next(error for error in errors if type(error) is not PeerFailedError))


def test_an_observer_that_cannot_be_supervised_is_named(tmp_path):
    (tmp_path / "job.py").write_text(
        "import lightning as L, fabric_pg\n"
        f"from {subprocess_script.__name__} import _ChildProcessObserver as Observer\n"
        "Observer.run = lambda self: __import__('time').sleep(60)\n"
        "del Observer._run\n"
        "fabric = L.Fabric(accelerator='cpu', devices=2, plugins=[fabric_pg.TorchCollective()])\n"
        "try:\n    fabric.launch()\nfinally:\n    fabric.strategy.launcher.procs[0].kill()\n"
    )
    code, output = python("job.py", cwd=tmp_path)
    assert (code, "has no `_ChildProcessObserver._run`" in output) == (1, True), output


@pytest.mark.parametrize("patch", [patch for patch in Patch if patch.root in ("metric", "collection")], ids=str)
@isolated
def test_a_missing_method_of_a_metric_is_named(patch):
    metrics = MetricCollection([MinMaxMetric(SumMetric())])
    remove(metrics if patch.root == "collection" else metrics["MinMaxMetric"], patch.attribute)
    assert_refused(patch, error_of(lambda: TorchCollective().bind_metric(metrics))[0])


def test_the_strategies_and_gloo_do_not_stay_patched_after_a_job():
    def snapshot():
        classes = (L.fabric.strategies.DDPStrategy, L.fabric.strategies.ParallelStrategy, dist.ProcessGroupGloo)
        found = {(kind, name): value for kind in classes for name, value in vars(kind).items()}
        return found | {"rendezvous": distributed_c10d.rendezvous, "barrier": L.fabric.fabric._InfiniteBarrier}

    def work(rank):
        before, frozen = snapshot(), gc.get_freeze_count()
        during = new_fabric(mesh={"dp": -1}, data_parallel="dp").launch(lambda fabric: snapshot())
        gc.collect()
        changed = [{key[1] for key in now if now[key] is not before.get(key)} for now in (during, snapshot())]
        return changed, gc.get_freeze_count() <= frozen

    assert in_processes(work, 2) == [([{"__init__", "distributed_sampler_kwargs"}, set()], True)] * 2


def test_no_two_rows_have_merged_and_each_is_used():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    assert len(Patch.__members__) == len(Patch)
    assert [patch for patch in Patch if not re.search(rf"Patch\.{patch.name}\b", source)] == []
