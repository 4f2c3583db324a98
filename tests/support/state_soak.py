"""Training under random faults, beside the same run without any: python tests/support/state_soak.py --faults 300

Each job is drawn from its seed, which `--only` runs again. Its ranks raise or are killed in steps, inside commits,
inside restores and while a generation opens. Spares or restarted processes replace some of them.
"""

import argparse
import functools
import itertools
import logging
import os
import random
import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple

import lightning as L
import torch
from elastic import FORK, Injected, Outcome, Regression, launch, train, weights_of
from gpus import placement
from harness import die
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import ModelParallelStrategy
from models import QUIET
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from fabric_pg import TorchCollective, restartable
from fabric_pg._runtime import recovery
from fabric_pg._state.commits import Commits
from fabric_pg._state.peers import Peers
from fabric_pg._state.restoring import Restoration
from fabric_pg._state.snapshot import Capture

EPOCHS = 8
# Where a fault strikes, just before or just after the call.
POINTS = {
    "commit": [
        (Commits, "commit"),
        (Capture, "copy"),
        (Capture, "finish"),
        (Peers, "swap_objects"),
        (Peers, "transfer"),
    ],
    "restore": [(Commits, "holdings"), (Restoration, "_plan"), (Restoration, "_fetch"), (Restoration, "load")],
    "opening": [(recovery, "reopen")],
}


class Fault(NamedTuple):
    kind: str
    place: str
    point: int
    is_after: bool
    victim: int
    # How many steps after the last fault. One in a restore or an opening is in the last one's own.
    delay: int


class Job(NamedTuple):
    seed: int
    owner: str
    sharding: str
    transport: str
    size: int
    spares: int
    replaces: bool
    faults: list

    @property
    def kills(self):
        return sum(fault.kind == "kill" for fault in self.faults)

    @property
    def is_exact(self):
        return self.kills <= self.spares

    @classmethod
    def draw(cls, seed, most_faults=5):
        chance = random.Random(seed)
        size, spares, faults = chance.randint(2, 4), chance.choice([0, 1, 2]), []
        kills, killed = 0, None
        while len(faults) < most_faults:
            (place,) = chance.choices(["step", "commit", "restore", "opening"], [3, 4, 3 * bool(faults), bool(faults)])
            kind, victim = chance.choice(["kill", "kill", "raise"]), chance.randrange(12)
            if place in ("step", "commit"):
                killed = None
            elif killed is not None and kind == "kill":
                # Before the next commit, only the loss of the same rank's spare is sure to leave a copy of all.
                kind, victim = ("kill", killed) if kills < spares else ("raise", victim)
            if kind == "kill" and kills >= size + spares - 1:
                kind = "raise"
            if kind == "raise" and place == "opening":
                continue
            if kind == "kill":
                kills, killed = kills + 1, victim
            faults.append(Fault(kind, place, chance.randrange(20), chance.random() < 0.5, victim, chance.randint(4, 7)))
        kinds = (["fabric", "trainer"], ["ddp", "ddp", "zero", "fsdp"], ["auto", "tcp"])
        return cls(seed, *map(chance.choice, kinds), size, spares, chance.random() < 0.5, faults)


class Saboteur:
    """Strikes with one fault after the other, in whichever process has the victim's rank then."""

    def __init__(self, faults):
        self.faults = faults
        self.struck, self.last_step, self.generation = FORK.RawValue("i"), FORK.RawValue("i"), FORK.RawValue("i", -1)
        self.step, self.runtime = 0, None

    def __deepcopy__(self, memo):
        return self

    def __call__(self, step, rank):
        if isinstance(step, int):
            self.step = step
            self.strike("step", None, None)

    def install(self, runtime):
        self.runtime = runtime
        for place, points in POINTS.items():
            for number, (owner, name) in enumerate(points):
                setattr(owner, name, self.wrap(getattr(owner, name), place, number))

    def wrap(self, original, place, number):
        def wrapped(*arguments, **keywords):
            self.strike(place, number, False)
            result = original(*arguments, **keywords)
            self.strike(place, number, True)
            return result

        return wrapped

    def strike(self, place, number, is_after):
        runtime = self.runtime
        if self.struck.value == len(self.faults) or runtime.failure or runtime.current.number <= self.generation.value:
            return
        fault = self.faults[self.struck.value]
        if (place, runtime.rank) != (fault.place, fault.victim % runtime.size):
            return
        # One rank alone sends nothing.
        is_anywhere = place == "step" or (place == "commit" and runtime.size == 1)
        if not is_anywhere and (number, is_after) != (fault.point % len(POINTS[place]), fault.is_after):
            return
        if place in ("step", "commit"):
            if self.step < self.last_step.value + fault.delay:
                return
            self.last_step.value = self.step
        self.generation.value = runtime.current.number
        self.struck.value += 1
        if fault.kind == "kill":
            die()
        raise Injected(f"in {place}")


