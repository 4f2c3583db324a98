"""The batches of a sharded loader from any point of an epoch on, and dealt over any number of ranks."""

import copy
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fabric_pg._patches.table import Patch, look_up


class EpochShape(NamedTuple):
    """An epoch of all replicas together."""

    batch_size: int
    # With the sampler's padding.
    samples: int


class Deal(NamedTuple):
    """One rank's share of the global batches of a job that had another number of replicas."""

    shape: EpochShape
    replicas: int
    rank: int


def shape_of(batches: Any, replicas: int | None = None) -> EpochShape:
    """That of a `BatchSampler` on a `DistributedSampler`, or what it would be with so many `replicas`."""
    sampler = batches.sampler
    replicas = replicas or sampler.num_replicas
    each = (math.floor if sampler.drop_last else math.ceil)(len(sampler.dataset) / replicas)
    return EpochShape(batches.batch_size * replicas, each * replicas)


class Batches:
    """Takes the place of a loader's batch sampler, whose attributes it has too."""

    def __init__(self, original: Any, deal: Deal | None) -> None:
        """A `deal` needs a plain `BatchSampler` on a `DistributedSampler`."""
        self.original = original
        self.deal = deal
        self._start = 0

    def __getattr__(self, name: str) -> Any:
        # A copy has no attributes at first.
        return getattr(object.__getattribute__(self, "original"), name)

    def __len__(self) -> int:
        if self.deal is None:
            return len(self.original)
        return (math.floor if self.drop_last else math.ceil)(self.deal.shape.samples / self.deal.shape.batch_size)

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers asks twice, and uses only the second iterator.
        start, self._start = self._start, 0
        yield from itertools.islice(self.original if self.deal is None else self._dealt(self.deal), start, None)

    def start_at(self, batch: int) -> None:
        """For the next epoch that is read. The samples before it are not loaded."""
        self._start = batch

    def weight_of(self, batch: int) -> float:
        """DDP averages over ranks. With this factor on each rank's mean loss, that is the mean over the samples."""
        if self.deal is None:
            return 1.0
        (batch_size, samples), replicas, rank = self.deal
        size = min(batch_size, samples - batch * batch_size)
        return len(range(rank, size, replicas)) * replicas / size if size > 0 else 1.0

    def _dealt(self, deal: Deal) -> Iterator[list[Any]]:
        """Global batch `s` is one slice of the epoch's order, however many ranks there are."""
        whole, (size, total) = copy.copy(self.sampler), deal.shape
        vars(whole).update(num_replicas=1, rank=0, num_samples=total, total_size=total)
        order = list(whole)
        for start in range(0, len(self) * size, size):
            # A rank that is left without a sample repeats one, at a weight of 0.
            yield order[start : start + size][deal.rank :: deal.replicas] or [order[start]]


def with_batches(loader: DataLoader[Any], deal: Deal | None) -> DataLoader[Any]:
    """A copy, since the loader may be the program's own."""
    twin, sampler = copy.copy(loader), loader.batch_sampler
    original = sampler.original if isinstance(sampler, Batches) else sampler
    vars(twin).update(batch_sampler=Batches(original, deal), _iterator=None)
    return twin


class _Weight(threading.local):
    """That of the batch on which a thread works."""

    value = 1.0

    def set(self, value: float) -> None:
        self.value = value
        if value != 1.0:
            _patch_backward()


WEIGHT = _Weight()


@functools.cache
def _patch_backward() -> None:
    """Programs call `loss.backward()` themselves, too."""
    original = look_up("torch", Tensor, "backward")

    @functools.wraps(original)
    def backward(loss: Tensor, gradient: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        # A gradient that is given comes from a later stage, and has its weight.
        if gradient is None and WEIGHT.value != 1.0 and loss.numel() == 1:
            gradient = torch.full_like(loss, WEIGHT.value)
        return original(loss, gradient, *args, **kwargs)

    Patch.TENSOR_BACKWARD.install(torch, backward)
