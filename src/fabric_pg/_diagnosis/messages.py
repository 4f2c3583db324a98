"""Turns records into the text of errors and warnings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fabric_pg._diagnosis.records import CallRecord, Comparison, Positions, Stall
from fabric_pg._process.processes import ProcessTable
from fabric_pg._text import align_columns, clip, plural

MOST_ROWS = 20
_MOST_RUNS = 32
_MOST_PROCESSES = 4
_MOST_HISTORIES = 4
_LOOPS = {"sanity_check": "the sanity check", "validate": "validation", "test": "testing", "predict": "prediction"}


def consecutive_runs(numbers: Iterable[int]) -> list[range]:
    runs: list[range] = []
    for number in sorted(numbers):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', 'ranks 0, 1, 3' or 'ranks 0-6, 8'."""
    runs = consecutive_runs(ranks)
    parts = (f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS])
    text = f"{plural('rank', sum(map(len, runs)))} {', '.join(parts)}"
    omitted = sum(map(len, runs[_MOST_RUNS:]))
    return f"{text} and {omitted:,} more" if omitted else text


def locate(ranks: Sequence[int], table: ProcessTable) -> list[tuple[int, str, int]]:
    """The rank, host and pid of each, unless they are many or some are not known yet."""
    if len(ranks) > _MOST_PROCESSES or not all(rank in table.ids for rank in ranks):
        return []
    return [(rank, table.ids[rank].host, table.ids[rank].pid) for rank in sorted(ranks)]


def name_processes(ranks: Sequence[int], processes: Iterable[tuple[int, str, int]]) -> str:
    """'rank 2 (host a, pid 7)', from what `locate` has given."""
    return ", ".join(f"rank {rank} (host {host}, pid {pid})" for rank, host, pid in processes) or name_ranks(ranks)


def describe_ranks(ranks: Sequence[int], table: ProcessTable) -> str:
    return name_processes(ranks, locate(ranks, table))


def describe_fact(name: str, value: Any, who: str) -> Any:
    """A fact's name says which kind of record it is."""
    match name:
        case "call":
            return describe_call(value)
        case "error" | "interruption":
            return value["summary"] + "".join(f"\n  | {line}" for line in value["traceback"].splitlines())
        case "comparison" | "choices":
            return _describe_comparison(value)
        case "positions":
            return _describe_positions(value)
        case "torch_group":
            return "the default group" if value == "world" else f"group {value!r}"
        case "pieces":
            return "\n".join("  rank {} sends {} ({}), rank {} expects {} ({})".format(*piece) for piece in value)
        case "stall":
            return describe_stall(value, f"{who} never arrived.")
        case "advice":
            return f"\n{value}" if value else ""
    return value


def describe_call(record: CallRecord) -> str:
    text, group = record["call"], f"group {record['group']!r}"
    if record["api"]:
        text = f"torch's {text}" if record["api"].startswith("dist.") else f"torch's {text} for {record['api']}"
    call = f"{text}, call {record['number']} of" if record["number"] else f"{text} of"
    place = describe_place(record["moment"], record["source"])
    return f"{call} {group} ({place})" if place else f"{call} {group}"


def describe_place(moment: Sequence[Any], source: str) -> str:
    """'model.py:61, in training_step, epoch 2, batch 17'."""
    return ", in ".join(filter(None, (source, _describe_moment(moment))))


def describe_threads(names: Mapping[int, list[str]]) -> str:
    """`names` is by rank."""
    return clip("; ".join(f"on rank {rank}, {', '.join(map(repr, names[rank]))}" for rank in sorted(names)))


def _describe_moment(moment: Sequence[Any]) -> str:
    hook, loop, epoch, batch, is_past, _ = moment
    parts = [
        _LOOPS.get(loop, "") if loop == "sanity_check" or not hook else "",
        hook,
        "" if epoch is None else f"epoch {epoch}",
    ]
    if batch is not None:
        parts.append(f"after batch {batch}" if is_past else f"batch {batch}")
    return ", ".join(filter(None, parts))


def _describe_positions(positions: Positions) -> str:
    rows = positions["rows"]
    is_one_call = len({(row["call"]["group"], row["call"]["number"]) for row in rows}) == 1
    lines = _tabulate([(name_ranks(row["ranks"]), row["call"]) for row in rows], with_numbers=not is_one_call)
    if positions["omitted"]:
        lines.append(f"  and {positions['omitted']:,} more")
    lines.append(positions["hint"])
    histories: dict[str, tuple[list[int], list[CallRecord]]] = {}
    for row in rows[:_MOST_HISTORIES]:
        histories.setdefault(repr(row["earlier"]), ([], row["earlier"]))[0].append(row["ranks"][0])
    earlier = [
        ("" if index else name_ranks(ranks), call)
        for ranks, calls in histories.values()
        for index, call in enumerate(calls)
    ]
    if earlier:
        lines += ["Their last collectives before that:", *_tabulate(earlier, with_numbers=True)]
    return "\n".join(lines)


def _tabulate(calls: Sequence[tuple[str, CallRecord]], with_numbers: bool) -> list[str]:
    def cells(who: str, call: CallRecord) -> list[str]:
        number = f"call {call['number']} of" if call["number"] else "in"
        group = "the default group" if call["api"] and call["group"] == "world" else f"group {call['group']!r}"
        # Our own calls that the Trainer makes have a name in words, and a sequence that users do not see.
        if " " in call["call"].partition("(")[0]:
            return [who, call["call"], _describe_moment(call["moment"]), call["source"], "", ""]
        where = f"{number} {group}" if with_numbers else ""
        return [
            who,
            call["api"] or "the collective",
            _describe_moment(call["moment"]),
            call["source"],
            call["call"],
            where,
        ]

    columns = [column for column in zip(*(cells(*call) for call in calls), strict=True) if any(column)]
    return [f"  {line}" for line in align_columns(zip(*columns, strict=True))]


def describe_stall(stall: Stall, verdict: str) -> str:
    """`verdict` is the line that names the culprits at the end of a chain."""
    if "chain" not in stall:
        return "All members have arrived, but the data has not. Is the network slow or broken?"
    lines = []
    for waiters, awaited, call in stall["chain"]:
        line = f"  {name_ranks(waiters)} {'waits' if len(waiters) == 1 else 'wait'} for {name_ranks(awaited)}"
        lines.append(line if call is None else f"{line} in {describe_call(call)}")
    if "cycle" in stall:
        cycle = " -> ".join(map(str, stall["cycle"]))
        lines.append(f"They wait for each other in a cycle: {cycle}. Make these calls in one order on all ranks.")
        return "\n".join(lines)
    words = {"silent": "no response", "closed": "closed", "running": "at "}
    places = [f"  {name_ranks(ranks)}: {words[state]}{source}" for ranks, state, source in stall["places"]]
    return "\n".join([*lines, verdict, *places])


def _describe_comparison(comparison: Comparison) -> str:
    lines = align_columns([(name_ranks(ranks), value, source) for ranks, value, source in comparison["rows"]])
    if comparison["omitted"]:
        lines.append(f"and {comparison['omitted']:,} more")
    return "\n".join(f"  {line}" for line in lines)
