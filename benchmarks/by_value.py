"""The calls that return values, beside what Lightning and torchmetrics do: python benchmarks/by_value.py"""

import argparse
import re
import statistics
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torchmetrics import Accuracy, F1Score, MetricCollection, Precision, Recall

from fabric_pg import GlooCollective
from fabric_pg._c10d.door import remove_all_handlers

ROUNDS = 21
CAT_BYTES = 10 << 20


def medians(*contenders, calls):
    """They take turns, so that a noisy moment hits all alike."""

    def seconds_per_call(contender):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        return (time.perf_counter() - start) / calls

    rounds = [[seconds_per_call(it) for it in contenders] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def computing(bind):
    metrics = bind(
        MetricCollection([kind("multiclass", num_classes=10) for kind in (Accuracy, Precision, Recall, F1Score)])
    )
    for metric in metrics.values(copy_state=False):
        metric.compute_with_cache = False
    metrics.update(torch.randint(10, (64,)), torch.randint(10, (64,)))
    return metrics.compute


def peak_extra_bytes(call):
    """An upper bound, and a close one in a process that has freed nothing large yet. Linux only."""

    def read(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def measure(fabric):
    # Leaves Lightning's and torchmetrics' calls to Gloo.
    remove_all_handlers()
    collective, rows = fabric.collective, torch.zeros(CAT_BYTES // 4)
    scalars = {f"value {index}": torch.tensor(float(index)) for index in range(20)}
    extra = peak_extra_bytes(lambda: collective.cat(rows)) / (CAT_BYTES * fabric.world_size)

    def raw_gather():
        dist.all_gather(list(torch.empty(fabric.world_size, len(rows))), rows)

    work = {
        "`compute()` of 4 metrics": (computing(lambda it: it), computing(collective.bind_metric), 3),
        "`mean` of a float": (lambda: fabric.all_reduce(1.0), lambda: collective.mean(1.0), 50),
        "`mean` of 20 scalars": (lambda: fabric.all_reduce(scalars), lambda: collective.mean(scalars), 5),
        "`cat` of 10 MB a rank": (raw_gather, lambda: collective.cat(rows), 2),
    }
    fabric.print("| Work | Stock, ms | Ours, ms | Times faster | Our calls |\n|---|---|---|---|---|")
    for label, (stock, ours, calls) in work.items():
        before = collective.status().groups["world"].calls
        ours()
        exchanges = collective.status().groups["world"].calls - before
        theirs, own = medians(stock, ours, calls=calls)
        fabric.print(f"| {label} | {theirs * 1e3:.3f} | {own * 1e3:.3f} | {theirs / own:.2f} | {exchanges} |")
    fabric.print(f"\nPeak memory of `cat`: {extra:.2f} times its result")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--transport", default="tcp")
    args = parser.parse_args()
    L.Fabric(accelerator="cpu", devices=args.ranks, plugins=[GlooCollective(transport=args.transport)]).launch(measure)


if __name__ == "__main__":
    main()
