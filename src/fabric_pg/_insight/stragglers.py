"""Warns of a straggler in a running job. The ranks post their timings, and rank 0 compares them."""

from collections.abc import Callable

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._diagnosis.stragglers import Timings, attribute, explain, find_stragglers

TICKS_PER_LOOK = 20
# What a straggler must have cost the job.
WARN_SECONDS = 60.0
_TOPIC = "timings"
_POSTED_SITES = 3


class StragglerWatch:
    """One rank's part."""

    def __init__(self, control: ControlPlane, warn: Callable[[str], None]) -> None:
        self._control = control
        self._warn = warn
        # By rank: what it has cost, and up to which time on its own clock.
        self._costs: dict[int, tuple[float, float]] = {}
        self._named: set[int] = set()

    def look(self, store: ControlStore) -> None:
        """Runs on the store worker."""
        store.post(_TOPIC, self._control.journal.timings(_POSTED_SITES))
        if self._control.rank == 0:
            self._judge(store.posts(_TOPIC, range(self._control.size)))

    def _judge(self, timings: dict[int, Timings]) -> None:
        paces = {rank: own["pace"] for rank, own in timings.items()}
        found = {straggler.rank: straggler for straggler in find_stragglers(paces)}
        for rank, (cost, until) in list(self._costs.items()):
            if rank not in found and paces[rank]["until"] > until:
                # Not all at once, since a rank near the threshold drops out now and then.
                self._costs[rank] = (cost / 2, paces[rank]["until"])
        for rank, straggler in found.items():
            pace = paces[rank]
            cost, until = self._costs.get(rank, (0.0, pace["until"] - pace["seconds"]))
            cost += straggler.share * (pace["until"] - until)
            self._costs[rank] = (cost, pace["until"])
            if cost >= WARN_SECONDS and rank not in self._named:
                self._named.add(rank)
                who, how = describe_ranks([rank], self._control.processes), explain(straggler, attribute(timings))
                self._warn(f"{who} is a straggler: {how}. That has cost {cost:.0f} s so far.")
