"""The global random generators of Python, NumPy and torch."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture

GENERATORS = ("<random generators>",)

States = tuple[Any, Any, bytes, bytes | None]


def get_states() -> States:
    """Of the GPUs, only this rank's. Reading that does not wait for it."""
    on_gpu = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes(), on_gpu


def set_states(states: States) -> None:
    python, numpy, on_cpu, on_gpu = states
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch.frombuffer(bytearray(on_cpu), dtype=torch.uint8))
    if on_gpu is not None:
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_gpu), dtype=torch.uint8))


@contextlib.contextmanager
def left_as_they_are() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


class Generators(Part):
    """A rank that has none in the commit stays in step with the others if they were, and else gets new ones."""

    is_essential = False

    def save(self, capture: Capture) -> tuple[Any, Any]:
        return get_states(), None

    def plan(self, saved: Saved) -> Callable[[], None]:
        states, sources = saved.outline(), saved.sources
        if sources.is_own or sources.snapshot.are_generators_alike:
            return lambda: set_states(states)

        def reseed() -> None:
            # The ranks of a row that were in step stay so.
            seed = zlib.crc32(pickle.dumps((states[2], sources.row)))
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)

        return reseed
