"""Copies and pickles of handles and collectives."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks
from torchmetrics import SumMetric

from fabric_pg import GlooCollective, GroupClosedError, TorchCollective

# Written by format 1. These bytes must load in every later release.
GROUP_V1 = b"cfabric_pg\nGroup\n)\x81(dVversion\nI1\nsVcollective\nV0123\nsVname\nVpair\nsVepoch\nI2\nsb."
COLLECTIVE_V1 = (
    b"cfabric_pg\nTorchCollective\n)\x81(dVversion\nI1\nsVcollective\nV0123\nsVown_group\nVworld\nsVattributes\n(ds"
    b"Vsettings\n(dVgroups\n(dVpair\n(I0\nI1\ntssVmesh\n(dsVbackend\nNsVtimeout\nNsVheartbeat_timeout\nF60.0\ns"
    b"Vteardown_timeout\nF10.0\nsVcheck\nVauto\nsVtransport\nVauto\nssb."
)


def through_torch_save(value, weights_only=False):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=weights_only)


def total(group):
    return group.all_reduce(torch.ones(1)).item()


def alone(**arguments):
    return TorchCollective(**arguments).setup(store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.sample("Identity-deep-True", "SumMetric-save-False", "SumMetric-pickle-True")
@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), through_torch_save],
    ids=["deep", "pickle", "save"],
)
@pytest.mark.parametrize("kind", [torch.nn.Identity, SumMetric])
def test_the_copy_of_a_module_still_syncs(kind, duplicate, threads):
    def work(collective):
        module = kind()
        module.handle, module.collective = collective["pair"], collective
        twin = duplicate(module)
        assert twin.handle == collective["pair"]
        return twin.handle.is_member and total(twin.handle), total(twin.collective)

    assert on_ranks(work, 3, threads=threads, groups={"pair": [0, 1]}) == [(2, 3), (2, 3), (False, 3)]


def test_a_handle_from_another_job_finds_the_only_open_collective():
    saved = on_ranks(lambda collective: pickle.dumps(collective["team"]), 2, groups={"team": [0, 1]})[0]
    assert on_ranks(lambda _: total(pickle.loads(saved)), 3, groups={"team": [0, 1, 2]}) == [3, 3, 3]
    with pytest.raises(RuntimeError, match="no single open one"):
        pickle.loads(saved).barrier()
    with alone(), alone(), pytest.raises(RuntimeError, match="no single open one"):
        pickle.loads(saved).barrier()


def test_the_pickle_of_a_destroyed_group_stays_closed():
    with alone(groups={"solo": [0]}) as collective:
        saved = pickle.dumps(collective["solo"])
        collective.groups.destroy("solo")
        collective.groups.create("solo", [0])
        with pytest.raises(GroupClosedError):
            pickle.loads(saved).barrier()


def test_a_handle_taken_before_launch():
    collective = TorchCollective(mesh={"dp": -1})
    handles = [collective["dp"], pickle.loads(pickle.dumps(collective["dp"]))]
    with collective.setup(store=dist.HashStore(), rank=0, world_size=1):
        assert [total(handle) for handle in handles] == [1, 1]


def test_a_copy_of_a_collective_can_be_set_up_by_itself():
    original = GlooCollective(transport="tcp", groups={"solo": [0]}, on_abort=print)
    twin = copy.deepcopy(original).setup(store=dist.HashStore(), rank=0, world_size=1)
    with twin:
        assert (type(twin), total(twin["solo"]), twin._runtime.settings) == (
            GlooCollective,
            1,
            original._runtime.settings,
        )
        assert "solo" not in original.groups


def test_both_load_with_weights_only():
    with alone(groups={"solo": [0]}, on_abort=[lambda state: None]) as collective:
        loaded = through_torch_save([collective, collective["solo"]], weights_only=True)
        assert [total(it) for it in loaded] == [1, 1]


def test_format_1_still_loads():
    def work(_):
        return total(pickle.loads(GROUP_V1)), total(pickle.loads(COLLECTIVE_V1)["pair"])

    assert on_ranks(work, 2, groups={"pair": [0, 1]}) == [(2, 2)] * 2


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 9.*Upgrade"):
        pickle.loads(GROUP_V1.replace(b"Vversion\nI1", b"Vversion\nI9"))
