"""What the ranks tell each other about their restarts whenever a generation opens."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


class Restarts:
    """A process that joins has missed the earlier ones, and must give up when the others do."""

    def __init__(self) -> None:
        self.count = 0
        self.are_automatic = False
        # Whether every rank can go on where it is in its program, without setting anything up again.
        self.are_in_place = False
        # The rank that tells of a restart. A spare has not seen its cause.
        self.first_survivor = 0

    def add(self) -> None:
        self.count += 1

    @contextlib.contextmanager
    def automatic(self) -> Iterator[None]:
        """For a block that is run again after a failure, with a limit of its own."""
        before, self.are_automatic = (self.count, self.are_automatic), True
        try:
            yield
        finally:
            self.count, self.are_automatic = before

    def note(self, is_in_place: bool, is_survivor: bool) -> list[Any]:
        return [self.count, is_in_place, is_survivor]

    def merge(self, notes: Iterable[list[Any]]) -> None:
        """In the order of the ranks."""
        counts, in_place, survivors = zip(*notes, strict=True)
        self.count, self.are_in_place = max(counts), all(in_place)
        self.first_survivor = survivors.index(True) if True in survivors else 0
