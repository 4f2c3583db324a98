"""Train a small character-level language model on a data x tensor-parallel mesh.

    python examples/train.py                     # 4 ranks as 2 x 2, on Python's own help texts
    python examples/train.py --text book.txt
    python examples/train.py --dp 1 --tp 1       # one process, the same losses

Along "dp", ranks take different rows of each batch and average their gradients. Along "tp", they hold different
attention heads and hidden units, and add up their outputs.
"""

import argparse
import codecs
import json
import math
import pydoc_data.topics
import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from fabric_pg import TorchCollective

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 96, 4, 2, 48, 32
LEARNING_RATE = 6e-3


class EnterShards(torch.autograd.Function):
    """Every shard reads the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, grad):
        return ctx.group.sum(grad), None


def shard(rows, columns, dim, group):
    """Every rank draws the whole matrix from the same seed, and keeps its part."""
    whole = torch.randn(rows, columns) / math.sqrt(2 * columns)
    return nn.Parameter(whole.chunk(group.world_size, dim)[group.rank].clone())


class Block(nn.Module):
    def __init__(self, tp):
        super().__init__()
        self.tp = tp
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = shard(3 * WIDTH, WIDTH, 0, tp), shard(WIDTH, WIDTH, 1, tp)
        self.up, self.down = shard(4 * WIDTH, WIDTH, 0, tp), shard(WIDTH, 4 * WIDTH, 1, tp)

    def forward(self, x):
        qkv = F.linear(EnterShards.apply(self.attention_norm(x), self.tp), self.qkv)
        q, k, v = qkv.unflatten(-1, (-1, 3, WIDTH // HEADS)).permute(3, 0, 2, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        # All shards go on with the same sum and hold the same loss, so each needs only its own gradient.
        x = x + self.tp.sum(F.linear(heads, self.mix), grad="local")
        hidden = F.gelu(F.linear(EnterShards.apply(self.mlp_norm(x), self.tp), self.up))
        return x + self.tp.sum(F.linear(hidden, self.down), grad="local")


class Model(nn.Module):
    def __init__(self, characters, tp):
        super().__init__()
        self.character, self.position = nn.Embedding(characters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        blocks = [Block(tp) for _ in range(LAYERS)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, codes):
        return self.layers(0.3 * (self.character(codes) + self.position.weight[: codes.shape[1]]))


@torch.no_grad()
def write(model, start, tp, length=240):
    codes = start[None]
    for _ in range(length):
        choice = torch.multinomial((model(codes[:, -CONTEXT:])[:, -1] / 0.7).softmax(-1), 1)
        # The shards must go on from the same character.
        codes = torch.cat([codes, tp.share(choice)], dim=1)
    return codes[0].tolist()


def train(fabric, text, steps, losses_file):
    dp, tp = fabric.collective["dp"], fabric.collective["tp"]
    alphabet = sorted(set(text))
    code_of = {character: code for code, character in enumerate(alphabet)}
    codes = torch.tensor([code_of[character] for character in text], device=fabric.device)
    windows = codes.unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)
    model = fabric.setup(Model(len(alphabet), tp))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    losses = []
    progress = tqdm(range(steps), desc=f"dp={dp.world_size} x tp={tp.world_size}", disable=not fabric.is_global_zero)
    for _ in progress:
        batch = windows[torch.randint(len(windows), (BATCH,)).chunk(dp.world_size)[dp.rank]]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        schedule.step()
        losses.append(dp.mean(loss.item()))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    if dp.rank == 0:
        sample = "".join(alphabet[code] for code in write(model.module, codes[:1], tp))
        fabric.print(f"\nThe loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model writes:\n\n{sample}")
    if losses_file and fabric.is_global_zero:
        losses_file.write_text(json.dumps(losses))


def read_text(name):
    try:
        data = Path(name).read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 text: it has NUL bytes. Save it as UTF-8.")
    if len(text) <= CONTEXT:
        raise argparse.ArgumentTypeError(f"{name} has {len(text)} characters, and training needs over {CONTEXT}.")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=read_text, metavar="FILE", help="a UTF-8 text to learn")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--dp", type=int, default=2, choices=[1, 2, 4, 8], help="data-parallel ranks")
    parser.add_argument("--tp", type=int, default=2, choices=[1, 2, 4], help="tensor-parallel ranks")
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write the loss of every step here, as JSON")
    args = parser.parse_args()
    # The text may have characters that the terminal lacks.
    sys.stdout.reconfigure(errors="replace")
    if args.steps < 1:
        parser.error("--steps must be 1 or more")

    ranks = args.dp * args.tp
    fabric = L.Fabric(
        accelerator="cuda" if torch.cuda.device_count() >= ranks else "cpu",
        devices=ranks,
        plugins=[TorchCollective(mesh={"dp": args.dp, "tp": args.tp}, data_parallel="dp")],
    )
    fabric.launch(train, args.text or "\n".join(pydoc_data.topics.topics.values()), args.steps, args.losses)


if __name__ == "__main__":
    main()
