"""Timing the links between ranks."""

import functools
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

import torch

from fabric_pg._c10d.backends import Backend
from fabric_pg._cli import diagnosis
from fabric_pg._cli.findings import Link
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.waiting import await_transfer
from fabric_pg._network import pairs
from fabric_pg._network.agreement import Offers
from fabric_pg._network.negotiation import Negotiation
from fabric_pg._process.threads import Task

_PATIENCE = 8.0
_PINGS = 30
_PAYLOADS = (1 << 16, 1 << 20, *[1 << 23] * 3)
# No further payload follows one that has taken this long.
_ENOUGH_SECONDS = 0.25
# A busy moment spoils a link's figures, so a rank that seems slow gets further tries.
_FURTHER_TRIES = 2


def measure(control: ControlPlane, negotiation: Negotiation, offers: Offers) -> list[Link]:
    """Every rank calls this, and gets the links of all."""
    ends, errors = negotiation.connect_pairs(offers, range(control.size), _PATIENCE)
    links = _time_all(control, negotiation, offers, ends, errors)
    for _ in range(_FURTHER_TRIES):
        if not diagnosis.find_slow(diagnosis.best_figures(links), offers.hosts):
            break
        again = _time_all(control, negotiation, offers, ends, {link.ranks: link.error or "" for link in links})
        links = [_better(*both) for both in zip(links, again, strict=True)]
    return links


def _time_all(
    control: ControlPlane,
    negotiation: Negotiation,
    offers: Offers,
    ends: Mapping[int, Task[Backend]],
    errors: Mapping[tuple[int, int], str],
) -> list[Link]:
    """A link that has an error already is not timed."""
    own = []
    for peer in pairs.partners(control.rank, control.size):
        if peer is not None:
            pair = (min(control.rank, peer), max(control.rank, peer))
            link = Link(pair, offers.networks[peer] == offers.networks[control.rank], error=errors[pair] or None)
            if link.error is None:
                timing = Task("probe", functools.partial(_time, ends[peer].result(), link))
                await_transfer(control, timing)
                link.error = pairs.error_of(timing) or None
            own.append(vars(link))
        negotiation.exchange(None)
    halves = [Link(**half) for note in negotiation.exchange(own).values() for half in note]
    halves.sort(key=lambda half: half.ranks)
    return [_join(*both) for both in zip(halves[::2], halves[1::2], strict=True)]


def _time(backend: Backend, link: Link) -> None:
    """Each end sends in its turn, and notes what it has measured."""
    for sender in (0, 1):
        if backend.rank() != sender:
            _answer(backend)
            continue
        link.latency_us = min(_round_trip(backend, 0) for _ in range(_PINGS)) / 2 * 1e6
        rates: dict[int, float] = {}
        for size in _PAYLOADS:
            seconds = _round_trip(backend, size)
            rates[size] = max(rates.get(size, 0), size / seconds / 1e6)
            if seconds > _ENOUGH_SECONDS:
                break
        # A small payload can fit into the burst that a throttled link allows.
        link.megabytes_per_second = rates[max(rates)]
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
        link.latency_us = round(min(half.latency_us or 0 for half in (one, other)), 1)
        link.megabytes_per_second = round(min(half.megabytes_per_second or 0 for half in (one, other)), 2)
    return link


def _better(earlier: Link, later: Link) -> Link:
    if later.error is not None:
        return later
    latency = min(link.latency_us or 0 for link in (earlier, later))
    rate = max(link.megabytes_per_second or 0 for link in (earlier, later))
    return replace(later, latency_us=latency, megabytes_per_second=rate)
