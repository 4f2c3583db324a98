"""The keys that a job keeps in its store."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.distributed import PrefixStore, Store

from fabric_pg._c10d.stores import own_connection, tcp_client_of
from fabric_pg._control.rank_lists import pack_ranks, unpack_ranks
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.records import RankReport

# In place of a heartbeat: the rank has closed in good order, or knows of the failure.
LEFT = "left"
FAILED = "failed"
SIGNED_OFF = (LEFT, FAILED)
Beat = int | str
# What the members of a group share to explain a long wait, under the key of the group.
_INQUIRY_KEYS = ("timeout", "warning", "finding", "departure")
_MEETING_KEYS = ("values", "arrived", "minutes", "read")
# Without a prefix: a process that is started again knows nothing but the store's address.
INVITATION_KEY = "fabric_pg/invitation"


def count_jobs(store: Store, rank: int, add: int = 0) -> int:
    """How many jobs `rank` has joined on this store. All ranks know their n-th job by that number."""
    return store.add(f"fabric_pg/jobs/{rank}", add)


def status_key(job: str, rank: int) -> str:
    """It has no prefix, since torch does not tell a store's own, and `fabric-pg top` must find it."""
    return f"fabric_pg/status/{job}/{rank}"


def read_present(store: Store, keys: Mapping[int, str]) -> dict[int, Any]:
    """By rank. It leaves out the keys that are missing, since reading one would block."""
    if keys and store.check(list(keys.values())):
        return dict(zip(keys, map(json.loads, store.multi_get(list(keys.values()))), strict=True))
    pairs, half = list(keys.items()), len(keys) // 2
    return read_present(store, dict(pairs[:half])) | read_present(store, dict(pairs[half:])) if half else {}


