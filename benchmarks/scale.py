"""What a large job asks of its store: python benchmarks/scale.py

Each rank is a whole collective, and is light only in that it is a thread. Eight ranks pass for one host, and all share
one `TCPStore` in a process of its own. The last rank has a process to itself, and is killed. Linux only.
"""

import argparse
import contextlib
import functools
import gc
import math
import multiprocessing
import os
import resource
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from fabric_pg import PeerFailedError, TorchCollective
from fabric_pg._control import plane, waiting
from fabric_pg._control import store as control_store
from fabric_pg._control.heartbeat import Heartbeat
from fabric_pg._control.roll_call import roll_call
from fabric_pg._elastic import election, standby_store
from fabric_pg._elastic.recovery_clock import RecoveryClock
from fabric_pg._insight.record import Recorder
from fabric_pg._network import offers
from fabric_pg._process.processes import ProcessId
from fabric_pg._process.stacks import ProgramThread
from fabric_pg._runtime import mesh
from fabric_pg._runtime.generation import Generation

LOOPBACK = "127.0.0.1"
RANKS_PER_HOST, RANKS_PER_PROCESS = 8, 32
PATIENCE, IDLE_SECONDS = 1800, 8
CONTEXT = multiprocessing.get_context("fork")
own = threading.local()
# Bytes of keys and values in both directions, by whether they are of a rank's routine ticks.
traffic = Counter()


class Counting:
    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        def request(*arguments):
            answer = getattr(self._store, name)(*arguments)
            traffic[getattr(own, "is_routine", False)] += length_of([*arguments, answer])
            return answer

        return request


def length_of(value):
    if isinstance(value, list):
        return sum(map(length_of, value))
    return len(value) if isinstance(value, str | bytes) else 8


def counted_as(is_routine, function):
    def wrapper(*arguments):
        before, own.is_routine = getattr(own, "is_routine", False), is_routine
        try:
            return function(*arguments)
        finally:
            own.is_routine = before

    return wrapper


def count_traffic():
    find_client, connect = control_store.tcp_client_of, standby_store.connect_to_store
    control_store.PrefixStore = lambda prefix, store: Counting(dist.PrefixStore(prefix, store))
    control_store.tcp_client_of = lambda store: Counting(find_client(store))
    standby_store.connect_to_store = lambda address: Counting(connect(address))
    Heartbeat.tick = counted_as(True, Heartbeat.tick)
    Heartbeat._answer_roll_call = counted_as(False, Heartbeat._answer_roll_call)


def share_the_cores(is_near_victim):
    """Takes away the costs that come only from running hundreds of ranks on each core, and dozens on one GIL."""
    gc.disable()
    os.nice(10)
    sys.setswitchinterval(1)
    if not is_near_victim:
        # How often a waiting rank looks for Ctrl+C, and for a dead neighbour. A failure wakes it anyway.
        plane.SLICE = waiting.SLICE = 1.0
    election._PAUSE, election._GRACE_SECONDS = 0.02, 120
    # Each Gloo device wakes 100 times a second. Ranks that connect to another host still open theirs.
    offers._try_devices = lambda binding: []
    # A rank would otherwise read the stacks of all the others in its process, again and again.
    ProgramThread.describe = functools.cache(ProgramThread.describe)


def put_off_cleanup():
    """A rank that knows of a failure aborts its groups and writes a record, on the cores of those that do not yet."""

    def later(function):
        return lambda *arguments: (time.sleep(3), function(*arguments))

    Generation._abort, Recorder._run = later(Generation._abort), later(Recorder._run)


def process_id():
    host = f"host-{own.rank // RANKS_PER_HOST}"
    return ProcessId(host, os.getpid(), host, host)


