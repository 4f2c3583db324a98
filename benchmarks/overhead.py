"""`all_reduce` over TCP beside raw Gloo, in turns within one run: python benchmarks/overhead.py"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

from fabric_pg import GlooCollective
from fabric_pg._c10d.door import remove_all_handlers
from fabric_pg.testing import run

SIZES = {"4 B": 4, "4 KB": 4 << 10, "64 KB": 64 << 10, "1 MB": 1 << 20, "16 MB": 16 << 20}
ROUNDS = 25


def seconds_per_call(all_reduce, tensor, calls):
    dist.barrier()
    all_reduce(tensor)
    start = time.perf_counter()
    for _ in range(calls):
        all_reduce(tensor)
    return (time.perf_counter() - start) / calls


def measure(checked):
    table = {}
    with GlooCollective(transport="tcp", check=False) as unchecked:
        remove_all_handlers()
        for label, size in SIZES.items():
            tensor, calls = torch.zeros(size // 4), 40 if size <= 1 << 20 else 4
            contenders = (dist.all_reduce, checked.all_reduce, unchecked.all_reduce)
            rounds = [[seconds_per_call(it, tensor, calls) for it in contenders] for _ in range(ROUNDS)]
            table[label] = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    print("| Size | Raw Gloo, µs | Checked, times raw | Unchecked, times raw |\n|---|---|---|---|")
    for label, (raw, checked, unchecked) in run(measure, parser.parse_args().ranks, deadline=600, transport="tcp")[
        0
    ].items():
        print(f"| {label} | {raw * 1e6:,.0f} | {checked / raw:.2f} | {unchecked / raw:.2f} |")


if __name__ == "__main__":
    main()
