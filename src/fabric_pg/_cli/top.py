"""`fabric-pg top`: reads the ranks' statuses from the job's store, and writes nothing there."""

import argparse
import contextlib
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from rich.console import Group, RenderableType
from rich.live import Live
from torch.distributed import TCPStore

from fabric_pg._cli import jobs, ranks
from fabric_pg._cli.console import CommandError, ending_with_one_line, show, text
from fabric_pg._cli.jobs import RunningJob
from fabric_pg._control.plane import tick_of
from fabric_pg._control.store import read_present, status_key
from fabric_pg._insight import folder
from fabric_pg._insight.folder import FAILURE_FILE, FORMAT_VERSION
from fabric_pg._insight.status import TICKS_PER_STATUS
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.environment import redirected
from fabric_pg._process.threads import Task

T = TypeVar("T")

# torch's look-up of the store's name alone can take 5 s.
_CONNECT_SECONDS = 7.0
_READ_SECONDS = 4.0
# A rank is silent once it has missed so many statuses.
_MISSED = 3
# How long the survivors of a failure may take to open the next generation, which is `recover`'s default.
_RECOVERY_SECONDS = 60.0

View = dict[str, Any]


@ending_with_one_line
def run(options: argparse.Namespace) -> int:
    reader = _Reader(jobs.find_running(options.report_dir))
    if options.once:
        view = reader.settled_view()
        print(json.dumps(view)) if options.json else show(render(view, options.stacks))
        return 0
    with contextlib.suppress(KeyboardInterrupt), _display(options.json, options.stacks) as display:
        while True:
            display(reader.view())
            clock.sleep(reader.interval)
            reader = _next_reader(reader)
    return 0


def render(view: View, with_stacks: bool) -> RenderableType:
    recovery = f", after recovery {view['generation']}" if view["generation"] else ""
    title = text(f"{view['program'] or 'A job'} on {len(view['ranks']):,} ranks{recovery}\n", "bold")
    return Group(title, ranks.rank_table(view["ranks"]), *(ranks.stacks(view["ranks"]) if with_stacks else ()))


@contextlib.contextmanager
def _display(as_json: bool, with_stacks: bool) -> Iterator[Callable[[View], None]]:
    if as_json:
        yield lambda view: print(json.dumps(view), flush=True)
    elif sys.stdout.isatty():
        with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
            yield lambda view: live.update(render(view, with_stacks), refresh=True)
    else:
        yield lambda view: show(Group(render(view, with_stacks), text("")))


def _next_reader(reader: "_Reader") -> "_Reader":
    """That of the next generation, once there is one. It exits when the job has ended."""
    job, deadline = reader.job, Deadline(_RECOVERY_SECONDS)
    while True:
        later, has_failed = jobs.find_successor(job.path, job.address["job"]), (job.path / FAILURE_FILE).exists()
        if later is not None and later.path != job.path:
            return _Reader(later)
        problem = None
        if later is not None:
            try:
                reader.read()
                return reader
            except CommandError as error:
                problem = error
        if not reader.are_ranks_alive() or not deadline.remaining:
            break
        if not has_failed and deadline.remaining < _RECOVERY_SECONDS - _READ_SECONDS:
            break
        clock.sleep(reader.interval / 4)
    if jobs.failure_in(job.path):
        raise CommandError(f"the job has failed: fabric-pg report {job.path}")
    if problem is not None and reader.are_ranks_alive():
        raise problem
    if not reader.has_finished and folder.rank_files(job.path):
        raise CommandError("the job's processes are gone, and have left no record. Were they all killed?")
    print("The job has ended.", file=sys.stderr)
    sys.exit(0)


class _Reader:
    """Follows one generation."""

    def __init__(self, job: RunningJob) -> None:
        self.job = job
        self.interval = TICKS_PER_STATUS * tick_of(job.address["size"])
        self._statuses: dict[int, Any] = {}
        # By rank, when its status was last seen to be new.
        self._heard: dict[int, float] = {}
        if (store := job.address["store"]) is None:
            raise CommandError(f"the job in {job.path} has no `TCPStore`, so it cannot be read from outside.")
        self._host, self._port = store
        if not job.is_on_this_host and _is_loopback(self._host):
            raise CommandError(f"the store of the job in {job.path} is on the loopback of {job.address['host']}.")
        self._store = self._ask(self._connect, _CONNECT_SECONDS)
        if not Deadline(_MISSED * self.interval).poll_until(lambda: bool(self.read())):
            raise CommandError(f"{job.path} is stale: the store at {self._host}:{self._port} is not its job's.")

    def read(self) -> dict[int, Any]:
        address = self.job.address
        keys = {rank: status_key(address["name"], rank) for rank in range(address["size"])}
        for rank, status in self._ask(lambda: read_present(self._store, keys), _READ_SECONDS).items():
            if status["count"] != self._statuses.get(rank, {}).get("count"):
                self._statuses[rank], self._heard[rank] = status, clock.now()
        return self._statuses

    @property
    def has_finished(self) -> bool:
        return all(status["state"] == "finished" for status in self._statuses.values())

    def are_ranks_alive(self) -> bool:
        """Between two generations they have no file. Those on other hosts count as alive."""
        local = [status["pid"] for status in self._statuses.values() if status["host"] == socket.gethostname()]
        return any(map(jobs.is_running, local)) or not local

    def settled_view(self) -> View:
        """One look cannot tell a rank that is silent."""
        first, deadline = dict(self._heard), Deadline(_MISSED * self.interval)

        def is_settled(rank: int) -> bool:
            return self._heard.get(rank) != first.get(rank) or self._statuses.get(rank, {}).get("state") == "finished"

        while deadline.remaining and not all(map(is_settled, range(self.job.address["size"]))):
            clock.sleep(self.interval / 4)
            self.read()
        return self.view()

    def view(self) -> View:
        address, rows = self.job.address, []
        for rank in range(address["size"]):
            status = {"rank": rank, "state": "not there yet"} | self._statuses.get(rank, {})
            is_silent = clock.now() - self._heard.get(rank, clock.now()) >= _MISSED * self.interval
            if is_silent and status["state"] != "finished":
                status["state"] = "silent"
            status.pop("count", None)
            rows.append(status)
        return {
            "version": FORMAT_VERSION,
            "folder": str(self.job.path),
            "program": address["program"],
            "generation": address["generation"],
            "ranks": rows,
        }

    def _connect(self) -> TCPStore:
        # It raises at once if nobody listens. torch's client would keep trying.
        socket.create_connection((self._host, self._port), _READ_SECONDS).close()
        return TCPStore(self._host, self._port, timeout=timedelta(seconds=_CONNECT_SECONDS), wait_for_workers=False)

    def _ask(self, request: Callable[[], T], seconds: float) -> T:
        # torch prints a page for a connection that breaks.
        with open(os.devnull, "w") as nowhere, redirected(2, nowhere.fileno()):
            has_ended = (task := Task("connect", request)).poll(seconds)
        if has_ended and task.error is None:
            return task.result()
        why = str(task.error).partition("\n")[0] if has_ended else f"nothing for {seconds:g} s"
        raise CommandError(
            f"the store of the job in {self.job.path}, {self._host}:{self._port}, does not answer: {why}"
        )


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
