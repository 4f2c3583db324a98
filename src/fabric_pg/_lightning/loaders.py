"""Where a loader is in its epoch, and how it goes on from there. For Fabric's loaders and a Trainer's."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from fabric_pg._patches.table import Patch, look_up
from fabric_pg._state import generators
from fabric_pg._state.batches import EpochShape, shape_of

# By the wrapper around a program's own sampler: the generators from which it has drawn its order, or is to draw it.
_drawn_from: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_to_draw_from: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Position(NamedTuple):
    """What a commit keeps of a loader."""

    # None between two epochs.
    batches: int | None
    # None unless it `can_deal`.
    shape: EpochShape | None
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
            f"The position in the loader of {kind} cannot be kept: after a restore it is read from its start, so "
            "samples are used twice or skipped. That takes a `DataLoader` with a `DistributedSampler`, or one with "
            "`state_dict`, such as torchdata's `StatefulDataLoader`."
        )
    if is_resized and not can_deal(loader):
        return (
            f"The global batches of the loader of {kind} cannot be kept with another number of ranks, since its own "
            "code forms them. Samples may be skipped or used twice in this epoch. `spares` keep the number of ranks."
        )
    return None


def position_of(loader: Any, batches: int | None, has_begun: bool) -> Position:
    shape = None
    if can_deal(loader):
        deal = getattr(loader.batch_sampler, "deal", None)
        shape = deal.shape if deal else shape_of(loader.batch_sampler)
    drawn_from = own = None
    if _is_wrapper(sampler := _sampler_of(loader)):
        # Without workers, torch's loader draws the order only for the first batch.
        has_drawn = batches is not None and (batches > 0 or loader.num_workers > 0 or is_stateful(loader))
        drawn_from, own = _drawn_from.get(sampler.dataset) if has_drawn else None, _own_state(sampler.dataset)
    state_dict = loader.state_dict() if is_stateful(loader) and has_begun else None
    return Position(batches, shape, drawn_from, own, state_dict)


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
def follow_samplers(package: str) -> None:
    """From the first run on, since a program may commit in the middle of any epoch. `package` is one of Fabric's."""
    module = sys.modules[f"{package}.utilities.distributed"]
    reset = look_up("lightning", module, "_DatasetSamplerWrapper", "reset")
    Patch.SAMPLER_ORDER.install(module, functools.wraps(reset)(lambda wrapper: _draw_order(reset, wrapper)))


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
