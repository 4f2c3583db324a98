"""Where a loader is in its epoch, and how it goes on from there. For Fabric's loaders and a Trainer's."""

import functools
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from fabric_pg._patches.table import Patch, look_up
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._state import generators
from fabric_pg._state.batches import WEIGHT, Batches, Deal, with_batches
from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture

# By the wrapper around a program's own sampler: the generators from which it has drawn its order, or is to draw it.
_drawn_from: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_to_draw_from: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
# Not on the loaders, where they would end up in pickles.
_cursors: "weakref.WeakKeyDictionary[Any, _Cursor]" = weakref.WeakKeyDictionary()


class Position(NamedTuple):
    """What a commit keeps of a loader."""

    # None between two epochs.
    batches: int | None
    # Of the job that has formed its global batches. None if it is not sharded.
    replicas: int | None
    drawn_from: Any
    own_generator: Any
    state_dict: Any


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def can_skip(loader: Any) -> bool:
    """Whether the order of its batches follows from the epoch."""
    is_sharded = isinstance(loader, DataLoader) and isinstance(_sampler_of(loader), DistributedSampler)
    return is_sharded and not is_stateful(loader)


def can_deal(loader: Any) -> bool:
    batches: Any = getattr(loader.batch_sampler, "original", loader.batch_sampler) if can_skip(loader) else None
    sampler = getattr(batches, "sampler", None)
    return type(batches) is BatchSampler and (type(sampler) is DistributedSampler or _is_wrapper(sampler))


def why_not_kept(loader: Any, is_resized: bool) -> str | None:
    """What a restore cannot give this loader."""
    kind = type(getattr(loader, "dataset", loader)).__name__
    if not (can_skip(loader) or is_stateful(loader)):
        return (
            f"The position in the loader of {kind} cannot be kept: after a restore it begins its epoch again, so "
            "samples are used twice, and the global batch shrinks with the job. Let Lightning shard a `DataLoader`, or "
            "use one with `state_dict`, such as torchdata's `StatefulDataLoader`."
        )
    if is_resized and not can_deal(loader):
        return (
            f"The global batches of the loader of {kind} cannot be kept with another number of ranks, since its own "
            "code forms them. Samples may be skipped or used twice in this epoch. `spares` keep the number of ranks."
        )
    return None


def position_of(loader: Any, batches: int | None, has_begun: bool) -> Position:
    deal = getattr(getattr(loader, "batch_sampler", None), "deal", None)
    replicas = deal.former_replicas if deal else getattr(_sampler_of(loader), "num_replicas", None)
    drawn_from = own = None
    if _is_wrapper(sampler := _sampler_of(loader)):
        # Without workers, torch's loader draws the order only for the first batch.
        has_drawn = batches is not None and (batches > 0 or loader.num_workers > 0 or is_stateful(loader))
        drawn_from, own = _drawn_from.get(sampler.dataset) if has_drawn else None, _own_state(sampler.dataset)
    state_dict = loader.state_dict() if is_stateful(loader) and has_begun else None
    return Position(batches, replicas, drawn_from, own, state_dict)


def go_to(loader: Any, position: Position) -> None:
    """For the next `iter`. One that `can_skip` must have come from `with_batches`."""
    if position.state_dict is not None:
        loader.load_state_dict(position.state_dict)
        if position.batches is None and isinstance(loader, DataLoader):
            with generators.left_as_they_are():
                # torchdata would make an iterator, and draw a seed, only to see that it has finished.
                loader.state_dict()  # type: ignore[attr-defined]
    if can_skip(loader):
        loader.batch_sampler.start_at(position.batches or 0)
    if _is_wrapper(sampler := _sampler_of(loader)):
        _set_own_state(sampler.dataset, position.own_generator)
        _to_draw_from[sampler.dataset] = position.drawn_from


def note_resumed(loader: Any) -> None:
    """Once it has given a batch. It may have asked for its order more than once."""
    if _is_wrapper(sampler := _sampler_of(loader)):
        _to_draw_from.pop(sampler.dataset, None)


@functools.cache
def follow_loaders(package: str) -> None:
    """From the first run on, since a program may commit in the middle of any epoch. `package` is one of Fabric's."""
    wrappers, distributed = (sys.modules[f"{package}.{name}"] for name in ("wrappers", "utilities.distributed"))
    iterate = look_up("lightning", wrappers, "_FabricDataLoader", "__iter__")
    Patch.LOADER_ITERATION.install(wrappers, functools.wraps(iterate)(lambda loader: _iterate(iterate, loader)))
    reset = look_up("lightning", distributed, "_DatasetSamplerWrapper", "reset")
    Patch.SAMPLER_ORDER.install(distributed, functools.wraps(reset)(lambda wrapper: _draw_order(reset, wrapper)))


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
                is_dealt = can_deal(loader) and position.replicas != sampler.num_replicas
                loader = with_batches(
                    loader, Deal(position.replicas, sampler.num_replicas, sampler.rank) if is_dealt else None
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


def _sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", None)


def _is_wrapper(sampler: Any) -> bool:
    return type(sampler).__name__ == "DistributedSamplerWrapper"


def _draw_order(reset: Callable[[Any], None], wrapper: Any) -> None:
    """A sampler such as `WeightedRandomSampler` draws a whole epoch's order at once."""
    if (earlier := _to_draw_from.get(wrapper)) is None:
        _drawn_from[wrapper] = (generators.get_states(), _own_state(wrapper))
        reset(wrapper)
        return
    with generators.left_as_they_are():
        generators.set_states(earlier[0])
        _set_own_state(wrapper, earlier[1])
        reset(wrapper)
    _drawn_from[wrapper] = earlier


def _own_state(wrapper: Any) -> Any:
    generator = getattr(wrapper._sampler, "generator", None)
    return generator.get_state() if isinstance(generator, torch.Generator) else None


def _set_own_state(wrapper: Any, state: Any) -> None:
    if state is not None:
        wrapper._sampler.generator.set_state(state)
