"""From a fault on one of 4 ranks until every survivor has raised: python benchmarks/faults.py

Every trial is a new Fabric job under live traffic. The rank, the traffic and the moment are drawn at random.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import socket
import statistics
import threading
import time
from collections import Counter
from typing import NamedTuple

import lightning as L
import torch

from fabric_pg import AbortedError, CollectiveError, PeerFailedError, TorchCollective

RANKS = 4
HEARTBEAT_TIMEOUT = 2
HANG_SECONDS = 30
TRAFFIC = ("DDP backward", "small all_reduce", "large all_reduce", "fabric.all_reduce", "subgroups", "messages")
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP}


class Trial(NamedTuple):
    fault: str
    victim: int
    traffic: str
    delay: float


class Injected(Exception):
    pass


def one_step(fabric, traffic):
    collective, rank = fabric.collective, fabric.global_rank
    if traffic == "DDP backward":
        model = fabric.setup(torch.nn.Sequential(torch.nn.Linear(700, 700), torch.nn.BatchNorm1d(700)))
        return lambda: fabric.backward(model(torch.ones(2, 700)).sum())

    def ring():
        receipt = collective.recv(torch.empty(100_000), (rank - 1) % RANKS, async_op=True)
        collective.send(torch.ones(100_000), (rank + 1) % RANKS)
        receipt.wait()

    return {
        "small all_reduce": lambda: collective.all_reduce(torch.ones(1)),
        "large all_reduce": lambda: collective.all_reduce(torch.ones(2_000_000)),
        "fabric.all_reduce": lambda: fabric.all_reduce(torch.ones(500_000)),
        "subgroups": lambda: [collective[axis].all_reduce(torch.ones(100_000)) for axis in ("dp", "tp")],
        "messages": ring,
    }[traffic]


def train(fabric, trial, struck):
    step = one_step(fabric, trial.traffic)
    step()
    fabric.barrier()
    due = time.monotonic() + trial.delay if fabric.global_rank == trial.victim else float("inf")

    def strike():
        struck.value = time.monotonic()
        if trial.fault == "exception":
            raise Injected
        fabric.collective.abort() if trial.fault == "abort()" else os.kill(os.getpid(), SIGNALS[trial.fault])

    if fabric.global_rank == trial.victim and trial.fault != "exception":
        threading.Timer(trial.delay, strike).start()
    try:
        while True:
            step()
            if trial.fault == "exception" and time.monotonic() > due:
                strike()
    except CollectiveError as error:
        return time.monotonic(), type(error), error.ranks


def rank_main(rank, port, trial, struck, pipe):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS), LOCAL_RANK=str(rank))
    os.environ["OMP_NUM_THREADS"] = "1"
    plugin = TorchCollective(mesh={"dp": 2, "tp": 2}, heartbeat_timeout=HEARTBEAT_TIMEOUT)
    with contextlib.suppress(Injected):
        pipe.send(L.Fabric(accelerator="cpu", devices=RANKS, plugins=[plugin]).launch(train, trial, struck))


def run(trial):
    """What went wrong, if anything, and the seconds until the last survivor raised. All share the host's clock."""
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    struck, pipes = context.Value("d", 0.0, lock=False), [context.Pipe(duplex=False) for _ in range(RANKS)]
    ranks = [
        context.Process(target=rank_main, args=(rank, port, trial, struck, pipes[rank][1])) for rank in range(RANKS)
    ]
    survivors = [rank for rank in range(RANKS) if rank != trial.victim]
    try:
        for process in ranks:
            process.start()
        end = time.monotonic() + HANG_SECONDS
        for rank in survivors:
            ranks[rank].join(max(end - time.monotonic(), 0))
        codes = [ranks[rank].exitcode for rank in survivors]
    finally:
        for process in ranks:
            process.kill()
            process.join()
    if set(codes) != {0}:
        return "hangs" if None in codes else "crashes", None
    moments, kinds, culprits = zip(*(pipes[rank][0].recv() for rank in survivors), strict=True)
    if not 0 < struck.value <= min(moments):
        return "false alarms", None
    kind = AbortedError if trial.fault == "abort()" else PeerFailedError
    is_right = set(kinds) == {kind} and set(culprits) == {(trial.victim,)}
    return None if is_right else "wrong culprits", max(moments) - struck.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=70, help="for each fault; a third as many for SIGSTOP")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, wrongs = random.Random(arguments.seed), ("hangs", "crashes", "wrong culprits", "false alarms")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    TorchCollective()
    print(f"| Fault | Trials | Median, ms | Worst, ms | {', '.join(wrongs).capitalize()} |\n|---|---|---|---|---|")
    for fault in ("exception", "abort()", *SIGNALS):
        count, seconds, found = arguments.trials // (3 if fault == "SIGSTOP" else 1) or 1, [], Counter()
        for _ in range(count):
            trial = Trial(fault, chance.randrange(RANKS), chance.choice(TRAFFIC), chance.uniform(0.05, 0.35))
            wrong, took = run(trial)
            found[wrong] += 1
            seconds += [took] * (took is not None)
            if wrong:
                logging.error("%s: %s", wrong, trial)
        median, worst = (f"{1000 * of(seconds or [float('nan')]):,.0f}" for of in (statistics.median, max))
        print(f"| {fault} | {count} | {median} | {worst} | {', '.join(str(found[it]) for it in wrongs)} |", flush=True)


if __name__ == "__main__":
    main()
