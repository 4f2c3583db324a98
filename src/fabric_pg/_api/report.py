"""`Report`: what `collective.report()` returns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._diagnosis.stragglers import Timings, attribute, explain, find_stragglers
from fabric_pg._text import align_columns

_MOST_RANKS = 16
_MOST_LINES = 10
# Every rank gets them all.
_MOST_WAITS = 2000


@dataclass(frozen=True)
class Wait:
    """One rank's seconds in one kind of call at one source line.

    Attributes:
        waited: How long the call has blocked this rank, or on a GPU its stream.
        waited_for: How much less that is than for most members, and so how long they have waited for this rank.
    """

    rank: int
    group: str
    call: str
    source: str
    waited: float
    waited_for: float


@dataclass(frozen=True)
class Report:
    """Where the job's time has gone since the launch or the last recovery. It is the same on all ranks.

    Attributes:
        stragglers: The global ranks that steadily cost the job over 10% of its time in its latest steps, worst first.
        verdicts: A sentence on each of these.
        seconds: The time that the figures cover.
        waited: By rank, the seconds for which collectives have blocked it.
        waited_for: By rank, the seconds for which the others have waited for it.
        loading: By rank, the seconds for which it has waited for a `DataLoader`.
        saving: By rank, the seconds for which it has written checkpoints.
        waits: The same by group and source line, for each rank's longest waits, and 2,000 at most.
    """

    stragglers: tuple[int, ...]
    verdicts: tuple[str, ...]
    seconds: float
    waited: tuple[float, ...]
    waited_for: tuple[float, ...]
    loading: tuple[float, ...]
    saving: tuple[float, ...]
    waits: tuple[Wait, ...]

    def __str__(self) -> str:
        title = f"{len(self.waited)} ranks, {self.seconds:.1f} s"
        blocks = [[title, *(self.verdicts or ["No rank is a straggler."])], self._by_rank(), self._by_line()]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def _by_rank(self) -> list[str]:
        ranks = sorted(range(len(self.waited)), key=lambda rank: (rank not in self.stragglers, -self.waited_for[rank]))
        columns = (self.waited, self.waited_for, self.loading, self.saving)
        rows = [(str(rank), *(f"{column[rank]:.2f} s" for column in columns)) for rank in sorted(ranks[:_MOST_RANKS])]
        lines = align_columns([("Rank", "Waited", "Waited for", "Loading data", "Saving"), *rows], figures_from=0)
        return lines + ([f"and {len(ranks) - _MOST_RANKS:,} more"] if len(ranks) > _MOST_RANKS else [])

    def _by_line(self) -> list[str]:
        sites = defaultdict(list)
        for wait in self.waits:
            sites[wait.source or "-", wait.call, wait.group].append(wait)
        longest = sorted(sites.items(), key=lambda site: -max(wait.waited for wait in site[1]))[:_MOST_LINES]
        rows = [(*site, *_who_waited(waits)) for site, waits in longest]
        return align_columns([("Line", "Call", "Group", "Who waited", "For", "Up to"), *rows], 5) if rows else []


def _who_waited(waits: Sequence[Wait]) -> tuple[str, str, str]:
    longest = max(wait.waited for wait in waits)
    late = {wait.rank for wait in waits if wait.waited_for > max(longest / 3, 0.005)}
    waiters = {wait.rank for wait in waits if wait.waited} - late
    return name_ranks(waiters) if waiters else "-", name_ranks(late) if late else "-", f"{longest:.2f} s"


def build_report(timings: Mapping[int, Timings]) -> Report:
    """`timings` has every rank."""
    found, rows = find_stragglers({rank: own["pace"] for rank, own in timings.items()}), attribute(timings)
    waited_for = dict.fromkeys(timings, 0.0)
    for row in rows:
        waited_for[row.rank] += row.waited_for
    kept = set(sorted(rows, key=lambda row: (-row.waited_for, -row.waited))[:_MOST_WAITS])
    return Report(
        stragglers=tuple(straggler.rank for straggler in found),
        verdicts=tuple(f"Rank {one.rank} is a straggler: {explain(one, rows)}." for one in found),
        seconds=max(own["seconds"] for own in timings.values()),
        waited=tuple(own["waited"] for own in timings.values()),
        waited_for=tuple(waited_for.values()),
        loading=tuple(own["loading"] for own in timings.values()),
        saving=tuple(own["saving"] for own in timings.values()),
        waits=tuple(Wait(*row) for row in rows if row in kept),
    )
