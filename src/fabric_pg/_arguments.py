"""Checks of the arguments that many functions share. Each returns the value in its one inner form."""

import math
import numbers
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

Duration = float | timedelta

# Native timeouts count nanoseconds in 64 bits. A century fits, and is as good as forever.
_LONGEST = timedelta(days=36500).total_seconds()
_LONGEST_NAME = 256


def as_seconds(argument: str, value: Any) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{argument}` must be a number of seconds or a timedelta, not {value!r:.200}.")
    seconds = float(value)
    if math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"`{argument}` must be longer than 0 seconds, not {value!r:.200}.")
    return min(seconds, _LONGEST)


def as_optional_seconds(argument: str, value: Any) -> float | None:
    return None if value is None else as_seconds(argument, value)


def as_integer(argument: str, value: Any) -> int:
    # A mask of ranks is a mistake, although Python and torch would read it as 0 and 1.
    if not isinstance(value, bool) and "bool" not in str(getattr(value, "dtype", "")):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"`{argument}` must be an integer, not {value!r:.200}.")


def as_count(argument: str, value: Any, lowest: int) -> int:
    if (count := as_integer(argument, value)) < lowest:
        raise ValueError(f"`{argument}` must be {lowest} or more, not {count}.")
    return count


def as_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{argument}` must be a string that names the group, not {value!r:.200}.")
    if not value:
        raise ValueError(f"`{argument}` is empty. Give the group a name, such as 'eval'.")
    if len(value) > _LONGEST_NAME or not value.isprintable():
        raise ValueError(
            f"`{argument}` must be printable, and at most {_LONGEST_NAME} characters long, not {value!r:.80}."
        )
    return value


def as_ranks(argument: str, value: Any) -> tuple[int, ...]:
    """Global ranks in the order given. `require_in_world` checks them once the world's size is known."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"`{argument}` must be a list of global ranks, such as [0, 1], not {value!r:.200}.")
    ranks = tuple(as_integer(f"{argument}[{index}]", rank) for index, rank in enumerate(value))
    if not ranks:
        raise ValueError(f"`{argument}` is empty. A group needs at least one rank.")
    if min(ranks) < 0:
        raise ValueError(f"`{argument}` has rank {min(ranks)}, which is out of range. Ranks count from 0.")
    if repeated := [rank for rank, count in Counter(ranks).items() if count > 1]:
        raise ValueError(f"`{argument}` repeats rank {repeated[0]}. List each rank once.")
    # A set has no order that all ranks are sure to share.
    return tuple(sorted(ranks)) if isinstance(value, set | frozenset) else ranks


def require_in_world(argument: str, ranks: tuple[int, ...], world_size: int) -> None:
    if max(ranks, default=0) >= world_size:
        raise ValueError(
            f"`{argument}` has rank {max(ranks, default=0)}, which is out of range: the world size is {world_size}. "
            f"Use ranks 0 to {world_size - 1}, or launch more processes."
        )


def as_backend(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or value.lower() not in ("gloo", "nccl"):
        raise ValueError(f"`backend` must be 'gloo', 'nccl' or None for the job's own, not {value!r:.200}.")
    return value.lower()