class Rank:
    """The steps, in order. One that is not timed by its end returns its moment."""

    def __init__(self, rank, size, port):
        self.rank, self.size, self.port = rank, size, port
        self.collective = TorchCollective(timeout=PATIENCE, heartbeat_timeout=PATIENCE, warn_after=None)

    def launch(self):
        own.rank, store = self.rank, dist.TCPStore(LOOPBACK, self.port, timeout=timedelta(seconds=PATIENCE))
        self.collective.setup(store=store, rank=self.rank, world_size=self.size, backend="gloo")
        self.control = self.collective._runtime.current.control
        self.membership = self.collective._runtime.current.rendezvous.membership()

    def idle(self):
        time.sleep(IDLE_SECONDS)

    def group(self):
        self.collective.groups.create("all", range(self.size))

    def roll_call(self):
        while self.rank == 0 and len(roll_call(self.control, set(range(self.size)))) < self.size:
            pass

    def report(self):
        self.collective.report()

    def kill(self):
        """The others are in a collective, which the last rank never joins."""
        if self.rank == self.size - 1:
            time.sleep(PATIENCE)
        try:
            self.collective.barrier()
        except PeerFailedError as error:
            culprits = error.ranks
        assert culprits == (self.size - 1,), culprits

    def named(self):
        """When this rank knew who had died. It raises once it has a core again."""
        return self.control.failure.time

    def close(self):
        self.collective.teardown()

    def election(self):
        rules = election.Rules(1, PATIENCE, PATIENCE, PATIENCE, bool, mesh.rows_of({}, self.size), str)
        self.own_election = election.Election(self.membership, timer := RecoveryClock(math.inf), rules, None)
        with contextlib.ExitStack() as stack:
            stack.callback(timer.stop)
            self.own_election.hold([self.size - 1])
        assert len(self.membership.members) == self.size - 1


STEPS = ["launch", "idle", "group", "roll_call", "report", "kill", "named", "close", "election"]


def serve(listener):
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    time.sleep(store.timeout.total_seconds() + PATIENCE)


def live(numbers, size, port, pipe):
    """Makes each step that it is told on all its ranks, and answers with when the last has ended it."""
    share_the_cores(size - 2 in numbers)
    count_traffic()
    ProcessId.of_this_process = process_id
    ranks = [Rank(number, size, port) for number in numbers]
    with ThreadPoolExecutor(len(ranks)) as threads:
        while step := pipe.recv():
            if step == "traffic":
                pipe.send(traffic.copy())
                traffic.clear()
            else:
                pipe.send(max(threads.map(lambda rank: getattr(rank, step)() or time.monotonic(), ranks)))


def measure(size):
    """Yields for each step its name, its seconds and its traffic."""

    def ask_all(step):
        for pipe in pipes:
            pipe.send(step)
        start = time.monotonic()
        if step == "kill":
            time.sleep(1 + size / 512)
            start = time.monotonic()
            processes[-1].kill()
            pipes.pop()
        assert all(pipe.poll(PATIENCE) for pipe in pipes), f"{step} has not ended"
        return start, [pipe.recv() for pipe in pipes]

    with socket.create_server((LOOPBACK, 0), backlog=size) as listener:
        port, server = listener.getsockname()[1], CONTEXT.Process(target=serve, args=(listener,))
        server.start()
    shares = [range(first, min(first + RANKS_PER_PROCESS, size - 1)) for first in range(0, size - 1, RANKS_PER_PROCESS)]
    pipes, processes, start = [], [], 0
    try:
        for numbers in (*shares, [size - 1]):
            pipe, other_end = CONTEXT.Pipe()
            processes.append(CONTEXT.Process(target=live, args=(numbers, size, port, other_end)))
            processes[-1].start()
            other_end.close()
            pipes.append(pipe)
        for step in STEPS:
            began, ends = ask_all(step)
            start = start if step == "named" else began
            yield step, max(ends) - start, sum(ask_all("traffic")[1], Counter())
    finally:
        for process in (*processes, server):
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024])
    parser.add_argument("--put-off-cleanup", action="store_true", help=put_off_cleanup.__doc__)
    arguments = parser.parse_args()
    if arguments.put_off_cleanup:
        put_off_cleanup()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    torch.set_num_threads(1)
    print("| Ranks | Step | Seconds | KB for each rank | Routine KB a second for each rank |\n" + "|---" * 5 + "|")
    for size in arguments.ranks:
        for step, seconds, moved in measure(size):
            step_bytes, routine = moved[False] / size / 1000, moved[True] / size / 1000 / seconds
            print(f"| {size} | {step} | {seconds:.2f} | {step_bytes:.2f} | {routine:.2f} |", flush=True)


if __name__ == "__main__":
    main()
