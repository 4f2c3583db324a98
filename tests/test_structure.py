"""The rules of docs/design.md, checked on the source."""

import ast
import graphlib
import re
from typing import get_args

from harness import ROOT

from fabric_pg._process.threads import Role
from fabric_pg._runtime.states import TRANSITIONS

SOURCE = ROOT / "src/fabric_pg"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in sorted(SOURCE.rglob("*.py"))
}
# For the sake of `--help`.
UPWARD = {("__init__", "_cli")}
DESIGN = (ROOT / "docs/design.md").read_text()


def nodes(kind, *layers):
    for name, tree in MODULES.items():
        if not layers or name.partition(".")[0] in layers:
            yield from ((name, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports(*layers):
    """Also those inside functions, and those for type checkers."""
    for name, node in nodes(ast.Import | ast.ImportFrom, *layers):
        for alias in node.names:
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.startswith("fabric_pg."):
                target = path.removeprefix("fabric_pg.")
                yield name, target if target in MODULES else target.rpartition(".")[0] or "__init__"


def section(title):
    return DESIGN.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_no_module_imports_from_a_layer_above_it():
    rows = re.findall(r"^\| (`.*?) \|", section("Layers"), re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    assert depths.keys() == {name.partition(".")[0] for name in MODULES}
    layers = {(name.partition(".")[0], target.partition(".")[0]) for name, target in {*imports()} - UPWARD}
    assert {(layer, target) for layer, target in layers if depths[target] < depths[layer]} == set()


def test_there_is_no_import_cycle():
    graph = graphlib.TopologicalSorter()
    for name, target in imports():
        if (name, target) not in UPWARD and name != target:
            graph.add(name, target)
    assert len(list(graph.static_order())) > len(MODULES) / 2


def test_few_modules_lie_loose():
    assert len(list(SOURCE.glob("*.py"))) <= 8


def test_the_test_folders_mirror_the_source():
    packages = {path.parent.name.lstrip("_") for path in SOURCE.glob("*/__init__.py")}
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == packages


def test_the_design_names_only_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|c))`", DESIGN)
    assert len(paths) > 40
    assert [path for path in paths if not (SOURCE / path).exists() and not (ROOT / path).exists()] == []


def test_lightnings_hooks_see_the_job_through_the_runtime_alone():
    inner = {"generation", "current", "control"}
    reached = {ast.unparse(node) for _, node in nodes(ast.Attribute, "_lightning") if node.attr in inner}
    # Those are Lightning's.
    assert {name for name in reached if not name.endswith("progress.current")} == set()
    used = {target for _, target in imports("_lightning") if target.startswith("_runtime.")}
    assert used == {"_runtime.runtime", "_runtime.runs", "_runtime.launch", "_runtime.retry", "_runtime.committing"}


def test_no_object_of_the_job_is_written_from_outside():
    layers = ("_api", "_lightning", "_runtime", "_elastic", "_foreign", "_network", "_control", "_diagnosis")
    stores = (node for _, node in nodes(ast.Attribute, *layers) if isinstance(node.ctx, ast.Store))
    written = {node.attr for node in stores if ast.unparse(node.value) not in ("self", "_history")}
    fields = (node for _, node in nodes(ast.Attribute, *layers) if isinstance(node.ctx, ast.Store))
    # The rest belong to Python or to Lightning, and so does this one on the object that it is written to.
    assert written & {node.attr for node in fields if ast.unparse(node.value) == "self"} == {"batches"}


def test_there_is_one_clock_and_one_place_that_starts_threads():
    def users(*functions):
        return {name for name, node in nodes(ast.Attribute) if ast.unparse(node) in functions}

    assert users("threading.Thread", "threading.Timer") == {"_process.threads"}
    # The transports spin for microseconds, and `testing` compares times between processes.
    others = {"_transports.shm.transport", "_transports.p2p.mailbox", "testing._ranks"}
    assert users("time.monotonic", "time.sleep") == {"_process.clock", *others}


def test_the_design_has_every_thread_and_every_transition():
    assert {role for role in get_args(Role) if f"`{role}`" not in section("Threads")} == set()
    rows = re.findall(r"^\| ([A-Z, ]+) \| ([A-Z]+) \|", section("States"), re.MULTILINE)
    drawn = {(state, target) for states, target in rows for state in states.split(", ")}
    assert drawn == {(state.name, target.name) for state, targets in TRANSITIONS.items() for target in targets}


def test_every_module_and_class_says_what_it_is():
    assert [name for name, tree in MODULES.items() if not ast.get_docstring(tree)] == []
    assert [(name, node.name) for name, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []
