"""Shows the ranks of a job, with one row or one stack for all that are alike."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from fabric_pg._cli.console import table, text
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._text import clip

# A rank's status, or as much of it as is known.
Process = Mapping[str, Any]

# Up to here each rank has a row of its own.
_MOST_SINGLE_ROWS = 16
_MOST_ROWS = 24
_MOST_STACKS = 8
_LONGEST_LIST = 48
_STYLES = {"waiting": "yellow", "loading": "cyan", "saving": "cyan", "computing": "green", "finished": "dim"}


def describe_call(call: Mapping[str, Any]) -> str:
    number = f" #{call['number']}" if call["number"] else ""
    api = f" for {call['api']}" if call["api"] and not call["api"].startswith("dist.") else ""
    return f"{call['call']}{api} in {call['group']}{number}" + (f" at {call['place']}" if call["place"] else "")


def alike(
    processes: Sequence[Process], key: Callable[[Process], Hashable], most: int
) -> tuple[list[list[Process]], int]:
    """The sets of ranks with the same key, and how many ranks that leaves out. The odd ones out are never left out."""
    sets = defaultdict(list)
    for process in processes:
        sets[key(process)].append(process)
    by_size = sorted(sets.values(), key=len)
    shown = by_size if len(by_size) <= most else [*by_size[: most - 1], by_size[-1]]
    return sorted(shown, key=lambda members: members[0]["rank"]), len(processes) - sum(map(len, shown))


def names_of(members: Sequence[Process]) -> str:
    return clip(name_ranks(member["rank"] for member in members), 200)


def rank_table(processes: Sequence[Process]) -> Table:
    usual = sorted(process.get("waiting", 0) for process in processes)[len(processes) // 2]

    def key(process: Process) -> Hashable:
        if len(processes) <= _MOST_SINGLE_ROWS:
            return int(process["rank"])
        # The statuses are of different moments, so the ranks of a running job are all over its step.
        call, is_late = process.get("call"), usual - process.get("waiting", usual) > 0.1
        return process["state"], (call["call"], call["group"]) if call else None, process.get("line"), is_late

    sets, omitted = alike(processes, key, _MOST_ROWS)
    rows: list[Sequence[object]] = [_row(members) for members in sets]
    if omitted:
        rows.append([f"{omitted:,} more", *[""] * 5])
    return table(("Rank", "Host", "Step", "State", "Waiting", "Collective or line"), rows, figures=(2, 4))


def stacks(processes: Sequence[Process]) -> list[RenderableType]:
    known = [process for process in processes if process.get("stacks")]
    sets, omitted = alike(known, lambda process: repr(process["stacks"]), _MOST_STACKS)
    parts: list[RenderableType] = []
    for members in sets:
        for thread, frames in members[0]["stacks"].items():
            seen = ", as last seen" if members[0].get("seen") == "earlier" and "crashed" not in thread else ""
            parts += [
                text(f"\nStack of {names_of(members)}, {thread}{seen}", "bold"),
                *(text(f"  {f}") for f in frames),
            ]
    return parts + ([text(f"\nThe stacks of {omitted:,} more ranks are left out.")] if omitted else [])


def _row(members: Sequence[Process]) -> list[object]:
    first, hosts = members[0], {member.get("host") or "?" for member in members}
    ranks = name_ranks(member["rank"] for member in members).partition(" ")[2]
    if len(ranks) > _LONGEST_LIST:
        ranks = f"{ranks[: ranks.rfind(',', 0, _LONGEST_LIST - 14)]}, ... ({len(members):,} in all)"
    is_earlier = first.get("seen") == "earlier"
    place = describe_call(first["call"]) if first.get("call") else first.get("line", "")
    return [
        ranks,
        hosts.pop() if len(hosts) == 1 else f"{len(hosts)} hosts",
        _range([member["step"] for member in members if "step" in member], "{:,}+" if is_earlier else "{:,}"),
        text(first["state"], _STYLES.get(first["state"], "bold red")),
        _range([member["waiting"] for member in members if "waiting" in member], "{:.0%}"),
        f"last seen: {place}" if place and is_earlier else place,
    ]


def _range(values: list[float], form: str) -> str:
    return "-".join(dict.fromkeys(form.format(value) for value in (min(values), max(values)))) if values else ""
