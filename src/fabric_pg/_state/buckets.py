"""The order of the gradients in DDP's buckets, on which the rounding of a ring's sum depends."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture

# By model, the names of its parameters. Asking the reducer allocates a copy of all gradients.
_orders: "weakref.WeakKeyDictionary[DistributedDataParallel, list[str]]" = weakref.WeakKeyDictionary()


class BucketOrder(Part):
    """DDP takes it from its first backward pass, and makes that pass itself in another order.

    So a new DDP model gets a pass of zeros. The sum of two ranks needs none.
    """

    is_essential = False

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model
        self._size = model.process_group.size()
        self._matters = self._size > 2 and not model.static_graph

    def save(self, capture: Capture) -> tuple[Any, Any]:
        model = self._model
        if self._matters and model not in _orders and _rebuild(model):
            names = {id(one): name for name, one in model.module.named_parameters()}
            buckets = model.reducer._get_zeros_like_grad_buckets()
            _orders[model] = [names[id(one)] for bucket in buckets for one in bucket.parameters()]
        return (_orders.get(model), self._size), None

    def plan(self, saved: Saved) -> Callable[[], None]:
        (order, size), model = saved.outline(), self._model
        parameters = {name: one for name, one in model.module.named_parameters() if one.requires_grad}
        is_same = (
            order is not None and size == self._size and {*order} == parameters.keys() - model.parameters_to_ignore
        )

        def load() -> None:
            if not (self._matters and is_same) or _rebuild(model):
                return
            model.reducer.prepare_for_backward([])
            for name in order:
                parameters[name].grad = None
                with torch.enable_grad():
                    torch.autograd.backward(parameters[name], torch.zeros_like(parameters[name]))
            model.zero_grad()
            _rebuild(model)

        return load


def _rebuild(model: DistributedDataParallel) -> bool:
    """As its next forward pass would. Returns whether its buckets have their final order."""
    model._has_rebuilt_buckets = model._has_rebuilt_buckets or bool(model.reducer._rebuild_buckets())
    return model._has_rebuilt_buckets
