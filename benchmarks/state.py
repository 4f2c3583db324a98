"""What commits cost, and what a kill costs with them: python benchmarks/state.py {weights,commit,auto,kill,useful}

Every job is a Trainer with DDP and Adam on 4 ranks, each a process of its own.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective

RANKS = 4
FORK = multiprocessing.get_context("fork")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Model(L.LightningModule):
    """`depth` layers of `width`. Every rank notes the end of each step in the file `diary`."""

    def __init__(self, diary, width, depth, batch, dropout=0.0, kills=()):
        super().__init__()
        self.diary, self.width, self.batch, self.kills = diary, width, batch, kills
        layers = ((nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(depth))
        self.net = nn.Sequential(*itertools.chain(*layers))

    def training_step(self, batch):
        return (self.net(batch) - batch.sin()).square().mean()

    def on_before_backward(self, loss):
        if (self.global_step, self.local_rank) in self.kills:
            self.note("kill")
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, *_):
        self.note("step")

    def note(self, event):
        with open(self.diary, "a") as file:
            file.write(f"{event} {time.time()} {self.global_step} {self.global_rank}\n")

    def train_dataloader(self):
        samples = torch.randn(200 * RANKS, self.width, generator=torch.Generator().manual_seed(0))
        return DataLoader(samples.repeat(max(self.batch // 8, 1), 1), batch_size=self.batch, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


SMALL, LARGE = {"width": 256, "depth": 8, "batch": 512}, {"width": 1024, "depth": 24, "batch": 4}


def fit(folder, size, plugin, model, save=False, load=False, **limits):
    L.seed_everything(0, verbose=False)
    plugins = [] if plugin is None else [TorchCollective(**plugin)]
    trainer = L.Trainer(accelerator="cpu", devices=size, strategy="ddp", plugins=plugins, **QUIET, **limits)
    trainer.fit(module := Model(f"{folder}/diary", **model), ckpt_path=f"{folder}/last.ckpt" if load else None)
    if save:
        trainer.save_checkpoint(f"{folder}/last.ckpt")
    if trainer.is_global_zero and model["width"] < 1000:
        torch.save(nn.utils.parameters_to_vector(module.parameters()), f"{folder}/weights")


class Job:
    """Forks its processes, or with `is_fresh` starts new interpreters."""

    def __init__(self, size, function, *arguments, **keywords):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.size, self.call, self.processes = size, (function, arguments, keywords), {}

    def start(self, rank, is_fresh=False):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port, "WORLD_SIZE": self.size, "LOCAL_RANK": rank}
        variables = {name: str(value) for name, value in variables.items()} | {"OMP_NUM_THREADS": "1"}
        function, arguments, keywords = self.call

        def main():
            os.environ.update(variables)
            if not is_fresh:
                return function(*arguments, **keywords)
            call = f"{function.__name__}(*{arguments!r}, **{keywords!r})"
            code = f"import sys; sys.argv = {sys.argv!r}; from state import *; quieten(); {call}"
            return os.execve(
                sys.executable, [sys.executable, "-c", code], os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
            )

        self.processes[rank] = FORK.Process(target=main)
        self.processes[rank].start()

    def run(self, is_fresh=False, meanwhile=lambda job: None):
        try:
            for rank in range(self.size):
                self.start(rank, is_fresh)
            meanwhile(self)
            for process in self.processes.values():
                process.join(600)
        finally:
            for process in self.processes.values():
                process.kill()


def run_fit(size, plugin, model, folder=None, is_fresh=False, meanwhile=lambda job: None, **limits):
    """The diary, as (event, time, step, rank), and the final weights of a small model."""
    with tempfile.TemporaryDirectory() as own:
        folder = Path(folder or own)
        (folder / "diary").write_text("")
        Job(size, fit, str(folder), size, plugin, model, **limits).run(is_fresh, meanwhile)
        lines = map(str.split, (folder / "diary").read_text().splitlines())
        weights = torch.load(folder / "weights") if (folder / "weights").exists() else None
        return [(event, float(at), int(step), int(rank)) for event, at, step, rank in lines], weights


def step_times(diary):
    ends = [at for event, at, _, rank in diary if event == "step" and rank == 0]
    return [later - earlier for earlier, later in itertools.pairwise(ends)]


def weights(options):
    print("| Kill | Largest difference of a weight | Most steps done twice |\n|---|---|---|")
    chance = random.Random(0)
    for name, spares, dropout in (("With a spare, and dropout", 1, 0.1), ("On 3 ranks", 0, 0.0)):
        model, plugin = SMALL | {"batch": 32, "dropout": dropout}, {"max_restarts": 1, "commit_every": 1}
        _, expected = run_fit(RANKS, plugin, model, max_steps=150)
        gaps, repeats = [], []
        for _ in range(options.trials):

            def kill(job):
                """At a random moment of a step."""
                diary = Path(job.call[1][0], "diary")
                while diary.read_text().count("\n") < 40 * RANKS:
                    time.sleep(0.01)
                time.sleep(chance.uniform(0, 0.5))
                job.processes[chance.randrange(RANKS)].kill()

            diary, found = run_fit(RANKS + spares, plugin | {"spares": spares}, model, meanwhile=kill, max_steps=150)
            gaps.append((found - expected).abs().max().item())
            by_step = Counter(step for _, _, step, _ in diary)
            repeats.append(sum(count > RANKS for count in by_step.values()))
        print(f"| {name} | {max(gaps):.2g} | {max(repeats)} |", flush=True)


def time_commits(trials):
    fabric = L.Fabric(accelerator="cpu", devices=RANKS, plugins=[TorchCollective()])
    fabric.launch()
    net = Model(None, **LARGE).net
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    fabric.backward(model(torch.ones(1, LARGE["width"])).sum())
    optimizer.step()
    tensors = [*net.state_dict().values(), *(one for own in optimizer.state.values() for one in own.values())]
    copies, state = [one.clone() for one in tensors], {"model": model, "optimizer": optimizer, "step": 0}
    contenders = {
        "copy": lambda: torch._foreach_copy_(copies, tensors),
        "commit": lambda: fabric.collective.commit(state),
    }
    seconds, before = {name: [] for name in contenders}, psutil.Process().memory_info().rss
    for _ in range(trials + 2):
        for name, call in contenders.items():
            fabric.barrier()
            start = time.perf_counter()
            call()
            fabric.barrier()
            seconds[name].append(time.perf_counter() - start)
    size, (copy, commit) = (
        sum(one.nbytes for one in tensors),
        (statistics.median(times[2:]) for times in seconds.values()),
    )
    grown = (psutil.Process().memory_info().rss - before) / size
    fabric.print(f"{size / 1e6:.0f} MB take {copy * 1e3:.0f} ms to copy, and {commit / copy:.2f} times that to commit.")
    fabric.print(f"The process has grown by {grown:.2f} copies.")


def commit(options):
    Job(RANKS, time_commits, 4 * options.trials).run()


def time_auto(folder, model, seconds):
    from fabric_pg._lightning.restarting_fit import RestartingFit

    original, spans = RestartingFit._commit_if_due, []

    def timed(self):
        # Ranks that share cores come one after the other.
        self._plugin.barrier()
        start = time.perf_counter()
        original(self)
        spans.append((start, time.perf_counter() - start))

    RestartingFit._commit_if_due = timed
    fit(folder, RANKS, {"max_restarts": 1}, model, max_time={"seconds": seconds})
    if os.environ["LOCAL_RANK"] == "0":
        # The first commits allocate their memory.
        later = spans[len(spans) // 4 :]
        share = sum(took for _, took in later) / (later[-1][0] - later[0][0])
        print(f"| {model['depth'] * model['width'] ** 2 / 1e6:.1f}M | {share:.1%} |", flush=True)


def auto(options):
    print("| Parameters | Time in commits |\n|---|---|")
    for model in (SMALL, LARGE):
        with tempfile.TemporaryDirectory() as folder:
            Job(RANKS, time_auto, folder, model, options.seconds).run()


def kill(options):
    print("| 25M parameters | Median, s | Worst, s |\n|---|---|---|")

    def show(name, seconds):
        print(f"| {name} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |", flush=True)

    for name, spares in (("From a kill to the end of the next step, on 3 ranks", 0), ("The same with a spare", 1)):
        seconds, steps = [], []
        for trial in range(options.trials):
            plugin, model = (
                {"max_restarts": 1, "commit_every": 1, "spares": spares},
                LARGE | {"kills": [(5, 1 + trial % 3)]},
            )
            diary, _ = run_fit(RANKS + spares, plugin, model, max_steps=6)
            (killed,) = (at for event, at, _, _ in diary if event == "kill")
            seconds.append(max(at for _, at, _, _ in diary) - killed)
            steps += step_times(diary)[2:4]
        show(name, seconds)
    show("One undisturbed step with its commit", steps)
    with tempfile.TemporaryDirectory() as folder:
        run_fit(RANKS, None, LARGE, folder, save=True, max_steps=2)
        seconds = []
        for _ in range(options.trials):
            start = time.time()
            diary, _ = run_fit(RANKS, None, LARGE, folder, is_fresh=True, load=True, max_steps=3)
            seconds.append(max(at for _, at, _, _ in diary) - start)
    show("Without the plugin: new processes, a file, and one step", seconds)


def useful(options):
    """Against the rate of the same job with neither kills nor commits, which runs before and after."""
    chance, model = random.Random(0), LARGE if options.large else SMALL
    every = {"commit_every": options.commit_every} if options.commit_every else {}

    def calm_step():
        return statistics.mean(step_times(run_fit(RANKS, {}, model, max_time={"seconds": 20})[0])[3:])

    def kill_often(job, is_fresh):
        diary = Path(job.call[1][0], "diary")
        while not diary.read_text():
            time.sleep(0.1)
        for number in range(options.seconds // 20):
            time.sleep(10 if number == 0 else 20)
            # Not the process that stands by, which is the last to have been started.
            job.processes[rank := chance.choice(list(job.processes)[:-1])].kill()
            job.processes.pop(rank).join()
            job.start(rank, is_fresh)
        time.sleep(10)
        for process in job.processes.values():
            process.kill()

    print("| Replacement | Useful time |\n|---|---|")
    before = calm_step()
    for name, is_fresh in (("Forked, with torch imported", False), ("A new interpreter, on the same cores", True)):
        plugin = {"max_restarts": 999, "spares": 1, **every}
        diary, _ = run_fit(RANKS + 1, plugin, model, meanwhile=lambda job: kill_often(job, is_fresh), max_epochs=-1)  # noqa: B023
        after = calm_step()
        share = (diary[-1][2] - diary[0][2]) * (before + after) / 2 / (diary[-1][1] - diary[0][1])
        print(f"| {name} | {share:.0%} |", flush=True)
        before = after


def quieten():
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    figures = {figure.__name__: figure for figure in (weights, commit, auto, kill, useful)}
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=120, help="of `auto` and `useful`")
    parser.add_argument("--large", action="store_true", help="`useful` with 25M parameters")
    parser.add_argument("--commit-every", type=int, help="in `useful`")
    options = parser.parse_args()
    quieten()
    TorchCollective()
    figures[options.figure](options)


if __name__ == "__main__":
    main()
