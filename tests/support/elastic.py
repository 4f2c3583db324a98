"""Training programs that commit, the faults that strike them, and a launcher that starts killed processes again."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback
from typing import NamedTuple

import lightning as L
import torch
from harness import DEADLINE, die, free_port
from models import QUIET
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

from fabric_pg import TorchCollective, restartable
from fabric_pg._process.clock import Deadline
from fabric_pg.testing import _ranks

FORK = multiprocessing.get_context("fork")
DISMISSED, KILLED, TOO_LATE = "dismissed", "killed", "too late"


class Injected(Exception):
    pass


class Faults:
    """Each is a step, the ranks that it strikes, and "kill" or "raise". It strikes once in the whole job."""

    def __init__(self, *faults):
        self.faults = [(step, rank, kind) for step, ranks, kind in faults for rank in ranks]
        self.struck = FORK.RawArray("b", len(self.faults))
        self.together = {step: FORK.Barrier(len(ranks)) for step, ranks, _ in faults}

    def __call__(self, step, rank):
        for number, fault in enumerate(self.faults):
            if fault[:2] == (step, rank) and not self.struck[number]:
                self.struck[number] = True
                self.together[step].wait(DEADLINE)
                if fault[2] == "kill":
                    die()
                raise Injected(f"in step {step}")

    def __deepcopy__(self, memo):
        return self


class Diary:
    """Lines that outlive the processes that write them."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def note(self, *values):
        with self.path.open("a") as file:
            file.write(f"{values!r}\n")

    def read(self):
        return list(map(eval, self.path.read_text().splitlines()))


def launch(fn, size, replaces=0, deadline=DEADLINE):
    """What `fn(rank)` gives in each process, in the order of their starts. So many killed ones are started again."""
    port, running, pipes, started, deadline = free_port(), {}, {}, [], Deadline(deadline)

    def main(rank, pipe):
        os.setpgid(0, 0)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0")
        torch.set_num_threads(1)
        try:
            ending = _ranks.Ending(fn(rank))
        except BaseException as error:
            is_dismissed = isinstance(error, SystemExit) and error.code == 0
            ending = (
                _ranks.Ending(DISMISSED) if is_dismissed else _ranks.Ending(error=error, trace=traceback.format_exc())
            )
        pipe.send_bytes(_ranks._dump(ending, rank))

    def start(rank):
        pipes[len(started)], rank_end = FORK.Pipe(duplex=False)
        running[len(started)] = rank
        started.append(FORK.Process(target=main, args=(rank, rank_end)))
        started[-1].start()
        rank_end.close()

    endings, patience = {}, None
    try:
        for rank in range(size):
            start(rank)
        while running and deadline.remaining:
            for number, rank in list(running.items()):
                code = started[number].exitcode
                if number not in endings and pipes[number].poll():
                    endings.update(_ranks._receive(number, pipes[number]))
                if code is not None:
                    del running[number]
                if code == -signal.SIGKILL:
                    endings[number] = _ranks.Ending(KILLED)
                    if (replaces := replaces - 1) >= 0:
                        start(rank)
                elif code:
                    endings[number] = _ranks.Ending(error=RuntimeError(f"process {number} exited with {code}"))
            # One that starts after the job has ended waits for a new job.
            if any(not isinstance(ending.value, str) for ending in endings.values()):
                patience = patience or Deadline(8)
                if not patience.remaining and min(running, default=0) >= size:
                    endings |= {number: _ranks.Ending(TOO_LATE) for number in running if number not in endings}
                    running.clear()
            time.sleep(0.01)
        late = _ranks.Ending(error=TimeoutError("still running"), is_late=True)
        return [late if number in running else endings[number] for number in range(len(started))]
    finally:
        for process in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def results_of(*arguments, **keywords):
    return _ranks.unwrap(launch(*arguments, **keywords))


def finishers(results):
    return [result for result in results if not isinstance(result, str)]


def samples(count=46):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sin().sum(1, keepdim=True), torch.arange(count))


def new_net(dropout=0.0, width=16, norm=False):
    torch.manual_seed(0)
    layers = [
        nn.Linear(8, width, bias=not norm),
        nn.BatchNorm1d(width) if norm else nn.Identity(),
        nn.Tanh(),
        nn.Dropout(dropout),
    ]
    return nn.Sequential(*layers, nn.Linear(width, 1))


