"""We clear torch's tables of process groups as `destroy_process_group` does."""

import inspect
import re

import torch.distributed as dist
from harness import isolated
from torch.distributed import distributed_c10d

from fabric_pg import TorchCollective
from fabric_pg._c10d import tables


def tables_that_hold(group):
    found = vars(distributed_c10d) | vars(distributed_c10d._world)
    return [name for name, table in found.items() if isinstance(table, dict) and group in table]


def default_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def test_we_know_every_table_that_torch_clears():
    cleared = set(re.findall(r"\b_world\.(\w+)", inspect.getsource(dist.destroy_process_group)))
    assert "pg_map" in cleared
    assert cleared - set(re.findall(r"\w+", inspect.getsource(tables.forget_all_groups))) == set()


@isolated
def test_a_forgotten_group_is_in_no_table():
    group = default_group()
    assert "_pg_map" in tables_that_hold(group)
    tables.forget_all_groups()
    assert tables_that_hold(group) == []


@isolated
def test_a_group_that_is_destroyed_while_coalescing_is_in_no_table():
    default_group()
    with TorchCollective() as collective:
        group = collective.groups.create("own", [0]).group
        distributed_c10d._world.pg_coalesce_state[group] = []
        collective.groups.destroy("own")
        assert tables_that_hold(group) == []
