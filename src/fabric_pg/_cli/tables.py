"""The doctor's findings as text and as JSON."""

import json
import textwrap
from dataclasses import asdict

from fabric_pg._cli.console import lines_of, table
from fabric_pg._cli.findings import Findings, Host, Rank
from fabric_pg._diagnosis.messages import name_ranks

_MOST_RANKS = 64


def as_json(findings: Findings) -> str:
    data = {"ok": not findings.problems, **asdict(findings)}
    data["host"]["interfaces"] = [interface._asdict() for interface in findings.host.interfaces]
    return json.dumps(data, indent=2) + "\n"


def as_text(findings: Findings) -> str:
    sections = _describe_host(findings.host)
    if findings.ranks:
        sections["Ranks"] = _describe_ranks(findings)
    sections["Notes"] = [f"- {note}" for note in findings.notes]
    sections["Problems"] = [
        f"{number}. {f'[{name_ranks(problem.ranks)}] ' if problem.ranks else ''}{problem.what}\n   Cure: {problem.cure}"
        for number, problem in enumerate(findings.problems, 1)
    ]
    blocks = [f"{title}\n{textwrap.indent(chr(10).join(lines), '  ')}" for title, lines in sections.items() if lines]
    return "\n\n".join(blocks if findings.problems else [*blocks, "No problems found."]) + "\n"


def _describe_host(host: Host) -> dict[str, list[str]]:
    def split(flags: dict[str, bool]) -> str:
        present, absent = ([name for name in flags if flags[name] is state] for state in (True, False))
        return ", ".join(present) + (f" (not here: {', '.join(absent)})" if absent else "")

    facts = [
        ("Versions", ", ".join(f"{name} {version}" for name, version in host.versions.items())),
        ("Backends", split(host.backends)),
        ("Transports", split(host.transports)),
        ("Main address", host.main_address or "not given"),
        ("Gloo would use", host.choice or "not known: see below"),
    ]
    interfaces = (
        (
            interface.name,
            "up" if interface.is_up else "down",
            ", ".join(interface.addresses),
            "<- chosen" if interface.name in host.chosen_interfaces else "",
        )
        for interface in host.interfaces
    )
    variables = [f"{name}={value}" for name, value in host.variables.items()]
    return {
        f"Host {host.name}": lines_of(table((), facts)),
        "Interfaces": lines_of(table((), interfaces)),
        "Variables": variables or ["none set"],
    }


def _describe_ranks(findings: Findings) -> list[str]:
    def row(rank: Rank) -> tuple[str, ...]:
        figures = (
            "-" if figure is None else f"{figure:,.0f}" for figure in (rank.latency_us, rank.megabytes_per_second)
        )
        return (str(rank.rank), rank.host, textwrap.shorten(rank.choice, 90), *figures)

    blamed = {rank for problem in findings.problems for rank in problem.ranks}
    shown = sorted(findings.ranks, key=lambda entry: entry.rank not in blamed)[:_MOST_RANKS]
    heading = ("Rank", "Host", "Gloo", "Latency, µs", "MB/s")
    lines = lines_of(table(heading, map(row, sorted(shown, key=lambda entry: entry.rank)), figures=(3, 4)))
    if hidden := len(findings.ranks) - len(shown):
        lines.append(f"and {hidden} more, which --json lists")
    return lines
