"""Where this rank's time has gone: waiting for others, loading data, saving, and the rest. Its size is bounded."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fabric_pg._compat import is_in_backward
from fabric_pg._diagnosis.stragglers import Mark, Pace, SiteRecord, Timings, pace_of
from fabric_pg._transports.protocol import Call

Activity = Literal["loading", "saving"]
ON_GPU = "waiting on the GPU"

_MOST_SITES = 512
_REPORTED_SITES = 24
_MOST_MARKS = 257
_MOST_SPANS = 1000
_MOST_CALLS, _MOST_TERMS = 8, 8
# Without optimizer steps the waits set the marks, but not more often than this.
_SHORTEST_ROUND = 0.002
# A pace is of the last minute, but of at least so many marks.
_PACE_SECONDS, _FEWEST_MARKS = 60.0, 17

# Finer than the clock of the deadlines need be, and never replaced.
now = time.perf_counter


class Span(NamedTuple):
    """A stretch of time on this rank's clock."""

    kind: str
    start: float
    end: float
    # Only a wait has these.
    key: str = ""
    group: str = ""
    call: str = ""
    source: str = ""
    number: int | None = None

    @classmethod
    def of_wait(cls, kind: str, start: float, end: float, key: str, group: str, call: Call) -> "Span":
        """It does not keep the call, whose terms may be large."""
        return cls(kind, start, end, key, group, call.api or call.op, call.source, call.number)


@dataclass(slots=True)
class Tally:
    """The waits in one group, or at one line."""

    group: str
    count: int = 0
    on_host: float = 0.0
    on_gpu: float = 0.0

    @property
    def seconds(self) -> float:
        """The host and the GPU may have waited at the same time."""
        return max(self.on_host, self.on_gpu)

    def add(self, seconds: float, is_on_gpu: bool) -> None:
        self.count += 1
        if is_on_gpu:
            self.on_gpu += seconds
        else:
            self.on_host += seconds


