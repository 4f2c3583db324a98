"""Puts the ranks' latest spans on one time axis, as a trace in Chrome's format, which Perfetto opens."""

import statistics
from collections.abc import Mapping
from typing import Any, TypedDict

_TRACKS = {"step": (0, "steps"), "waiting on the GPU": (2, "GPU")}
_PROGRAM = (1, "program")


class SpanRecord(TypedDict):
    """A stretch of time on a rank's wall clock."""

    kind: str
    name: str
    start: float
    end: float
    source: str
    # The same on all ranks for one collective. Empty for anything else.
    call_id: str


def chrome_trace(spans: Mapping[int, list[SpanRecord]], hosts: Mapping[int, str]) -> dict[str, Any]:
    """Both are by rank."""
    offsets = _clock_offsets(spans, hosts)
    origin = min((span["start"] - offsets[hosts[rank]] for rank in spans for span in spans[rank]), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, own in sorted(spans.items()):
        events.append(
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank} ({hosts[rank]})"}}
        )
        for track, name in sorted({_TRACKS.get(span["kind"], _PROGRAM) for span in own}):
            events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}})
        events += [
            {
                "ph": "X",
                "name": span["name"],
                "cat": span["kind"],
                "pid": rank,
                "tid": _TRACKS.get(span["kind"], _PROGRAM)[0],
                "ts": round((span["start"] - offsets[hosts[rank]] - origin) * 1e6),
                "dur": int((span["end"] - span["start"]) * 1e6),
                "args": {"line": span["source"]} if span["source"] else {},
            }
            for span in own
        ]
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _clock_offsets(spans: Mapping[int, list[SpanRecord]], hosts: Mapping[int, str]) -> dict[str, float]:
    """By host. A collective ends on all its members at about the same moment, whatever their clocks say."""
    offsets: dict[str, float] = {}
    ends: dict[str, float] = {}
    for rank, own in sorted(spans.items()):
        calls = {span["call_id"]: span["end"] for span in own if span["call_id"]}
        gaps = [end - ends[call] for call, end in calls.items() if call in ends]
        offset = offsets.setdefault(hosts[rank], statistics.median(gaps or [0.0]))
        for call, end in calls.items():
            ends.setdefault(call, end - offset)
    return offsets
