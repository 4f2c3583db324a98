"""The heartbeats of real control planes on one store, with the default timeout and a clock that the test moves."""

import pytest
import torch.distributed as dist
from clocks import ManualClock

from fabric_pg._control.heartbeat import Heartbeat, longest_harmless_pause
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import LEFT
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline, PauseDetector

TIMEOUT = 60


class Job:
    def __init__(self, size, time):
        self.time, store = time, dist.HashStore()
        self.planes = [ControlPlane(rank, size, store, 0, lambda cause: None) for rank in range(size)]
        self.timers = [PauseDetector(longest_harmless_pause(TIMEOUT)) for _ in range(size)]
        self.hearts = [Heartbeat(*own, ()) for own in zip(self.planes, [TIMEOUT] * size, self.timers, strict=True)]
        for heart in self.hearts:
            heart.watch_peers()

    def run(self, seconds, frozen=(), cut_off=()):
        """What the watchdog and the store worker of each rank would do in that time."""
        for _ in range(round(seconds / self.hearts[0].interval)):
            self.time.time += self.hearts[0].interval
            for rank in set(range(len(self.planes))).difference(frozen):
                self.timers[rank].tick()
                if rank not in cut_off:
                    assert self.planes[rank].worker.submit(self.hearts[rank].tick).poll(30)
                if not self.planes[rank].has_failed:
                    self.hearts[rank].check_store()

    def causes(self):
        return [
            plane.failure.cause and (plane.failure.cause.reason, plane.failure.cause.ranks) for plane in self.planes
        ]


@pytest.fixture
def job():
    with clock.replaced_by(time := ManualClock()):
        yield (job := Job(3, time))
    for plane in job.planes:
        plane.failure.await_abort(Deadline(30))
        plane.worker.close(30)


@pytest.mark.parametrize("victim", range(3))
def test_a_silent_rank_is_named_on_all_others_at_the_timeout_and_not_before(job, victim):
    job.run(5)
    job.run(TIMEOUT - 2, frozen=[victim])
    assert job.causes() == [None] * 3
    job.run(4, frozen=[victim])
    assert job.causes() == [None if rank == victim else (Reason.NO_HEARTBEAT, (victim,)) for rank in range(3)]


def test_a_rank_that_comes_back_in_time_starts_afresh(job):
    for _ in range(3):
        job.run(TIMEOUT - 5, frozen=[1])
        job.run(2)
    assert job.causes() == [None] * 3


def test_a_job_that_was_paused_as_a_whole_continues(job):
    job.run(5)
    job.time.time += 100 * TIMEOUT
    job.run(0.15)
    assert [heart.is_unconfirmed for heart in job.hearts] == [True] * 3
    job.run(5)
    assert (job.causes(), [heart.is_unconfirmed for heart in job.hearts]) == ([None] * 3, [False] * 3)


def test_the_ring_closes_behind_a_rank_that_has_left(job):
    job.run(5)
    job.planes[1].request(lambda store: store.beat(LEFT))
    job.run(2 * TIMEOUT, frozen=[1])
    assert job.causes() == [None] * 3
    job.run(TIMEOUT + 2, frozen=[1, 2])
    assert job.causes()[0] == (Reason.NO_HEARTBEAT, (2,))


def test_a_store_that_stops_answering_is_blamed_on_its_host(job):
    job.run(5)
    job.run(TIMEOUT + 1, frozen=[0], cut_off=[1, 2])
    assert job.causes() == [None, *[(Reason.STORE_HOST_LOST, (0,))] * 2]
