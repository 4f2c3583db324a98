"""torch's process-wide tables of process groups."""

from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from fabric_pg._c10d.backends import backend_name, distributed_c10d, native_c10d


def registered_groups() -> list[ProcessGroup]:
    """All groups in torch's process-wide tables."""
    return list(distributed_c10d._world.pg_map)


def forget_all_groups() -> None:
    """Empty torch's tables, as `destroy_process_group` does. That would shut each backend down, which can hang.

    So can releasing NVSHMEM's teams, which waits for the device. They are left as they are.
    """
    world = distributed_c10d._world
    distributed_c10d._update_default_pg(None)
    tables = (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config, world.pg_to_tag)
    for table in (*tables, world.tags_to_pg, world.pg_coalesce_state):
        table.clear()
    # Only some versions have these two.
    getattr(world, "comms", []).clear()
    # A hook that is only dropped may be destroyed on its backend's watchdog thread.
    hooks = getattr(world, "pg_flight_recorder_hooks", {})
    while hooks:
        hooks.popitem()[1].remove()
    native_c10d._unregister_all_process_groups()
    world.group_count = 0


def is_registered(group: ProcessGroup) -> bool:
    return group in distributed_c10d._world.pg_map


def is_coalescing(group: ProcessGroup) -> bool:
    return group in distributed_c10d._world.pg_coalesce_state


def plain_gloo_default_group() -> ProcessGroup | None:
    """The default group, if Gloo is its only backend and its calls are not being coalesced."""
    world = distributed_c10d._world
    group: ProcessGroup | None = world.default_pg
    is_plain = world.pg_map.get(group, ("",))[0] == "gloo" and group not in world.pg_coalesce_state
    return group if is_plain else None


def register(group: ProcessGroup, store: Store, ranks: Sequence[int]) -> None:
    """Enter a group in torch's tables, where DDP, `DeviceMesh` and `torch.distributed.*` look it up."""
    world, name, backend = distributed_c10d._world, group.group_name, backend_name(group)
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_names[group] = name
    world.pg_backend_config[group] = str(distributed_c10d.BackendConfig(dist.Backend(backend)))
    world.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg.setdefault(tag, []).append(group)
    native_c10d._register_process_group(name, group)
    world.pg_map[group] = (backend, store)


def unregister(group: ProcessGroup) -> None:
    """Undo `register`. Unlike `destroy_process_group`, this never waits for the backend."""
    world = distributed_c10d._world
    if world.pg_map.pop(group, None) is None:
        return
    for table in (world.pg_group_ranks, world.pg_names, world.pg_backend_config):
        del table[group]
    world.pg_coalesce_state.pop(group, None)
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)
    native_c10d._unregister_process_group(group.group_name)
