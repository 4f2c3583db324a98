"""Saves and loads modules and optimizers shard by shard, without any communication of theirs."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fabric_pg._c10d import fsdp
from fabric_pg._state.layouts import Layout, is_copyable
from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Lazy, Saved
from fabric_pg._state.snapshot import Capture, Ref


class ModulePart(Part):
    """Its `state_dict`. That of FSDP 1 would gather the parameters, so there it is the parameters and buffers."""

    def __init__(self, wrapper: Module) -> None:
        self.wrapper = module = wrapper
        self.ddp: DistributedDataParallel | None = None
        while isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:
            self.ddp = module if isinstance(module, DistributedDataParallel) else self.ddp
            (module,) = module.children()
        self.module = module
        self._is_fsdp_1 = bool(fsdp.wrappers_1(module))

    def entries(self) -> dict[str, Any]:
        if self._is_fsdp_1:
            return dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return self.module.state_dict(keep_vars=True)

    def save(self, capture: Capture) -> tuple[Any, Any]:
        entries = self.entries()
        rest = {name: value for name, value in entries.items() if not is_copyable(value)}
        # DDP's own buffers, such as running statistics, are those of one replica as well as of another.
        refs = {
            name: capture.take(value, (name,), is_essential=isinstance(value, Parameter) or self.ddp is None)
            for name, value in entries.items()
            if name not in rest
        }
        return (refs, list(rest)), rest

    def plan(self, saved: Saved) -> Callable[[], None]:
        entries, (refs, others) = self.entries(), saved.outline()
        if odd := sorted(entries.keys() ^ {*refs, *others}):
            raise ValueError(f"only one of the two has {odd[0]!r}")
        fills, new = [], {}
        for name, ref in refs.items():
            target, piece = entries[name], saved.piece(ref)
            if is_copyable(target) and saved.fits(ref, target):
                fills.append(saved.fill(ref, target))
            elif is_copyable(target) and (isinstance(target, Parameter) or self._is_fsdp_1):
                shape = piece.box.whole if piece.box else piece.shape
                raise ValueError(f"{name!r} was saved with the shape {list(shape)}")
            else:
                # Such as a lazy parameter, or a buffer that grows. The module knows what to do.
                new[name] = saved.new_tensor(ref)
        rest = saved.rest(lambda: {name: entries[name] for name in others})

        def load() -> None:
            if self._is_fsdp_1:
                fsdp.leave_pass(self.module)
            for fill in fills:
                fill()
            if not self._is_fsdp_1:
                entries.update(rest() | {name: make() for name, make in new.items()})
                self.module.load_state_dict(entries)

        return load


class OptimizerPart(Part):
    """Its `state_dict`, with each parameter's state cut like that parameter. ZeRO's is that of this rank's share."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [one for group in optimizer.param_groups for one in group["params"]]
        self._share = getattr(optimizer, "optim", None) if hasattr(optimizer, "consolidate_state_dict") else None

    def save(self, capture: Capture) -> tuple[Any, Any]:
        tree = self._state_dict()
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
            whole = saved.rest(self._state_dict)
            return lambda: self._optimizer.load_state_dict(whole())
        if outline[0] != self._group_sizes():
            raise ValueError(f"its parameter groups have the sizes {outline[0]}, and not {self._group_sizes()}")
        tree = functools.cache(saved.rest())
        states = self._plan_states(saved, outline[1], tree)

        def load() -> None:
            loaded = {number: make() for number, make in states.items()}
            self._optimizer.state.clear()
            if self._share is not None:
                self._share.state.clear()
            self._optimizer.load_state_dict(tree() | {"state": {number: dict(own) for number, own in loaded.items()}})
            for number, own in loaded.items():
                # torch casts the state to the parameter's dtype, which would round that of a 16-bit one.
                state = self._optimizer.state.get(self._parameters[number], {})
                state.update({name: one for name, one in own.items() if _is_cast(one, state.get(name))})

        return load

    def _plan_states(self, saved: Saved, outline: dict[int, Any], tree: Lazy) -> dict[int, Lazy]:
        """With fewer ranks, this one gets parameters, or parts of them, of which it has had no state."""
        layouts, sources = saved.sources.layouts, [(saved, outline, tree)]
        if self._share is not None or any(layouts.of(one).box for one in self._parameters):
            sources += [(other, other.outline()[1], functools.cache(other.rest())) for other in saved.others()]
        held = (
            None if self._share is None else {id(one) for group in self._share.param_groups for one in group["params"]}
        )
        states: dict[int, Lazy] = {}
        for number, parameter in enumerate(self._parameters):
            if held is not None and id(parameter) not in held:
                continue
            may_borrow = held is not None or (layouts.of(parameter).box and layouts.values_of(parameter).numel())
            for source, own, whole in sources if may_borrow else sources[:1]:
                if number in own:
                    states[number] = _plan_state(source, own[number], parameter, whole, number)
                    break
        return states

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def _state_dict(self) -> dict[str, Any]:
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


def _plan_state(saved: Saved, refs: dict[str, Ref], parameter: Tensor, tree: Lazy, number: int) -> Lazy:
    tensors = {name: saved.new_tensor(ref, parameter) for name, ref in refs.items()}
    return lambda: tree()["state"][number] | {name: make() for name, make in tensors.items()}


def _is_cast(saved: Any, loaded: Any) -> bool:
    return isinstance(saved, Tensor) and isinstance(loaded, Tensor) and saved.dtype != loaded.dtype and saved.dim() > 0
