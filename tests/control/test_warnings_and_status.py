"""Warnings, `status()`, profiler labels and the logger."""

import dataclasses
import gc
import logging
import sys
import threading
import time

import pytest
import torch
from harness import FOREVER, error_of, in_processes, logged, message_of, on_ranks, stay_away
from models import Model, new_fabric, new_trainer

from fabric_pg import TorchCollective
from fabric_pg._process.clock import Deadline
from fabric_pg._process.stacks import ProgramThread, threads_at_work
from fabric_pg._process.threads import Task


def test_a_long_wait_warns_once_and_goes_on(caplog):
    def work(collective):
        if collective.rank == 2:
            time.sleep(4)
        return collective.all_reduce(torch.ones(1)).item(), [
            (it.name, it.levelname, it.message) for it in caplog.records
        ]

    *waiters, late = on_ranks(work, 3, warn_after=1)
    assert late == (3, [])
    for total, [(logger, level, message)] in waiters:
        assert (total, logger, level) == (3, "fabric_pg", "WARNING")
        assert message.startswith("all_reduce(float32[1], sum), call 1 of group 'world' (test_warnings_and_status.py:")
        assert "ranks 0, 1 wait for rank 2\n" in message
        assert "rank 2: at test_warnings_and_status.py:" in message


def test_the_warning_shows_a_cycle_and_the_timeout_spares_a_bystander(caplog):
    def work(collective):
        error, _ = error_of(collective["abc"[collective.rank]].barrier)
        return error.ranks, logged(caplog)

    groups = {"a": [0, 1], "b": [0, 1], "c": [0, 2]}
    for ranks, [warning] in on_ranks(work, 3, groups=groups, warn_after=1, timeout=4):
        assert ranks == (0, 1)
        assert "cycle: 0 -> 1 -> 0" in warning or "cycle: 1 -> 0 -> 1" in warning


@pytest.mark.sample("backward")
@pytest.mark.parametrize("wait", ["barrier", "backward"])
def test_a_long_wait_in_lightning_warns_too(wait, caplog):
    def train(fabric):
        model = fabric.setup(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1)).sum()
        time.sleep(4.5 * fabric.global_rank)
        fabric.barrier() if wait == "barrier" else fabric.backward(loss)
        return logged(caplog)

    [warning], none = in_processes(lambda _: new_fabric(warn_after=1).launch(train), 2)
    assert none == []
    assert "of group 'world' (test_warnings_and_status.py:" in warning
    assert "rank 0 waits for rank 1" in warning


def test_a_call_that_nobody_waits_for_is_no_reason_to_warn(caplog):
    def work(collective):
        receipt = collective.rank and collective.recv(torch.ones(1), 0, async_op=True)
        time.sleep(3)
        receipt.wait() if receipt else collective.send(torch.ones(1), 1)
        return logged(caplog)

    assert on_ranks(work, 2, warn_after=2) == [[], []]


def test_a_healthy_run_logs_nothing_above_debug(caplog):
    def work(rank):
        caplog.set_level(logging.DEBUG, "fabric_pg")
        trainer = new_trainer()
        trainer.fit(Model())
        trainer.collective.teardown()
        return [it.levelname for it in caplog.records if it.name == "fabric_pg"]

    assert in_processes(work, 2) == [["DEBUG", "DEBUG"]] * 2


def test_status_counts_calls_bytes_and_time():
    def work(collective):
        before, pair = collective.status(), collective["pair"]
        collective.all_reduce(torch.ones(256))
        collective.all_gather([torch.ones(2) for _ in range(3)], torch.ones(2), async_op=True).wait()
        if pair.is_member:
            time.sleep(collective.rank)
            pair.broadcast(torch.ones(4), 1, async_op=True).wait()
        return before, collective.status()

    (before, status), _, (_, outsider) = on_ranks(work, 3, groups={"pair": [0, 1]})
    assert (before.calls, list(status.groups)) == (0, ["world", "node", "pair"])
    world, pair = status.groups["world"], status.groups["pair"]
    assert (world.calls, world.bytes, world.transport, world.backend) == (2, 1024 + 24, "shm", "gloo")
    assert (pair.ranks, pair.calls, pair.bytes, outsider.groups["pair"].calls) == ((0, 1), 1, 16, 0)
    assert pair.waited > 0.5
    assert (status.calls, status.bytes, status.pending, status.failure) == (3, 1064, (), None)
    assert "pair: 2 ranks on gloo and shm, 1 calls, 16 bytes" in str(status)
    with pytest.raises(dataclasses.FrozenInstanceError):
        pair.calls = 0
    with pytest.raises(TypeError):
        status.groups["pair"] = world


def test_status_shows_what_another_thread_waits_for_and_then_the_failure():
    def work(collective):
        if collective.rank:
            return stay_away(collective)
        thread = threading.Thread(target=error_of, args=(lambda: collective.all_reduce(torch.ones(3)),))
        thread.start()
        Deadline(FOREVER).poll_until(lambda: bool(collective.status().pending))
        waiting = collective.status()
        collective.abort("enough")
        thread.join()
        return waiting, collective.status()

    waiting, failed = on_ranks(work, 2)[0]
    [call] = waiting.pending
    assert (call.group, call.op, call.call, call.number) == ("world", "all_reduce", "all_reduce(float32[3], sum)", 1)
    assert call.source.startswith("test_warnings_and_status.py:")
    assert waiting.groups["world"].pending == (call,)
    assert (failed.pending, message_of(failed.failure).endswith("enough")) == ((), True)


def test_status_needs_no_open_collective():
    assert str(TorchCollective().status()) == "no group is open"


def test_the_profiler_shows_each_call():
    def work(collective):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            collective["node"].all_reduce(torch.ones(1))
            collective.barrier(async_op=True).wait()
        return sorted(it.name for it in profile.events() if it.name.startswith("fabric_pg"))

    labels = ["fabric_pg::all_reduce[node]", "fabric_pg::barrier[world]", "fabric_pg::barrier[world].wait"]
    assert in_processes(lambda _: work(TorchCollective().setup()), 2) == [labels] * 2


def test_looking_at_a_running_program_does_not_crash_it():
    def work(_):
        program, deadline = ProgramThread(), Deadline(2)

        def look():
            while deadline.remaining:
                program.line(), threads_at_work()

        def descend(depth):
            return [descend(depth - 1) for _ in range(2)] if depth else sum(it for it in range(50))

        # Collections come often, and let other threads run, as they do when they free a tensor.
        gc.freeze()
        gc.set_threshold(1)
        sys.setswitchinterval(1e-4)
        gc.callbacks.append(lambda *_: threading.current_thread() is threading.main_thread() or time.sleep(1e-4))
        looker = Task("looker", look)
        while not looker.poll(0):
            descend(5)
        return looker.error

    assert in_processes(work, 1) == [None]
