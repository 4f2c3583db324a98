"""The list of private names has all that the source uses, and this torch and Lightning have all that it lists."""

import ast
import importlib
from pathlib import Path
from types import ModuleType

import pytest
import torch
from harness import ROOT
from torchmetrics import MetricCollection, SumMetric

import fabric_pg
from fabric_pg._patches import names

SOURCE = Path(fabric_pg.__file__).parent
LIBRARIES = ("torch", "lightning", "lightning_utilities")
# The functions that take names as strings.
LOOK_UPS = ("getattr", "hasattr", "setattr", "delattr", "look_up", "internal", "importlib.import_module")
OF_PYTHON = {"_asdict", "_current_frames", "_exit", "_getframe", "_inheriting", "_make", "_replace"}
# Ours, and used outside the module that defines them.
SHARED = {"_bound_runtime", "_comm", "_counted_in", "_find_group", "_runtime"}
OF_TORCHMETRICS = {*dir(SumMetric()), *dir(MetricCollection([]))} - {*dir(torch.nn.Module())}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def uses_in(tree, namespace):
    """Full names where they begin with a library's module, and else bare attributes that the module does not define."""
    nodes = list(ast.walk(tree))
    defined = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_own(node.value)}
    defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{node.module}.{it.name}" if isinstance(node, ast.ImportFrom) else it.name for it in node.names]
            yield from (path for path in paths if path.partition(".")[0] in LIBRARIES)
        elif isinstance(node, ast.Attribute) and not node.attr.endswith("__"):
            root, _, rest = ast.unparse(node).partition(".")
            module = namespace.get(root)
            is_chain = all(map(str.isidentifier, rest.split(".")))
            if is_chain and isinstance(module, ModuleType) and module.__name__.partition(".")[0] in LIBRARIES:
                yield f"{module.__name__}.{rest}"
            elif node.attr not in defined:
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in LOOK_UPS:
            texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            yield from (name for text in texts for name in str(text).split(".") if name not in defined)


def unlisted_in(text, namespace):
    listed = [name.split(".") for name, _ in names.all_names()]
    known = {part for parts in listed for part in parts} | OF_PYTHON | SHARED
    known |= {".".join(parts[:end]) for parts in listed for end in range(2, len(parts) + 1)}
    return {use for use in uses_in(ast.parse(text), namespace) if any(map(is_private, use.split(".")))} - known


def test_every_private_name_in_the_source_is_listed():
    unlisted = []
    for path in sorted(set(SOURCE.rglob("*.py")) - {SOURCE / "__main__.py"}):
        name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
        found = unlisted_in(path.read_text(), vars(importlib.import_module(name)))
        if path.parent.name == "_metrics":
            found -= OF_TORCHMETRICS
        unlisted += [f"{name}: {use}" for use in sorted(found)]
    assert not unlisted, (
        f"Add these to NAMES in {names.__name__}, with a condition if only some builds or versions have them. "
        f"If one is ours, add it to SHARED in {Path(__file__).relative_to(ROOT)}.\n" + "\n".join(unlisted)
    )


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("torch._C.novelty()", "torch._C.novelty"),
        ("native_c10d.Novelty", "torch._C._distributed_c10d.Novelty"),
        ("torch.cuda._world", "torch.cuda._world"),
        ("backend.options._novelty = 1", "_novelty"),
        ("from torch._dynamo import novelty", "torch._dynamo.novelty"),
        ("getattr(backend, '_novelty', None)", "_novelty"),
        ("internal(trainer, f'{loops}._Novelty')", "_Novelty"),
    ],
)
def test_the_scan_finds_a_new_name(code, name):
    assert unlisted_in(code, {"torch": torch, "native_c10d": torch._C._distributed_c10d}) == {name}


def test_no_listed_name_is_missing_here():
    # A KeyError here is a new root of a patch's path, which needs a row in `_HOLDERS`.
    assert names.find_missing() == []
