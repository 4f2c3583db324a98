"""Takes a Trainer and Lightning's own callbacks back to the start of a fit, whose hooks cannot all be repeated."""

import copy
import inspect
from typing import Any

from fabric_pg._lightning.hook import PACKAGES


class Rewind:
    """A survivor then goes through the set-up as a spare does. What the program's own classes keep stays as it is."""

    def __init__(self, trainer: Any) -> None:
        owners = [
            (trainer, {"accumulate_grad_batches"}),
            (trainer.fit_loop, {"max_epochs"}),
            (trainer.fit_loop.epoch_loop.automatic_optimization, {"_skip_backward"}),
            # FSDP's makes a mesh of a tuple.
            (trainer.strategy, {"kwargs"}),
            *((one, _lightnings_own(one)) for one in trainer.callbacks if one is not trainer.progress_bar_callback),
        ]
        self._values = [(owner, _copied(vars(owner), names)) for owner, names in owners]

    def __call__(self) -> None:
        for owner, values in self._values:
            vars(owner).update(_copied(values, set(values)))


def _lightnings_own(callback: Any) -> set[str]:
    """The names in the constructors of its classes."""
    bases = (base for base in type(callback).__mro__ if base.__module__.startswith(tuple(PACKAGES)))
    constructors = (vars(base).get("__init__") for base in bases)
    return {name for one in constructors if inspect.isfunction(one) for name in one.__code__.co_names}


def _copied(values: dict[str, Any], names: set[str]) -> dict[str, Any]:
    chosen = {name: values[name] for name in names & values.keys()}
    return {name: copy.copy(one) if isinstance(one, dict | list | set) else one for name, one in chosen.items()}
