"""Named axes over the ranks of the world, row-major like torch's `DeviceMesh`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fabric_pg._arguments import as_integer, as_name


def as_mesh(value: Any) -> dict[str, int]:
    """Check all that does not depend on the world's size."""
    if not isinstance(value, Mapping):
        raise TypeError(f"`mesh` must map axes to sizes, such as {{'dp': -1, 'tp': 2}}, not {value!r:.200}.")
    mesh = {as_name("mesh axis", axis): as_integer(f"mesh[{axis!r}]", size) for axis, size in value.items()}
    for axis, size in mesh.items():
        if size < 1 and size != -1:
            raise ValueError(f"`mesh[{axis!r}]` is {size}. Give a size of 1 or more, or -1 for what is left.")
    if list(mesh.values()).count(-1) > 1:
        raise ValueError(f"`mesh` is {mesh}, but only one size may be -1.")
    return mesh


def solve(mesh: Mapping[str, int], world_size: int) -> dict[str, int]:
    """Replace the -1, and make sure that the mesh holds every rank once."""
    fixed = math.prod(size for size in mesh.values() if size != -1)
    solved = {axis: world_size // fixed if size == -1 else size for axis, size in mesh.items()}
    if mesh and math.prod(solved.values()) != world_size:
        raise ValueError(explain_misfit(mesh, world_size))
    return solved


def explain_misfit(mesh: Mapping[str, int], world_size: int) -> str:
    fixed = math.prod(size for size in mesh.values() if size != -1)
    needed = f"a multiple of {fixed}" if -1 in mesh.values() else str(fixed)
    return (
        f"`mesh` is {dict(mesh)}, which does not fit the world: it needs {needed} ranks, and the world "
        f"size is {world_size}. Change the sizes or the number of processes."
    )


def groups_of(rank: int, solved: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """For each axis, the ranks that differ from `rank` along that axis alone."""
    groups = {}
    stride = math.prod(solved.values())
    for axis, size in solved.items():
        stride //= size
        first = rank - rank // stride % size * stride
        groups[axis] = tuple(range(first, first + size * stride, stride))
    return groups


def rows_of(mesh: Mapping[str, int], world_size: int) -> list[list[int]]:
    """The ranks at each index of the axis whose size is -1. Without a mesh each rank is a row, and without a -1 all."""
    if not mesh:
        return [[rank] for rank in range(world_size)]
    if -1 not in mesh.values():
        return [list(range(world_size))]
    sizes, axis = list(solve(mesh, world_size).values()), list(mesh.values()).index(-1)
    rows: list[list[int]] = np.arange(world_size).reshape(sizes).swapaxes(0, axis).reshape(sizes[axis], -1).tolist()
    return rows
