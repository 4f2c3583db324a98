"""The hooks that make Lightning's own collectives raise the job's failure."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fabric_pg._compat import not_compiled
from fabric_pg._errors import CollectiveError
from fabric_pg._lightning.hook import Hook

_ONE_PACKET = 1024


def may_be_cut(data: Any) -> bool:
    """Whether Gloo may be left with half of it, which closing the sockets does not end."""
    if isinstance(data, Tensor):
        # Autograd orders a backward pass by numbers that each thread counts for itself.
        return data.nbytes > _ONE_PACKET and not (data.requires_grad and torch.is_grad_enabled())
    return not isinstance(data, int | float)


def _reraise(hook: Hook, handling: BaseException, *args: Any, **kwargs: Any) -> Any:
    raise handling


@dataclass(frozen=True)
class Guard:
    """Replaces a method of a strategy with a call of `Runtime.guard`."""

    # Whether the call writes nothing that a checkpoint holds.
    is_harmless: bool = False
    # Gets the call's first argument. If true, a call on the CPU runs on a thread of its own.
    needs_thread: Callable[[Any], bool] | None = None
    # What the call gives without its peers. A Trainer in its `on_exception` hooks must get to save a checkpoint.
    while_unwinding: Callable[..., Any] = _reraise

    def __call__(self, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if hook.is_traced_alone:
            return hook.trace_original(*args, **kwargs)
        return _run_guarded(self, hook, args, kwargs)


@not_compiled
def _run_guarded(guard: Guard, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handling = sys.exc_info()[1] if getattr(hook.owner, "interrupted", False) else None
    on_thread = False
    if guard.needs_thread is not None and hook.target.root_device.type == "cpu":
        on_thread = guard.needs_thread(args[0] if args else None)
    call = functools.partial(hook.original, *args, **kwargs)
    try:
        return hook.runtime.guard(hook.__name__, call, is_harmless=guard.is_harmless, on_thread=on_thread)
    except CollectiveError:
        if handling is None or hook.runtime.failure is None:
            raise
    return guard.while_unwinding(hook, handling, *args, **kwargs)


def _own_object(hook: Hook, handling: BaseException, obj: Any, src: int = 0) -> Any:
    if src != hook.runtime.rank:
        raise handling
    return obj


def _own_decision(hook: Hook, handling: BaseException, decision: bool, all: bool = True) -> bool:
    """`ModelCheckpoint` asks in this way whether a file exists. Rank 0 knows, and is the one that writes."""
    return decision


backward = Guard(is_harmless=True)
barrier = Guard(is_harmless=True, while_unwinding=lambda *args, **kwargs: None)
reduce_boolean_decision = Guard(is_harmless=True, while_unwinding=_own_decision)
# A receiver's argument says nothing of what will come.
broadcast = Guard(needs_thread=lambda data: True, while_unwinding=_own_object)
transfer = Guard(needs_thread=may_be_cut)
