"""`fabric-pg bench`: starting the ranks, and showing what they have measured."""

import argparse
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from fabric_pg import testing
from fabric_pg._api.gloo_collective import GlooCollective
from fabric_pg._cli import timing
from fabric_pg._cli.console import lines_of, table

_DEADLINE = 24 * 3600
_TITLES = {"gloo": "Gloo", "mpi": "MPI", "local_add": "one add_"}


def run(options: argparse.Namespace) -> int:
    task = timing.Task(options.ops, options.sizes, options.rounds, options.transport)
    mpiexec = None if options.no_mpi else _find_mpiexec()
    try:
        GlooCollective(transport=task.transport)
        if mpiexec is None:
            measure = functools.partial(timing.measure, task, None)
            found = testing.run(measure, options.ranks, deadline=_DEADLINE, transport=task.transport)[0]
        else:
            found = _run_with_mpi(mpiexec, task, options.ranks)
    except (ValueError, RuntimeError) as error:
        print(f"fabric-pg bench: {error}", file=sys.stderr)
        return 1
    print(json.dumps(found, indent=2) if options.json else _as_text(found))
    return 0


def _find_mpiexec() -> str | None:
    if importlib.util.find_spec("mpi4py") is None:
        return None
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def _run_with_mpi(mpiexec: str, task: timing.Task, ranks: int) -> Any:
    # As variables, which another MPI would ignore. Bound to one core, Gloo's threads would be at a disadvantage.
    settings = {
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [mpiexec, "-n", str(ranks), sys.executable, "-m", timing.__name__, json.dumps(task), str(result)]
        code = subprocess.call(command, env=settings | os.environ, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        if not result.exists():
            raise RuntimeError(f"{mpiexec} ended with code {code} and no result. To do without it, give --no-mpi.")
        return json.loads(result.read_text())


def _as_text(found: dict[str, Any]) -> str:
    rivals = [name for name in _TITLES if any(name in row["microseconds"] for row in found["rows"])]
    headings, lines = ["Call", "Size", "fabric_pg", *(_TITLES[name] for name in rivals)], []
    for row in found["rows"]:
        times = row["microseconds"]
        own = times["fabric_pg"]
        cells = (f"{times[name]:,.1f} {f'({times[name] / own:.1f}x)':>8}" if name in times else "" for name in rivals)
        lines.append([row["op"], _name_size(row["bytes"]), f"{own:,.1f}", *cells])
    title = (
        f"{found['ranks']} ranks over {found['transport']}, float32. Median microseconds a call, "
        "and in brackets how many times as long as fabric_pg."
    )
    figures = table(headings, lines, figures=range(1, len(headings)))
    return "\n".join([title, f"MPI: {found['mpi'] or 'not measured'}", "", *lines_of(figures)])


def _name_size(nbytes: int) -> str:
    unit, shift = next(
        (pair for pair in (("GB", 30), ("MB", 20), ("KB", 10)) if nbytes % (1 << pair[1]) == 0), ("B", 0)
    )
    return f"{nbytes >> shift} {unit}" if nbytes else ""
