"""Decides which process gets which seat in the next generation. Pure functions."""

from collections.abc import Collection, Sequence

# The id in each seat, or None.
Seats = list[int | None]
# Seats that are of use only together, such as the tensor-parallel ranks of one replica.
Rows = Sequence[Sequence[int]]


def occupants(seats: Seats) -> list[int]:
    return [id_ for id_ in seats if id_ is not None]


def reseat(seats: Seats, survivors: Collection[int], spares: Collection[int], rows: Rows, launched: int) -> Seats:
    """Fill as many whole rows as there are processes for, and move as few survivors as that allows."""
    present = set(survivors)
    fullest_first = sorted(rows, key=lambda row: -sum(seats[seat] in present for seat in row))
    kept = {seat for row in fullest_first[: (len(present) + len(spares)) // len(rows[0])] for seat in row}
    result = [id_ if seat in kept and id_ in present else None for seat, id_ in enumerate(seats)]
    free = [*sorted(spares), *sorted(present.difference(result))]
    # A process that was launched for a seat is on the host that suits it.
    for id_ in list(free):
        if (seat := id_ % launched) in kept and result[seat] is None:
            result[seat] = id_
            free.remove(id_)
    for seat in sorted(kept):
        if result[seat] is None:
            result[seat] = free.pop(0)
    return result
