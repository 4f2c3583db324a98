"""What each rank of `fabric-pg bench` does. mpiexec runs this module."""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fabric_pg._api.collective import TorchCollective
from fabric_pg._api.gloo_collective import GlooCollective
from fabric_pg._cli.contenders import Contender, for_operation

_TURN_SECONDS = 0.005


class Task(NamedTuple):
    """Travels as JSON."""

    ops: list[str]
    sizes: list[int]
    rounds: int
    transport: str


def measure(task: Task, mpi: Any, collective: TorchCollective) -> dict[str, Any]:
    rows = [
        {
            "op": op,
            "bytes": size,
            "microseconds": _take_turns(for_operation(op, size, collective, mpi), task, collective),
        }
        for op in task.ops
        for size in ([0] if op in ("barrier", "mean") else task.sizes)
    ]
    library = None if mpi is None else mpi.Get_library_version().partition(",")[0].strip()
    return {"ranks": collective.world_size, "transport": collective.transport, "mpi": library, "rows": rows}


def _take_turns(contenders: Mapping[str, Contender], task: Task, collective: TorchCollective) -> dict[str, float]:
    """So that a noisy moment hits all alike. A turn lasts until its slowest rank is done."""

    def seconds_per_call(contender: Contender, calls: int) -> float:
        contender()
        collective.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        return collective.max((time.perf_counter() - start) / calls)

    calls = dict.fromkeys(contenders, 1)
    # A short turn is mostly the ranks' uneven start, so it takes a few to find the right length.
    for _ in range(4):
        calls = {
            name: max(round(_TURN_SECONDS / seconds_per_call(contender, calls[name])), 1)
            for name, contender in contenders.items()
        }
    rounds = [
        {name: seconds_per_call(contender, calls[name]) for name, contender in contenders.items()}
        for _ in range(task.rounds)
    ]
    return {name: round(statistics.median(times[name] for times in rounds) * 1e6, 2) for name in contenders}


def _run_under_mpiexec(task: Task, result: Path) -> None:
    mpi = importlib.import_module("mpi4py.MPI")
    rank, size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    torch.set_num_threads(1)
    collective = GlooCollective(transport=task.transport)
    with collective.setup(init_method=f"file://{result}.store", rank=rank, world_size=size, backend="gloo"):
        found = measure(task, mpi, collective)
    if rank == 0:
        result.write_text(json.dumps(found))


if __name__ == "__main__":
    _run_under_mpiexec(Task(*json.loads(sys.argv[1])), Path(sys.argv[2]))
