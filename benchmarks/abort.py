"""How soon `abort()` from another thread frees a blocked call: python benchmarks/abort.py

Every trial is a new job of 4 ranks. Rank 0 waits in a call for ranks that never come, or all ranks are busy in a
loop of `all_reduce`, and a thread of rank 0 aborts at a random moment.
"""

import argparse
import functools
import random
import statistics
import threading
import time

import torch

from fabric_pg import AbortedError
from fabric_pg.testing import run


def traffic(collective):
    while True:
        collective.all_reduce(torch.zeros(250_000))


# What rank 0 does, and what the others do.
WAITS = {
    "all_reduce": (lambda it: it.all_reduce(torch.ones(1)), lambda it: it["rest"].recv(torch.ones(1))),
    "recv": (lambda it: it.recv(torch.ones(1), 1), lambda it: it.barrier()),
    "recv from any": (lambda it: it.recv(torch.ones(1)), lambda it: it.barrier()),
    "groups.create": (lambda it: it.groups.create("new", [0, 1]), lambda it: it.barrier()),
    "1 MB all_reduce in a loop": (traffic, traffic),
}


def trial(calls, delay, collective):
    """When this rank aborted, if it did, and when its call raised. All ranks share the host's clock."""
    aborted = []

    def abort():
        aborted.append(time.monotonic())
        collective.abort()

    collective.barrier()
    if collective.rank == 0:
        threading.Timer(delay, abort).start()
    try:
        calls[collective.rank > 0](collective)
    except AbortedError:
        return aborted, time.monotonic()
    raise AssertionError("the call returned")


def summary(seconds):
    return f"{statistics.median(seconds) * 1000:.0f} / {max(seconds) * 1000:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    trials, chance = parser.parse_args().trials, random.Random(0)
    print("| Blocked in | This rank, median / worst ms | All ranks, median / worst ms |\n|---|---|---|")
    for name, calls in WAITS.items():
        own, everyone = [], []
        for _ in range(trials):
            work = functools.partial(trial, calls, chance.uniform(0.05, 0.2))
            ([aborted], freed), *others = run(work, 4, groups={"rest": [1, 2, 3]})
            own.append(freed - aborted)
            everyone.append(max(freed, *(moment for _, moment in others)) - aborted)
        print(f"| {name} | {summary(own)} | {summary(everyone)} |", flush=True)


if __name__ == "__main__":
    main()
