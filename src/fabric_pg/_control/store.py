"""The keys that a job keeps in its store."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from torch.distributed import PrefixStore, Store

from fabric_pg._c10d.stores import own_connection
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.records import RankReport

# In place of a heartbeat: the rank has closed in good order, or knows of the failure.
LEFT = "left"
FAILED = "failed"
SIGNED_OFF = (LEFT, FAILED)
Beat = int | str
# What the members of a group share to explain a long wait, under the key of the group.
_INQUIRY_KEYS = ("timeout", "warning", "finding", "departure")


def count_jobs(store: Store, rank: int, add: int = 0) -> int:
    """How many jobs `rank` has joined on this store. All ranks know their n-th job by that number."""
    return store.add(f"fabric_pg/jobs/{rank}", add)


class ControlStore:
    """One rank's client for a job's keys, which hold JSON.

    No request waits for a rank, but any can block on the network.
    """

    def __init__(self, store: Store, prefix: str, rank: int, is_shared: bool = False) -> None:
        self.prefix = prefix
        self._store = PrefixStore(prefix, own_connection(store, is_shared))
        self._rank = rank

    @classmethod
    def of_next_job(cls, store: Store, rank: int, is_shared: bool = False) -> "ControlStore":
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

    def beat(self, value: Beat) -> None:
        self._write("beat", value)

    def beats(self, ranks: Iterable[int]) -> dict[int, Beat]:
        return self._read("beat", ranks)

    def report(self, report: RankReport, is_full: bool = False) -> None:
        self._write("full-report" if is_full else "report", report)

    def reports(self, ranks: Iterable[int], is_full: bool = False) -> dict[int, RankReport]:
        return self._read("full-report" if is_full else "report", ranks)

    def end_run(self, ending: Any) -> None:
        """Record how this rank has ended its latest run."""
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
        shared = [f"{key}/{name}" for name in ("closed", "cleared", *_INQUIRY_KEYS)] if is_last else []
        for name in (*own_keys, *shared):
            self._store.delete_key(name)

    def arrive(self, meeting: str, value: Any) -> None:
        self._store.append(f"{meeting}/values", json.dumps([self._rank, value]) + "\n")  # type: ignore[attr-defined]
        self.count(f"{meeting}/arrived", add=1)

    def collect(self, meeting: str, size: int) -> dict[int, Any]:
        """Every rank's value, or none while some are missing. The last reader clears up."""
        if self.count(f"{meeting}/arrived") < size:
            return {}
        values = dict(json.loads(line) for line in self._store.get(f"{meeting}/values").splitlines())
        if self.count(f"{meeting}/read", add=1) == size:
            for key in ("values", "arrived", "read"):
                self._store.delete_key(f"{meeting}/{key}")
        return values

    def arrivals(self, meeting: str) -> set[int]:
        """For a rank that has arrived itself, and has yet to collect the values."""
        return {json.loads(line)[0] for line in self._store.get(f"{meeting}/values").splitlines()}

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
