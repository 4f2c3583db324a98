"""Compares what data-parallel replicas say of themselves, and explains how they differ."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

from fabric_pg._diagnosis.blame import minority
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._text import align_columns, clip, name_some

# The most variants of a model that a message tells apart.
MOST_VARIANTS = 8
_UNSEEN = (
    "The cause cannot be seen. Does some code change weights or gradients after DDP's reduction, on some ranks only or "
    "with a rank's own data or random numbers? Do some ranks skip an optimizer step, or swap in other weights, such as "
    "an EMA? Is there a step inside `no_sync()`?"
)


class Replica(TypedDict):
    """One rank's description of its copy of a model."""

    # At set-up, the names of the parameters and buffers. Later, a digest of each parameter.
    values: list[str] | list[int]
    # The optimizers' settings, such as {"lr": "0.1"}.
    settings: dict[str, str]


def variants_of(hashes: Mapping[int, int]) -> list[list[int]]:
    """The ranks that have the same hash, the largest set first."""
    ranks = defaultdict(list)
    for rank, value in sorted(hashes.items()):
        ranks[value].append(rank)
    return sorted(ranks.values(), key=lambda alike: -len(alike))


def for_layouts(hashes: Mapping[int, int], replicas: Mapping[int, Replica]) -> Cause:
    """`replicas` has the first rank of each of the largest variants."""
    columns = itertools.zip_longest(*(replica["values"] for replica in replicas.values()), fillvalue="nothing")
    place, names = next((place, names) for place, names in enumerate(columns) if len(set(names)) > 1)
    table = _tabulate(hashes, dict(zip(replicas, map(str, names), strict=True)))
    return Cause(Reason.LAYOUTS_DIFFER, tuple(minority(hashes)), {"place": place, "table": table})


def for_weights(
    hashes: Mapping[int, int],
    replicas: Mapping[int, Replica],
    names: Sequence[str],
    unreduced: Mapping[str, str],
    steps: tuple[int | None, int],
) -> Cause:
    """`unreduced` says why DDP does not reduce a parameter. `steps` are the last at which all agreed, and this one."""
    columns = itertools.zip_longest(*(replica["values"] for replica in replicas.values()))
    all_names = itertools.chain(names, itertools.repeat("a parameter that some ranks lack"))
    differing = [name for name, digests in zip(all_names, columns, strict=False) if len(set(digests)) > 1]
    suspects = [name for name in differing if name in unreduced]
    if suspects:
        why = f"DDP does not reduce the gradient of {suspects[0]!r}, which is trained: {unreduced[suspects[0]]}"
    else:
        why = _compare_settings(hashes, replicas) or _UNSEEN
    agreed, step = steps
    when = f"between {'set-up' if agreed is None else f'step {agreed}'} and step {step}"
    variants = variants_of(hashes)
    sides = "; ".join(map(name_ranks, variants[:MOST_VARIANTS])) + ("; ..." if len(variants) > MOST_VARIANTS else "")
    facts = {
        "when": f"after step {step}" if agreed == step else when,
        # In later steps the difference spreads from those that DDP does not reduce.
        "parameters": name_some(list(dict.fromkeys(suspects + differing))),
        "sides": sides,
        "why": why,
    }
    return Cause(Reason.WEIGHTS_DIFFER, tuple(minority(hashes)), facts)


def _compare_settings(hashes: Mapping[int, int], replicas: Mapping[int, Replica]) -> str:
    for name in dict.fromkeys(name for replica in replicas.values() for name in replica["settings"]):
        values = {rank: f"{name}={replica['settings'].get(name)}" for rank, replica in replicas.items()}
        if len(set(values.values())) > 1:
            advice = "Does a scheduler depend on a value of each rank's own, such as a loss that is not synced?"
            return f"The optimizer's settings differ between ranks:\n{_tabulate(hashes, values)}\n{advice}"
    return ""


def _tabulate(hashes: Mapping[int, int], values: Mapping[int, str]) -> str:
    rows = [(name_ranks(ranks), clip(values[ranks[0]])) for ranks in variants_of(hashes) if ranks[0] in values]
    return "\n".join(f"  {line}" for line in align_columns(rows))
