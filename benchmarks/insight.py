"""What watching a job costs, and how well it finds a straggler.

python benchmarks/insight.py cost [--cuda]    # a DDP step of about 50 ms, with and without, in turns
python benchmarks/insight.py memory           # over 100,000 steps
python benchmarks/insight.py stragglers       # 100 seeded jobs, half with one rank that is 20% slower
"""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import random
import socket
import statistics
import sys
import time
from unittest import mock

import lightning as L
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective
from fabric_pg._control.journal import Journal
from fabric_pg._foreign.stream_timer import StreamTimer
from fabric_pg._insight.gradients import GradientWatch
from fabric_pg._insight.insight import Insight
from fabric_pg._insight.replicas import ReplicaWatch
from fabric_pg._insight.status import StatusWriter
from fabric_pg._insight.stragglers import StragglerWatch

STEP_SECONDS = 0.05
# Everything that a step or the store's thread calls.
PARTS = [
    (Journal, "begin_wait end_wait note_call begin_activity end_activity end_step"),
    (GradientWatch, "before_reduction _check_models end_step tick"),
    (ReplicaWatch, "end_step tick"),
    (StatusWriter, "post"),
    (StragglerWatch, "look"),
    (StreamTimer, "time_end_of_backward read"),
    (Insight, "end_step"),
]


def on_ranks(function, size, accelerator="cpu"):
    """What `function(fabric)` returns on rank 0."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def main(rank):
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": size,
            "NODE_RANK": rank,
            "LOCAL_RANK": 0,
        }
        # Each rank poses as a host, so that NCCL lets them share one GPU.
        os.environ.update({name: str(value) for name, value in place.items()}, NCCL_HOSTID=str(rank))
        torch.set_num_threads(1)
        fabric = L.Fabric(accelerator=accelerator, strategy="ddp", devices=1, num_nodes=size, plugins=TorchCollective())
        result = fabric.launch(function)
        if rank == 0:
            results.put(result)

    processes = [context.Process(target=main, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    return results.get()


def stepper(fabric, net, batch):
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), lr=1e-5))
    batches = iter(DataLoader(range(10**9), batch_size=None, collate_fn=lambda _: batch[0]))

    def step():
        optimizer.zero_grad()
        fabric.backward(model(next(batches)).square().mean())
        optimizer.step()

    return step


def cost_of(fabric, width, layers, turns):
    """The batch grows until a step takes 50 ms. The 300 timed steps have three digests of the weights."""
    net = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.LayerNorm(width))))
    batch = [torch.randn(64, width, device=fabric.device)]
    step = stepper(fabric, net, batch)

    def seconds_for(steps):
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            step()
            torch.cuda.synchronize() if fabric.device.type == "cuda" else None
            times.append(time.perf_counter() - start)
        return times

    for _ in range(10):
        factor = STEP_SECONDS / fabric.broadcast(statistics.median(seconds_for(10)))
        batch[0] = torch.randn(max(int(len(batch[0]) * factor), 1), width, device=fabric.device)
    spent, depth = [], []

    def timed(method, *args, **kwargs):
        start = time.thread_time()
        depth.append(None)
        try:
            return method(*args, **kwargs)
        finally:
            depth.pop()
            spent.extend([] if depth else [time.thread_time() - start])

    def replacing(make):
        undo = contextlib.ExitStack()
        for kind, names in PARTS:
            for name in names.split():
                undo.enter_context(mock.patch.object(kind, name, make(getattr(kind, name))))
        return undo

    with replacing(lambda method: functools.partialmethod(lambda *args, **kwargs: timed(method, *args, **kwargs))):
        whole = sum(seconds_for(300))
    ratios = []
    for _ in range(turns):
        with_it = statistics.median(seconds_for(5))
        with replacing(lambda _: lambda *args, **kwargs: 0.0):
            ratios.append(with_it / statistics.median(seconds_for(5)))
    parameters, error = sum(one.numel() for one in net.parameters()), statistics.stdev(ratios) / len(ratios) ** 0.5
    return (
        f"{parameters / 1e6:.1f}M parameters in {4 * layers} tensors, batch {len(batch[0])}, "
        f"{whole / 0.3:.0f} ms a step: {sum(spent) / whole:.2%} of processor time; "
        f"side by side {statistics.median(ratios) - 1:+.1%} ± {error:.1%}"
    )


def memory(fabric):
    step, sizes = stepper(fabric, nn.Linear(4, 4), [torch.ones(2, 4)]), []
    for count in (10_000, 40_000, 50_000):
        for _ in range(count):
            step()
        gc.collect()
        sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.1f} MB, {sys.getallocatedblocks():,} objects")
    return "After 10,000, 50,000 and 100,000 steps: " + "; ".join(sizes)


def seeded_job(seed, slow_rank, fabric):
    """Every rank's work varies by 10% from step to step, and all pause now and then. It is slept, to need no cores."""
    own, step = random.Random(f"{seed} {fabric.global_rank}"), stepper(fabric, nn.Linear(8, 8), [torch.ones(2, 8)])
    for _ in range(60):
        work = own.gauss(STEP_SECONDS, STEP_SECONDS / 10) * (1.2 if fabric.global_rank == slow_rank else 1)
        time.sleep(work + 0.05 * (own.random() < 0.005))
        step()
    return fabric.collective.report().stragglers


def stragglers(jobs):
    found = false = 0
    for seed in range(jobs):
        size = (choice := random.Random(seed)).choice([2, 3, 4])
        slow_rank = choice.randrange(size) if seed % 2 else None
        named = on_ranks(functools.partial(seeded_job, seed, slow_rank), size)
        found, false = found + (slow_rank in named), false + len(set(named) - {slow_rank})
    return f"{found} of {jobs // 2} stragglers were named, and {false} healthy ranks"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "memory", "stragglers"])
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=100)
    options = parser.parse_args()
    if options.what == "cost":
        for width, layers in [(1024, 12)] if options.cuda else [(256, 12), (512, 12)]:
            measure = functools.partial(cost_of, width=width, layers=layers, turns=options.turns)
            print(on_ranks(lambda fabric, measure=measure: measure(fabric), 2, "cuda" if options.cuda else "cpu"))
    else:
        print(on_ranks(memory, 2) if options.what == "memory" else stragglers(options.jobs))


if __name__ == "__main__":
    main()
