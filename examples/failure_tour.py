"""Five ways for a job to go wrong, with and without the plugin.

    python examples/failure_tour.py              # all of them, side by side, in about a minute
    python examples/failure_tour.py kill sleep   # some of them

It starts the ranks itself. Each is a job of 3 ranks on the CPU, in which rank 2 misbehaves while the others reduce
a tensor.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import socket
import textwrap
import time

import lightning as L
import torch
import torch.distributed as dist

from fabric_pg import TorchCollective

RANKS = 3
PATIENCE = 8
STORIES = {
    "raise": "Rank 2 raises, and takes its time to clean up.",
    "kill": "Rank 2 is killed, as for lack of memory.",
    "freeze": "Rank 2 freezes.",
    "sleep": "Rank 2 is stuck in its data loader.",
    "mismatch": "Rank 2 passes int32 where the others pass float32.",
}


def train(fabric, story, all_reduce):
    tensor = torch.ones(1)
    fabric.barrier()
    time.sleep(0.1)
    if fabric.global_rank == 2:
        if story == "raise":
            raise KeyError("no such batch")
        if story in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if story == "kill" else signal.SIGSTOP)
        if story == "sleep":
            time.sleep(PATIENCE * 2)
        tensor = tensor.int()
    all_reduce(tensor)
    return f"1 + 1 + 1 = {tensor.item()}"


def rank_main(rank, port, story, with_plugin, outcomes):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS), LOCAL_RANK=str(rank))
    logging.disable(logging.INFO)
    # The deadlines are short only to keep the tour short.
    plugins = [TorchCollective(timeout=5, heartbeat_timeout=3)] if with_plugin else []
    fabric = L.Fabric(accelerator="cpu", devices=RANKS, plugins=plugins)
    all_reduce = fabric.collective.all_reduce if with_plugin else dist.all_reduce
    started = []

    def timed(fabric):
        started.append(time.monotonic())
        outcomes.send("started")
        return train(fabric, story, all_reduce)

    try:
        outcome = fabric.launch(timed)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    outcomes.send(f"after {time.monotonic() - started[0]:.1f} s, {outcome}")
    time.sleep(PATIENCE * 2)


def what_rank_0_sees(story, with_plugin):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "fabric_pg"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    pipes = [context.Pipe(duplex=False) for _ in range(RANKS)]
    ranks = [
        context.Process(target=rank_main, args=(rank, port, story, with_plugin, pipes[rank][1]))
        for rank in range(RANKS)
    ]
    try:
        for process in ranks:
            process.start()
        outcomes = pipes[0][0]
        if not outcomes.poll(120):
            raise SystemExit("The ranks did not start.")
        outcomes.recv()
        return outcomes.recv() if outcomes.poll(PATIENCE) else f"after {PATIENCE} s, still waiting, for up to 30 min"
    finally:
        # Rank 0 hosts the store, so it goes last.
        for process in reversed(ranks):
            if process.pid is not None:
                process.kill()
                process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stories", nargs="*", metavar="story", help=f"any of {', '.join(STORIES)}")
    stories = parser.parse_args().stories or list(STORIES)
    if unknown := [story for story in stories if story not in STORIES]:
        parser.error(f"there is no story {unknown[0]!r}. Choose from {', '.join(STORIES)}.")
    for story in stories:
        print(f"\n{STORIES[story]} Rank 0 sees:", flush=True)
        for title, with_plugin in (("stock", False), ("fabric_pg", True)):
            outcome = textwrap.indent(what_rank_0_sees(story, with_plugin), " " * 13).lstrip()
            print(f"  {title:11}{outcome}", flush=True)


if __name__ == "__main__":
    main()
