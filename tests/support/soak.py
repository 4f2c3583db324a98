"""Random programs under random faults: python tests/support/soak.py --faults 1000 --exits 300

Each job is drawn from its seed, which `--only` runs again. Every result is checked against one process, and every
failure against the fault. Jobs on several hosts need root.
"""

import argparse
import contextlib
import faulthandler
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from conformance import check_case, random_cases
from harness import Resources, die, endings_of_processes, freeze
from hosts import Cluster, why_no_cluster

from fabric_pg import CollectiveError, GlooCollective, MismatchError, PeerFailedError
from fabric_pg._process.clock import Deadline

HEARTBEAT_TIMEOUT, RECOVERY_TIMEOUT = 4, 8
# The last two take seconds each.
WEIGHTS = {"exception": 40, "mismatch": 25, "kill": 25, "freeze": 6, "cut": 12}
# Only Gloo's timeout ends its wait for a lost member of a new group, or for a transfer that was cut off halfway.
MAY_STAY_IN_GLOO = {"fabric_pg-connect", "fabric_pg-p2p", "fabric_pg-reaper"}


class Injected(Exception):
    pass


class Fault(NamedTuple):
    kind: str
    # By the ranks that they have at launch. A cut has a whole host.
    victims: tuple
    step: int
    delay: float

    @property
    def lost(self):
        return self.victims if self.kind in ("kill", "freeze", "cut") else ()


class Job(NamedTuple):
    seed: int
    transport: str
    # The host of each rank.
    layout: str
    listed: list
    faults: list

    @classmethod
    def draw(cls, seed, most_faults, has_hosts):
        chance = random.Random(seed)
        place = chance.choice(["auto", "tcp", "hosts"])
        hosts, each = (chance.randint(2, 3), chance.randint(1, 2)) if place == "hosts" else (1, chance.randint(2, 8))
        layout = "".join(host * each for host in "abc"[:hosts]) if has_hosts else "a" * hosts * each
        members, faults = list(range(len(layout))), []
        while len(faults) < most_faults and len(members) > 1:
            (kind,) = chance.choices(list(WEIGHTS), WEIGHTS.values())
            victim = chance.choice(members)
            victims = tuple(it for it in members if it == victim or (kind == "cut" and layout[it] == layout[victim]))
            fault = Fault(kind, victims, chance.randrange(12), chance.uniform(0, 0.2))
            left = [it for it in members if it not in fault.lost]
            is_known = kind == "kill" and layout[victim] in {layout[it] for it in left}
            if is_known or (2 * len(left), members[0] in left) > (len(members), False):
                members = left
                faults.append(fault)
        listed = chance.sample(range(len(layout)), chance.randint(1, len(layout)))
        return cls(seed, "tcp" if place == "tcp" else "auto", layout, listed, faults)


def call_torch(fabric, group, length, step):
    """Plain calls of every way: blocking, asynchronous, left to Gloo, point-to-point, and Lightning's on the world."""
    own, ranks, theirs = fabric.collective.rank, group.ranks, group.group
    ahead = dist.all_reduce(total := torch.full([length], own + step), group=theirs, async_op=True)
    dist.all_gather(pieces := [torch.zeros(length) for _ in ranks], torch.full([length], float(own)), theirs)
    dist.all_reduce(sparse := torch.ones(3).to_sparse(), group=theirs)
    assert [piece.unique().item() for piece in pieces] == list(ranks)
    assert (ahead.wait(), total.unique().item()) == (True, sum(ranks) + step * len(ranks))
    assert sparse.to_dense().tolist() == [len(ranks)] * 3
    if len(ranks) > 1:
        sending = dist.isend(torch.full([length], own), ranks[(ranks.index(own) + 1) % len(ranks)], theirs)
        dist.recv(taken := torch.full([length], -1), before := ranks[ranks.index(own) - 1], theirs)
        assert (sending.wait(), taken.unique().item()) == (True, before)
    if len(ranks) == fabric.world_size:
        assert fabric.all_reduce(float(own), reduce_op="sum") == sum(ranks)
        assert fabric.broadcast([own] * length, ranks[0]) == [ranks[0]] * length


def program(fabric, seed):
    """Endless, and the same on all ranks. It yields between its steps."""
    collective, chance, size = fabric.collective, random.Random(seed), fabric.world_size
    (layer := torch.nn.Linear(40, 2000, bias=False)).register_buffer("ballast", torch.zeros(50_000))
    model, made = fabric.setup(layer), []
    for step in itertools.count():
        yield
        group = collective[chance.choice(["world", "node", "listed", "dp", *made])]
        kind, case = chance.random(), chance.choice(random_cases())
        if kind < 0.1:
            model.zero_grad()
            fabric.backward(model(torch.full([40], float(size * (collective.rank + step)))).sum())
            torch.testing.assert_close(model.weight.grad, torch.full([2000, 40], size * ((size - 1) / 2 + step)))
        elif kind < 0.2 and made:
            collective.groups.destroy(made.pop())
        elif kind < 0.3:
            made.append(f"made in step {step}")
            collective.groups.create(made[-1], chance.sample(range(size), chance.randint(1, size)))
        elif kind < 0.45 and group.is_member:
            own, ranks = collective.rank, group.ranks
            ahead = [group.all_reduce(torch.full([9000], own + index), async_op=True) for index in range(3)]
            assert group.cat(torch.full([own], own)).tolist() == [rank for rank in ranks for _ in range(rank)]
            assert group.sum({"step": step, "rank": own}) == {"step": step * len(ranks), "rank": sum(ranks)}
            assert [it.wait().unique().item() for it in ahead] == [sum(ranks) + it * len(ranks) for it in range(3)]
        elif kind < 0.65 and group.is_member:
            call_torch(fabric, group, (1, 300, 70_000)[step % 3], step)
        elif group.is_member:
            check_case(group, case)


