"""The folder of one generation of a job. Each running rank has a file there, and a failure leaves its record."""

import contextlib
import json
import os
import secrets
import shutil
import stat
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, TypedDict

import psutil

from fabric_pg._process.fates import CRASH_DUMP, dump_path
from fabric_pg._process.logs import log
from fabric_pg._process.processes import namespace

FORMAT_VERSION = 1
FAILURE_FILE, TIMELINE_FILE = "failure.json", "timeline.json"
_MOST_KEPT = 100


class Address(TypedDict):
    """A running rank's file, by which `fabric-pg top` finds the job."""

    version: int
    # The name of the first folder that these processes have had, and of this one.
    job: str
    name: str
    opened: float
    generation: int
    size: int
    program: str
    host: str
    pid_namespace: str
    pid: int
    started: float
    # The host and port of a `TCPStore`.
    store: tuple[str, int] | None


def new_name() -> str:
    """Names sort by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def default_root() -> Path:
    return Path(tempfile.gettempdir(), f"fabric_pg-{os.getuid()}")


def require_private(root: Path) -> None:
    """Anybody may have made a folder of that name in /tmp."""
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{root} is not a folder of this user's alone")


def write_json(path: Path, value: Any, overwrite: bool = True) -> None:
    """Readable by its owner alone, and never seen half written."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as file:
        try:
            file.write(json.dumps(value))
            file.close()
            if overwrite or not path.exists():
                os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def rank_files(folder: Path) -> list[Path]:
    """Those of this host's ranks, and then one other. A job may have thousands."""
    files, mark = sorted(folder.glob("running-*.json")), _host_mark()
    return [file for file in files if mark in file.name] + [file for file in files if mark not in file.name][:1]


def _host_mark() -> str:
    return f"{zlib.crc32(namespace('pid').encode()):08x}"


def is_alive(address: Address) -> bool | None:
    """None for a rank on another host."""
    if address["pid_namespace"] != namespace("pid"):
        return None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(address["pid"])
        # A pid is used again, and the system's clock may have been corrected a little.
        return abs(process.create_time() - address["started"]) < 60 and process.status() != psutil.STATUS_ZOMBIE
    return False


class JobFolder:
    """One rank's part of the folder. `open` and `close` may block on the file system, so they run on a thread."""

    def __init__(self, report_dir: str | None, rank: int) -> None:
        self.path: Path | None = None
        self._report_dir = report_dir and os.path.abspath(os.path.expanduser(report_dir))
        self._rank = rank
        self._link: Path | None = None
        self._dump: int | None = None

    def open(self, address: Address) -> None:
        """If `report_dir` cannot be written, the default takes its place."""
        problem: OSError | None = None
        for root in [self._report_dir, None] if self._report_dir else [None]:
            try:
                self._enter((Path(root) if root else _make_default_root()) / address["name"], address)
                break
            except OSError as error:
                problem = problem or error
        if problem is not None and self._rank == 0:
            outcome = "leave no record" if self.path is None else f"leave its record in {self.path}"
            log.warning("`report_dir` cannot be written, so a failure would %s: %s", outcome, problem)
        if self.path is None:
            return
        with contextlib.suppress(OSError):
            self._dump = os.open(dump_path(self.path, self._rank), os.O_WRONLY | os.O_CREAT, 0o600)
            default = _make_default_root()
            if self._rank == 0:
                _drop_oldest(default)
            if self._report_dir and problem is None:
                # For the commands, when they are given no folder.
                self._link = default / self.path.name
                self._link.symlink_to(self.path)

    def dump_crash(self) -> None:
        """For the main thread, since only the caller gets a spare stack for an overflow. It does not block."""
        if self._dump is not None:
            CRASH_DUMP.write_to(self._dump)

    def close(self, keep: bool) -> None:
        """The last rank finds the folder empty, unless there has been a failure."""
        if self.path is None:
            return
        with contextlib.suppress(OSError):
            if (dump := self._dump) is not None:
                self._dump = None
                CRASH_DUMP.stop_writing_to(dump)
                os.close(dump)
                dump_path(self.path, self._rank).unlink()
            self._own_file(self.path).unlink()
            if not keep:
                self.path.rmdir()
                if self._link is not None:
                    self._link.unlink()

    def _enter(self, path: Path, address: Address) -> None:
        path.mkdir(0o700, parents=True, exist_ok=True)
        write_json(self._own_file(path), address)
        self.path = path

    def _own_file(self, folder: Path) -> Path:
        return folder / f"running-{_host_mark()}-{self._rank}.json"


def _make_default_root() -> Path:
    (root := default_root()).mkdir(0o700, exist_ok=True)
    require_private(root)
    return root


def _drop_oldest(root: Path) -> None:
    """Nothing else clears up after jobs that have failed. Of a folder in a `report_dir`, only the link goes."""
    for folder in sorted(root.iterdir())[:-_MOST_KEPT]:
        with contextlib.suppress(OSError, KeyError, ValueError):
            if all(is_alive(json.loads(file.read_bytes())) is False for file in rank_files(folder)):
                folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
