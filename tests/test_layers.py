"""The table in docs/design.md is the law for imports."""

import ast
import re

from harness import ROOT

SOURCE = ROOT / "src/fabric_pg"


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (parts := node.module.split("."))[0] == "fabric_pg":
            yield from parts[1:2] or (alias.name for alias in node.names)


def test_no_module_imports_from_a_layer_above_it():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/design.md").read_text(), re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    upward = [
        (str(path), target)
        for path in sorted({*SOURCE.rglob("*.py")} - {*SOURCE.glob("__*__.py")})
        for target in imported_by(path)
        if depths[target] < depths[path.relative_to(SOURCE).parts[0].removesuffix(".py")]
    ]
    assert upward == []