def suffer(fabric, fault, is_victim, strike, seed):
    """Run a program until the fault, and return the exception."""
    collective = fabric.collective
    try:
        collective.barrier()
        if is_victim and fault.lost:
            threading.Timer(fault.delay, strike).start()
        for step, _ in enumerate(program(fabric, seed)):
            if step == fault.step and fault.kind == "mismatch":
                (dist if step % 2 else collective).all_reduce(torch.ones(5 + is_victim))
            if step == fault.step and fault.kind == "exception" and is_victim:
                raise Injected
    except (CollectiveError, Injected) as error:
        return error


def live(fabric, job, pids, cluster):
    collective, members = fabric.collective, list(range(len(job.layout)))
    own = members[fabric.global_rank]
    pids[own] = os.getpid()
    for number, fault in enumerate(job.faults):
        strike = {"kill": die, "freeze": freeze}.get(fault.kind, lambda: cluster.filter(job.layout[own], "drop"))
        error = suffer(fabric, fault, own == fault.victims[0], strike, f"{job.seed} {number}")
        try:
            raise error
        except (CollectiveError, Injected):
            try:
                recovery = collective.recover(timeout=RECOVERY_TIMEOUT)
            except PeerFailedError:
                if own in fault.lost:
                    return "left out"
                raise
        assert own not in fault.lost, f"it goes on after {fault}"
        victims = tuple(map(members.index, fault.victims))
        culprits = (0, 1) if fault.kind == "mismatch" and len(members) == 2 else victims
        cause, kind = recovery.cause, MismatchError if fault.kind == "mismatch" else PeerFailedError
        assert type(cause) is kind, (fault, cause)
        assert cause.ranks == culprits or (fault.kind == "cut" and {*cause.ranks} < {*victims} and cause.ranks), (
            fault,
            cause,
        )
        assert isinstance(error, Injected) or (type(error), error.ranks) == (kind, cause.ranks), (fault, error)
        assert recovery.lost == victims * bool(fault.lost), (fault, recovery)
        members = [it for it in members if it not in fault.lost]
        assert collective.rank == members.index(own)
        if fault.kind == "freeze" and recovery.rank == 0:
            os.kill(pids[fault.victims[0]], signal.SIGCONT)
        for name in set(collective.groups) - {"world", "node", "listed", "dp"}:
            collective.groups.destroy(name)
    for _ in itertools.islice(program(fabric, job.seed), 8):
        pass
    assert collective.all_reduce(torch.ones(job.seed % 3 * 100_000 + 1))[-1] == len(members)
    return "finished"


def run(job):
    """What has gone wrong."""
    size, hosts = len(job.layout), len(set(job.layout))
    pids = multiprocessing.RawArray("i", size)

    def main(rank):
        before = Resources.now()
        plugin = GlooCollective(
            transport=job.transport, mesh={"dp": -1}, groups={"listed": job.listed}, heartbeat_timeout=HEARTBEAT_TIMEOUT
        )
        fabric = L.Fabric(accelerator="cpu", devices=size // hosts, num_nodes=hosts, strategy="ddp", plugins=[plugin])
        outcome = fabric.launch(live, job, pids, cluster)

        def leaks():
            new = before.new()
            threads = new.get("python_threads", set()) - (MAY_STAY_IN_GLOO if job.faults else set())
            return [*threads, *(it for it in new.get("sockets", ()) if "/dev/shm" in it[1])]

        # Behind a cut link, a thread may wait for the kernel to give up.
        has_cut = any(fault.kind == "cut" for fault in job.faults)
        assert has_cut or Deadline(10).poll_until(lambda: not leaks()), leaks()
        return outcome

    with contextlib.ExitStack() as stack:
        cluster = hosts > 1 and stack.enter_context(Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        endings = cluster.endings(main, job.layout) if cluster else endings_of_processes(main, size)
    expected = dict.fromkeys(range(size), "finished")
    for fault in job.faults:
        expected |= dict.fromkeys(fault.lost, "exit code -9" if fault.kind == "kill" else "left out")
    return [
        f"rank {rank}: {ending.trace or ending.error or ending.value}"
        for rank, ending in enumerate(endings)
        if expected[rank] not in (ending.value or "" if ending.trace else ending.value or str(ending.error))
    ]


def draw_jobs(seed, faults, exits):
    has_hosts, seeds = not why_no_cluster(), itertools.count(seed)
    while faults > 0:
        yield (job := Job.draw(next(seeds), 6, has_hosts))
        faults -= len(job.faults)
    for _ in range(exits):
        yield Job.draw(next(seeds), 0, has_hosts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--exits", type=int, default=300, help="jobs without a fault")
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--only", type=int, metavar="SEED", help="one job with faults")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    faulthandler.enable()
    GlooCollective()
    random_cases()
    wanted = (arguments.seed, arguments.faults, arguments.exits) if arguments.only is None else (arguments.only, 1, 0)
    done, bad, start = Counter(), 0, time.monotonic()
    for job in draw_jobs(*wanted):
        if problems := run(job):
            bad += 1
            print(job, *problems, sep="\n", flush=True)
        done.update([fault.kind for fault in job.faults] or ["clean exit"])
    print(f"{dict(done)} in {time.monotonic() - start:.0f} s; {bad} jobs went wrong")
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main())
