"""Spares, rows of a mesh, and processes that are started again."""

import os
import signal
import sys
import time

import lightning as L
import psutil
import pytest
from elastic import DISMISSED, FORK, KILLED, Faults, launch, results_of
from harness import die, error_of, event, in_processes, is_taken
from hypothesis import given, settings
from hypothesis import strategies as st
from insight import warnings_logged
from models import new_fabric

from fabric_pg import PeerFailedError, TorchCollective, restartable
from fabric_pg._elastic.seating import occupants, reseat
from fabric_pg._process.clock import Deadline
from fabric_pg._runtime import joining
from fabric_pg._runtime.mesh import rows_of


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.booleans(), st.data())
@settings(derandomize=True, deadline=None)
def test_whole_rows_are_filled_and_the_ranks_of_unbroken_ones_stay(height, width, spares, is_first_axis, data):
    size = height * width
    rows = rows_of({"dp": -1, "tp": width} if is_first_axis else {"tp": width, "dp": -1}, size)
    survivors, standing_by = data.draw(st.sets(st.integers(0, size - 1))), range(size, size + spares)
    seats = reseat(list(range(size)), survivors, standing_by, rows, size + spares)
    seated = occupants(seats)
    assert len(seated) == len(set(seated)) == min(size, (len(survivors) + spares) // width * width)
    assert set(seated) <= {*survivors, *standing_by}
    for row in rows:
        assert len({seats[seat] is None for seat in row}) == 1
        assert not survivors.issuperset(row) or [seats[seat] for seat in row] == row


def place(fabric, faults, steps=4):
    collective = fabric.collective
    for step in range(steps):
        faults(step, fabric.global_rank)
        collective.barrier()
    groups = {name: collective[name].ranks for name in ("dp", "tp", "listed") if name in collective}
    return fabric.global_rank, fabric.world_size, int(fabric.all_reduce(1, reduce_op="sum")), groups


def placed(size, faults, **arguments):
    return results_of(lambda _: new_fabric(size, **arguments).launch(restartable(place), faults), size)


@pytest.mark.slow
def test_a_restart_is_told_also_if_a_spare_becomes_rank_0():
    faults = Faults((1, [0], "kill"))

    def main(_):
        with warnings_logged() as warnings:
            new_fabric(3, spares=1).launch(restartable(place), faults)
        return [text.partition(" after")[0] for text in warnings]

    assert results_of(main, 3) == [KILLED, ["Restart 1 of 3"], []]


def test_a_spare_takes_the_lost_ranks_place_in_the_mesh_and_in_listed_groups():
    results = placed(6, Faults((1, [0], "kill")), spares=2, mesh={"dp": 2, "tp": 2}, groups={"listed": [3, 0]})
    assert {str(one) for one in results[4:]} == {
        DISMISSED,
        str((0, 4, 4, {"dp": (0, 2), "tp": (0, 1), "listed": (3, 0)})),
    }
    assert [results[0], *(one[0] for one in results[1:4])] == [KILLED, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        ({"mesh": {"dp": -1, "tp": 2}}, [DISMISSED, KILLED, 0, 1]),
        ({"mesh": {"dp": 2, "tp": 2}, "data_parallel": "dp"}, [DISMISSED, KILLED, 0, 1]),
        ({"mesh": {"tp": 2, "dp": -1}}, [0, KILLED, 1, DISMISSED]),
    ],
)
def test_without_a_spare_a_mesh_drops_the_broken_row(arguments, ranks):
    results = placed(4, Faults((1, [1], "kill")), **arguments)
    assert [one if isinstance(one, str) else one[0] for one in results] == ranks
    assert {one[3]["tp"] for one in results if not isinstance(one, str)} == {(0, 1)}


