"""Counting the ballots of a recovery."""

import itertools

from fabric_pg._elastic import quorum


def test_no_two_sides_of_any_cut_have_a_quorum():
    for size in range(2, 7):
        for sides in itertools.product("abd", repeat=size):
            a, b, dead = ([peer for peer in range(size) if sides[peer] == side] for side in "abd")

            def goes_on(side, known, size=size):
                ballots = dict.fromkeys(side, quorum.Ballot(0, [frozenset(range(size))], known, [], 1, False))
                return quorum.count(ballots, range(size), ()).has_quorum

            for cut in range(len(dead) + 1):
                assert not (goes_on(a, dead[:cut]) and goes_on(b, dead[cut:])), sides
            assert goes_on(a, dead) + goes_on(b, dead) == bool(a or b), sides


def test_a_generation_that_not_all_are_known_to_have_adopted_needs_both_majorities():
    def has_quorum(memberships):
        ballots = dict.fromkeys(range(3), quorum.Ballot(1, memberships, [], [], 1, False))
        return quorum.count(ballots, range(4), ()).has_quorum

    assert [has_quorum([frozenset(range(7)), frozenset(range(4))]), has_quorum([frozenset(range(4))])] == [False, True]


def ballot(size, dead=(), suspects=()):
    return quorum.Ballot(0, [frozenset(range(size))], list(dead), list(suspects), 1, False)


def test_of_two_halves_that_with_the_lowest_rank_continues():
    halves = [quorum.count(dict.fromkeys(half, ballot(4)), range(4), ()) for half in ([0, 3], [1, 2])]
    assert [count.has_quorum for count in halves] == [True, False]


def test_only_a_confirmed_death_lowers_the_majority():
    counts = [
        quorum.count({2: ballot(3, dead=[0, 1])}, range(3), ()),
        quorum.count({2: ballot(3, suspects=[0, 1])}, range(3), ()),
        quorum.count({2: ballot(3)}, range(3), exited=[0, 1]),
    ]
    assert [count.has_quorum for count in counts] == [True, False, False]


def test_a_suspect_is_not_waited_for_but_counts_if_it_comes():
    ballots = {0: ballot(5, dead=[4], suspects=[1, 2]), 1: ballot(5)}
    assert quorum.count(ballots, range(5), ())[:3] == ([0, 1], [2, 3], [3])


def test_the_ballot_of_a_rank_that_has_since_died_does_not_count():
    assert quorum.count({0: ballot(3), 1: ballot(3)}, range(3), exited=[1]).present == [0]
