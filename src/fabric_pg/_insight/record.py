"""Writes the record of a failure: `failure.json`, a timeline, and torchrun's error file.

Each rank leaves its part in the folder and in the store. The rank that can reach the store the longest puts them
together. Since that rank may be gone or on another host, so does the first to ask in each folder, from the files alone.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from torch.distributed import Store

from fabric_pg._control import journal
from fabric_pg._control.journal import Span
from fabric_pg._control.plane import ControlPlane, FailureRecorder
from fabric_pg._control.store import LEFT, ControlStore
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.timeline import SpanRecord, chrome_trace
from fabric_pg._insight.folder import FAILURE_FILE, FORMAT_VERSION, TIMELINE_FILE, Address, JobFolder, write_json
from fabric_pg._insight.status import RankStatus, StatusWriter
from fabric_pg._process.clock import Deadline
from fabric_pg._process.fates import Fate
from fabric_pg._process.logs import log, logging_errors
from fabric_pg._process.threads import Task

TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
_TOPIC = "record"
# Of all ranks together.
_MOST_SPANS = 20_000
_CALLS = 8
# A rank that is alive hears of the failure within a tick.
_TICKS_FOR_PARTS = 8
# torch's look-up of the store's name can take 5 s.
_CONNECT_SECONDS = 6.0


class Part(TypedDict):
    """What one rank knows when the job fails. The keys of the last two are ranks."""

    status: RankStatus
    spans: list[SpanRecord]
    warnings: list[str]
    others: dict[str, RankStatus]
    fates: dict[str, Fate]


class Recorder(FailureRecorder):
    """For a generation of several ranks, once its folder has a name."""

    def __init__(
        self,
        control: ControlPlane,
        address: Address,
        folder: JobFolder,
        status: StatusWriter,
        warnings: list[str],
        last_words: Callable[[ControlStore], None],
        store: Store,
    ) -> None:
        """`warnings` grows with the job's. `last_words` may add one, while there is still a store."""
        self._control = control
        self._last_words = last_words
        self._address = address
        self._folder = folder
        self._status = status
        self._warnings = warnings
        self._store: Store | None = store
        self._taken: tuple[RankStatus, list[Span]] | None = None
        self._task: Task[None] | None = None

    def prepare(self, cause: Cause) -> Cause:
        with logging_errors("see where this rank's program is"):
            spans = list(self._control.journal.spans) + self._control.journal.open_spans()
            self._taken = self._taken or (self._status.take(_CALLS), spans)
        folder = self._folder.path
        return cause if folder is None or self._taken is None else cause.recorded_in(folder / FAILURE_FILE)

    def begin(self, cause: Cause) -> None:
        store, self._store = self._store, None
        with logging_errors("record the failure"):
            self._task = Task("record", lambda: self._run(cause, store))

    def post(self, store: ControlStore) -> None:
        with logging_errors("record the failure"):
            self._last_words(store)
            if self._taken is not None:
                store.post(_TOPIC, self._own_part())

    def wait(self, seconds: float) -> None:
        if self._task is not None:
            self._task.poll(seconds)

    def close(self) -> None:
        """It must not keep the store's server up."""
        self._store = None

    def _run(self, cause: Cause, store: Store | None) -> None:
        with logging_errors("write torchrun's error file"):
            _tell_torchrun(cause)
        if (folder := self._folder.path) is None or self._taken is None:
            return
        with logging_errors("record the failure"):
            try:
                (folder / "ranks").mkdir(0o700, parents=True, exist_ok=True)
                write_json(_part_path(folder, self._control.rank), self._own_part())
                self._write_if_chosen(cause, folder, store)
            except OSError as error:
                log.warning("The record of the failure could not be written: %s", error)

    def _own_part(self) -> Part:
        assert self._taken is not None
        control, (status, spans) = self._control, self._taken
        to_wall_clock, fates = time.time() - journal.now(), self._local_fates()
        return Part(
            status=status,
            spans=[_describe(span, to_wall_clock) for span in spans[-max(_MOST_SPANS // control.size, 16) :]],
            warnings=list(self._warnings),
            others={str(rank): other for rank, other in self._status.of_next_rank.items()},
            fates={str(rank): fate for rank, fate in fates.items()},
        )

    def _local_fates(self) -> dict[int, Fate]:
        """Of those at fault. The others end of the failure itself."""
        cause = self._control.failure.cause
        return {rank: fate for rank in (cause.ranks if cause else ()) if (fate := self._control.fates.of(rank))}

    def _write_if_chosen(self, cause: Cause, folder: Path, store: Store | None) -> None:
        control, lost = self._control, set(cause.ranks if cause.is_loss else ()) - {self._control.rank}
        leader = min(set(range(control.size)) - lost) if control.store_host is None else control.store_host
        is_first = _is_first_in(folder)
        is_leader = leader == control.rank and not control.has_lost_store
        if not (is_leader or is_first):
            return
        parts, others = self._collect(folder, set(range(control.size)) - lost, store if is_leader else None)
        spans = {rank: part["spans"] for rank, part in parts.items()}
        hosts = {rank: part["status"]["host"] for rank, part in parts.items()}
        path = folder / FAILURE_FILE
        # A leader that was frozen wakes up to another cause than the others have had.
        overwrite = is_leader and not (path.exists() and json.loads(path.read_bytes())["message"] != cause.message)
        write_json(folder / TIMELINE_FILE, chrome_trace(spans, hosts), overwrite)
        write_json(path, self._assemble(cause, parts, others), overwrite)

    def _collect(
        self, folder: Path, awaited: set[int], store: Store | None
    ) -> tuple[dict[int, Part], dict[int, RankStatus]]:
        """The parts, and the last statuses of ranks that have left none."""
        control, seconds = self._control, _TICKS_FOR_PARTS * self._control.tick
        parts: dict[int, Part] = {}
        others: dict[int, RankStatus] = {}

        def have_all() -> bool:
            exited = control.processes.exited(missing := [rank for rank in range(control.size) if rank not in parts])
            for rank in missing:
                with contextlib.suppress(FileNotFoundError):
                    parts[rank] = json.loads(_part_path(folder, rank).read_bytes())
            return all(rank in parts or rank in exited or rank not in awaited for rank in missing)

        def ask_store() -> None:
            assert store is not None
            client = ControlStore(store, control.store_prefix, control.rank)

            def have_all_posted() -> bool:
                missing = set(range(control.size)) - parts.keys()
                gone = {rank for rank, beat in client.beats(missing).items() if beat == LEFT}
                gone.update(control.processes.exited(missing))
                parts.update(client.posts(_TOPIC, missing))
                return not awaited - parts.keys() - gone

            Deadline(seconds).poll_until(have_all_posted, control.size)
            others.update(client.statuses(self._address["name"], set(range(control.size)) - parts.keys()))

        if store is None:
            Deadline(seconds).poll_until(have_all)
        else:
            # It blocks if the store has frozen.
            asking = Task("connect", ask_store)
            asking.poll(seconds + control.tick)
            if not have_all():
                asking.poll(_CONNECT_SECONDS)
        return dict(parts), dict(others)

    def _assemble(self, cause: Cause, parts: dict[int, Part], others: dict[int, RankStatus]) -> dict[str, Any]:
        statuses = {int(rank): status for part in parts.values() for rank, status in part["others"].items()} | others
        fates = {int(rank): fate for part in parts.values() for rank, fate in part["fates"].items()}
        fates |= self._local_fates()
        processes = []
        for rank in range(self._control.size):
            known = self._control.processes.ids.get(rank)
            entry: dict[str, Any] = {"rank": rank, "host": known and known.host, "pid": known and known.pid}
            entry.update(parts[rank]["status"] if rank in parts else statuses.get(rank) or {})
            entry |= {"seen": "at the failure" if rank in parts else "earlier" if rank in statuses else "never"}
            entry.pop("count", None)
            processes.append(entry | keys_of_fate(fates.get(rank, {})))
        return {
            "version": FORMAT_VERSION,
            "error": cause.reason.error_class.__name__,
            "message": cause.message,
            "ranks": sorted(cause.ranks),
            "group": cause.group,
            "op": cause.op,
            "time": time.strftime(TIME_FORMAT),
            "program": self._address["program"],
            "job": self._address["job"],
            "generation": self._address["generation"],
            "warnings": [warning for _, part in sorted(parts.items()) for warning in part["warnings"]],
            "processes": processes,
        }


def keys_of_fate(fate: Fate) -> dict[str, Any]:
    """For a rank's entry in `processes`. The stack of a crash replaces where the rank was last seen."""
    keys: dict[str, Any] = {"signal": fate.get("signal"), "exit_code": fate.get("exit_code")}
    if fate.get("stack"):
        keys |= {"stacks": {"the thread that crashed": fate["stack"]}, "call": None, "line": ""}
    return keys


def _part_path(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank}.json"


def _is_first_in(folder: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        (folder / "ranks" / "taken").touch(0o600, exist_ok=False)
        return True
    return False


def _describe(span: Span, to_wall_clock: float) -> SpanRecord:
    is_shared = span.kind == "waiting" and span.key and span.number is not None
    return SpanRecord(
        kind="step" if span.kind.startswith("step") else span.kind,
        name=f"{span.call} in {span.group}" if span.call else span.kind,
        start=span.start + to_wall_clock,
        end=span.end + to_wall_clock,
        source=span.source,
        call_id=f"{span.key}/{span.number}" if is_shared else "",
    )


_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_written: set[str] = set()


def _tell_torchrun(cause: Cause) -> None:
    """torchrun shows this file's error if the process fails. Only a program under `@record` writes one itself."""
    if (path := os.environ.get(_ERROR_FILE)) and not os.path.exists(path):
        _written.add(path)
        # torch's `ErrorHandler` writes in place, and torchrun cannot read a file that a kill has cut short.
        text = f"fabric_pg.{cause.reason.error_class.__name__}: {cause.full_message}"
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        write_json(Path(path), {"message": {"message": text, "extraInfo": details}}, overwrite=False)


def forget_error_file() -> None:
    """For a process that goes on after a failure."""
    while _written:
        Path(_written.pop()).unlink(missing_ok=True)
