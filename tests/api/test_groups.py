import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import Resources, error_of, event, on_ranks, stay_away
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Shard, distribute_tensor

from fabric_pg import (
    CollectiveTimeoutError,
    GroupClosedError,
    GroupExistsError,
    MismatchError,
    NotAMemberError,
    PeerFailedError,
    TorchCollective,
    UnknownGroupError,
)
from fabric_pg._runtime.mesh import groups_of, solve
from fabric_pg.testing import run


def digits(collective, group):
    """Shows who took part: rank r adds 10 ** r."""
    return group.all_reduce(torch.tensor(10**collective.rank)).item()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_mesh_is_row_major(sizes, data):
    grid = np.arange(np.prod(sizes)).reshape(sizes)
    rank = data.draw(st.integers(0, grid.size - 1))
    mesh = {str(axis): size for axis, size in enumerate(sizes)}
    mesh[data.draw(st.sampled_from(list(mesh)))] = -1
    place = np.unravel_index(rank, sizes)
    expected = {str(axis): tuple(grid[(*place[:axis], slice(None), *place[axis + 1 :])]) for axis in range(len(sizes))}
    assert groups_of(rank, solve(mesh, grid.size)) == expected


@pytest.mark.parametrize("threads", [False, True])
def test_declared_groups(threads):
    def work(collective):
        return {name: (group.ranks, group.rank, group.world_size) for name, group in collective.groups.items()}

    results = on_ranks(work, 4, threads=threads, mesh={"dp": -1, "tp": 2}, groups={"eval": [3, 0]})
    assert results[3] == {
        "world": ((0, 1, 2, 3), 3, 4),
        "node": ((0, 1, 2, 3), 3, 4),
        "dp": ((1, 3), 1, 2),
        "tp": ((2, 3), 1, 2),
        "eval": ((3, 0), 0, 2),
    }
    assert results[1]["eval"] == ((3, 0), -1, 2)


@pytest.mark.parametrize("ranks", [(0, 2), range(0, 3, 2), torch.tensor([0, 2]), np.array([0, 2]), {2, 0}], ids=repr)
def test_ranks_in_any_container(ranks):
    def work(collective):
        return collective["declared"].ranks, collective.groups.create("made", ranks).ranks

    assert on_ranks(work, 3, threads=True, groups={"declared": ranks}) == [((0, 2), (0, 2))] * 3


@pytest.mark.parametrize("names", [("even", "odd"), ("same", "same")])
def test_only_members_take_part(names):
    def work(collective):
        parity = collective.rank % 2
        for extra in range(collective.rank):
            collective.groups.create(f"own-{extra}", [collective.rank])
        return digits(collective, collective.groups.create(names[parity], [parity, parity + 2]))

    assert on_ranks(work, 4) == [101, 1010, 101, 1010]


def test_a_non_member():
    has_handle = event()

    def work(collective):
        if collective.rank:
            assert has_handle.wait(30)
            return collective.groups.create("pair", [1, 2]).is_member
        group = collective.groups.create("pair", [1, 2])
        has_handle.set()
        assert group.barrier() is None
        assert group.barrier(async_op=True).wait() is None
        for call in (lambda: group.all_reduce(torch.ones(1)), lambda: group.group):
            with pytest.raises(NotAMemberError, match=r"Rank 0 is not a member of group 'pair'.*\[1, 2\].*is_member"):
                call()
        return group.is_member

    assert on_ranks(work, 3) == [False, True, True]


