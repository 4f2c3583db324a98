"""A call like an earlier one is not planned again. That must not show in anything but its speed."""

import os
import signal
import threading
import time

import pytest
import torch
from harness import endings_of, error_of, on_ranks, soon, stay_away

from fabric_pg import AbortedError, CollectiveTimeoutError, GroupClosedError, MismatchError


def repeated(group):
    return group._comm().plan_cache.totals()[0]


def warm(group, *arguments, **options):
    for _ in range(2):
        group.all_reduce(torch.ones(2), *arguments, **options)


def test_every_collective_is_repeated_and_counted():
    def work(collective):
        one, given, taken = torch.ones(3), list(torch.ones(2, 3)), list(torch.ones(2, 3))
        calls = {
            "barrier": (),
            "broadcast": (one,),
            "all_reduce": (one, "mean"),
            "reduce": (one, 1),
            "all_gather": (taken, one),
            "gather": (one, taken),
            "scatter": (one, given),
            "reduce_scatter": (one, given),
            "all_to_all": (taken, given),
        }
        counts = []
        for _ in range(2):
            for name, arguments in calls.items():
                getattr(collective, name)(*arguments)
            counts.append((repeated(collective), collective.status().calls, collective.status().bytes))
        return counts

    for first, second in on_ranks(work, 2):
        assert (first[:2], second) == ((0, 9), (9, 18, 2 * first[2]))


def test_a_tensor_that_only_looks_the_same_is_planned():
    def work(collective):
        warm(collective)
        warm(collective, "max")
        column, negated = torch.ones(2, 2)[:, 0], torch._neg_view(torch.full([2], -1.0 - collective.rank))
        results = [collective.all_reduce(column).tolist(), collective.all_reduce(negated, "max").tolist()]
        for odd in (torch.ones(2, requires_grad=True), torch.ones(2).to_sparse(), torch.ones(2, device="meta")):
            with pytest.raises((TypeError, ValueError)):
                collective.all_reduce(odd)
        (freed := torch.ones(6)[4:]).untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="out of bounds"):
            collective.all_reduce(freed)
        with pytest.raises(TypeError, match="vmap"):
            torch.vmap(collective.all_reduce)(torch.ones(3, 2))
        for op in (0, None, "no such"):
            with pytest.raises(ValueError, match="not a known reduction"):
                collective.all_reduce(torch.ones(2), op)
        return results, column._base[:, 1].tolist(), repeated(collective)

    assert on_ranks(work, 2) == [([[2, 2], [2, 2]], [1, 1], 2)] * 2


def test_tensors_that_share_memory_are_planned():
    def work(collective):
        def rows():
            return list(torch.arange(2.0)[:, None].repeat(1, 200_000) + 10 * collective.rank)

        same = rows()[0]
        collective.all_to_all(rows(), [same, same])
        results = [collective.all_to_all(rows(), rows()) for _ in range(2)]
        results.append(collective.all_to_all(both := rows(), both[::-1]))
        with pytest.raises(ValueError, match="share memory"):
            collective.all_to_all([same, same], rows())
        return [[piece.unique().item() for piece in result] for result in results], repeated(collective)

    assert on_ranks(work, 2) == [([[0, 10], [0, 10], [1, 11]], 1), ([[1, 11], [1, 11], [0, 10]], 1)]


