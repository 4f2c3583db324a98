"""Finds the folder of a running or a failed job, from what the user has typed."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import psutil

from fabric_pg._cli.console import CommandError
from fabric_pg._insight import folder
from fabric_pg._insight.folder import FAILURE_FILE, FORMAT_VERSION, Address
from fabric_pg._process.fates import crashes_in

_MOST_LISTED = 4
_ADDRESS_KEYS = {
    **dict.fromkeys(("job", "name", "program", "host", "pid_namespace"), str),
    **dict.fromkeys(("generation", "size", "pid"), int),
    **dict.fromkeys(("started", "opened"), float),
    "store": (list, type(None)),
}


class RunningJob(NamedTuple):
    """One generation of a job."""

    path: Path
    address: Address
    is_on_this_host: bool


def read_json(path: Path, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` are those that it must have, with their types."""
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is damaged: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("version"), int):
        raise CommandError(f"{path} is damaged, or is not fabric-pg's: it has no format version.")
    if data["version"] > FORMAT_VERSION:
        raise CommandError(
            f"{path} has format {data['version']}, and this fabric-pg reads {FORMAT_VERSION}. Upgrade it."
        )
    if wrong := [key for key, kind in keys.items() if key not in data or not isinstance(data[key], kind)]:
        raise CommandError(f"{path} is damaged, or is another kind of file: it has no valid {wrong[0]!r}.")
    return data


def read_address(file: Path) -> Address:
    return cast(Address, read_json(file, _ADDRESS_KEYS))


def failure_in(job: Path) -> Path | None:
    """Its record, or the folder itself if the ranks have crashed and none was left to write one."""
    if (path := job / FAILURE_FILE).is_file():
        return path
    return job if crashes_in(job) and folder.rank_files(job) else None


def find_failure(given: Path | None) -> tuple[Path, int]:
    """The newest, and how many there are."""
    if given is not None and given.is_file():
        return given, 1
    records = [path for job in _job_folders(given) if (path := failure_in(job))]
    if not records:
        raise CommandError(f"there is no record of a failure in {given or folder.default_root()}.")
    return max(records, key=lambda path: (path.stat().st_mtime, path)).resolve(), len(records)


def find_running(given: Path | None) -> RunningJob:
    problems: list[CommandError] = []
    jobs = _running_among(_job_folders(given), problems)
    if not jobs and given is not None and (given / FAILURE_FILE).is_file():
        # It may have recovered since.
        with contextlib.suppress(CommandError):
            later = find_successor(given, read_json(given / FAILURE_FILE, {"job": str})["job"])
            jobs = [] if later is None else [later]
    if given is None:
        jobs = [job for job in jobs if job.is_on_this_host]
    if len(jobs) > 1:
        names = [f"{job.path} ({job.address['program']})" for job in jobs]
        listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
        raise CommandError(f"{len(jobs)} jobs are running. Give the folder of one: {listed}")
    if jobs:
        return jobs[0]
    if given is None:
        raise CommandError(f"no job of yours with several ranks is running on this host ({folder.default_root()}).")
    raise problems[-1] if problems else CommandError(f"no job is running in {given}.")


def find_successor(path: Path, job: str) -> RunningJob | None:
    """The latest generation of the job of which `path` is or was one."""
    with contextlib.suppress(OSError):
        jobs = _running_among(sorted(path.resolve().parent.iterdir()), [])
        return next((one for one in jobs if one.address["job"] == job), None)
    return None


def is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _job_folders(given: Path | None) -> list[Path]:
    """A `report_dir`, or the folder of one job in it."""
    root = given or folder.default_root()
    if given is None:
        if not root.exists():
            return []
        folder.require_private(root)
    if not root.is_dir():
        raise CommandError(f"{root} is no folder." if root.exists() else f"{root} does not exist.")
    return [root, *sorted(root.iterdir())]


def _running_among(paths: list[Path], problems: list[CommandError]) -> list[RunningJob]:
    """The latest generation of each job."""
    jobs: dict[str, RunningJob] = {}
    for path in paths:
        try:
            for job in _running_in(path):
                other = jobs.get(job.address["job"])
                if other is None or other.address["opened"] < job.address["opened"]:
                    jobs[job.address["job"]] = job
        except CommandError as problem:
            problems.append(problem)
    return list(jobs.values())


def _running_in(path: Path) -> Iterator[RunningJob]:
    """At most one. A rank on this host is best, since only that can be seen to be alive."""
    remote, is_stale = None, False
    for file in folder.rank_files(path):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            address = read_address(file)
            if is_alive := folder.is_alive(address):
                yield RunningJob(path.resolve(), address, True)
                return
            remote, is_stale = (address, is_stale) if is_alive is None else (remote, True)
    if failure_in(path):
        raise CommandError(f"no job is running. One has failed: fabric-pg report {path}")
    if remote is not None:
        yield RunningJob(path.resolve(), remote, False)
    elif is_stale:
        raise CommandError(f"no job is running. {path} is stale: the processes of its job are gone.")
