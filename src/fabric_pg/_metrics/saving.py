"""The running states of metrics in a commit. A module's `state_dict` leaves them out."""

from collections.abc import Callable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture


class MetricStates(Part):
    """They count one rank's samples, so a rank that has none in the commit starts afresh."""

    is_essential = False

    def __init__(self, module: Module) -> None:
        self.metrics = {name: part for name, part in module.named_modules() if isinstance(part, Metric)}

    def save(self, capture: Capture) -> tuple[Any, Any]:
        return None, {
            name: {state: getattr(metric, state) for state in (*metric._defaults, "_update_count")}
            for name, metric in self.metrics.items()
        }

    def plan(self, saved: Saved) -> Callable[[], None]:
        tree = saved.rest() if saved.sources.is_own else dict

        def load() -> None:
            states: dict[str, Any] = tree()
            for metric in self.metrics.values():
                metric.reset()
            for name in states.keys() & self.metrics.keys():
                # The metrics of a collection may have shared them, but a new one updates each by itself at first.
                vars(self.metrics[name]).update(apply_to_collection(states[name], Tensor, Tensor.clone))

        return load
