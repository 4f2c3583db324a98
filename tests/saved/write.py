"""Writes the files that every later release must open: python tests/saved/write.py FOLDER

Run it once for each format, with the release that has brought it. format1/ is from commit a611a0a.
"""

import pickle
import sys
from pathlib import Path

import lightning as L
import torch
import torchmetrics

sys.path.insert(0, str(Path(__file__).parent.parent / "support"))

from harness import in_processes
from models import Model, Remembering, new_fabric, new_trainer

from fabric_pg import CollectiveTimeoutError, GlooCollective, TorchCollective


def with_known_weights(module):
    for parameter in module.parameters():
        torch.nn.init.constant_(parameter, 2.0)
    return module


def on_one_device(folder):
    fabric = new_fabric(1, mesh={"dp": -1})
    torch.save(fabric.setup(with_known_weights(torch.nn.Linear(2, 1))), folder / "wrapped_module.pt")
    fabric.setup(module := with_known_weights(Model()))
    torch.save(module, folder / "lightning_module.pt")
    metric = fabric.collective["dp"].bind_metric(torchmetrics.MinMaxMetric(torchmetrics.SumMetric()))
    metric.update(3.0)
    torch.save(metric, folder / "metric.pt")
    torch.save(fabric.collective["dp"], folder / "handle.pt")
    torch.save(GlooCollective(transport="tcp", mesh={"dp": -1}, timeout=40), folder / "collective.pt")
    torch.save(fabric.collective.status(), folder / "status.pt")
    error = CollectiveTimeoutError("rank 1 never arrived", ranks=[1], group="dp", op="sum")
    (folder / "error.pickle").write_bytes(pickle.dumps(error))


def with_a_trainer(folder):
    plugin = TorchCollective(groups={"team": [0]})
    trainer = new_trainer(1, plugin=plugin, default_root_dir=".")
    trainer.fit(Remembering(plugin, plugin["team"]))
    trainer.save_checkpoint(folder / "trainer.ckpt")
    torch.save(trainer, folder / "trainer.pt")


def after_a_recovery(rank, folder):
    (fabric := new_fabric(mesh={"dp": -1}, data_parallel="dp")).launch()
    fabric.collective.recover()
    model = L.fabric.wrappers._FabricModule(with_known_weights(torch.nn.Linear(2, 1)), fabric.strategy)
    if rank == 0:
        torch.save(model, folder / "recovered_module.pt")


def under_ddp(rank, folder):
    (fabric := new_fabric()).launch()
    model = fabric.setup(with_known_weights(torch.nn.Linear(2, 1)))
    if rank == 0:
        torch.save(model, folder / "ddp_module.pt")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    in_processes(lambda _: on_one_device(target), 1)
    in_processes(lambda _: with_a_trainer(target), 1)
    in_processes(lambda rank: after_a_recovery(rank, target), 2)
    in_processes(lambda rank: under_ddp(rank, target), 2)
