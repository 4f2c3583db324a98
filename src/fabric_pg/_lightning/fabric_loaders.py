"""The loaders of `setup_dataloaders` as parts of a commit, and the patch that counts their batches."""

import functools
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from fabric_pg._lightning.loaders import (
    Position,
    can_deal,
    can_skip,
    go_to,
    is_stateful,
    note_resumed,
    position_of,
    why_not_kept,
)
from fabric_pg._patches.table import Patch, look_up
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._state import generators
from fabric_pg._state.batches import WEIGHT, Batches, Deal, shape_of, with_batches
from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture

# Not on the loaders, where they would end up in pickles.
_cursors: "weakref.WeakKeyDictionary[Any, _Cursor]" = weakref.WeakKeyDictionary()


@functools.cache
def follow_loaders(package: str) -> None:
    """From the first run on, since a program may commit in the middle of any epoch. `package` is one of Fabric's."""
    module = sys.modules[f"{package}.wrappers"]
    iterate = look_up("lightning", module, "_FabricDataLoader", "__iter__")
    Patch.LOADER_ITERATION.install(module, functools.wraps(iterate)(lambda loader: _iterate(iterate, loader)))


def is_fabric_loader(value: Any) -> bool:
    return type(value).__name__ == "_FabricDataLoader"


class FabricLoader(Part):
    """One from `setup_dataloaders`."""

    def __init__(self, wrapper: Any, runtime: Runtime) -> None:
        self._wrapper = wrapper
        self._size = runtime.size
        self._warn = runtime.warn_once
        self._cursor = _cursors.setdefault(wrapper, _Cursor())
        self.is_essential = is_stateful(wrapper._dataloader)
        self.survives_resizing = can_deal(wrapper._dataloader)

    def save(self, capture: Capture) -> tuple[Any, Any]:
        loader, cursor, calls = self._wrapper._dataloader, self._cursor, self._wrapper._num_iter_calls
        self._warn(why_not_kept(loader, is_resized=False))
        position = cursor.resuming_at or position_of(loader, cursor.batches, has_begun=calls > 0)
        is_inside = cursor.resuming_at is None and cursor.batches is not None
        return None, (calls - is_inside, position, self._size)

    def plan(self, saved: Saved) -> Callable[[], None]:
        tree = saved.rest()

        def load() -> None:
            (epoch, position, size), loader = tree(), self._wrapper._dataloader
            self._warn(why_not_kept(loader, size != self._size))
            if can_skip(loader):
                sampler = loader.batch_sampler.sampler
                is_dealt = can_deal(loader) and position.shape not in (None, shape_of(loader.batch_sampler))
                loader = with_batches(
                    loader, Deal(position.shape, sampler.num_replicas, sampler.rank) if is_dealt else None
                )
            go_to(loader, position)
            self._wrapper._dataloader, self._wrapper._num_iter_calls = loader, epoch
            self._cursor.resume(position)

        return load


@dataclass
class _Cursor:
    """The progress of a Fabric's loader."""

    batches: int | None = None
    # From a restore until the next batch.
    resuming_at: Position | None = None
    # The iteration that counts. An abandoned one may be collected at any time.
    turn: int = 0

    def resume(self, position: Position) -> None:
        self.resuming_at, self.turn = position, self.turn + 1

    def begin(self) -> Position | None:
        position, self.resuming_at, self.turn = self.resuming_at, None, self.turn + 1
        self.batches = (position and position.batches) or 0
        return position

    def count(self) -> int:
        """Returns the number of the batch."""
        self.batches = (self.batches or 0) + 1
        return self.batches - 1

    def end(self) -> None:
        self.batches = None


def _iterate(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    cursor = _cursors.setdefault(wrapper, _Cursor())
    while True:
        loader, position = wrapper._dataloader, cursor.begin()
        batches, turn = getattr(loader, "batch_sampler", None), cursor.turn
        try:
            for batch in original(wrapper) if position is None else _resumed(original, wrapper, position):
                number = cursor.count() if cursor.turn == turn else 0
                if isinstance(batches, Batches):
                    WEIGHT.set(batches.weight_of(number))
                yield batch
                if cursor.resuming_at is not None:
                    break
        finally:
            if cursor.turn == turn:
                cursor.end()
            if isinstance(batches, Batches) and (cursor.turn == turn or cursor.resuming_at is not None):
                WEIGHT.set(1.0)
        # The program has restored inside its loop.
        if cursor.resuming_at is None or cursor.resuming_at.batches is None:
            return


def _resumed(original: Callable[[Any], Iterator[Any]], wrapper: Any, position: Position) -> Iterator[Any]:
    """A loader draws its workers' seed as it begins. An undisturbed run would not, and its generators would differ."""
    loader, iterator = wrapper._dataloader, original(wrapper)
    if not isinstance(loader, DataLoader):
        return iterator
    own, stand_in = loader.generator, torch.Generator().manual_seed(zlib.crc32(generators.get_states()[2]))
    has_kept_workers = loader.persistent_workers and wrapper._num_iter_calls > 0
    if position.batches is None and not has_kept_workers:
        return iterator
    loader.generator = stand_in
    try:
        first = list(itertools.islice(iterator, 1))
    finally:
        loader.generator = own
        note_resumed(loader)
    return itertools.chain(first, iterator)
