"""`fabric-pg report`: explains a `failure.json`."""

import argparse
import time
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from fabric_pg._cli import jobs, ranks
from fabric_pg._cli.console import CommandError, ending_with_one_line, show, table, text
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._insight.folder import TIMELINE_FILE, rank_files
from fabric_pg._insight.record import TIME_FORMAT, keys_of_fate
from fabric_pg._process.fates import crashes_in, dump_path

_KEYS = {"error": str, "message": str, "ranks": list, "processes": list}
_MOST_HISTORIES = 4
_CALLS = 4


@ending_with_one_line
def run(options: argparse.Namespace) -> int:
    path, count = jobs.find_failure(options.report_dir)
    record = _record_of_crashes(path) if path.is_dir() else jobs.read_json(path, _KEYS)
    try:
        parts = _explain(record, path)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CommandError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    if count > 1:
        parts.append(text(f"This is the latest of {count} failures. For another, give its folder."))
    show(Group(*parts))
    return 0


def _record_of_crashes(folder: Path) -> dict[str, Any]:
    """As much of a `failure.json` as the crash dumps tell."""
    address, crashes = jobs.read_address(rank_files(folder)[0]), crashes_in(folder)
    processes = [
        {"rank": rank, "seen": "never"} | keys_of_fate(crashes.get(rank, {})) for rank in range(address["size"])
    ]
    moment = time.localtime(dump_path(folder, min(crashes)).stat().st_mtime)
    return {
        **address,
        "error": ", ".join(sorted({fate["signal"] for fate in crashes.values()})),
        "message": f"{name_ranks(crashes)} crashed, and no rank was left to write a full record.",
        "ranks": list(crashes),
        "time": time.strftime(TIME_FORMAT, moment),
        "warnings": [],
        "processes": processes,
    }


def _explain(record: dict[str, Any], path: Path) -> list[RenderableType]:
    processes = [process | {"state": _state(process)} for process in record["processes"]]
    recovery = f", after recovery {record['generation']}" if record["generation"] else ""
    parts: list[RenderableType] = [
        text(
            f"{record['program'] or 'A job'} failed on {len(processes):,} ranks at {record['time']}{recovery}", "bold"
        ),
        text(f"\n{record['error']}: {record['message']}"),
        text(f"\nAt fault: {name_ranks(record['ranks']) if record['ranks'] else 'no rank is known to be'}\n", "bold"),
        ranks.rank_table(processes),
    ]
    if record["warnings"]:
        parts += [text("\nWarnings before the failure", "bold"), *(text(f"  {one}") for one in record["warnings"])]
    known = [process for process in processes if process.get("collectives")]
    sets, omitted = ranks.alike(known, lambda process: repr(process["collectives"][-_CALLS:]), _MOST_HISTORIES)
    rows = [
        ("" if index else ranks.names_of(members), ranks.describe_call(call))
        for members in sets
        for index, call in enumerate(members[0]["collectives"][-_CALLS:])
    ]
    if rows:
        parts += [text("\nLast collectives", "bold"), table((), rows + [(f"{omitted:,} more", "")] * bool(omitted))]
    parts += [*ranks.stacks(processes), text(f"\nRecord: {path}")]
    if (timeline := path.with_name(TIMELINE_FILE)).exists():
        parts.append(text(f"Timeline, for Perfetto (ui.perfetto.dev): {timeline}"))
    return parts


def _state(process: dict[str, Any]) -> str:
    if process["signal"] is not None:
        return f"died of {process['signal']}"
    if process["exit_code"] is not None:
        return f"exit code {process['exit_code']}"
    if process["seen"] == "never":
        return "not seen"
    is_current = process["seen"] == "at the failure" or process["state"] == "finished"
    return str(process["state"]) if is_current else f"silent, last {process['state']}"
