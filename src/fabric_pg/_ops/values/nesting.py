"""Taking nested dicts, lists, tuples and dataclasses apart, in an order that does not depend on a dict's own."""

import copy
import dataclasses
import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

_LEAVES = frozenset((Tensor, float, int, bool))
_DEEPEST = 100

_Build = Callable[[Iterator[Any]], Any]


class PyTree:
    """Not torch's pytree, which is private, goes by a dict's order, and takes dataclasses only once registered."""

    def __init__(self, value: Any, name: str, sorts_keys: bool = True) -> None:
        self._sorts_keys = sorts_keys
        self.leaves: list[Any] = []
        # Such as "x['loss']".
        self.paths: list[str] = []
        self._build = self._take_apart(value, name, 0)

    def with_leaves(self, leaves: Iterable[Any]) -> Any:
        """New containers of the same types and order."""
        return self._build(iter(leaves))

    def _take_apart(self, value: Any, path: str, depth: int) -> _Build:
        if type(value) not in _LEAVES:
            if depth > _DEEPEST:
                raise ValueError(f"`{path[:60]}...` is nested over {_DEEPEST} levels deep. Does it contain itself?")
            if isinstance(value, Mapping):
                steps = [(_name_key(key), key) for key in value]
                if self._sorts_keys:
                    # Keys of mixed types have no order, but their texts do.
                    steps.sort(key=lambda step: step[0])
                    _require_distinct(path, [text for text, _ in steps])
                builds = {key: self._take_apart(value[key], f"{path}[{text}]", depth + 1) for text, key in steps}
                return lambda leaves: _like_mapping(value, {key: build(leaves) for key, build in builds.items()})
            if isinstance(value, list | tuple):
                parts = [self._take_apart(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
                return lambda leaves: _like_sequence(value, [build(leaves) for build in parts])
            if dataclasses.is_dataclass(value) and not isinstance(value, type):
                names = [field.name for field in dataclasses.fields(value)]
                fields = {name: self._take_apart(getattr(value, name), f"{path}.{name}", depth + 1) for name in names}
                return lambda leaves: _like_dataclass(value, {name: build(leaves) for name, build in fields.items()})
        self.leaves.append(value)
        self.paths.append(path)
        return next


def _require_distinct(path: str, texts: list[str]) -> None:
    for text, following in itertools.pairwise(texts):
        if text == following:
            raise ValueError(
                f"`{path}` has several keys that print as {text:.200}. Ranks match keys by their `repr`, and could "
                "mix these up. Use names as keys, such as those of `named_modules()`."
            )


def _name_key(key: Any) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def _like_mapping(model: Mapping[Any, Any], values: dict[Any, Any]) -> Mapping[Any, Any]:
    result = copy.copy(model) if isinstance(model, dict | UserDict) else dict(model)
    assert isinstance(result, MutableMapping)
    for key, value in values.items():
        result[key] = value
    return result


def _like_sequence(model: list[Any] | tuple[Any, ...], values: list[Any]) -> Any:
    return getattr(model, "_make", type(model))(values)


def _like_dataclass(model: Any, values: dict[str, Any]) -> Any:
    # `dataclasses.replace` would run `__post_init__` again, and refuses fields without `init`.
    result = copy.copy(model)
    for name, value in values.items():
        object.__setattr__(result, name, value)
    return result
