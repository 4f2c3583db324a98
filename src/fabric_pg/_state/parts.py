"""The parts of a program's state: how each kind of object is saved, and loaded again."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence
from typing import Any

import torch
from torch.nn import Module

from fabric_pg._state.layouts import Layouts, is_copyable, is_dtensor
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture, Path


class Part(ABC):
    """One object of the state."""

    # If not, the job can go on without one rank's.
    is_essential = True
    # The module, with its wrappers, that tells how the parameters are spread over the ranks.
    wrapper: Module | None = None

    @abstractmethod
    def save(self, capture: Capture) -> tuple[Any, Any]:
        """An outline of plain data and `Ref`s, and the rest, which is anything that can be pickled."""

    @abstractmethod
    def plan(self, saved: Saved) -> Callable[[], None]:
        """Raises if what was saved does not fit. Only the function that it returns may change anything."""


def describe(path: Path) -> str:
    return "`state" + "".join(f"[{key!r}]" for key in path) + "`"


def layouts_of(parts: Iterable[Part]) -> Layouts:
    return Layouts(part.wrapper for part in parts if part.wrapper is not None)


class Stateful(Part):
    """An object with a getter and a setter for its state, such as a scheduler's `state_dict` and `load_state_dict`."""

    def __init__(self, get: Callable[[], Any], set_: Callable[[Any], object], is_essential: bool = True) -> None:
        self._get = get
        self._set = set_
        self.is_essential = is_essential

    def save(self, capture: Capture) -> tuple[Any, Any]:
        return None, self._get()

    def plan(self, saved: Saved) -> Callable[[], None]:
        tree = saved.rest(self._get)

        def load() -> None:
            self._set(tree())

        return load


class Value(Part):
    """An entry of a dict or a list. It is replaced, unless it is a tensor or a generator that can be filled."""

    def __init__(self, container: MutableMapping[Any, Any] | MutableSequence[Any], key: Any) -> None:
        self._container = container
        self._key = key

    def save(self, capture: Capture) -> tuple[Any, Any]:
        value = self._container[self._key]
        return (capture.take(value, ("<value>",)), None) if is_copyable(value) else (None, value)

    def plan(self, saved: Saved) -> Callable[[], None]:
        present = self._container[self._key]
        if (ref := saved.outline()) is None:
            tree = saved.rest(lambda: present)
        elif ref.path in saved.sources.filled:
            tree = functools.partial(saved.sources.filled.get, ref.path)
        elif saved.can_fill(ref, present):
            tree = saved.fill(ref, present)
        else:
            tree = saved.new_tensor(ref, present if is_dtensor(present) else None)

        def load() -> None:
            value = tree()
            if isinstance(present, torch.Generator) and isinstance(value, torch.Generator):
                present.set_state(value.get_state())
            else:
                self._container[self._key] = value

        return load
