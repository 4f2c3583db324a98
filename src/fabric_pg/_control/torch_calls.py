"""The calls that bypass the collective: DDP's, Lightning's, and plain `torch.distributed` ones.

torch's flight recorder sees them. Its summary costs microseconds and its entries tens of milliseconds, so the
entries are read only for an inquiry.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg import _compat
from fabric_pg._compat import Backend
from fabric_pg._control.ledger import WaitReport
from fabric_pg._control.program import Program
from fabric_pg._transports.process_groups import common_name

# More than DDP has buckets in flight.
_HISTORY = 128


class TorchCall(NamedTuple):
    wait: WaitReport
    is_finished: bool
    # The number of the last call that this rank has entered in the same group.
    entered: int
    history: list[str]
    timeout: float
    age: float


class TorchCalls:
    def __init__(self, groups: Callable[[], list[ProcessGroup]], program: Program) -> None:
        self._groups = groups
        self._program = program
        # The recorder may remember an earlier job's groups, whose names torch uses again.
        self._since = time.time_ns()

    def read(self) -> list[TorchCall]:
        """For each group, its first unfinished call, or else its last. Unfinished ones come first, oldest first."""
        groups = {group.group_name: group for group in self._groups() if _compat.is_registered(group)}
        entries: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for entry in _compat.recorded_calls() if groups else ():
            name, backend = entry["process_group"][0], entry["profiling_name"].partition(":")[0]
            if name in groups and not entry["is_p2p"] and entry["time_created_ns"] >= self._since:
                entries.setdefault((name, backend), []).append(entry)
        chosen = [(next((it for it in calls if not it["retired"]), calls[-1]), calls) for calls in entries.values()]
        chosen.sort(key=lambda pair: (pair[0]["retired"], pair[0]["time_created_ns"]))
        described = []
        for entry, calls in chosen:
            # The program may destroy a group at any moment.
            with contextlib.suppress(KeyError):
                described.append(self._describe(groups[entry["process_group"][0]], entry, calls))
        return described

    def hold_the_program(self) -> bool:
        """Whether the program's thread, if it stands still, does so for one of these calls."""
        return any(not call.is_finished and call.wait["blocking"] for call in self.read())

    def nccl_backends(self) -> list[Backend]:
        return [it for group in self._groups() for it in _compat.backends_of(group) if _compat.is_nccl(it)]

    def _describe(self, group: ProcessGroup, entry: dict[str, Any], calls: list[dict[str, Any]]) -> TorchCall:
        backend, _, op = entry["profiling_name"].partition(":")
        program, age = self._program, (time.time_ns() - entry["time_created_ns"]) / 1e9
        wait = WaitReport(
            group=_title(group),
            key=f"{backend}/{common_name(group)}",
            op=op,
            call=f"torch's {op}",
            source=program.line(),
            number=entry["collective_seq_id"],
            peers=dist.get_process_group_ranks(group),
            # Nothing tells whether the host waits for its GPU, but it soon will.
            blocking=backend == "nccl" or program.is_in_torch_distributed() or program.may_await_work(),
            takes_any=False,
        )
        wait["blocking"] |= program.is_cut_off
        entered = calls[-1]["collective_seq_id"]
        names = {it["collective_seq_id"]: it["profiling_name"].partition(":")[2] for it in calls[-_HISTORY:]}
        history = [names.get(number, "") for number in range(max(entered - _HISTORY, 0) + 1, entered + 1)]
        return TorchCall(wait, entry["retired"], entered, history, entry["timeout_ms"] / 1000, age)


def _title(group: ProcessGroup) -> str:
    if group is dist.group.WORLD:
        return "world"
    return group.group_name if group.group_desc == "undefined" else group.group_desc


class Standstill:
    """How long some group has had a call under way, and finished none."""

    def __init__(self) -> None:
        self._since: dict[object, float] = {}

    def measure(self, now: float) -> dict[object, float]:
        """Seconds for each such group, under a key that is new for every standstill."""
        self._since = {key: self._since.get(key, now) for key in _compat.groups_under_way()}
        return {key: now - since for key, since in self._since.items()}
