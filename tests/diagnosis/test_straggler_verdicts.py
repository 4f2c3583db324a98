"""Who is a straggler, for jobs whose every step is made up."""

import pytest

from fabric_pg._diagnosis.stragglers import Mark, find_stragglers, pace_of
from fabric_pg._diagnosis.timeline import chrome_trace

STEP = 0.05


def paces(size, steps, computing=None, loading=None, saving=None, transfer=0.002):
    """Each of the three gives a rank's extra seconds in a step. Every rank's clock has another origin."""
    marks = {rank: [Mark(1000.0 * rank, 0, 0, 0, 0)] for rank in range(size)}
    for step in range(steps):
        extras = [[kind(rank, step) if kind else 0 for kind in (computing, loading, saving)] for rank in range(size)]
        length = STEP + max(map(sum, extras)) + transfer
        for rank, (own, load, save) in enumerate(extras):
            time, waited, _, loaded, saved = marks[rank][-1]
            waited += length - STEP - own - load - save
            marks[rank].append(Mark(time + length, waited, 0, loaded + load, saved + save))
    return {rank: pace_of(own, {"world": steps}) for rank, own in marks.items()}


def named(*args, **kwargs):
    return [straggler.rank for straggler in find_stragglers(paces(*args, **kwargs))]


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("steps", [8, 21, 256])
def test_a_rank_is_named_above_a_tenth_of_the_time(size, steps):
    assert named(size, steps, lambda rank, _: 0.2 * STEP * (rank == 1)) == [1]
    assert named(size, steps, lambda rank, _: 0.1 * STEP * (rank == 1)) == []


@pytest.mark.parametrize("size", [2, 3, 4, 8])
@pytest.mark.parametrize("turn", [1, 2, 5])
def test_ranks_that_take_turns_are_not(size, turn):
    for steps in range(size * turn, 80):
        assert named(size, steps, lambda rank, step: 0.3 * (step // turn % size == rank)) == [], steps


def test_the_worst_comes_first_and_half_the_ranks_can_be_slow():
    assert named(4, 30, lambda rank, _: {1: 0.02, 3: 0.04}.get(rank, 0)) == [3, 1]


def test_a_long_transfer_hides_nobody_and_blames_nobody():
    assert named(4, 30, lambda rank, _: 0.05 * (rank == 2), transfer=0.1) == [2]
    assert named(4, 30, transfer=0.1) == []


def test_rank_0_may_save_in_every_step_and_do_anything_now_and_then():
    assert named(2, 40, saving=lambda rank, _: 0.5 * (rank == 0)) == []
    assert named(4, 40, lambda rank, step: 3.0 * (rank == 0 and step % 10 == 9)) == []
    assert named(4, 40, lambda rank, _: 0.05 * (rank == 1), saving=lambda rank, _: 0.01 * (rank == 0)) == [1]


def test_saving_often_does_not_make_one_delay_steady():
    def once(rank, step):
        return 3.0 * (rank == 0 and step == 7)

    assert named(4, 40, once, saving=lambda rank, _: 0.05 * (rank == 0)) == []


def test_a_rank_that_saves_and_is_slow_is_blamed_for_the_rest():
    job = paces(4, 40, lambda rank, _: 0.1 * (rank == 0), saving=lambda rank, _: 0.05 * (rank == 0), transfer=0)
    assert find_stragglers(job) == [(0, pytest.approx(0.5), 0)]


def test_a_rank_that_works_while_another_saves_holds_up_nobody():
    assert named(2, 40, lambda rank, _: 0.05 * (rank == 1), saving=lambda rank, _: 0.05 * (rank == 0)) == []


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("every", [1, 3, 5, 20])
@pytest.mark.parametrize("savers", [1, 4])
@pytest.mark.parametrize("slow", [0, 1])
def test_checkpoints_hide_no_straggler(size, every, savers, slow):
    def saving(rank, step):
        return 0.01 * every * (rank < savers and step % every == 0)

    assert named(size, 200, lambda rank, _: 0.05 * (rank == slow), saving=saving) == [slow]


@pytest.mark.parametrize("every", [25, 30, 40, 50])
@pytest.mark.parametrize("savers", [1, 4])
def test_nor_do_long_checkpoints_in_some_slices(every, savers):
    def saving(rank, step):
        return 3.0 * (rank < savers and step % every == every - 1)

    assert named(4, 256, lambda rank, _: 0.05 * (rank == 0), saving=saving) == [0]


def test_a_loader_that_stalls_in_bursts_is_named_and_one_stall_is_not():
    (found,) = find_stragglers(paces(4, 40, loading=lambda rank, step: 0.2 * (rank == 3 and step % 4 == 0)))
    assert (found.rank, found.loading) == (3, pytest.approx(found.share))
    assert named(4, 40, loading=lambda rank, step: 5.0 * (rank == 3 and step == 7)) == []


def test_a_rank_that_works_apart_holds_up_nobody():
    job = paces(3, 30, transfer=0.1)
    job[2] = pace_of([Mark(0, 0, 0, 0, 0), Mark(5, 0, 0, 0, 0)], {"world": 1})
    assert find_stragglers(job) == []


def test_the_timeline_corrects_a_hosts_clock():
    def span(start, end, call):
        return {"kind": "waiting", "name": call, "start": start, "end": end, "source": "", "call_id": call}

    spans = {0: [span(10, 12, "a"), span(13, 14, "b")], 1: [span(3611.5, 3612, "a"), span(3613.5, 3614, "b")]}
    events = chrome_trace(spans, {0: "x", 1: "y"})["traceEvents"]
    found = [(event["pid"], event["ts"] / 1e6, event["dur"] / 1e6) for event in events if event["ph"] == "X"]
    assert found == [(0, 0, 2), (0, 3, 1), (1, 1.5, 0.5), (1, 3.5, 0.5)]
