import os
import subprocess
import sys
import time

import pytest
import torch
from harness import FOREVER, error_of

import fabric_pg
from fabric_pg._control.plane import ControlPlane
from fabric_pg.testing import _ranks, run

BOTH = pytest.mark.parametrize("threads", [False, True])


@BOTH
def test_results_come_by_rank(threads):
    results = run(lambda collective: (torch.full((100_000,), collective.rank), os.getpid()), 3, threads=threads)
    assert [tensor[-1].item() for tensor, _ in results] == [0, 1, 2]
    assert len({pid for _, pid in results}) == (1 if threads else 3)


@pytest.mark.slow
@BOTH
def test_a_fault_at_once_reaches_a_rank_that_is_slow_to_open_in_its_function(threads, monkeypatch):
    def request_late(control, *arguments):
        time.sleep(0.4 * (control.rank == 0))
        return request(control, *arguments)

    def work(collective):
        return collective.abort() if collective.rank else type(error_of(collective.barrier)[0])

    request = ControlPlane.request
    monkeypatch.setattr(ControlPlane, "request", request_late)
    assert run(work, 2, threads=threads) == [fabric_pg.AbortedError, None]


@BOTH
def test_an_echo_that_was_turned_into_another_exception_comes_second(threads):
    def work(collective):
        if collective.rank:
            raise KeyError("the first")
        try:
            collective.barrier()
        except fabric_pg.CollectiveError as error:
            raise AssertionError from error

    with pytest.raises(KeyError, match="the first"):
        run(work, 2, threads=threads)


@pytest.mark.slow
def test_a_rank_that_is_still_busy_does_not_hide_the_error():
    with pytest.raises(fabric_pg.CollectiveTimeoutError):
        run(lambda it: time.sleep(FOREVER) if it.rank == 0 else it.barrier(timeout=0.5), 2, deadline=8)


@BOTH
def test_the_first_exception_is_raised_and_not_its_echo(threads):
    def work(collective):
        assert collective.rank != 2, "rank 2 is wrong"
        collective.barrier()

    with pytest.raises(AssertionError, match="rank 2 is wrong") as caught:
        run(work, 3, threads=threads)
    assert str(caught.value.__cause__).startswith("on rank 2\nTraceback")


@BOTH
def test_the_deadline_ends_ranks_that_wait(threads):
    with pytest.raises(TimeoutError, match="Rank 0 was still running"):
        run(lambda it: it.recv(torch.ones(1), 1 - it.rank, timeout=FOREVER), 2, threads=threads, deadline=1)


def count_ranks(collective):
    return collective.all_reduce(torch.ones(1)).item()


@pytest.mark.slow
def test_spawned_ranks_as_for_nccl():
    assert _ranks.unwrap(_ranks._run_processes(count_ranks, 2, 120, {}, "spawn")) == [2, 2]


def test_the_deadline_ends_ranks_that_sleep():
    with pytest.raises(TimeoutError, match="`deadline` of 1 s"):
        run(lambda _: time.sleep(10 * FOREVER), 2, deadline=1)


def test_a_rank_that_dies_is_reported():
    with pytest.raises(RuntimeError, match="Rank 1 ended with exit code 3"):
        run(lambda collective: os._exit(3) if collective.rank else collective.barrier(), 2)


def test_what_cannot_be_pickled_is_reported():
    class LocalError(Exception):
        pass

    def fail(collective):
        raise LocalError("private")

    with pytest.raises(TypeError, match="result of rank 0 cannot be pickled"):
        run(lambda _: lambda: None, 1)
    with pytest.raises(RuntimeError, match="LocalError: private"):
        run(fail, 1)


def test_bad_arguments_are_refused_before_any_rank_starts():
    with pytest.raises(ValueError, match="`world_size` must be 1 or more"):
        run(print, 0)
    with pytest.raises(ValueError, match="does not fit") as caught:
        run(print, 3, mesh={"a": 2})
    assert caught.value.__cause__ is None


@pytest.mark.slow
def test_importing_the_package_changes_nothing():
    program = """
import os, sys, threading
import lightning.fabric.connector as connector
def state():
    return threading.enumerate(), dict(os.environ), sys.excepthook, connector._Connector.__init__
before = state()
import fabric_pg.testing
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=200, check=False).returncode == 0
    assert {getattr(fabric_pg, name).__module__ for name in fabric_pg.__all__} == {"fabric_pg"}