@pytest.mark.slow
def test_a_spare_uses_no_core_and_its_death_or_freeze_harms_nobody():
    pids = FORK.RawArray("i", 5)

    def train(fabric):
        if fabric.collective.status().generation:
            if fabric.global_rank == 0:
                os.kill(pids[3], signal.SIGKILL)
            return fabric.world_size, used.value
        if fabric.global_rank == 0:
            time.sleep(1)
            before = sum(psutil.Process(pids[2]).cpu_times()[:2])
            time.sleep(3)
            used.value = (sum(psutil.Process(pids[2]).cpu_times()[:2]) - before) / 3
            os.kill(pids[2], signal.SIGKILL)
            os.kill(pids[3], signal.SIGSTOP)
            time.sleep(1)
        fabric.barrier()
        if fabric.global_rank == 1:
            die()
        return fabric.barrier()

    def main(rank):
        pids[rank] = os.getpid()
        return new_fabric(5, spares=3).launch(restartable(train, max_restarts=1))

    used = FORK.RawValue("d")
    first, *lost, last = results_of(main, 5)
    assert (first, lost) == (last, [KILLED] * 3)
    assert first[0] == 2
    # A process that spins would use most of one.
    assert first[1] < 0.2


@pytest.mark.slow
def test_a_spare_does_not_outlive_a_job_whose_ranks_are_all_killed():
    def train(fabric):
        fabric.barrier()
        together.wait(60)
        die()

    together = FORK.Barrier(2)
    *_, spare = launch(lambda _: new_fabric(3, spares=1).launch(restartable(train)), 3)
    assert type(spare.error) is PeerFailedError
    assert "all its ranks are gone" in str(spare.error)


@pytest.mark.slow
def test_a_spare_gives_up_when_the_others_do():
    def train(fabric):
        if fabric.global_rank == 1 and fabric.collective.status().generation == 0:
            die()
        fabric.barrier()
        fabric.barrier()
        raise KeyError(fabric.collective.status().generation)

    first, _, spare = launch(lambda _: new_fabric(3, spares=1).launch(restartable(train, max_restarts=2)), 3)
    for ending in (first, spare):
        assert "KeyError: 2" in f"{type(ending.error).__name__}: {ending.error}"


@pytest.mark.parametrize(
    ("size", "arguments", "text"),
    [
        (3, {"spares": 2}, "`spares` is 2, which leaves 1 of the 3 launched processes to work"),
        (2, {"spares": 5}, "`spares` is 5, which leaves 0 of the 2"),
        (4, {"spares": 1, "mesh": {"dp": 2, "tp": 2}}, "Of the 4 launched processes, `spares` takes 1"),
        (1, {"spares": 1}, "the run has one device"),
    ],
    ids=["one left", "none left", "mesh", "one device"],
)
def test_more_spares_than_the_job_can_afford_are_refused(size, arguments, text):
    for error in in_processes(lambda _: error_of(new_fabric(size, **arguments).launch)[0], size):
        assert type(error) is ValueError
        assert text in str(error)


