"""Training that goes on when one of its ranks is killed: python examples/survive.py

    python examples/survive.py --victim 0 --fault kill-while-saving
    python examples/survive.py --fault exception      # ends with the same weights as --fault none

`restartable` calls `train` again in the processes that are left, and `train` starts as it always does: from the last
checkpoint.
"""

import argparse
import hashlib
import os
import signal
import tempfile
from pathlib import Path

import lightning as L
import torch
from torch import nn

from fabric_pg import TorchCollective, restartable

BATCH, SAVE_EVERY = 48, 20


def save(fabric, path, state, sabotage):
    """A file under the real name is always whole."""
    partial = path.with_suffix(".partial")
    fabric.save(partial, state)
    sabotage(partial)
    if fabric.is_global_zero:
        partial.replace(path)
    fabric.barrier()


def train(fabric, args, saboteur):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    state, path = {"model": model, "optimizer": optimizer, "step": 0}, args.folder / "last.ckpt"
    if path.exists():
        fabric.load(path, state)
    fabric.print(f"from step {state['step']} on {fabric.world_size} ranks", flush=True)

    while state["step"] < args.steps:
        # The batch depends on the step alone, so a restart neither repeats nor skips data.
        batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(state["step"]))
        x = batch.tensor_split(fabric.world_size)[fabric.global_rank]
        loss = (model(x) - x.sin().sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        state["step"] += 1
        saboteur.in_step(state["step"])
        if state["step"] % SAVE_EVERY == 0:
            save(fabric, path, state, lambda partial: saboteur.in_save(state["step"], partial))
            fabric.print(f"step {state['step']}: loss {fabric.collective.mean(loss.item()):.4f}", flush=True)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    fabric.print(f"finished with weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)


class Saboteur:
    """Strikes once, in one process. A real program needs nothing like it."""

    def __init__(self, fault, step):
        self.fault, self.step = fault, step

    def in_step(self, step):
        if step == self.step and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == self.step and self.fault == "exception":
            self.fault = "none"
            raise OSError("the disk hiccuped")

    def in_save(self, step, file):
        if step >= self.step and self.fault == "kill-while-saving":
            os.truncate(file, 100)
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--fault", default="kill", choices=["kill", "kill-while-saving", "exception", "none"])
    parser.add_argument("--victim", type=int, default=2, help="its rank")
    parser.add_argument("--at", type=int, default=50, metavar="STEP")
    parser.add_argument("--folder", type=Path, help="for the checkpoint (default: a new one)")
    args = parser.parse_args()
    if args.fault == "kill-while-saving" and args.victim != 0:
        parser.error("it is rank 0 that saves: give --victim 0")
    if args.folder is None:
        # Lightning starts the other ranks with this process's variables.
        args.folder = Path(os.environ.get("SURVIVE_FOLDER") or tempfile.mkdtemp(prefix="survive-"))
        os.environ["SURVIVE_FOLDER"] = str(args.folder)

    fabric = L.Fabric(accelerator="cpu", devices=args.ranks, plugins=[TorchCollective()])
    is_victim = int(os.environ.get("LOCAL_RANK", 0)) == args.victim
    fabric.launch(restartable(train), args, Saboteur(args.fault if is_victim else "none", args.at))


if __name__ == "__main__":
    main()
