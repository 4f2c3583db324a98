"""Takes a program's `state` apart, for `commit` and `restore`."""

import functools
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fabric_pg._compat import not_compiled
from fabric_pg._lightning.fabric_loaders import FabricLoader, is_fabric_loader
from fabric_pg._lightning.loaders import is_stateful
from fabric_pg._metrics.saving import MetricStates
from fabric_pg._runtime import committing
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._state.buckets import BucketOrder
from fabric_pg._state.modules import ModulePart, OptimizerPart
from fabric_pg._state.parts import Part, Stateful, Value, describe
from fabric_pg._state.snapshot import Path

# Fabric keeps its gradient scaler to itself.
_precisions: "weakref.WeakKeyDictionary[Runtime, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def note_precision(runtime: Runtime, strategy: Any) -> None:
    _precisions[runtime] = weakref.ref(strategy.precision)


@not_compiled
def commit_state(runtime: Runtime, state: Any) -> None:
    parts = _parts_of(runtime, state)
    # Growing calls the program's function again, and so takes one that is known to restore.
    survives = all(part.survives_resizing for part in parts.values() if isinstance(part, FabricLoader))
    committing.commit(runtime, runtime.commits, parts, may_grow=runtime.commits.are_restored and survives)


@not_compiled
def restore_state(runtime: Runtime, state: Any) -> bool:
    parts = _parts_of(runtime, state)
    runtime.commits.note_restore()
    if (restoration := committing.find(runtime, runtime.commits)) is not None:
        restoration.load(parts)
        if unused := [
            describe((key,)) for key in restoration.keys if key not in state and not str(key).startswith("<")
        ]:
            runtime.warn_once(f"The commit also has {', '.join(unused)}, which `restore` was not given to fill.")
    return restoration is not None


def _parts_of(runtime: Runtime, state: Any) -> dict[Path, Part]:
    if not isinstance(state, MutableMapping):
        raise TypeError(f"`state` must be a dict, such as {{'model': model, 'step': 0}}, not {type(state).__name__}.")
    parts = dict(_parts_in(runtime, state, ()))
    precision = _precisions[runtime]() if runtime in _precisions else None
    if (scaler := getattr(precision, "scaler", None)) is not None:
        parts["<gradient scaler>",] = Stateful(scaler.state_dict, functools.partial(load_scaler, scaler), False)
    # Other parts may mention a module's tensors.
    return dict(sorted(parts.items(), key=lambda item: item[1].wrapper is None))


def parts_of_module(path: Path, wrapper: Module) -> Iterator[tuple[Path, Part]]:
    yield path, (part := ModulePart(wrapper))
    if part.ddp is not None:
        yield (*path, "<buckets>"), BucketOrder(part.ddp)
    if (states := MetricStates(part.module)).metrics:
        yield (*path, "<metrics>"), states


def load_scaler(scaler: Any, state: dict[str, Any]) -> None:
    """It may have been interrupted between `unscale_` and `update`."""
    scaler.load_state_dict(state)
    getattr(scaler, "_per_optimizer_states", {}).clear()


def _parts_in(runtime: Runtime, container: Any, prefix: Path) -> Iterator[tuple[Path, Part]]:
    for key, value in _items(container):
        path = (*prefix, key)
        if is_fabric_loader(value):
            yield path, FabricLoader(value, runtime)
        elif isinstance(value, Module):
            yield from parts_of_module(path, getattr(value, "_forward_module", value))
        elif isinstance(value, Optimizer):
            yield path, OptimizerPart(vars(value).get("_optimizer", value))
        elif is_stateful(value) and not isinstance(value, type):
            is_scaler = hasattr(value, "_per_optimizer_states")
            yield (
                path,
                Stateful(
                    value.state_dict, functools.partial(load_scaler, value) if is_scaler else value.load_state_dict
                ),
            )
        elif isinstance(value, DataLoader):
            runtime.warn_once(
                f"The position in {describe(path)} cannot be kept. Pass the loader that `setup_dataloaders` returns."
            )
        elif _holds_objects(value):
            yield from _parts_in(runtime, value, path)
        elif isinstance(container, tuple):
            raise TypeError(f"{describe(path)} is in a tuple, where `restore` could not replace it. Use a list.")
        else:
            yield path, Value(container, key)


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def _holds_objects(value: Any, depth: int = 0) -> bool:
    """Such as a list of optimizers, which must be loaded and not replaced. A long list is data."""
    if not isinstance(value, dict | list | tuple) or len(value) > 1000 or depth > 4:
        return False
    items = (item for _, item in _items(value))
    return any(is_stateful(item) or is_fabric_loader(item) or _holds_objects(item, depth + 1) for item in items)
