"""What the watchdog and the heartbeat cost a rank and the store: python benchmarks/control_plane.py

Each rank of a large job is a real control plane. They are threads of a few processes, and share one `TCPStore` in a
process of its own.
"""

import argparse
import gc
import multiprocessing
import socket
import time
from datetime import timedelta
from unittest import mock

import psutil
import torch.distributed as dist

from fabric_pg._control import store as control_store
from fabric_pg._control.inspector import StallInspector
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._control.watchdog import Watchdog
from fabric_pg._process.clock import Deadline
from fabric_pg.testing import run

LOOPBACK = "127.0.0.1"
PROCESSES = 4
CONTEXT = multiprocessing.get_context("fork")


def idle_share(seconds):
    """Of one core, in the whole process, and its requests. Rank 0 also serves the store."""

    def idle(collective):
        collective.barrier()
        before, earlier = time.process_time(), Counting.requests
        time.sleep(seconds)
        used, requests = time.process_time() - before, Counting.requests - earlier
        collective.barrier()
        return f"{used / seconds:.2%} and {requests / seconds:.1f}"

    with mock.patch.multiple(control_store, PrefixStore=Counting, tcp_client_of=lambda store: Counting("", store)):
        return run(idle, 4)


class Counting:
    requests = 0

    def __init__(self, prefix, store):
        self._store = dist.PrefixStore(prefix, store)

    def __getattr__(self, name):
        Counting.requests += 1
        return getattr(self._store, name)


def serve(listener):
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    time.sleep(store.timeout.total_seconds())


def watch(ranks, size, port, seconds, meeting, results):
    store = dist.TCPStore(LOOPBACK, port, timeout=timedelta(seconds=120))
    control_store.PrefixStore = Counting
    # Collecting torch's objects in every process at once would dwarf the figures.
    gc.freeze()
    told = []
    planes = [ControlPlane(rank, size, store, None, lambda cause: told.append(time.monotonic())) for rank in ranks]
    for control in planes:
        Watchdog(control, 60, StallInspector(control, warn_after=60)).heartbeat.watch_peers()
        control.request(ControlStore.alarms)
    meeting.wait()
    before = Counting.requests
    time.sleep(seconds)
    requests = Counting.requests - before
    assert not told, "a false alarm"
    meeting.wait()
    start = time.monotonic()
    if ranks[0] == 0:
        planes[0].abort("")
    assert Deadline(60).poll_until(lambda: len(told) == len(planes))
    results.put((requests, max(told) - start, planes[0].tick))


def store_load(size, seconds):
    meeting, results = CONTEXT.Barrier(PROCESSES + 1), CONTEXT.Queue()
    with socket.create_server((LOOPBACK, 0), backlog=size) as listener:
        port, server = listener.getsockname()[1], CONTEXT.Process(target=serve, args=(listener,))
        server.start()
    shares = [range(first, size, PROCESSES) for first in range(PROCESSES)]
    hosts = [CONTEXT.Process(target=watch, args=(ranks, size, port, seconds, meeting, results)) for ranks in shares]
    try:
        for host in hosts:
            host.start()
        meeting.wait(120)
        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        meeting.wait(120)
        used = sum(psutil.Process(server.pid).cpu_times()[:2]) - before
        requests, delays, ticks = zip(*(results.get(timeout=120) for _ in hosts), strict=True)
    finally:
        for process in (*hosts, server):
            process.kill()
            process.join()
    rate = sum(requests) / seconds
    load = f"{rate / size:.1f} | {rate:,.0f} | {used / seconds:.1%}"
    return f"| {size} | {ticks[0] * 1000:.0f} | {load} | {max(delays) * 1000:,.0f} |"


def share_of_a_long_wait(collective):
    """Rank 1 comes 5 s late to a barrier."""
    collective.barrier()
    time.sleep(5 * collective.rank)
    start, used = time.monotonic(), time.process_time()
    collective.barrier()
    return (time.process_time() - used) / (time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 256, 1024])
    arguments = parser.parse_args()
    print("Idle, share of a core and requests a second, by rank:", ", ".join(idle_share(arguments.seconds)))
    print(f"Waiting in a call, with the watchdog: {run(share_of_a_long_wait, 2)[0]:.2%}")
    print("| Ranks | Tick, ms | Requests a second, each | In all | Store, share of a core | All told, ms |")
    print("|---|---|---|---|---|---|")
    for size in arguments.ranks:
        print(store_load(size, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
