"""Connecting ranks in pairs over Gloo, and timing each pair."""

import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from fabric_pg import _compat
from fabric_pg._cli.findings import Link
from fabric_pg._compat import Backend
from fabric_pg._control.job import Job
from fabric_pg._control.waiting import await_transfer
from fabric_pg._network.agreement import Offers
from fabric_pg._network.negotiation import Negotiation
from fabric_pg._network.trial import CONNECT_SECONDS, complaint_about
from fabric_pg._threads import Deadline, Task

# Up to one more rank than this, every pair is tested.
_MOST_PARTNERS = 7
_PATIENCE = 8.0
_PINGS = 30
_PAYLOADS = (1 << 16, 1 << 20, *[1 << 23] * 3)
# No further payload follows one that has taken this long.
_ENOUGH_SECONDS = 0.25


def partners(rank: int, size: int) -> Iterator[int | None]:
    """One for each round of a tournament, in which no rank meets another twice. None to sit a round out."""
    wheel = size - 1 + size % 2
    rounds = min(wheel, _MOST_PARTNERS)
    for turn in (index * wheel // rounds for index in range(rounds)):
        partner = turn if rank == wheel else wheel if rank == turn else (2 * turn - rank) % wheel
        yield partner if partner < size else None


def measure(job: Job, negotiation: Negotiation, offers: Offers) -> list[Link]:
    """Every rank calls this, and gets the links of all."""
    devices = replace(offers.binding(job.rank), is_lazy=False).open_devices()
    schedule = list(partners(job.rank, job.size))
    pairs = {peer: (min(job.rank, peer), max(job.rank, peer)) for peer in schedule if peer is not None}
    # Opening one can wait for DNS, which must not count against the pair.
    stores = {peer: negotiation.store_for(f"pair/{low}-{high}") for peer, (low, high) in pairs.items()}
    negotiation.exchange(None)
    connect = functools.partial(_compat.new_gloo_backend, size=2, devices=devices, seconds=CONNECT_SECONDS)
    ends = {peer: Task("connect", functools.partial(connect, stores[peer], int(job.rank > peer))) for peer in pairs}
    Deadline(_PATIENCE).poll_until(lambda: job.failure is not None or all(end.poll(0) for end in ends.values()))
    errors = negotiation.exchange([[peer, _error_of(end)] for peer, end in ends.items()])
    own = []
    for peer in schedule:
        if peer is not None:
            link = Link(pairs[peer], offers.networks[peer] == offers.networks[job.rank])
            link.error = max(dict(errors[job.rank])[peer], dict(errors[peer])[job.rank], key=len) or None
            if link.error is None:
                timing = Task("timing", functools.partial(_time, ends[peer].result(), link))
                await_transfer(job, timing)
                link.error = _error_of(timing) or None
            own.append(vars(link))
        negotiation.exchange(None)
    halves = [Link(**half) for note in negotiation.exchange(own).values() for half in note]
    halves.sort(key=lambda half: half.ranks)
    return [_join(*both) for both in zip(halves[::2], halves[1::2], strict=True)]


def _error_of(task: Task[Any]) -> str:
    if not task.poll(0):
        return f"no answer in {_PATIENCE:g} s"
    return "" if task.error is None else complaint_about(task.error)[1]


def _time(backend: Backend, link: Link) -> None:
    """Each end sends in its turn, and notes what it has measured."""
    for sender in (0, 1):
        if backend.rank() != sender:
            _answer(backend)
            continue
        link.latency_us = min(_round_trip(backend, 0) for _ in range(_PINGS)) / 2 * 1e6
        rates = []
        for size in _PAYLOADS:
            rates.append(size / (seconds := _round_trip(backend, size)) / 1e6)
            if seconds > _ENOUGH_SECONDS:
                break
        link.megabytes_per_second = max(rates)
        _send(backend, torch.tensor([-1]))


def _round_trip(backend: Backend, size: int) -> float:
    header, payload = torch.tensor([size]), torch.ones(size, dtype=torch.uint8)
    start = time.perf_counter()
    _send(backend, header)
    if size:
        _send(backend, payload)
    _receive(backend, header)
    return time.perf_counter() - start


def _answer(backend: Backend) -> None:
    header, room = torch.tensor([0]), torch.ones(max(_PAYLOADS), dtype=torch.uint8)
    while (size := int(_receive(backend, header))) >= 0:
        if size:
            _receive(backend, room[:size])
        _send(backend, header)


def _send(backend: Backend, tensor: torch.Tensor) -> None:
    backend.send([tensor], 1 - backend.rank(), 0).wait(timedelta(seconds=2 * _PATIENCE))


def _receive(backend: Backend, tensor: torch.Tensor) -> torch.Tensor:
    backend.recv([tensor], 1 - backend.rank(), 0).wait(timedelta(seconds=2 * _PATIENCE))
    return tensor


def _join(one: Link, other: Link) -> Link:
    """A link is as fast as its slower direction."""
    link = Link((one.ranks[0], one.ranks[1]), one.is_local, error=one.error or other.error)
    if link.error is None:
        link.latency_us = round(min(it.latency_us or 0 for it in (one, other)), 1)
        link.megabytes_per_second = round(min(it.megabytes_per_second or 0 for it in (one, other)), 2)
    return link
