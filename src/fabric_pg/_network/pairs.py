"""Connecting ranks in pairs. Unlike a whole group, that tells which end of a broken link is at fault."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.distributed import Store

from fabric_pg._c10d.backends import Backend, new_gloo_backend
from fabric_pg._control.plane import ControlPlane
from fabric_pg._network.offers import Binding
from fabric_pg._network.probe import CONNECT_SECONDS, describe_failure
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task

# Up to one more rank than this, every pair is tried.
_MOST_PARTNERS = 7

Pair = tuple[int, int]


def partners(index: int, size: int) -> Iterator[int | None]:
    """One for each round of a tournament, in which nobody meets another twice. None to sit a round out."""
    wheel = size - 1 + size % 2
    rounds = min(wheel, _MOST_PARTNERS)
    for turn in (step * wheel // rounds for step in range(rounds)):
        partner = turn if index == wheel else wheel if index == turn else (2 * turn - index) % wheel
        yield partner if partner < size else None


def connect(
    control: ControlPlane,
    ranks: Sequence[int],
    binding: Binding,
    store_for: Callable[[str], Store],
    exchange: Callable[[Any], dict[int, Any]],
    seconds: float,
) -> tuple[dict[int, Task[Backend]], dict[Pair, str]]:
    """Every rank of the job calls this. Returns this rank's ends by peer, and each pair's error or an empty text."""
    own = partners(ranks.index(control.rank), len(ranks)) if control.rank in ranks else ()
    peers = [ranks[index] for index in own if index is not None]
    # Opening one can wait for DNS, which must not count against the pair.
    stores = {peer: store_for(f"pair/{min(control.rank, peer)}-{max(control.rank, peer)}") for peer in peers}
    devices = replace(binding, is_lazy=False).open_devices()
    exchange(None)
    make = functools.partial(new_gloo_backend, size=2, devices=devices, seconds=CONNECT_SECONDS)
    ends = {peer: Task("connect", functools.partial(make, stores[peer], int(control.rank > peer))) for peer in peers}
    Deadline(seconds).poll_until(lambda: control.has_failed or all(end.poll(0) for end in ends.values()))
    notes = [[peer, error_of(end) if end.poll(0) else f"no answer in {seconds:g} s"] for peer, end in ends.items()]
    errors: dict[Pair, str] = {}
    for rank, note in exchange(notes).items():
        for peer, error in note:
            pair = (min(rank, peer), max(rank, peer))
            errors[pair] = max(errors.get(pair, ""), error, key=len)
    return ends, dict(sorted(errors.items()))


def error_of(task: Task[Any]) -> str:
    return "" if task.error is None else describe_failure(task.error)[1]


def most_broken(tried: Iterable[Pair], broken: Iterable[Pair]) -> list[int]:
    """The ranks with the largest share of broken links."""
    tries, failures = (Counter(rank for pair in pairs for rank in pair) for pairs in (tried, broken))
    shares = {rank: count / tries[rank] for rank, count in failures.items()}
    return sorted(rank for rank, share in shares.items() if share == max(shares.values()))