def weights_of(module):
    parts = (one.full_tensor() if isinstance(one, DTensor) else one for one in module.parameters())
    return torch.cat([one.detach().flatten().cpu() for one in parts])


class Outcome(NamedTuple):
    weights: torch.Tensor
    rank: int
    size: int
    extra: object = None


def train(fabric, faults=lambda step, rank: None, steps=12, diary=None, loader=None, make=None, pause=None, **net):
    """As in the manual, with a scheduler that must not run past its end."""
    if make is None:
        model = new_net(**net)
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    else:
        model, optimizer = make(fabric, new_net(**net))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps, cycle_momentum=False)
    loader = fabric.setup_dataloaders(loader() if loader else DataLoader(samples(), batch_size=2, shuffle=True))
    torch.manual_seed(fabric.strategy.distributed_sampler_kwargs["rank"])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "step": 0}
    fabric.collective.restore(state)
    while state["step"] < steps:
        for inputs, targets, indices in loader:
            faults(state["step"], fabric.global_rank)
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
            if diary is not None:
                diary.note(state["step"], fabric.collective.status().generation, fabric.global_rank, indices.tolist())
            state["step"] += 1
            if pause is not None:
                pause(fabric.collective, state["step"], lambda: fabric.collective.commit(state))
            fabric.collective.commit(state)
            if state["step"] == steps:
                break
    whole = getattr(type(model._forward_module), "summon_full_params", lambda _: contextlib.nullcontext())
    with whole(model._forward_module):
        return Outcome(weights_of(model), fabric.global_rank, fabric.world_size)


def with_fabric(size, *, plugin=None, strategy=lambda: "ddp", replaces=0, max_restarts=3, **arguments):
    def main(rank):
        plugins = [TorchCollective(**(plugin or {}))]
        fabric = L.Fabric(accelerator="cpu", devices=size, strategy=strategy(), plugins=plugins)
        return fabric.launch(restartable(train, max_restarts), **arguments)

    return results_of(main, size, replaces)


def until_whole(size, from_step):
    """A `pause` that commits again and again until the job has `size` ranks."""

    def pause(collective, step, commit):
        while step >= from_step and collective.world_size < size:
            time.sleep(0.05)
            commit()

    return pause


class Regression(L.LightningModule):
    """It knows nothing of the plugin."""

    def __init__(self, faults=lambda step, rank: None, diary=None, **net):
        super().__init__()
        self.net, self.faults, self.diary = new_net(**net), faults, diary

    def training_step(self, batch):
        self.faults(self.global_step, self.global_rank)
        inputs, targets, indices = batch
        if self.diary is not None:
            self.diary.note(self.global_step, self.trainer.world_size, self.global_rank, indices.tolist())
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.faults(f"validation {self.current_epoch}", -1 if self.trainer.sanity_checking else self.global_rank)
        self.log("error", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(samples(), batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(samples(12), batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def with_trainer(size, model=Regression, *, plugin=None, replaces=0, options=dict, extra=None, run=results_of):
    """`plugin` has the collective's arguments, and None leaves it out. `options` makes the Trainer's."""

    def main(rank):
        L.seed_everything(7, verbose=False)
        plugins = [] if plugin is None else [TorchCollective(**{"max_restarts": 3, "commit_every": 1, **plugin})]
        settings = {**QUIET, "accelerator": "cpu", "devices": size, "strategy": "ddp", "max_epochs": 3, **options()}
        trainer, module = L.Trainer(plugins=plugins, **settings), model()
        trainer.fit(module)
        whole = getattr(type(trainer.strategy.model), "summon_full_params", lambda _: contextlib.nullcontext())
        with whole(trainer.strategy.model):
            return Outcome(weights_of(module), trainer.global_rank, trainer.world_size, extra and extra(trainer))

    return run(main, size, replaces)


def assert_same(results, expected, size, is_exact):
    outcomes = finishers(results)
    assert sorted((outcome.rank, outcome.size) for outcome in outcomes) == [(rank, size) for rank in range(size)]
    tolerance = 0 if is_exact else 2e-5
    for outcome in outcomes:
        torch.testing.assert_close(outcome.weights, expected.weights, rtol=0, atol=tolerance)
