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


class Deal(NamedTuple):
    """One rank's share of the global batches of a job that had another number of replicas."""

    former_replicas: int
    replicas: int
    rank: int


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
        return (math.floor if self.drop_last else math.ceil)(self._samples() / self._global_size())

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
        size = min(self._global_size(), self._samples() - batch * self._global_size())
        return len(range(self.deal.rank, size, self.deal.replicas)) * self.deal.replicas / size if size > 0 else 1.0

    def _global_size(self) -> int:
        assert self.deal is not None
        return int(self.batch_size * self.deal.former_replicas)

    def _samples(self) -> int:
        """Of an epoch, with the sampler's padding."""
        assert self.deal is not None
        each = len(self.sampler.dataset) / self.deal.former_replicas
        return (math.floor if self.sampler.drop_last else math.ceil)(each) * self.deal.former_replicas

    def _dealt(self, deal: Deal) -> Iterator[list[Any]]:
        """Global batch `s` is one slice of the epoch's order, however many ranks there are."""
        whole, size, total = copy.copy(self.sampler), self._global_size(), self._samples()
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
