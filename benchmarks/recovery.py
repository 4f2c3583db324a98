"""From a fault until the first collective of the next generation has ended: python benchmarks/recovery.py

Every trial is a new Fabric job of 4 ranks under `restartable`, struck at a random moment of its DDP steps.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import random
import signal
import socket
import statistics
import threading
import time

import lightning as L
import psutil
import torch

from fabric_pg import TorchCollective, restartable
from fabric_pg._c10d.stores import tcp_client_of

RANKS = 4
FAULTS = {"An exception": range(RANKS), "SIGKILL": range(1, RANKS), "SIGKILL of rank 0": [0]}


def step_until(fabric, condition):
    model = fabric.setup(torch.nn.Linear(500, 500))
    while not condition():
        fabric.backward(model(torch.ones(2, 500)).sum())


def struck_once(fabric, fault, victim, delay, struck):
    def kill():
        struck.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    fabric.collective.barrier()
    if struck.value:
        return fabric.collective.max(time.monotonic() - struck.value)
    due = time.monotonic() + delay if fabric.global_rank == victim else float("inf")
    if fabric.global_rank == victim and fault != "An exception":
        threading.Timer(delay, kill).start()
    step_until(fabric, lambda: fault == "An exception" and time.monotonic() > due)
    struck.value = time.monotonic()
    raise OSError("injected")


def struck_often(fabric, count, found):
    generation = fabric.collective.status().generation
    if generation in (1, count):
        time.sleep(1)
        gc.collect()
        process, store = psutil.Process(), tcp_client_of(fabric.collective._runtime.current.spec.store)
        row = (generation, process.num_threads(), process.num_fds(), process.memory_info().rss >> 20, store.num_keys())
        found.append(fabric.collective.share(row))
    if generation == count:
        return found
    steps = iter(range(100))
    step_until(fabric, lambda: next(steps) == 2 and fabric.global_rank == generation % RANKS)
    raise OSError("injected")


def launch(function, *arguments):
    """The result of the first rank that has one."""
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    results = context.Queue()

    def main(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS), LOCAL_RANK=str(rank))
        os.environ["OMP_NUM_THREADS"] = "1"
        fabric = L.Fabric(accelerator="cpu", devices=RANKS, plugins=[TorchCollective()])
        results.put(fabric.launch(function, *arguments))

    ranks = [context.Process(target=main, args=(rank,)) for rank in range(RANKS)]
    try:
        for process in ranks:
            process.start()
        return results.get(timeout=300)
    finally:
        for process in ranks:
            process.join(10)
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--in-a-row", type=int, default=200)
    parser.add_argument("--freeze", action="store_true", help="call gc.freeze() before the launch")
    arguments, chance = parser.parse_args(), random.Random(0)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    TorchCollective()
    if arguments.freeze:
        gc.freeze()
    print("| Fault | Median, ms | Worst, ms |\n|---|---|---|")
    for fault, victims in FAULTS.items():
        trials = [(chance.choice(victims), chance.uniform(0.1, 0.3)) for _ in range(arguments.trials)]
        seconds = [launch(restartable(struck_once), fault, *it, multiprocessing.RawValue("d")) for it in trials]
        print(f"| {fault} | {statistics.median(seconds) * 1e3:.0f} | {max(seconds) * 1e3:.0f} |", flush=True)
    print(
        "\n| Rank 0 after recovery | Threads | Descriptors | Resident MB | Keys in the store |\n|---|---|---|---|---|"
    )
    for row in launch(restartable(struck_often, arguments.in_a_row), arguments.in_a_row, []):
        print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
