"""Carries the groups that were created after launch from one generation to the next."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from fabric_pg._elastic.membership import Membership
from fabric_pg._runtime.generation import Generation
from fabric_pg._runtime.group_table import GroupTable
from fabric_pg._transports.check import digest


class Recipe(NamedTuple):
    """All that it takes to open a group again."""

    name: str
    seats: tuple[int, ...]
    backend: str
    timeout: float
    # Of the handles that are to stay valid.
    epoch: int


def recipes_of(table: GroupTable, seats: Sequence[int], names: Collection[str] | None) -> list[Recipe]:
    """Of a table that has closed after a failure. `seats` has that of each of its ranks, and `names` limits them."""
    return [
        Recipe(
            name, tuple(seats[rank] for rank in comm.members.ranks), comm.backend, comm.timeout, table.epochs[name] - 1
        )
        for name, comm in table.comms.items()
        if name not in table.declared and (names is None or name in names)
    ]


def reopen(
    generation: Generation, table: GroupTable, recipes: Iterable[Recipe], membership: Membership, note: Any
) -> list[Any]:
    """Every rank calls this, and gets the `note` of each.

    A group that some member was still to create, or had destroyed, stays closed. So does one with a new member.
    """
    # In one order on all ranks.
    planned = {recipe: membership.ranks_in(recipe.seats) for recipe in sorted(recipes)}
    digests = {recipe: digest(recipe.name, ranks) for recipe, ranks in planned.items()}
    everyones = generation.exchange("setup", [list(digests.values()), note], generation.spec.launch_timeout)
    for recipe, ranks in planned.items():
        if all(digests[recipe] in everyones[rank][0] for rank in ranks):
            table.create(recipe.name, ranks, backend=recipe.backend, timeout=recipe.timeout)
            table.restore_epoch(recipe.name, recipe.epoch)
    return [everyones[rank][1] for rank in sorted(everyones)]
