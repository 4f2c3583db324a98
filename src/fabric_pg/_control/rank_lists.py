"""Lists of ranks in a form whose size does not grow with a regular group's."""

import functools
from collections.abc import Sequence


def pack_ranks(ranks: Sequence[int]) -> str:
    """In order, as runs of `start:step:length`."""
    return _pack(tuple(ranks))


@functools.lru_cache(maxsize=64)
def unpack_ranks(text: str) -> list[int]:
    """All callers get the same list, and must not change it."""
    runs = (map(int, run.split(":")) for run in text.split())
    return [start + step * index for start, step, length in runs for index in range(length)]


@functools.lru_cache(maxsize=64)
def _pack(ranks: tuple[int, ...]) -> str:
    runs, begin = [], 0
    while begin < len(ranks):
        end = begin + 1
        step = ranks[end] - ranks[begin] if end < len(ranks) else 0
        while end < len(ranks) and ranks[end] - ranks[end - 1] == step:
            end += 1
        runs.append(f"{ranks[begin]}:{step}:{end - begin}")
        begin = end
    return " ".join(runs)
