"""The command line. This file imports no torch, so that `--help` answers at once."""

import importlib
import json
import os
import sys
import textwrap
from collections.abc import Sequence

from fabric_pg._cli.parser import parse

# These need no Lightning, and `run` no torch either.
_LIGHT_COMMANDS = ("run", "top", "report")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    return int(importlib.import_module(f"{__name__}.{options.command}").run(options))


def answer_early() -> None:
    """If the package is being imported to run the command line, do now what needs no more of it, and exit."""
    if _is_running() and parse().command in _LIGHT_COMMANDS:
        sys.exit(main())


def answer_unusable(what: str, cure: str) -> None:
    """If the package was being imported to run the command line, and cannot be, exit with that as the one problem."""
    if not _is_running():
        return
    options = parse()
    if options.command != "doctor":
        sys.exit(f"fabric-pg {options.command}: {what}\n{cure}")
    if options.json:
        print(json.dumps({"ok": False, "problems": [{"what": what, "cure": cure, "ranks": []}], "notes": []}, indent=2))
    else:
        print("Problems", textwrap.indent(f"1. {what}\n   Cure: {cure}", "  "), sep="\n")
    sys.exit(1)


def _is_running() -> bool:
    if not sys.argv:
        return False
    # While Python looks for the module of `-m`, that stands in for the program's name.
    is_module = sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] in ("fabric_pg", "-mfabric_pg")
    return is_module or os.path.basename(sys.argv[0]).removesuffix(".exe") == "fabric-pg"
