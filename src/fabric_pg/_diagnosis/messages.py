"""Turns records into the text of errors and warnings."""

from collections.abc import Iterable, Sequence
from typing import Any

from fabric_pg._diagnosis.records import Comparison, OpRecord, Stall
from fabric_pg._process.processes import ProcessTable
from fabric_pg._text import align_columns, plural

MOST_ROWS = 20
_MOST_RUNS = 32
_MOST_PROCESSES = 4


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
        case "pieces":
            return "\n".join("  rank {} sends {} ({}), rank {} expects {} ({})".format(*piece) for piece in value)
        case "stall":
            return describe_stall(value, f"{who} never arrived.")
        case "advice":
            return f"\n{value}" if value else ""
    return value


def describe_call(record: OpRecord) -> str:
    group = f"group {record['group']!r}"
    call = f"{record['call']}, call {record['number']} of" if record["number"] else f"{record['call']} of"
    return f"{call} {group} ({record['source']})" if record["source"] else f"{call} {group}"


def describe_stall(stall: Stall, verdict: str) -> str:
    """`verdict` is the line that names the culprits at the end of a chain."""
    if "crossed" in stall:
        number, calls = stall["crossed"]
        title = f"Ranks called different torch.distributed collectives at sequence number {number}:"
        return f"{title}\n{_describe_comparison(calls)}\nIs one under a condition that differs between ranks?"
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