def set_up(sharding, fabric, net):
    if sharding == "fsdp":
        model = fabric.setup_module(net)
        return model, fabric.setup_optimizers(torch.optim.Adam(model.parameters()))
    return fabric.setup(net := net.to(fabric.device), optimizer_for(sharding, net))


def optimizer_for(sharding, module):
    if sharding == "zero":
        return ZeroRedundancyOptimizer(module.parameters(), torch.optim.Adam, lr=0.003)
    return torch.optim.Adam(module.parameters(), lr=0.003)


class Module(Regression):
    def configure_optimizers(self):
        return optimizer_for(self.sharding, self)


class ShardedModule(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def program(job, saboteur, on_gpus, rank):
    spares = job.spares if saboteur.faults else 0
    # The simulator has no generator.
    net = {"dropout": 0.2 if job.is_exact and not on_gpus else 0}
    if job.transport == "tcp":
        os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP"
    kind, arguments = (L.Fabric, {}) if job.owner == "fabric" else (L.Trainer, {"max_restarts": 9, "commit_every": 1})
    plugin = TorchCollective(spares=spares, **arguments)
    saboteur.install(plugin._runtime)
    strategy = "ddp"
    if job.sharding == "fsdp" and kind is L.Fabric:
        strategy = FabricModelParallel(lambda net, mesh: fully_shard(net, mesh=mesh["data_parallel"]), job.size, 1)
    elif job.sharding == "fsdp":
        strategy = ModelParallelStrategy(job.size, 1)
    where = {"accelerator": "cpu", "devices": job.size + spares, "strategy": strategy}
    where = placement(kind, job.size + spares, strategy) if on_gpus else where
    if kind is L.Fabric:
        make = functools.partial(set_up, job.sharding)
        return L.Fabric(**where, plugins=[plugin]).launch(restartable(train, 9), saboteur, 6 * EPOCHS, make=make, **net)
    L.seed_everything(7, verbose=False)
    module = (ShardedModule if job.sharding == "fsdp" else Module)(saboteur, **net)
    module.sharding = job.sharding
    (trainer := L.Trainer(**where, **QUIET, max_epochs=EPOCHS, plugins=[plugin])).fit(module)
    return Outcome(weights_of(module), trainer.global_rank, trainer.world_size)


def run(job, on_gpus=False):
    """What has gone wrong, and the faults that have struck."""
    (calm, *_) = launch(functools.partial(program, job, Saboteur([]), on_gpus), job.size)
    assert calm.error is None, calm.trace
    saboteur = Saboteur(job.faults)
    main = functools.partial(program, job, saboteur, on_gpus)
    endings = launch(main, job.size + job.spares, job.kills * job.replaces, deadline=180)
    # One that is started again just as the job ends finds no job.
    endings = [
        one for at, one in enumerate(endings) if at < job.size + job.spares or "_runtime/launch.py" not in one.trace
    ]
    problems = [f"process {at}: {ending.trace or ending.error}" for at, ending in enumerate(endings) if ending.error]
    outcomes = [ending.value for ending in endings if isinstance(ending.value, Outcome)]
    if not outcomes or sorted((one.rank, one.size) for one in outcomes) != [
        (rank, len(outcomes)) for rank in range(len(outcomes))
    ]:
        problems.append(f"these have finished: {[one[1:3] for one in outcomes]}")
    for outcome in outcomes:
        if not (gap := (outcome.weights - calm.value.weights).abs().max().item()) <= (0 if job.is_exact else 1e-4):
            problems.append(f"rank {outcome.rank} is off by {gap:g}")
    if saboteur.struck.value < len(job.faults):
        problems.append(f"only {saboteur.struck.value} faults have struck")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--only", type=int, metavar="SEED")
    parser.add_argument("--gpus", action="store_true")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING if arguments.only is None else logging.INFO)
    TorchCollective()
    done, jobs, bad, start = Counter(), Counter(), 0, time.monotonic()
    for seed in itertools.count(arguments.seed) if arguments.only is None else [arguments.only]:
        if done.total() >= arguments.faults:
            break
        if problems := run(job := Job.draw(seed), arguments.gpus):
            bad += 1
            print(job, *problems, sep="\n", flush=True)
        done.update(f"{fault.kind} in {fault.place}" for fault in job.faults)
        jobs["bit for bit" if job.is_exact else "to rounding"] += 1
    print(f"{dict(done)} in {time.monotonic() - start:.0f} s; {dict(jobs)}; {bad} jobs went wrong")
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main())
