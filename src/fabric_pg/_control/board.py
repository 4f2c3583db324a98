"""What a job keeps in its store. No request here waits for another rank, but all can block on the network."""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch.distributed import PrefixStore, Store, TCPStore

from fabric_pg._control.cause import Cause
from fabric_pg._control.ledger import Report

# In place of a heartbeat: the rank has closed in good order, or knows of the failure.
LEFT = "left"
FAILED = "failed"


def client_behind(store: Store) -> TCPStore | None:
    """There is one if the store lives in some process, and ends with it."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def is_served(store: Store) -> bool:
    return client_behind(store) is not None


def own_connection(store: Store) -> Store:
    """A `TCPStore` client takes one request at a time, so another thread's wait would block ours.

    Use it sparingly: torch looks up the peer's name for each connection, which can take seconds.
    """
    if (client := client_behind(store)) is None:
        return store
    if hasattr(store, "clone"):
        return cast(Store, store.clone())
    # Before 2.8, torch does not tell a store's prefixes, so a name that is kept under them stands in.
    name = store.compare_set("fabric_pg/name", "", uuid.uuid4().hex).decode()
    return PrefixStore(name, TCPStore(client.host, client.port))


def _root() -> str:
    # torchrun keeps its store when it restarts the workers.
    return f"fabric_pg/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


def count_jobs(store: Store, rank: int, add: int = 0) -> int:
    """How many jobs `rank` has joined on this store. All ranks know their n-th job by that number."""
    return store.add(f"{_root()}/jobs/{rank}", add)


class Board:
    def __init__(self, store: Store, prefix: str, rank: int) -> None:
        self.prefix = prefix
        self._store = PrefixStore(prefix, own_connection(store))
        self._rank = rank

    @classmethod
    def of_next_job(cls, store: Store, rank: int) -> "Board":
        return cls(store, f"{_root()}/{count_jobs(store, rank, add=1)}", rank)

    def alarms(self) -> int:
        """Goes up with a failure and with each roll call, so that a quiet tick is one request."""
        return self._store.add("alarms", 0)

    def raise_alarm(self) -> int:
        return self._store.add("alarms", 1)

    def inquiries(self, add: int = 0) -> int:
        """Goes up, ahead of the alarms, with each roll call that asks for full reports."""
        return self._store.add("inquiries", add)

    def departures(self, add: int = 0) -> int:
        return self._store.add("departures", add)

    def publish(self, cause: Cause) -> Cause:
        """Returns the job's first cause, which may be another."""
        first = Cause.decode(self._store.compare_set("failure", "", cause.encode()))
        self.raise_alarm()
        return first

    def failure(self) -> Cause | None:
        return Cause.decode(self._store.get("failure")) if self._store.check(["failure"]) else None

    def beat(self, value: int | str) -> None:
        self._write("beat", value)

    def beats(self, ranks: Iterable[int]) -> dict[int, int | str]:
        return self._read("beat", ranks)

    def report(self, report: Report, is_full: bool = False) -> None:
        self._write("full-report" if is_full else "report", report)

    def reports(self, ranks: Iterable[int], is_full: bool = False) -> dict[int, Report]:
        return self._read("full-report" if is_full else "report", ranks)

    def note_finding(self, topic: str, text: str) -> None:
        self._store.set(f"{topic}/finding", text)

    def finding(self, topic: str) -> str:
        return self._store.get(f"{topic}/finding").decode() if self._store.check([f"{topic}/finding"]) else ""

    def declare(self, name: str, ranks: Sequence[int] | None) -> None:
        """Note which ranks this rank gave for its group of this name, or None once that is destroyed."""
        self._write(f"declared/{json.dumps(name)}", ranks)

    def declarations(self, name: str, ranks: Iterable[int]) -> dict[int, list[int]]:
        declared = self._read(f"declared/{json.dumps(name)}", ranks)
        return {rank: members for rank, members in declared.items() if members is not None}

    def arrive(self, meeting: str, note: Any) -> None:
        self._store.append(f"{meeting}/notes", json.dumps([self._rank, note]) + "\n")  # type: ignore[attr-defined]
        self.count(f"{meeting}/arrived", add=1)

    def collect_notes(self, meeting: str, size: int) -> dict[int, Any]:
        """Everybody's note, or none while some are missing. The last reader clears up."""
        if self.count(f"{meeting}/arrived") < size:
            return {}
        notes = dict(json.loads(line) for line in self._store.get(f"{meeting}/notes").splitlines())
        if self.count(f"{meeting}/read", add=1) == size:
            for key in ("notes", "arrived", "read"):
                self._store.delete_key(f"{meeting}/{key}")
        return notes

    def count(self, key: str, add: int = 0) -> int:
        return self._store.add(key, add)

    def _write(self, topic: str, value: Any) -> None:
        self._store.set(f"{topic}/{self._rank}", json.dumps(value))

    def _read(self, topic: str, ranks: Iterable[int]) -> dict[int, Any]:
        """Leaves out the ranks that have written nothing: reading a missing key would block."""
        ranks = list(ranks)
        keys = [f"{topic}/{rank}" for rank in ranks]
        if keys and self._store.check(keys):
            return dict(zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True))
        half = len(ranks) // 2
        return self._read(topic, ranks[:half]) | self._read(topic, ranks[half:]) if half else {}
