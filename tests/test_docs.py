"""The manual's Python runs, on 4 ranks, and its links lead somewhere."""

import ast
import os
import re
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from harness import ROOT, in_processes
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Model, new_fabric, new_trainer

import fabric_pg
from fabric_pg._diagnosis.reasons import Reason

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}
MESH = {"dp": -1, "tp": 2}


class Plain(Model):
    def teardown(self, stage):
        pass


def taken_for_granted(code):
    """What a block uses without showing where it comes from."""
    names = {name: getattr(fabric_pg, name) for name in fabric_pg.__all__}
    names |= {"L": L, "torch": torch, "torchmetrics": torchmetrics, "signal": signal, "Path": Path}
    names |= {"Model": Plain, "ModelCheckpoint": ModelCheckpoint, "state": {}, "loader": range(3), "batch": [0]}
    names |= {name: torch.ones(1, requires_grad=True) for name in ("embeddings", "own_embeddings")}
    names |= {"tensor": torch.ones(2), "loss": torch.ones(())}
    # The fault waits for all ranks to enter `train`, or a slow one would get it from `launch`, outside the block.
    names["train"] = lambda fabric: (fabric.barrier(), 1 / fabric.global_rank, fabric.barrier())
    if re.search(r"(?<![\w.])(fabric|collective)[.)]", code) and not re.search(
        r"L\.(Fabric|Trainer)\(|def test_", code
    ):
        (fabric := new_fabric(4, mesh=MESH)).launch()
        names |= {
            "fabric": fabric,
            "collective": fabric.collective,
            "train_on": lambda _: fabric.collective.request_stop(),
        }
    return names


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_runs(block, tmp_path):
    def work(rank):
        os.chdir(tmp_path)
        exec(BLOCKS[block], names := taken_for_granted(BLOCKS[block]))
        if "Evaluated" in names:
            assert new_trainer(4, plugin=fabric_pg.TorchCollective(mesh=MESH)).test(
                names["Evaluated"](), verbose=False
            )[0]
        for name in [name for name in names if name.startswith("test_") and rank == 0]:
            names[name]()

    in_processes(work, 4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], (target, anchor)


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("src/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    tables = (ROOT / "docs/troubleshooting.md").read_text().partition("\n## Long waits")[0]
    quotes = [quote for cell in re.findall(r"^\| (.*?) \|", tables, re.M) for quote in re.findall("`(.*?)`", cell)]
    parts = [part.strip() for quote in quotes for part in re.split(r"ranks \d, \d|\d+ s", quote)]
    unlisted = [reason for reason in Reason if not any(part in reason.template for part in parts if " " in part)]
    # The words "raised" and "died:" have rows, and the network's messages are put together from parts.
    assert {reason.name for reason in unlisted} == {
        *("RAISED", "INTERRUPTED", "RESOURCE_LIMIT", "UNPICKLABLE", "NETWORK_FAILED", "NETWORKS_DIFFER"),
        "DIED_OF",
    }
    assert [part for part in parts if part not in texts] == []