class Journal:
    """The program's threads write it, and any may read it. It has no lock: a lost update only blurs a figure."""

    def __init__(self) -> None:
        self.spans: deque[Span] = deque(maxlen=_MOST_SPANS)
        # The latest calls, with their group's name.
        self.calls: deque[tuple[str, Call]] = deque(maxlen=_MOST_CALLS)
        self.activity: Activity | None = None
        self._thread = threading.get_ident()
        self._waited = Tally("")
        self._waiting_since: float | None = None
        self._spent = {"loading": 0.0, "saving": 0.0}
        self._depth = 0
        self._activity_began = (0.0, 0.0)
        self._groups: dict[str, Tally] = {}
        # By the group's key, the function called, and the line.
        self._sites: dict[tuple[str, str, str], Tally] = {}
        # By the group's key: the totals of the calls that run in C, of which only the slow ones come here.
        self._replayed: dict[str, Callable[[], tuple[int, int, float]]] = {}
        self._began = now()
        self._marks = deque([self._mark(self._began)], maxlen=_MOST_MARKS)
        self._has_steps = False

    @property
    def is_program_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def is_waiting(self) -> bool:
        return self._waiting_since is not None

    def note_call(self, group: str, call: Call) -> None:
        is_large = len(call.terms) > _MOST_TERMS
        self.calls.append((group, replace(call, terms=(*call.terms[:_MOST_TERMS], "...")) if is_large else call))

    def begin_wait(self) -> float:
        """Returns the time for `end_wait`."""
        start = now()
        if threading.get_ident() == self._thread:
            self._waiting_since = start
        return start

    def end_wait(self, start: float, key: str, group: str, call: Call) -> float:
        """Returns how long it took."""
        end, is_program = now(), threading.get_ident() == self._thread
        if is_program:
            self._waiting_since = None
        # A thread beside the program, as that of `async_save`, holds up no step.
        self._add_wait(Span.of_wait("waiting", start, end, key, group, call), is_program or is_in_backward())
        return end - start

    def add_gpu_wait(self, start: float, seconds: float, key: str, group: str, call: Call) -> None:
        """For a stream that has waited. `start` is when the host queued the call."""
        self._add_wait(Span.of_wait(ON_GPU, start, start + seconds, key, group, call), holds_program=True)

    def begin_activity(self, activity: Activity) -> None:
        """One within another is part of that."""
        if self.is_program_thread:
            self._depth += 1
            if self._depth == 1:
                self.activity, self._activity_began = activity, (now(), self._waited.on_host)

    def end_activity(self) -> None:
        if self.is_program_thread and self.activity is not None:
            self._depth -= 1
            if self._depth == 0:
                (start, waited), end, activity, self.activity = self._activity_began, now(), self.activity, None
                self._spent[activity] += end - start - (self._waited.on_host - waited)
                self.spans.append(Span(activity, start, end))

    def end_step(self, number: int) -> None:
        end = now()
        if self._has_steps:
            self.spans.append(Span(f"step {number}", self._marks[-1].time, end))
            self._marks.append(self._mark(end))
        else:
            # The first step has the start-up in it.
            self._marks, self._has_steps = deque([self._mark(end)], maxlen=_MOST_MARKS), True

    def follow_replays(self, key: str, totals: Callable[[], tuple[int, int, float]]) -> None:
        self._replayed[key] = totals

    def forget_group(self, key: str) -> None:
        if (totals := self._replayed.pop(key, None)) is not None:
            self._waited.add(totals()[2], is_on_gpu=False)
        self._groups.pop(key, None)

    def waited_in(self, key: str) -> float:
        return self._groups.get(key, Tally("")).seconds

    def waited_so_far(self) -> float:
        """With the wait that is under way."""
        since, mark = self._waiting_since, self._mark(now())
        return max(mark.waited + (0 if since is None else mark.time - since), mark.waited_on_gpu)

    def open_spans(self) -> list[Span]:
        """What is under way, up to now."""
        activity, since, end = self.activity, self._waiting_since, now()
        spans = [] if activity is None else [Span(activity, self._activity_began[0], end)]
        if since is not None and self.calls:
            # Without a key, since it has not ended with those of the other ranks.
            spans.append(Span.of_wait("waiting", since, end, "", *self.calls[-1]))
        return spans

    def pace(self) -> Pace:
        marks = list(self._marks)
        if not self._has_steps:
            marks.append(self._mark(now()))
        older = sum(mark.time < marks[-1].time - _PACE_SECONDS for mark in marks[:-_FEWEST_MARKS])
        calls = {key: tally.count + self._replays_of(key)[0] for key, tally in list(self._groups.items())}
        return pace_of(marks[older:], calls)

    def timings(self, most_sites: int = _REPORTED_SITES) -> Timings:
        mark = self._mark(now())
        sites = [
            SiteRecord(key=key, group=tally.group, call=name, source=source, seconds=tally.seconds)
            for (key, name, source), tally in list(self._sites.items())
        ]
        sites += [
            SiteRecord(key=key, group=tally.group, call="repeated calls", source="", seconds=seconds)
            for key, tally in list(self._groups.items())
            if (seconds := self._replays_of(key)[2])
        ]
        return Timings(
            seconds=mark.time - self._began,
            waited=max(mark.waited, mark.waited_on_gpu),
            loading=mark.loading,
            saving=mark.saving,
            groups=list(self._groups),
            sites=sorted(sites, key=lambda site: -site["seconds"])[:most_sites],
            pace=self.pace(),
        )

    def _add_wait(self, span: Span, holds_program: bool) -> None:
        kind, start, end, key, group, call, source, _ = span
        seconds, is_on_gpu, site = end - start, kind is ON_GPU, (key, call, source)
        if site not in self._sites:
            self._make_room()
        (self._sites.get(site) or self._sites.setdefault(site, Tally(group))).add(seconds, is_on_gpu)
        (self._groups.get(key) or self._groups.setdefault(key, Tally(group))).add(seconds, is_on_gpu)
        self.spans.append(span)
        if holds_program:
            self._waited.add(seconds, is_on_gpu)
            if not self._has_steps and end - self._marks[-1].time > _SHORTEST_ROUND:
                self._marks.append(self._mark(now()))

    def _make_room(self) -> None:
        if len(self._sites) >= _MOST_SITES:
            longest = sorted(list(self._sites.items()), key=lambda item: -item[1].seconds)  # noqa: C414
            self._sites = dict(longest[: _MOST_SITES // 2])

    def _replays_of(self, key: str) -> tuple[int, int, float]:
        return self._replayed.get(key, lambda: (0, 0, 0.0))()

    def _mark(self, moment: float) -> Mark:
        replayed = sum(totals()[2] for totals in list(self._replayed.values()))
        waited, spent = self._waited, self._spent
        return Mark(moment, waited.on_host + replayed, waited.on_gpu, spent["loading"], spent["saving"])
