"""How long set-up takes as the ranks and the groups grow, beside torch's own: python benchmarks/set_up.py"""

import argparse
import multiprocessing
import os
import socket
import statistics
import time

import torch
import torch.distributed as dist

from fabric_pg import TorchCollective


def ours(rank, size, port, groups):
    with TorchCollective().setup("127.0.0.1", port, rank=rank, world_size=size, backend="gloo") as collective:
        collective.barrier()
        launched = time.monotonic()
        for index in range(groups):
            collective.groups.create(str(index), range(size)).barrier()
        return launched, time.monotonic()


def torchs(rank, size, port, groups):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    dist.barrier()
    launched = time.monotonic()
    for _ in range(groups):
        dist.barrier(dist.new_group())
    return launched, time.monotonic()


def trial(contender, size, groups):
    """The slowest rank's seconds for the launch, and for each further group."""
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    results, together = context.Queue(), context.Barrier(size)

    def main(rank):
        together.wait(60)
        # torch's client sleeps for up to a second if the store is not there yet.
        time.sleep(0.2 * bool(rank))
        results.put((time.monotonic(), *contender(rank, size, port, groups)))
        together.wait(60)

    ranks = [context.Process(target=main, args=(rank,)) for rank in range(size)]
    try:
        for process in ranks:
            process.start()
        starts, launches, ends = zip(*(results.get(timeout=300) for _ in ranks), strict=True)
    finally:
        for process in ranks:
            process.join(10)
            process.kill()
    return max(launches) - sorted(starts)[1], (max(ends) - max(launches)) / groups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    TorchCollective()
    print("| Ranks | Groups | Launch, ms | Times torch's | Each group, ms | Times `new_group` |\n" + "|---" * 6 + "|")
    for size, groups in [(2, 10), (4, 10), (8, 10), (16, 10), (32, 10), (4, 50), (4, 200)]:
        trials = [(*trial(ours, size, groups), *trial(torchs, size, groups)) for _ in range(arguments.trials)]
        launch, group, their_launch, their_group = (statistics.median(it) * 1e3 for it in zip(*trials, strict=True))
        row = f"{launch:.0f} | {launch / their_launch:.1f} | {group:.0f} | {group / their_group:.1f}"
        print(f"| {size} | {groups} | {row} |", flush=True)


if __name__ == "__main__":
    main()
