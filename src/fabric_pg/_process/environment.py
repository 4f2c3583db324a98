"""Temporary changes to the process, where torch offers no argument."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(eq=False)
class _Layer:
    """One block's change to an environment variable."""

    value: str | None


# For each variable that we have set: the program's own value, and then ours, oldest first.
_layers: dict[str, list[_Layer]] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def environment_set(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable. Blocks may end in any order, and a value that the program sets meanwhile stays."""
    own = {name: _Layer(value) for name, value in values.items()}
    for name, layer in own.items():
        with _editing(name) as layers:
            layers.append(layer)
    try:
        yield
    finally:
        for name, layer in own.items():
            with _editing(name) as layers:
                layers.remove(layer)


@contextlib.contextmanager
def _editing(name: str) -> Iterator[list[_Layer]]:
    with _lock:
        current = os.environ.get(name)
        layers = _layers.setdefault(name, [_Layer(current)])
        if current != layers[-1].value:
            layers[0].value = current
        yield layers
        if (value := layers[-1].value) is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def redirected(descriptor: int, target: int) -> Iterator[int]:
    """For what native code prints. Gives a descriptor that leads where the first one did."""
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield saved
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)