def test_autograd_learns_of_the_overwrite():
    def work(collective):
        warm(collective)
        loss = (torch.ones(2, requires_grad=True) * (factor := torch.ones(2))).sum()
        collective.all_reduce(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    on_ranks(work, 2)


def test_it_keeps_its_place_behind_asynchronous_calls():
    def work(collective):
        warm(collective)
        time.sleep(0.2 * collective.rank)
        ahead = [collective.all_reduce(torch.full([2], float(it)), async_op=True) for it in range(5)]
        return [it[0].item() for it in (collective.all_reduce(torch.full([2], 50.0)), *(work.wait() for work in ahead))]

    assert on_ranks(work, 2) == [[100, 0, 2, 4, 6, 8]] * 2


def test_threads_that_share_a_group_take_turns():
    def work(collective):
        def count(size):
            for index in range(300):
                call = collective.all_reduce(torch.ones(size), async_op=index % 7 == 0)
                totals.append((call if index % 7 else call.wait()).unique().item())

        collective.all_reduce(torch.ones(20_000))
        totals, threads = [], [threading.Thread(target=count, args=(20_000,)) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return totals

    assert on_ranks(work, 2) == [[2] * 900] * 2


def test_a_mismatch_shows_the_lines_of_the_repeated_calls():
    def work(collective):
        warm(collective)
        warm(collective, "max")
        collective.all_reduce(torch.ones(2), "max" if collective.rank == 1 else "sum")

    for ending in endings_of(work, 3):
        assert (type(ending.error), ending.error.ranks) == (MismatchError, (1,))
        assert "disagree on call 5" in str(ending.error)
        assert f"rank 1      all_reduce(float32[2], max)  test_plan_cache.py:{work.__code__.co_firstlineno + 3}" in str(
            ending.error
        )


def test_the_deadline_holds_and_only_the_absent_are_blamed():
    def work(collective):
        warm(collective, timeout=3)
        return stay_away(collective) if collective.rank == 2 else warm(collective, timeout=3)

    for ending in endings_of(work, 3)[:2]:
        assert (type(ending.error), ending.error.ranks) == (CollectiveTimeoutError, (2,))
        assert "call 3 of group 'world'" in str(ending.error)


def test_ctrl_c_ends_the_wait_and_the_job():
    def work(collective):
        warm(collective)
        if collective.rank:
            return stay_away(collective)
        soon(lambda: os.kill(os.getpid(), signal.SIGINT))
        return type(error_of(lambda: warm(collective))[0]), collective.status().failure is not None

    assert endings_of(work, 2)[0].value == (KeyboardInterrupt, True)


def test_it_ends_with_its_group_its_job_and_its_process():
    def work(collective):
        group = collective.groups.create("pair", [0, 1])
        warm(group)
        warm(collective)
        if (child := os.fork()) == 0:
            os._exit("forked from a rank" in str(error_of(lambda: warm(group))[0]))
        was_refused = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        group.teardown()
        closed = type(error_of(lambda: warm(group))[0])
        collective.barrier()
        stay_away(collective) if collective.rank else soon(collective.abort).join()
        return was_refused, closed, type(error_of(lambda: warm(collective))[0])

    assert on_ranks(work, 2) == [(1, GroupClosedError, AbortedError)] * 2


@pytest.mark.slow
def test_the_profiler_and_the_compiler_see_every_call(recwarn):
    def work(collective):
        warm(collective)
        with torch.profiler.profile() as profile:
            warm(collective)
        double = torch.compile(lambda x: collective.all_reduce(x + 1) * 2, backend="eager")
        totals = [double(torch.full([2], float(it)))[0].item() for it in range(3)]
        labels = sum(event.name == "fabric_pg::all_reduce[world]" for event in profile.events())
        return labels, totals, [str(it.message) for it in recwarn if "Dynamo" in str(it.message)]

    assert [ending.value for ending in endings_of(work, 2)] == [(2, [4, 8, 12], [])] * 2


def test_a_new_shape_is_replayed_from_an_earlier_one():
    def work(collective):
        rank = collective.rank
        for shape in ([2], [3], [1], [], [5, 7], [100_003]):
            one, rows = torch.full(shape, rank + 1), torch.arange(2).view(2, *[1] * len(shape)) + 10 * rank
            given, taken = (list(rows.expand(2, *shape).clone()) for _ in range(2))
            assert collective.all_reduce(one.clone()).unique().tolist() == [3]
            assert collective.broadcast(one.clone(), 1).unique().tolist() == [2]
            assert [it.unique().item() for it in collective.all_gather(taken, one)] == [1, 2]
            assert [it.unique().item() for it in collective.all_to_all(taken, given)] == [rank, 10 + rank]
            assert collective.reduce_scatter(one, given).unique().item() == 10 + 2 * rank
        return repeated(collective)

    assert on_ranks(work, 2) == [25, 25]


def test_a_new_shape_agrees_with_a_planned_call_and_disagrees_with_another_shape():
    def work(collective):
        warm(collective)
        total = collective.all_reduce(torch.ones(3, 2).t() if collective.rank else torch.ones(2, 3))
        error, _ = error_of(lambda: collective.all_reduce(torch.ones([4, 5] if collective.rank else [5, 4])))
        return total.unique().item(), type(error), str(error)

    for total, kind, message in on_ranks(work, 2):
        assert (total, kind) == (2, MismatchError)
        assert "rank 0  all_reduce(float32[5, 4], sum)" in message
        assert "rank 1  all_reduce(float32[4, 5], sum)" in message


def test_a_replayed_asynchronous_call_returns_before_its_peers_come_and_moves_by_itself():
    def work(collective):
        for length in (2, 1_000_000):
            collective.all_reduce(torch.ones(length))
            if collective.rank:
                collective.recv(torch.zeros(1), 0)
                assert collective.all_reduce(torch.ones(length)).unique().item() == 2
                collective.send(torch.zeros(1), 0)
                continue
            before, work = repeated(collective), collective.all_reduce(torch.ones(length), async_op=True)
            assert (repeated(collective) - before, work.is_completed()) == (1, False)
            collective.send(torch.zeros(1), 1)
            collective.recv(torch.zeros(1), 1)
            assert work.wait().unique().item() == 2

    on_ranks(work, 2)


def test_a_replayed_asynchronous_call_has_its_deadline_with_nobody_waiting():
    def work(collective):
        warm(collective, timeout=2)
        work = None if collective.rank else collective.all_reduce(torch.ones(2), timeout=2, async_op=True)
        stay_away(collective)
        return work and work.wait()

    error = endings_of(work, 2)[0].error
    assert (type(error), error.ranks) == (CollectiveTimeoutError, (1,))


def test_asynchronous_calls_use_their_thread_again(either_transport):
    def work(collective):
        threads = set()
        for _ in range(50):
            collective.all_reduce(torch.ones(2, 2).t(), async_op=True).wait()
            threads.update(thread for thread in threading.enumerate() if thread.name == "fabric_pg-calls")
        return len(threads)

    assert all(1 <= count <= 5 for count in on_ranks(work, 2))


def test_values_are_replayed_and_a_float_meets_an_int():
    def work(collective):
        results = [collective.mean(turn if collective.rank else 0.5) for turn in range(3)]
        results += [collective.any(turn == collective.rank) for turn in range(3)]
        replayed = repeated(collective)
        error, _ = error_of(lambda: collective.sum(1.0) if collective.rank else collective.mean(1.0))
        return results, replayed, type(error), str(error).count("test_plan_cache.py")

    assert on_ranks(work, 2) == [([0.25, 0.75, 1.25, True, True, False], 4, MismatchError, 2)] * 2