@pytest.mark.parametrize(
    ("name", "value"),
    [("spares", -1), ("spares", 1.0), ("max_restarts", True), ("commit_every", 0), ("commit_every", "often")],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}` must be"):
        TorchCollective(**{name: value})


def has_spare(collective):
    return collective.any(bool(collective._runtime.reception.waiting))


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_job_that_does_not_commit_takes_a_restarted_process_at_its_next_recovery(victim, is_standalone):
    def train(owner):
        collective = getattr(owner, "collective", owner)
        generation = collective.status().generation
        if generation == 0 and collective.rank == victim:
            die()
        collective.barrier()
        if generation == 1:
            assert collective.world_size == 2
            Deadline(60).poll_until(lambda: has_spare(collective))
            raise OSError
        return collective.rank, collective.sum(1)

    def main(_):
        if not is_standalone:
            return new_fabric(3).launch(restartable(train))
        with TorchCollective(backend="gloo").setup() as collective:
            return restartable(train)(collective)

    results = results_of(main, 3, replaces=1)
    assert results == [KILLED if rank == victim else (rank, 3) for rank in range(3)] + [(victim, 3)]


@pytest.mark.slow
def test_a_process_joins_on_another_host_after_the_main_host_has_lost_its_only_rank(cluster):
    def train(fabric):
        collective, state = fabric.collective, {"step": 0}
        collective.restore(state)
        while collective.status().generation == 0 or fabric.world_size < 3:
            state["step"] += 1
            collective.commit(state)
            if state["step"] == 3 and collective.status().generation == 0 and fabric.global_rank == 0:
                die()
            time.sleep(0.02)
        return fabric.global_rank, state["step"] >= 3

    def live():
        plugins = [TorchCollective(heartbeat_timeout=3)]
        return L.Fabric(accelerator="cpu", num_nodes=3, strategy="ddp", plugins=plugins).launch(restartable(train))

    def main(rank):
        if rank == 0:
            (first := FORK.Process(target=live)).start()
            first.join()
        return live()

    assert [ending.value or ending.trace for ending in cluster.endings(main, "abc")] == [
        (0, True),
        (1, True),
        (2, True),
    ]


@pytest.mark.slow
def test_two_processes_rejoin_that_find_each_other_before_the_job_finds_them():
    together, starts = FORK.Barrier(2), FORK.Value("i", 0)

    def train(fabric):
        collective, state = fabric.collective, {}
        collective.restore(state)
        if collective.status().generation == 0:
            if fabric.global_rank < 2:
                together.wait(60)
                die()
            Deadline(60).poll_until(lambda: starts.value == 6)
            time.sleep(3)
        while collective.sum(1) < 4:
            collective.commit(state)
            time.sleep(0.05)
        return fabric.global_rank

    def main(_):
        with starts.get_lock():
            starts.value += 1
        return new_fabric(4).launch(restartable(train))

    results = results_of(main, 4, replaces=2)
    assert (results[:4], sorted(results[4:])) == ([KILLED, KILLED, 2, 3], [0, 1])


def intrude(change, after_a_loss, rank=1):
    """What a further process gets that is started with the environment of `rank`, and how the job ends."""
    is_running, is_answered = event(), event()

    def train(fabric):
        if after_a_loss and fabric.collective.status().generation == 0 and fabric.global_rank == 1:
            die()
        fabric.barrier()
        is_running.set()
        is_answered.wait(60)
        return int(fabric.all_reduce(1, reduce_op="sum"))

    def main(number):
        if number < 3:
            os.environ["WORLD_SIZE"] = "3"
            return new_fabric(3).launch(restartable(train))
        is_running.wait(60)
        os.environ.update(WORLD_SIZE="3", RANK=str(rank), LOCAL_RANK=str(rank))
        try:
            return str(error_of(lambda: new_fabric(**{"devices": 3, **(change() or {})}).launch(restartable(train)))[0])
        finally:
            is_answered.set()

    *job, answer = results_of(main, 4)
    assert job == ([2, KILLED, 2] if after_a_loss else [3, 3, 3])
    return answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "aspect"),
    [
        (lambda: sys.argv.append("--lr=1"), "its command line"),
        (lambda: os.environ.update(PBS_JOBID="7"), "its scheduler's job id"),
        (lambda: {"check": False}, "the arguments of its collective"),
        (lambda: {"devices": 4}, "its world size, which is 4 and not 3"),
    ],
    ids=["command", "job id", "arguments", "size"],
)
def test_a_process_of_another_job_is_refused(change, aspect):
    assert f"This process is of another job, going by {aspect}." in intrude(change, after_a_loss=True)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_second_process_for_a_living_rank_is_refused(rank):
    assert f"Its rank {rank} is still there" in intrude(dict, after_a_loss=False, rank=rank)


@pytest.mark.slow
def test_the_standby_port_of_a_spare_or_a_newcomer_is_never_free(monkeypatch):
    faults, take_seat, checks = Faults((1, [1], "kill"), (2, [0], "kill")), joining.take_seat, []

    def try_and_take_seat(runtime, membership, spec):
        checks.append(is_taken(membership.own.address))
        take_seat(runtime, membership, spec)

    def work(fabric):
        fabric.collective.restore({})
        place(fabric, faults)
        while fabric.collective.world_size < 2:
            time.sleep(0.05)
            fabric.collective.commit({})
        return [*checks, is_taken(fabric.collective._runtime.membership.own.address)]

    monkeypatch.setattr(joining, "take_seat", try_and_take_seat)
    results = results_of(lambda _: new_fabric(3, spares=1).launch(restartable(work)), 3, replaces=1)
    assert results == [KILLED, KILLED, [True] * 2, [True] * 2]
