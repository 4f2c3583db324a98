"""Reads torch's flight recorder. Its summary costs microseconds and its entries tens of milliseconds."""

import contextlib
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import native_c10d
from fabric_pg._c10d.groups import common_name
from fabric_pg._c10d.tables import is_registered
from fabric_pg._control.tracker import WORLD
from fabric_pg._diagnosis.records import OpRecord

HAS_GLOO_RECORDER = hasattr(native_c10d, "_dump_fr_trace")
# More than DDP has buckets in flight.
_HISTORY = 128

_Entry = dict[str, Any]


class RecordedCall(NamedTuple):
    """A call in the flight recorder."""

    record: OpRecord
    is_finished: bool
    # The sequence number of the last call that this rank has entered in the same group, and the names up to it.
    entered: int
    history: list[str]
    timeout: float
    age: float


class FlightRecorder:
    """The recorder's entries for the groups of one generation."""

    def __init__(self, groups: Callable[[], list[ProcessGroup]]) -> None:
        self._groups = groups
        # It may remember an earlier job's groups, whose names torch uses again.
        self._since = time.time_ns()

    def read(self, source: Callable[[], str], is_waiting: Callable[[], bool]) -> list[RecordedCall]:
        """The two functions say where the program is, and whether it may be blocked in a collective."""
        groups = {str(group.group_name): group for group in self._groups() if is_registered(group)}
        entries: dict[tuple[str, str], list[_Entry]] = defaultdict(list)
        for entry in recorded_calls() if groups else ():
            name, backend = entry["process_group"][0], entry["profiling_name"].partition(":")[0]
            if name in groups and not entry["is_p2p"] and entry["time_created_ns"] >= self._since:
                entries[name, backend].append(entry)
        calls = []
        for (name, _), history in entries.items():
            # The program may destroy a group at any moment.
            with contextlib.suppress(KeyError):
                calls.append(_describe(groups[name], history, source(), is_waiting()))
        return sorted(calls, key=lambda call: (call.is_finished, -call.age))


def _describe(group: ProcessGroup, entries: list[_Entry], source: str, is_waiting: bool) -> RecordedCall:
    entry = next((entry for entry in entries if not entry["retired"]), entries[-1])
    backend, _, op = entry["profiling_name"].partition(":")
    title = group.group_name if group.group_desc == "undefined" else group.group_desc
    record = OpRecord(
        group=WORLD if group is dist.group.WORLD else title,
        key=f"{backend}/{common_name(group)}",
        op=op,
        call=f"torch's {op}",
        source=source,
        number=entry["collective_seq_id"],
        peers=dist.get_process_group_ranks(group),
        # Nothing tells whether the host waits for its GPU, but it soon will.
        blocking=backend == "nccl" or is_waiting,
        needs_one_peer=False,
    )
    entered, age = entries[-1]["collective_seq_id"], (time.time_ns() - entry["time_created_ns"]) / 1e9
    names = {other["collective_seq_id"]: other["profiling_name"].partition(":")[2] for other in entries[-_HISTORY:]}
    history = [names.get(number, "") for number in range(max(entered - _HISTORY, 0) + 1, entered + 1)]
    return RecordedCall(record, entry["retired"], entered, history, entry["timeout_ms"] / 1000, age)


def recorded_calls() -> list[_Entry]:
    """The entries of all recorders, oldest first for each backend."""
    return [entry for dump in _dump(with_entries=True) for entry in dump.get("entries", ())]


def groups_under_way() -> set[tuple[object, ...]]:
    """The backends that may have an unfinished call, each with how far it has come."""
    return {
        (recorder, backend, begun, finished)
        for recorder, dump in enumerate(_dump(with_entries=False))
        for backend, status in dump.get("pg_status", {}).items()
        if (begun := int(status["last_enqueued_collective"])) > (finished := int(status["last_completed_collective"]))
    }


def is_gloo_known_to_be_idle() -> bool:
    """False also if the recorder is missing or switched off."""
    return HAS_GLOO_RECORDER and bool(_dump(with_entries=False)[0].get("pg_status")) and not groups_under_way()


def _dump(with_entries: bool) -> list[dict[str, Any]]:
    """Gloo's recorder, then NCCL's."""
    dumps = [getattr(native_c10d, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace")]
    # The JSON variants are several times slower. The other arguments ask for no stacks, and for finished calls too.
    return [pickle.loads(dump(with_entries, False, False)) for dump in dumps if dump is not None]