def test_split():
    def work(collective):
        group = collective.groups.split("team", ["a", None, "a", "b"][collective.rank], key=-collective.rank)
        by_rank = collective.groups.split("half", torch.tensor(collective.rank // 2))
        return group.ranks, group.is_member and digits(collective, group), by_rank.ranks

    assert on_ranks(work, 4) == [
        ((2, 0), 101, (0, 1)),
        ((), False, (0, 1)),
        ((2, 0), 101, (2, 3)),
        ((3,), 1000, (2, 3)),
    ]


def test_each_wrong_name_has_its_error_and_lists_what_exists():
    def work(collective):
        groups, listing = collective.groups, "Open groups: 'world', 'node', 'kept'"
        old = groups.create("gone", [0, 1])
        groups.destroy("gone")
        for call in (lambda: groups["typo"], lambda: groups.get("typo"), lambda: groups.destroy("typo")):
            with pytest.raises(UnknownGroupError, match=f"^There is no group 'typo'.*{listing}"):
                call()
        for call in (lambda: groups["gone"], lambda: groups.get("gone"), old.barrier, lambda: groups.destroy("gone")):
            with pytest.raises(GroupClosedError, match=f"'gone' was destroyed.*{listing}"):
                call()
        with pytest.raises(GroupExistsError, match=f"'kept' already exists.*{listing}"):
            groups.create("kept", [0, 1])
        assert (groups.get("typo", None), groups.get("gone", 5), groups.get("kept", 5)) == (None, 5, groups["kept"])
        assert ("kept" in groups, "gone" in groups, "kept" in collective, len(groups)) == (True, False, True, 3)
        new = groups.create("gone", [1, 0])
        with pytest.raises(GroupClosedError, match="earlier group 'gone'"):
            old.barrier()
        old.teardown()
        result = digits(collective, new)
        groups.destroy_all()
        return result, list(groups)

    assert on_ranks(work, 2, groups={"kept": [0, 1]}) == [(11, ["world", "node"])] * 2


@pytest.mark.slow
def test_fifty_groups_leave_nothing_while_their_handles_remain():
    def work(collective):
        # The first mesh opens the connection to the store that all later ones use.
        dist.barrier(collective["node"].group)
        collective.barrier()
        before, handles = Resources.now(), []
        for number in range(50):
            handles.append(collective.groups.create(f"group-{number % 2}", [0, 1, 2]))
            assert digits(collective, handles[-1]) == 111
            dist.barrier(handles[-1].group)
            handles[-1].teardown()
        before.assert_restored()
        return len(handles)

    assert on_ranks(work, 3) == [50] * 3


def test_a_raw_group_outlives_its_name():
    def work(collective):
        raw = collective["pair"].group
        collective.groups.destroy("pair")
        total = torch.ones(1)
        raw.allreduce(total).wait()
        collective.barrier()
        return total.item()

    assert on_ranks(work, 2, groups={"pair": [0, 1]}) == [2, 2]


def test_destroy_does_not_wait_for_a_member_that_is_busy_elsewhere():
    destroyed = event()

    def work(collective):
        result = digits(collective, collective["pair"])
        assert collective.rank == 0 or destroyed.wait(30)
        collective.groups.destroy("pair")
        destroyed.set()
        return result

    assert on_ranks(work, 2, groups={"pair": [0, 1]}, teardown_timeout=100) == [11, 11]


def test_threads_create_groups_at_once_and_in_any_order():
    def work(collective):
        names = [f"group-{number}" for number in range(6)]
        with ThreadPoolExecutor(len(names)) as pool:
            order = names if collective.rank else reversed(names)
            return list(pool.map(lambda name: digits(collective, collective.groups.create(name, [0, 1, 2])), order))

    assert on_ranks(work, 3) == [[111] * 6] * 3


def test_two_collectives_share_nothing():
    def work(first):
        with TorchCollective(groups={"team": [1, 2], "extra": [0]}) as second:
            assert "extra" not in first.groups
            results = [digits(first, it["team"]) if it["team"].is_member else None for it in (first, second)]
        return results, digits(first, first)

    assert on_ranks(work, 3, groups={"team": [0, 1]}) == [([11, None], 111), ([11, 110], 111), ([None, 110], 111)]


def test_adopt_holds_weakly_and_never_destroys():
    def work(collective):
        raw = dist.new_group([1, 2])
        group = collective.groups.adopt("theirs", raw)
        if not group.is_member:
            return None
        assert (group.group, group.ranks) == (raw, (1, 2))
        ours = digits(collective, group)
        collective.groups.destroy("theirs")
        theirs = torch.ones(1)
        dist.all_reduce(theirs, group=raw)
        again, reference = collective.groups.adopt("theirs", raw), weakref.ref(raw)
        dist.destroy_process_group(raw)
        del raw
        gc.collect()
        assert reference() is None
        with pytest.raises(GroupClosedError, match="destroyed by its owner"):
            again.barrier()
        return ours, theirs.item()

    assert on_ranks(work, 3) == [None, (110, 2), (110, 2)]


def test_the_process_group_serves_ddp_and_torch_distributed():
    def work(collective):
        group = collective["some"]
        if not group.is_member:
            return None
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group.group)
        model(torch.full((1, 1), float(collective.rank))).sum().backward()
        value = torch.tensor(collective.rank)
        dist.broadcast(value, src=1, group=group.group)
        return model.module.weight.grad.item(), value.item(), dist.get_process_group_ranks(group.group)

    assert on_ranks(work, 3, groups={"some": [2, 1]}) == [None, (1.5, 1, [2, 1]), (1.5, 1, [2, 1])]


def test_our_groups_do_not_disturb_torchs_naming():
    def work(collective):
        collective.groups.create("own", [0])
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group([0, 1], use_local_synchronization=True))
        return total.item()

    assert on_ranks(work, 2) == [2, 2]


