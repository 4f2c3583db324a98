"""What a job keeps in its store. No request here waits for another rank, but all can block on the network."""

import json
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch.distributed import PrefixStore, Store, TCPStore

from fabric_pg._control.cause import Cause
from fabric_pg._control.ledger import Report

# In place of a heartbeat: the rank has closed in good order, or knows of the failure.
LEFT = "left"
FAILED = "failed"
# What the members of a group share to explain a long wait, under the key of the group.
INQUIRY_KEYS = ("timeout", "warning", "finding", "departure")


def client_behind(store: Store) -> TCPStore | None:
    """There is one if the store lives in some process, and ends with it."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def is_served(store: Store) -> bool:
    return client_behind(store) is not None


def own_connection(store: Store, is_shared: bool = False) -> Store:
    """A `TCPStore` client takes one request at a time, so another thread's wait would block ours.

    Use it sparingly: torch looks up the peer's name for each connection, which can take seconds. With `is_shared`
    it gives the same keys on the connection that there is.
    """
    if (client := client_behind(store)) is None:
        return store
    if hasattr(store, "clone"):
        return store if is_shared else cast(Store, store.clone())
    # Before 2.8, torch does not tell a store's prefixes, so a name that is kept under them stands in.
    name = store.compare_set("fabric_pg/name", "", uuid.uuid4().hex).decode()
    return PrefixStore(name, client if is_shared else TCPStore(client.host, client.port))


def count_jobs(store: Store, rank: int, add: int = 0) -> int:
    """How many jobs `rank` has joined on this store. All ranks know their n-th job by that number."""
    return store.add(f"fabric_pg/jobs/{rank}", add)


class Board:
    def __init__(self, store: Store, prefix: str, rank: int, is_shared: bool = False) -> None:
        self.prefix = prefix
        self._store = PrefixStore(prefix, own_connection(store, is_shared))
        self._rank = rank

    @classmethod
    def of_next_job(cls, store: Store, rank: int, is_shared: bool = False) -> "Board":
        return cls(store, f"fabric_pg/{count_jobs(store, rank, add=1)}", rank, is_shared)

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

    def note_ending(self, ending: Any) -> None:
        """Of this rank's latest run."""
        self._write("ending", ending)
        self.count("ended", add=1)

    def endings(self, ranks: Iterable[int]) -> dict[int, Any]:
        return self._read("ending", ranks)

    def put(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def get(self, key: str) -> Any:
        """None if nothing was put there."""
        return json.loads(self._peek(key) or "null")

    def claim(self, key: str, occasion: Any, value: Any) -> Any:
        """The first value that any rank has given for this occasion. The key holds only the latest occasion."""
        while not (current := self._peek(key)) or json.loads(current)[0] != occasion:
            self._store.compare_set(key, current, json.dumps([occasion, value]))
        return json.loads(current)[1]

    def declare(self, name: str, ranks: Sequence[int]) -> None:
        """Note which ranks this rank gave for its group of this name."""
        self._write(f"declared/{json.dumps(name)}", ranks)

    def withdraw_declaration(self, name: str) -> None:
        # A reader that has just seen the key would block if it were deleted.
        self._write(f"declared/{json.dumps(name)}", None)

    def declarations(self, name: str, ranks: Iterable[int]) -> dict[int, list[int]]:
        declared = self._read(f"declared/{json.dumps(name)}", ranks)
        return {rank: members for rank, members in declared.items() if members is not None}

    def clear_group(self, key: str, size: int, own_keys: Iterable[str]) -> None:
        """Each member calls this once it has closed the group. The last also deletes what they have shared."""
        is_last = self.count(f"{key}/cleared", add=1) == size
        shared = [f"{key}/{name}" for name in ("closed", "cleared", *INQUIRY_KEYS)] if is_last else []
        for name in (*own_keys, *shared):
            self._store.delete_key(name)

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

    def arrivals(self, meeting: str) -> set[int]:
        """For a rank that has arrived itself, and has yet to collect the notes."""
        return {json.loads(line)[0] for line in self._store.get(f"{meeting}/notes").splitlines()}

    def count(self, key: str, add: int = 0) -> int:
        return self._store.add(key, add)

    def _peek(self, key: str) -> str:
        """Unlike `get`, it does not wait for a missing key. It leaves an empty value in its place."""
        return self._store.compare_set(key, "", "").decode()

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
