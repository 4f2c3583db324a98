"""The hooks that let a Trainer save after a failure, and that raise the job's failure in Lightning's calls."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling

from fabric_pg._comm.fence import Phase
from fabric_pg._compat import not_compiled
from fabric_pg._errors import CollectiveError
from fabric_pg._lightning import shortcuts
from fabric_pg._lightning.hook import Hook


def _reraise(hook: Hook, handling: BaseException, *args: Any, **kwargs: Any) -> Any:
    raise handling


@dataclass(frozen=True)
class Guard:
    """Replaces a method of a strategy with a call of `Runtime.guard`."""

    # Whether the call writes only to tensors of its own. Then a fence right after it keeps the model out of doubt.
    has_own_results: bool = False
    # What the call gives without its peers. A Trainer in its `on_exception` hooks must get to save a checkpoint.
    while_unwinding: Callable[..., Any] = _reraise
    shortcut: Callable[..., Any] | None = None

    def __call__(self, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        # The door sees the calls of a compiled graph too, so there is no reason to break it.
        if is_dynamo_compiling():
            return hook.trace_original(*args, **kwargs)
        return _run_guarded(self, hook, args, kwargs)


@not_compiled
def _run_guarded(guard: Guard, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handling = sys.exc_info()[1] if getattr(hook.owner, "interrupted", False) else None
    runtime, method = hook.runtime, hook.original
    try:
        if guard.shortcut and shortcuts.is_stock(method) and (direct := runtime.direct_calls()):
            return runtime.guard(hook.__name__, functools.partial(guard.shortcut, direct, method, *args, **kwargs))
        with (
            runtime.fence.confirming_calls()
            if guard.has_own_results and runtime.fence.guards_steps
            else contextlib.nullcontext()
        ):
            return runtime.guard(hook.__name__, functools.partial(method, *args, **kwargs))
    except CollectiveError:
        if handling is None or runtime.failure is None:
            raise
    return guard.while_unwinding(hook, handling, *args, **kwargs)


def _own_object(hook: Hook, handling: BaseException, obj: Any, src: int = 0) -> Any:
    if src != hook.runtime.rank:
        raise handling
    return obj


def _own_decision(hook: Hook, handling: BaseException, decision: bool, all: bool = True) -> bool:
    """`ModelCheckpoint` asks in this way whether a file exists. Rank 0 knows, and is the one that writes."""
    return decision


barrier = Guard(while_unwinding=lambda *args, **kwargs: None, shortcut=shortcuts.barrier)
reduce_boolean_decision = Guard(has_own_results=True, while_unwinding=_own_decision)
broadcast = Guard(has_own_results=True, while_unwinding=_own_object, shortcut=shortcuts.broadcast)
# Without a default group, which an `on_abort` step may destroy, Lightning would return the local value.
transfer = Guard()
all_reduce = Guard(shortcut=shortcuts.all_reduce)
all_gather = Guard(has_own_results=True)


def backward(hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
    if hook.is_traced_alone:
        return hook.trace_original(*args, **kwargs)
    return _run_backward(hook, args, kwargs)


@not_compiled
def _run_backward(hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    runtime = hook.runtime
    with runtime.in_backward():
        if not runtime.fence.guards_steps:
            return _run_guarded(transfer, hook, args, kwargs)
        runtime.fence.wait_before_backward()
        with runtime.fence.in_phase(Phase.BACKWARD):
            result = _run_guarded(transfer, hook, args, kwargs)
    # Here, so that an optimizer that Lightning has never seen gets no unreduced gradients either.
    runtime.fence.wait()
    return result