class ControlStore:
    """One rank's client for a job's keys, which hold JSON.

    No request waits for a rank, but any can block on the network.
    """

    def __init__(self, store: Store, prefix: str, rank: int, is_shared: bool = False) -> None:
        self.prefix = prefix
        connection = own_connection(store, is_shared)
        self._store = PrefixStore(prefix, connection)
        self._without_prefix = tcp_client_of(connection) or connection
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
        self.post("beat", value)

    def beats(self, ranks: Iterable[int]) -> dict[int, Beat]:
        return self.posts("beat", ranks)

    def report(self, report: RankReport, is_full: bool = False) -> None:
        pending = [{**call, "peers": pack_ranks(call["peers"])} for call in report["pending"]]
        self.post("full-report" if is_full else "report", {**report, "pending": pending})

    def reports(self, ranks: Iterable[int], is_full: bool = False) -> dict[int, RankReport]:
        reports = self.posts("full-report" if is_full else "report", ranks)
        for report in reports.values():
            for call in report["pending"]:
                call["peers"] = unpack_ranks(call["peers"])
        return reports

    def end_run(self, ending: Any) -> None:
        """Record how this rank has ended its latest run."""
        self.post("ending", ending)
        self.count("ended", add=1)

    def endings(self, ranks: Iterable[int]) -> dict[int, Any]:
        return self.posts("ending", ranks)

    def post_status(self, job: str, status: Any) -> None:
        self._without_prefix.set(status_key(job, self._rank), json.dumps(status))

    def statuses(self, job: str, ranks: Iterable[int]) -> dict[int, Any]:
        return read_present(self._without_prefix, {rank: status_key(job, rank) for rank in ranks})

    def post_invitation(self, text: str) -> None:
        """The empty text withdraws it."""
        self._without_prefix.set(INVITATION_KEY, text)

    def has_invitation(self) -> bool:
        return self._without_prefix.check([INVITATION_KEY]) and bool(self._without_prefix.get(INVITATION_KEY))

    def post(self, topic: str, value: Any) -> None:
        """Replaces what this rank has posted on the topic before."""
        self._store.set(f"{topic}/{self._rank}", json.dumps(value))

    def posts(self, topic: str, ranks: Iterable[int]) -> dict[int, Any]:
        """Of the ranks that have any."""
        return read_present(self._store, {rank: f"{topic}/{rank}" for rank in ranks})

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

    def lower(self, key: str, value: list[int]) -> Any:
        """The least value that any rank has given."""
        while not (current := self._peek(key)) or json.loads(current) > value:
            self._store.compare_set(key, current, json.dumps(value))
        return json.loads(current)

    def declare(self, name: str, ranks: Sequence[int]) -> None:
        """Note which ranks this rank gave for its group of this name."""
        self.post(f"declared/{json.dumps(name)}", pack_ranks(ranks))

    def withdraw_declaration(self, name: str) -> None:
        # A reader that has just seen the key would block if it were deleted.
        self.post(f"declared/{json.dumps(name)}", None)

    def declarations(self, name: str, ranks: Iterable[int]) -> dict[int, list[int]]:
        declared = self.posts(f"declared/{json.dumps(name)}", ranks)
        return {rank: unpack_ranks(members) for rank, members in declared.items() if members is not None}

    def clear_group(self, key: str, size: int, own_keys: Iterable[str]) -> None:
        """Each member calls this once it has closed the group. The last also deletes what they have shared."""
        is_last = self.count(f"{key}/cleared", add=1) == size
        names = ("closed", "cleared", *_INQUIRY_KEYS, *(f"public/{name}" for name in ("summoned", *_MEETING_KEYS)))
        shared = [f"{key}/{name}" for name in names] if is_last else []
        for name in (*own_keys, *shared):
            self._store.delete_key(name)

    def summon(self, ranks: Iterable[int], topic: str) -> None:
        for rank in ranks:
            self._append(f"summons/{rank}", topic)
        self.raise_alarm()

    def take_summons(self) -> list[tuple[int, str]]:
        """Each caller and its topic. If another comes meanwhile, these are given again with it."""
        if text := self._peek(key := f"summons/{self._rank}"):
            self._store.compare_set(key, text, "")
        return list(map(json.loads, text.splitlines()))

    def arrive(self, meeting: str, value: Any, size: int) -> int:
        """Returns how many have arrived. The last one writes the minutes."""
        self._append(f"{meeting}/values", value)
        if (count := self.count(f"{meeting}/arrived", add=1)) == size:
            self._write_minutes(meeting)
        return count

    def collect(self, meeting: str, size: int) -> dict[int, Any]:
        """Every rank's value, or none while some are missing. The last reader clears up."""
        if not self._store.check([f"{meeting}/minutes"]):
            return {}
        ranks, choices, distinct = json.loads(zlib.decompress(self._store.get(f"{meeting}/minutes")))
        if self.count(f"{meeting}/read", add=1) == size:
            for key in _MEETING_KEYS:
                self._store.delete_key(f"{meeting}/{key}")
        values = list(map(json.loads, distinct))
        return {rank: values[choice] for rank, choice in zip(unpack_ranks(ranks), choices, strict=True)}

    def complete_meeting(self, meeting: str, size: int) -> None:
        """In case the last rank has died as it arrived. For one that has yet to collect the values."""
        if self.count(f"{meeting}/arrived") == size:
            self._write_minutes(meeting)

    def arrivals(self, meeting: str) -> set[int]:
        """For a rank that has arrived itself, and has yet to collect the values."""
        return {json.loads(line)[0] for line in self._store.get(f"{meeting}/values").splitlines()}

    def count(self, key: str, add: int = 0) -> int:
        return self._store.add(key, add)

    def _append(self, key: str, value: Any) -> None:
        self._store.append(key, json.dumps([self._rank, value]) + "\n")  # type: ignore[attr-defined]

    def _write_minutes(self, meeting: str) -> None:
        """All ranks read them, and most values are the same as others, or nearly."""
        values = sorted(map(json.loads, self._store.get(f"{meeting}/values").splitlines()), key=lambda row: row[0])
        distinct: dict[str, int] = {}
        choices = [distinct.setdefault(json.dumps(value), len(distinct)) for _, value in values]
        minutes = [pack_ranks([rank for rank, _ in values]), choices, list(distinct)]
        self._store.set(f"{meeting}/minutes", zlib.compress(json.dumps(minutes).encode()))  # type: ignore[arg-type]

    def _peek(self, key: str) -> str:
        """Unlike `get`, it does not wait for a missing key. It leaves an empty value in its place."""
        return self._store.compare_set(key, "", "").decode()
