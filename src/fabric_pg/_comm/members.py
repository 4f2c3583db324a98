"""Who is in a group, and arguments that refer to them."""

from dataclasses import dataclass
from typing import Any

from fabric_pg._arguments import as_integer
from fabric_pg._text import clip


@dataclass(frozen=True)
class Members:
    """The members of a group, as one rank sees them."""

    name: str
    # Global ranks, in the group's order.
    ranks: tuple[int, ...]
    # This rank's index in `ranks`, or -1.
    index: int

    @classmethod
    def seen_by(cls, rank: int, name: str, ranks: tuple[int, ...]) -> "Members":
        return cls(name, ranks, ranks.index(rank) if rank in ranks else -1)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def listing(self) -> str:
        return clip(str(list(self.ranks)))

    def locate(self, argument: str, global_rank: Any, group_rank: Any) -> int | None:
        """The index that `src` or `group_src` stands for, or None if both are left out."""
        if global_rank is not None and group_rank is not None:
            raise ValueError(f"Give `{argument}` or `group_{argument}`, not both.")
        if group_rank is not None:
            index = as_integer(f"group_{argument}", group_rank)
            if not 0 <= index < self.size:
                raise ValueError(
                    f"`group_{argument}` is {index}, which is outside group {self.name!r}. "
                    f"Use 0 to {self.size - 1}, or give a global rank as `{argument}`."
                )
            return index
        if global_rank is None:
            return None
        rank = as_integer(argument, global_rank)
        if rank not in self.ranks:
            raise ValueError(
                f"`{argument}` is {rank}, which is not in group {self.name!r} of ranks {self.listing}. "
                f"`{argument}` is a global rank; `group_{argument}` counts within the group."
            )
        return self.ranks.index(rank)

    def root(self, argument: str, global_rank: Any, group_rank: Any) -> int:
        return self.locate(argument, global_rank, group_rank) or 0

    def require_one_each(self, argument: str, values: Any, mutable: bool = False) -> None:
        if not isinstance(values, list if mutable else list | tuple):
            raise TypeError(
                f"`{argument}` must be a list with one entry for each of the {self.size} members of group "
                f"{self.name!r}, not {type(values).__name__}."
            )
        if len(values) != self.size:
            raise ValueError(
                f"`{argument}` has length {len(values)}, but group {self.name!r} has {self.size} members. "
                "Give one entry for each."
            )
