"""Takes a module back to what it was before a Trainer sharded it, so that it can be sharded over a new mesh."""

import copy
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

_TORCHS_OWN = frozenset(vars(Module())) - {"training"}
_MISSING = object()


class _Template(NamedTuple):
    """A parameter as it was."""

    # The program may hold it in a list of its own, for its optimizer.
    original: "weakref.ref[Parameter]"
    values: Tensor
    device: torch.device
    requires_grad: bool
    attributes: dict[str, Any]


class _Record(NamedTuple):
    """A module as it was. Its parameters are named by the ids of their templates."""

    module: Module
    kind: type
    attributes: dict[str, Any]
    parameters: dict[str, int | None]
    buffers: dict[str, Tensor | None]


class Blueprint:
    """Sharding changes a module in place: its class, its hooks, its children and its parameters.

    The module objects stay the same, and so do the attributes that only training has changed.
    """

    def __init__(self, root: Module) -> None:
        self._templates = {
            id(one): _Template(weakref.ref(one), one.detach(), one.device, one.requires_grad, dict(vars(one)))
            for one in root.parameters()
        }
        self._records = list(map(_record, root.modules()))
        # By module, the attributes that setting up has changed. Until that is known, all that have changed.
        self._changed: list[set[str]] | None = None
        self.has_values = True

    def note_set_up(self) -> None:
        if self._changed is None:
            self._changed = list(map(_changed_attributes, self._records))

    def forget_values(self) -> None:
        """Once a commit has them."""
        self._templates = {key: one._replace(values=one.values.to("meta")) for key, one in self._templates.items()}
        self.has_values = False

    def rebuild(self) -> None:
        parameters = {key: self._new_parameter(template) for key, template in self._templates.items()}
        states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
        for record, changed in zip(
            self._records, self._changed or map(_changed_attributes, self._records), strict=True
        ):
            attributes = vars(record.module)
            # In a pass, FSDP 1 has views in place of the parameters.
            for name in {*changed, *record.parameters}:
                attributes.pop(name, None)
            attributes.update({name: value for name, value in record.attributes.items() if name in changed})
            attributes.update(
                {name: copy.copy(record.attributes[name]) for name in _TORCHS_OWN & record.attributes.keys()}
            )
            attributes["_parameters"] = {name: key and parameters[key] for name, key in record.parameters.items()}
            attributes["_buffers"] = _cloned(record.buffers)
            object.__setattr__(record.module, "__class__", record.kind)
            states.pop(record.module, None)

    def _new_parameter(self, template: _Template) -> Parameter:
        parameter, values = template.original(), template.values
        if type(parameter) is not Parameter:
            parameter = Parameter(torch.empty(0, device=template.device), template.requires_grad)
        # FSDP 1 keeps the object, and puts a shard in it.
        if (
            parameter.shape != values.shape
            or vars(parameter).keys() != template.attributes.keys()
            or not parameter.numel()
        ):
            parameter.grad = None
            parameter.data = values.clone() if self.has_values else torch.empty_like(values, device=template.device)
            vars(parameter).clear()
            vars(parameter).update(template.attributes)
        return parameter


def _record(module: Module) -> _Record:
    attributes = {name: copy.copy(value) if name in _TORCHS_OWN else value for name, value in vars(module).items()}
    parameters = {name: None if one is None else id(one) for name, one in attributes.pop("_parameters").items()}
    return _Record(module, type(module), attributes, parameters, _cloned(attributes.pop("_buffers")))


def _cloned(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if buffer is None else buffer.detach().clone() for name, buffer in buffers.items()}


def _changed_attributes(record: _Record) -> set[str]:
    now, then = vars(record.module), record.attributes
    return {name for name in {*now, *then} - _TORCHS_OWN if now.get(name, _MISSING) is not then.get(name, _MISSING)}
