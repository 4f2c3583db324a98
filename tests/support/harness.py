"""Ways to start ranks, and the leak check."""

import contextlib
import errno
import functools
import gc
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from lightning_utilities.core.imports import RequirementCache

from fabric_pg._process.clock import Deadline
from fabric_pg.testing import _ranks, run

ROOT = Path(__file__).parents[2]
DEADLINE = 90
# Longer than any test waits, for a rank that stays away until the job fails.
FOREVER = 60


def has(requirement):
    return bool(RequirementCache(requirement))


def needs(requirement, feature):
    return pytest.mark.skipif(not has(requirement), reason=f"{feature} needs {requirement}")


needs_lazy = needs("torch>=2.8", "connecting lazily")
# It fails in torch 2.8 and before, for want of operations in Gloo. The versions between have not been tried.
needs_fsdp = needs("torch>=2.13", "FSDP on the CPU")


@dataclass
class Resources:
    python_threads: set
    native_threads: set
    sockets: set
    children: set
    environment: dict

    @classmethod
    def now(cls):
        process = psutil.Process()
        links = set()
        for descriptor in Path("/proc/self/fd").glob("*"):
            with contextlib.suppress(OSError):
                links.add((descriptor.name, os.readlink(descriptor)))
        children = {child.pid for child in process.children() if "resource_tracker" not in _command(child)}
        return cls(
            {thread.name for thread in threading.enumerate() if thread.name.startswith("fabric_pg")},
            {thread.id for thread in process.threads()},
            {link for link in links if link[1].startswith(("socket:", "anon_inode:", "/dev/shm/fabric_pg"))},
            children,
            {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TORCHINDUCTOR_"))},
        )

    def new(self):
        now = self.now()
        return {
            kind: leaked
            for kind in ("python_threads", "native_threads", "sockets", "children")
            if (leaked := getattr(now, kind) - getattr(self, kind))
        }

    def assert_restored(self):
        # The kernel lists a joined thread for a moment longer.
        if not Deadline(0.2).poll_until(lambda: not self.new()):
            gc.collect()
            Deadline(5).poll_until(lambda: not self.new())
        assert not self.new(), f"leaked {self.new()}"
        assert self.now().environment == self.environment


def _command(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def on_ranks(fn, world_size, **arguments):
    """`fabric_pg.testing.run`, with the leak check inside each forked rank too."""
    if arguments.get("threads") or arguments.get("backend") == "nccl":
        return run(fn, world_size, deadline=DEADLINE, **arguments)
    inherited = Resources.now()

    def checked(collective):
        result = fn(collective)
        collective.teardown()
        inherited.native_threads = {os.getpid()}
        inherited.assert_restored()
        return result

    return run(checked, world_size, deadline=DEADLINE, **arguments)


def endings_of(fn, world_size, deadline=DEADLINE, **arguments):
    """How each rank ends, for tests in which ranks raise or die."""
    return _ranks.run_ranks(fn, world_size, False, deadline, arguments)


def free_port():
    """It is left in TIME_WAIT, so the system gives it to nobody else, and a server can still ask for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def is_taken(address):
    """Whether another program would be refused the port."""
    with socket.socket() as other:
        try:
            other.bind(address)
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def endings_of_processes(fn, world_size, deadline=DEADLINE):
    """Call `fn(rank)` in forked processes with no collective, and the variables of a cluster's launcher."""
    context, port = multiprocessing.get_context("fork"), free_port()

    def main(rank, pipe):
        os.setpgid(0, 0)
        if world_size > 1:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(world_size))
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0")
        os.environ["OMP_NUM_THREADS"] = "1"
        # torch rebuilds its thread pool at the first use after a fork, and aborts if autograd's threads race to do so.
        torch.set_num_threads(1)
        try:
            ending = _ranks.Ending(fn(rank))
        except BaseException as error:
            ending = _ranks.Ending(error=error, trace=traceback.format_exc())
        pipe.send_bytes(_ranks._dump(ending, rank))

    pipes, processes = [], []
    try:
        for rank in range(world_size):
            pipe, rank_end = context.Pipe(duplex=False)
            processes.append(context.Process(target=main, args=(rank, rank_end)))
            processes[-1].start()
            rank_end.close()
            pipes.append(pipe)
        return _ranks._collect(processes, pipes, Deadline(deadline), deadline)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def in_processes(fn, world_size, deadline=DEADLINE):
    return _ranks.unwrap(endings_of_processes(fn, world_size, deadline))


def isolated(test):
    """Run a test in a process of its own, because Lightning changes the environment and torch's tables."""

    @functools.wraps(test)
    def in_own_process(*args, **kwargs):
        in_processes(lambda _: test(*args, **kwargs), 1)

    return in_own_process


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stay_away(collective):
    """Make no call until the job has failed."""
    Deadline(FOREVER).poll_until(lambda: collective._runtime.failure is not None)


def await_file(path):
    while not path.exists():
        time.sleep(0.05)


def soon(action, seconds=0.3):
    timer = threading.Timer(seconds, action)
    timer.start()
    return timer


def error_of(call):
    """What `call` raises, and after how many seconds."""
    start = time.monotonic()
    try:
        call()
    except BaseException as error:
        return error, time.monotonic() - start
    raise AssertionError("nothing was raised")


def message_of(error):
    """Without its last line, which has the path of the record."""
    return re.sub(r"\nFor all ranks' stacks: fabric-pg report .*\Z", "", str(error))


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "fabric_pg"]


def event():
    return multiprocessing.get_context("fork").Event()


def fake(function, replacement):
    """Replace a function of the package wherever it has been imported. It lasts, so call it in a forked process."""
    for name, module in list(sys.modules.items()):
        if name.startswith("fabric_pg."):
            vars(module).update({key: replacement for key, value in vars(module).items() if value is function})


def exchanges(group, call):
    before = group._comm().totals().calls
    call()
    return group._comm().totals().calls - before
