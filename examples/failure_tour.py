"""Seven ways for a plain LightningModule to go wrong, with and without the one line that adds the plugin.

    python examples/failure_tour.py              # all of them, side by side, in about two minutes
    python examples/failure_tour.py keys kill    # some of them

It starts the ranks itself. Each is a job of 3 ranks on the CPU.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import textwrap
import time
import warnings
from datetime import timedelta

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy

from fabric_pg import TorchCollective

RANKS = 3
PATIENCE = 12
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
STORIES = {
    "keys": "Rank 2 logs accuracy 0.5 and loss 100 in the other order.",
    "save": "Rank 0 alone saves a checkpoint.",
    "mismatch": "Rank 2 passes int32 where the others pass float32.",
    "raise": "Rank 2 raises, and takes its time to clean up.",
    "kill": "Rank 2 is killed, as for lack of memory.",
    "freeze": "Rank 2 freezes.",
    "sleep": "Rank 2 is stuck in its data loader.",
}


class Model(L.LightningModule):
    """It knows nothing of the plugin. Its story happens in batch 2, which is the last but one."""

    def __init__(self, story, on_start):
        super().__init__()
        self.layer, self.story, self.on_train_start = torch.nn.Linear(2, 1), story, on_start
        self.outcome = ""

    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            self.go_wrong(is_culprit=self.global_rank == 2)
        return self.layer(batch).sum()

    def go_wrong(self, is_culprit):
        if self.story == "keys":
            values = [("accuracy", 0.5), ("loss", 100.0)]
            for key, value in reversed(values) if is_culprit else values:
                self.log(key, value, sync_dist=True)
        elif self.story == "mismatch":
            total = torch.ones(1, dtype=torch.int32 if is_culprit else torch.float32)
            torch.distributed.all_reduce(total)
            self.outcome = f"1 + 1 + 1 = {total.item()}"
        elif is_culprit and self.story == "raise":
            raise KeyError("no such batch")
        elif is_culprit and self.story in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if self.story == "kill" else signal.SIGSTOP)
        elif is_culprit and self.story == "sleep":
            time.sleep(PATIENCE * 2)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.story == "save" and batch_idx == 2 and self.trainer.is_global_zero:
            self.trainer.save_checkpoint("last.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def rank_main(rank, port, folder, story, with_plugin, outcomes):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS), LOCAL_RANK=str(rank))
    os.chdir(folder)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # The deadlines are short only to keep the tour short.
    plugins = [TorchCollective(heartbeat_timeout=3, teardown_timeout=2)] if with_plugin else []
    strategy = DDPStrategy(timeout=timedelta(seconds=8 if with_plugin and story == "sleep" else 1800))
    trainer = L.Trainer(accelerator="cpu", devices=RANKS, strategy=strategy, plugins=plugins, max_epochs=1, **QUIET)
    started = []
    model = Model(story, on_start=lambda: (started.append(time.monotonic()), outcomes.send("started")))
    try:
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4 * RANKS, 2)))
        outcome = model.outcome or ", ".join(f"{key} {value:.4g}" for key, value in trainer.callback_metrics.items())
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    outcomes.send(f"after {time.monotonic() - started[0]:.1f} s, {outcome}")
    time.sleep(PATIENCE * 2)


def what_rank_0_sees(folder, story, with_plugin):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "fabric_pg"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    pipes = [context.Pipe(duplex=False) for _ in range(RANKS)]
    ranks = [
        context.Process(target=rank_main, args=(rank, port, folder, story, with_plugin, pipes[rank][1]))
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
            with tempfile.TemporaryDirectory() as folder:
                outcome = textwrap.indent(what_rank_0_sees(folder, story, with_plugin), " " * 13).lstrip()
            print(f"  {title:11}{outcome}", flush=True)


if __name__ == "__main__":
    main()
