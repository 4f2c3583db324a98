"""From a cut link until the ranks on both sides have raised: sudo python benchmarks/cut_link.py

Two hosts of two ranks, made of network namespaces, reduce a tensor in a loop until one host's packets are dropped.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from fabric_pg import PeerFailedError, TorchCollective

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from hosts import Cluster

HEARTBEAT_TIMEOUT = 3
LAYOUT = "aabb"


def trial(delay):
    context = multiprocessing.get_context("fork")
    cut_at, all_have_raised = context.Value("d"), context.Barrier(len(LAYOUT))

    def cut():
        cut_at.value = time.monotonic()
        cluster.filter("b", "drop")

    def work(rank):
        collective = TorchCollective(heartbeat_timeout=HEARTBEAT_TIMEOUT).setup(backend="gloo")
        if rank == 0:
            threading.Timer(delay, cut).start()
        try:
            while True:
                collective.all_reduce(torch.ones(100_000))
        except PeerFailedError:
            seconds = time.monotonic() - cut_at.value
        all_have_raised.wait()
        return seconds

    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        return max(ending.value for ending in cluster.endings(work, LAYOUT))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=15)
    draw = random.Random(0)
    times = [trial(draw.uniform(0.2, 1.2)) - HEARTBEAT_TIMEOUT for _ in range(parser.parse_args().trials)]
    print(f"Beyond `heartbeat_timeout`: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