def test_the_device_mesh_serves_dtensor():
    def work(collective):
        mesh = collective.device_mesh
        assert mesh is collective.device_mesh
        assert mesh.get_group("tp") is collective["tp"].group
        sharded = distribute_tensor(torch.arange(4.0), mesh["tp"], [Shard(0)])
        with pytest.raises(TypeError, match=r"DTensor.*to_local"):
            collective.all_reduce(sharded)
        return mesh.mesh.tolist(), sharded.to_local().tolist(), (sharded * 2).full_tensor().tolist()

    # No leak check inside the ranks: DTensor's caches keep the mesh, and with it the raw groups.
    assert run(work, 4, mesh={"dp": 2, "tp": -1})[3] == ([[0, 1], [2, 3]], [2, 3], [0, 2, 4, 6])


def test_ranks_as_threads_stay_out_of_torchs_tables():
    def work(collective):
        total = torch.ones(1)
        dist.all_reduce(total, group=collective["dp"].group)
        with pytest.raises(RuntimeError, match="needs torch's default group"):
            _ = collective.device_mesh
        return total.item(), dist.is_initialized(), len(dist.distributed_c10d._world.pg_map)

    assert on_ranks(work, 3, threads=True, mesh={"dp": -1}) == [(3, False, 0)] * 3


def test_a_group_inherits_the_timeout():
    def work(collective):
        group = collective.groups.create("pair", [0, 1])
        return stay_away(collective) if collective.rank else error_of(group.barrier)

    error, seconds = on_ranks(work, 2, timeout=3)[0]
    assert (type(error), error.ranks, error.group, error.op) == (CollectiveTimeoutError, (1,), "pair", "barrier")
    assert 3 <= seconds < 20


def test_a_member_that_never_creates_the_group_is_named():
    def work(collective):
        if collective.rank == 1:
            return stay_away(collective)
        return error_of(lambda: collective.groups.create("all", [0, 1, 2], timeout=1))[0]

    error = on_ranks(work, 3)[0]
    assert (type(error), error.ranks, error.group) == (CollectiveTimeoutError, (1,), "all")


def test_a_member_that_has_left_is_named_at_once():
    def work(collective):
        return collective.rank == 0 and error_of(lambda: collective.groups.create("all", [0, 1]))[0]

    error = on_ranks(work, 2)[0]
    assert (type(error), error.ranks) == (PeerFailedError, (1,))


@pytest.mark.parametrize("other", [[1, 0], [0, 1, 2], [1], [2]], ids=str)
def test_different_ranks_are_a_mismatch(other):
    def work(collective):
        def create_and_go_on():
            if collective.rank < 2:
                collective.groups.create("team", other if collective.rank else [0, 1])
            collective.barrier()

        return error_of(create_and_go_on)[0]

    for error in on_ranks(work, 3):
        assert type(error) is MismatchError
        assert "rank 0  ranks=[0, 1]" in str(error)
        assert f"rank 1  ranks={other}" in str(error)


def test_an_earlier_group_of_the_same_name_is_no_mismatch():
    def work(collective):
        if collective.rank:
            collective.groups.create("team", [1, 2]).barrier()
            time.sleep(1)
            collective.groups.destroy("team")
        return digits(collective, collective.groups.create("team", [0, 1, 2]))

    assert on_ranks(work, 3) == [111] * 3


def test_a_destroyed_group_of_the_same_name_is_no_mismatch():
    def work(collective):
        collective.groups.create("team", [0, 1, 2]).teardown()
        if collective.rank == 2:
            time.sleep(1)
            return collective.send(torch.ones(1), 1)
        if collective.rank == 1:
            collective.recv(torch.ones(1))
        return digits(collective, collective.groups.create("team", [0, 1]))

    assert on_ranks(work, 3) == [11, 11, None]


def test_teardown_frees_a_thread_that_is_creating_a_group():
    freed = event()

    def work(collective):
        if collective.rank == 0:
            return freed.wait(30)
        with ThreadPoolExecutor(1) as pool:
            creating = pool.submit(collective.groups.create, "team", [0, 1])
            time.sleep(0.3)
            collective.teardown()
            error = creating.exception(30)
        freed.set()
        return type(error)

    assert on_ranks(work, 2) == [True, GroupClosedError]


def test_a_large_group_has_smaller_envelopes_and_the_same_results():
    def work(collective):
        return [collective.all_reduce(torch.ones(length, dtype=torch.complex128))[-1] for length in (1, 227, 228)]

    assert on_ranks(work, 18, threads=True) == [[18] * 3] * 18
