"""Collectives between hosts made of network namespaces, beside flat Gloo: sudo python benchmarks/hosts.py

With `--hosts 8 --ranks-per-host 8` it is a job of 64 real ranks. At the end its last rank is killed.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from fabric_pg import PeerFailedError, TorchCollective
from fabric_pg._cli import timing
from fabric_pg._cli.parser import parse_size

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from harness import die
from hosts import NAMES, Cluster


def sockets_and_threads():
    return sum(bool(link.raddr) for link in psutil.Process().net_connections("tcp")), psutil.Process().num_threads()


def without_default_group(rank, size, moment):
    """As in an NCCL job, whose default group has no Gloo."""
    store = next(dist.rendezvous("env://"))[0]
    start = time.monotonic()
    collective = TorchCollective().setup(store=store, rank=rank, world_size=size, backend="gloo")
    assert collective.sum(rank) == size * (size - 1) // 2
    launch, before = time.monotonic() - start, sockets_and_threads()
    for index in range(10):
        assert collective.groups.create(str(index), range(size)).sum(1) == size
    time.sleep(2)
    after = sockets_and_threads()
    collective.barrier()
    if rank == size - 1:
        time.sleep(2)
        moment.write_text(str(time.monotonic()))
        die()
    try:
        collective.barrier()
    except PeerFailedError as error:
        raised, culprits = time.monotonic(), error.ranks
    assert culprits == (size - 1,)
    return launch, before, after, raised - float(moment.read_text())


def beside_gloo(task):
    with TorchCollective().setup(backend="gloo") as collective:
        return timing.measure(task, None, collective)["rows"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2, choices=range(2, len(NAMES) + 1))
    parser.add_argument("--ranks-per-host", type=int, default=2)
    parser.add_argument("--ops", nargs="+", default=["barrier", "all_reduce"])
    sizes = list(map(parse_size, ["4", "4K", "64K", "256K", "1M", "16M", "64M"]))
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=sizes)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    layout = "".join(name * arguments.ranks_per_host for name in NAMES[: arguments.hosts])
    task = timing.Task(arguments.ops, arguments.sizes, arguments.rounds, "auto")
    os.environ["RES_OPTIONS"] = "attempts:0"
    torch.set_num_threads(1)
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), arguments.hosts) as cluster:
        first = cluster.endings(lambda _: beside_gloo(task), layout, deadline=900)[0]
        assert first.error is None, first.trace
        print("| Call | Bytes | Flat Gloo, µs | Ours, µs | Times faster |\n" + "|---" * 5 + "|")
        for row in first.value:
            theirs, ours = row["microseconds"]["gloo"], row["microseconds"]["fabric_pg"]
            print(f"| {row['op']} | {row['bytes']:,} | {theirs:,.0f} | {ours:,.0f} | {theirs / ours:.2f} |")
        moment = Path(folder, "moment")
        *survivors, _ = cluster.endings(lambda rank: without_default_group(rank, len(layout), moment), layout)
    assert not any(ending.error for ending in survivors), [ending.trace for ending in survivors]
    launches, befores, afters, delays = zip(*(ending.value for ending in survivors), strict=True)
    print(f"\nWithout a default group, the launch takes {max(launches):.2f} s.")
    for title, rank in (("A leader", arguments.ranks_per_host), ("Its neighbour", arguments.ranks_per_host - 1)):
        print(f"{title} has (sockets, threads) {befores[rank]}, and {afters[rank]} with 10 more groups.")
    print(f"All survivors have raised {max(delays) * 1000:.0f} ms after the kill.")


if __name__ == "__main__":
    main()
