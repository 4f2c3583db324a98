"""Saves and loads modules and optimizers shard by shard, without any communication of theirs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fabric_pg._c10d import fsdp
from fabric_pg._state.layouts import Layout, is_copyable
from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Lazy, Saved
from fabric_pg._state.snapshot import Capture, Ref


class ModulePart(Part):
    """Its parameters and buffers, and whatever else its `state_dict` has. That may leave out or convert tensors."""

    def __init__(self, wrapper: Module) -> None:
        self.wrapper = module = wrapper
        self.ddp: DistributedDataParallel | None = None
        while isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:
            self.ddp = module if isinstance(module, DistributedDataParallel) else self.ddp
            (module,) = module.children()
        self.module = module
        self._is_fsdp_1 = bool(fsdp.wrappers_1(module))

    def state_dict(self) -> dict[str, Any]:
        """That of FSDP 1 would gather the parameters."""
        if self._is_fsdp_1:
            return {name: tensor.detach() for name, tensor in self._tensors().items() if is_copyable(tensor)}
        return self.module.state_dict()

    def save(self, capture: Capture) -> tuple[Any, Any]:
        # First, since FSDP 2 puts its shards back in place for it.
        entries = {} if self._is_fsdp_1 else self.state_dict()
        # DDP's own buffers, such as running statistics, are those of one replica as well as of another.
        refs = {
            name: capture.take(tensor, (name,), is_essential=isinstance(tensor, Parameter) or self.ddp is None)
            for name, tensor in self._tensors().items()
            if is_copyable(tensor)
        }
        extras = {name: value for name, value in entries.items() if not capture.has_taken(value)}
        return (refs, list(extras), self._caches()), extras

    def plan(self, saved: Saved) -> Callable[[], None]:
        entries = {} if self._is_fsdp_1 else self.state_dict()
        tensors, (refs, extra_names, caches) = self._tensors(), saved.outline()
        absent = (name for name, tensor in tensors.items() if is_copyable(tensor) and name not in refs)
        if missing := sorted(set(absent).difference(self._caches())):
            raise ValueError(f"it has no {missing[0]!r}")
        fills, new = [], {}
        for name, ref in refs.items():
            target, piece = tensors.get(name), saved.piece(ref)
            if is_copyable(target) and saved.fits(ref, target):
                fills.append(saved.fill(ref, target))
            elif name in caches:
                continue
            elif name not in tensors or (is_copyable(target) and isinstance(target, Parameter)):
                shape = piece.box.whole if piece.box else piece.shape
                raise ValueError(f"{name!r} was saved with the shape {list(shape)}")
            else:
                new[name] = saved.new_tensor(ref)
        extras = saved.rest(lambda: {name: entries.get(name) for name in extra_names})

        def load() -> None:
            if self._is_fsdp_1:
                fsdp.leave_pass(self.module)
            for name, make in new.items():
                self._put(name, make())
            for fill in fills:
                fill()
            if not self._is_fsdp_1:
                self._load_state_dict(extras())
            # Its own entries may be rounded copies.
            for fill in fills if extra_names else ():
                fill()

        return load

    def _tensors(self) -> dict[str, Any]:
        """With the buffers that are still None."""
        tensors: dict[str, Any] = dict(self.module.named_parameters())
        for prefix, part in self.module.named_modules():
            tensors |= {f"{prefix}.{name}".lstrip("."): buffer for name, buffer in part._buffers.items()}
        return tensors

    def _caches(self) -> list[str]:
        """The buffers that no checkpoint has. One that has grown is left alone: attributes may go with its size."""
        parts = self.module.named_modules()
        return [
            f"{prefix}.{name}".lstrip(".")
            for prefix, part in parts
            for name in sorted(part._non_persistent_buffers_set)
        ]

    def _put(self, name: str, values: Tensor) -> None:
        """For a lazy parameter, or a buffer that has another shape by now."""
        path, _, attribute = name.rpartition(".")
        holder = self.module.get_submodule(path)
        present: Any = getattr(holder, attribute)
        if is_lazy(present):
            present.materialize(values.shape)
            present.copy_(values)
        else:
            setattr(holder, attribute, values)

    def _load_state_dict(self, extras: dict[str, Any]) -> None:
        """Also for its hooks, which may derive something from the weights."""
        entries, load = self.state_dict(), self.module.load_state_dict
        entries.update(extras)
        load(entries, strict=False) if "strict" in inspect.signature(load).parameters else load(entries)


class OptimizerPart(Part):
    """Its `state_dict`, with each parameter's state cut like that parameter. ZeRO's is that of this rank's share."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [one for group in optimizer.param_groups for one in group["params"]]
        self._share = getattr(optimizer, "optim", None) if hasattr(optimizer, "consolidate_state_dict") else None

    def save(self, capture: Capture) -> tuple[Any, Any]:
        tree = self.state_dict()
        if not self._is_by_parameter(tree):
            return None, tree
        refs: dict[int, dict[str, Ref]] = {number: {} for number in tree["state"]}
        for number, own in tree["state"].items():
            for name, value in own.items():
                if is_copyable(value):
                    layout = capture.layouts.of_state(value, self._parameters[number])
                    layout = layout if self._share is None else Layout(f"of {capture.seat}", layout.box)
                    refs[number][name] = capture.take(value, (number, name), layout)
        # An entry that has been taken keeps its place.
        states = {at: own | dict.fromkeys(refs[at]) for at, own in tree["state"].items()}
        return (self._group_sizes(), refs), tree | {"state": states}

    def plan(self, saved: Saved) -> Callable[[], None]:
        if (outline := saved.outline()) is None:
            whole = saved.rest(self.state_dict)
            return lambda: self._optimizer.load_state_dict(whole())
        if outline[0] != self._group_sizes():
            raise ValueError(f"its parameter groups have the sizes {outline[0]}, and not {self._group_sizes()}")
        tree = functools.cache(saved.rest())
        states = self._plan_states(saved, outline[1], tree)

        def load() -> None:
            loaded = {number: rest()["state"][number] | tensors() for number, (rest, tensors) in states.items()}
            self._optimizer.state.clear()
            if self._share is not None:
                self._share.state.clear()
            self._optimizer.load_state_dict(tree() | {"state": {number: dict(own) for number, own in loaded.items()}})
            for number, own in loaded.items():
                # torch casts the state to the parameter's dtype, which would round that of a 16-bit one.
                state = self._optimizer.state.get(self._parameters[number], {})
                state.update({name: one for name, one in own.items() if _is_cast(one, state.get(name))})

        return load

    def _plan_states(self, saved: Saved, outline: dict[int, Any], tree: Lazy) -> dict[int, tuple[Lazy, Lazy]]:
        """With fewer ranks, this one gets parameters, or parts of them, of which it has had no state."""
        layouts, sources = saved.sources.layouts, [(saved, outline, tree)]
        if self._share is not None or any(layouts.of(one).box for one in self._parameters):
            sources += [(other, other.outline()[1], functools.cache(other.rest())) for other in saved.others()]
        held = (
            None if self._share is None else {id(one) for group in self._share.param_groups for one in group["params"]}
        )
        states: dict[int, tuple[Lazy, Lazy]] = {}
        for number, parameter in enumerate(self._parameters):
            if held is not None and id(parameter) not in held:
                continue
            may_borrow = held is not None or (layouts.of(parameter).box and layouts.values_of(parameter).numel())
            for source, own, whole in sources if may_borrow else sources[:1]:
                if number in own:
                    present = (self._share or self._optimizer).state.get(parameter, {})
                    states[number] = (whole, _plan_state(source, own[number], parameter, present))
                    break
        return states

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        if self._share is None:
            return self._optimizer.state_dict()
        state = self._share.state
        own = {number: state[one] for number, one in enumerate(self._parameters) if one in state}
        return Optimizer.state_dict(self._optimizer) | {"state": own}

    def _is_by_parameter(self, tree: Any) -> bool:
        """Not all optimizers keep to torch's form."""
        if not (isinstance(tree, dict) and isinstance(tree.get("state"), dict) and "param_groups" in tree):
            return False
        return all(isinstance(number, int) and isinstance(own, dict) for number, own in tree["state"].items())


def _plan_state(saved: Saved, refs: dict[str, Ref], parameter: Tensor, present: dict[str, Any]) -> Lazy:
    """New memory would take several times as long as the copy."""
    steps = {
        name: saved.fill(ref, present[name])
        if saved.can_fill(ref, present.get(name))
        else saved.new_tensor(ref, parameter)
        for name, ref in refs.items()
    }
    return lambda: {name: step() for name, step in steps.items()}


def _is_cast(saved: Any, loaded: Any) -> bool:
    return isinstance(saved, Tensor) and isinstance(loaded, Tensor) and saved.dtype != loaded.dtype and saved.dim() > 0
