"""The hooks on the places where the results of collectives become lasting: optimizer steps and checkpoints."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fabric_pg._compat import not_compiled
from fabric_pg._lightning.hook import Hook
from fabric_pg._process.logs import log


def optimizer_step(hook: Hook, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A Trainer's optimizer gets the forward and the backward pass as a closure, and steps right after it."""
    if hook.is_traced_alone:
        return hook.trace_original(optimizer, *args, **kwargs)
    if args:
        args = (functools.partial(_run_closure, hook, args[0]), *args[1:])
    elif kwargs.get("closure") is not None:
        kwargs["closure"] = functools.partial(_run_closure, hook, kwargs["closure"])
    else:
        _fence(hook)
    return hook.trace_original(optimizer, *args, **kwargs)


def save_checkpoint(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    """After a failure a rank may still save, unless an aborted call may have written to what it saves."""
    runtime = hook.runtime
    runtime.raise_if_left_out()
    if runtime.failure is None:
        _fence(hook)
    elif runtime.is_model_in_doubt:
        if runtime.rank == 0:
            log.warning("The checkpoints are left as they are: the model may hold data of an aborted NCCL call.")
        # Raising would cut the Trainer's `on_exception` hooks short.
        if getattr(hook.owner, "interrupted", False) and sys.exc_info()[1] is not None:
            return None
        _fence(hook)
    return hook.original(*args, **kwargs)


def remove_checkpoint(hook: Hook, *args: Any, **kwargs: Any) -> None:
    """`ModelCheckpoint` removes the older file once it believes that it has written a new one."""
    if not hook.runtime.is_model_in_doubt:
        hook.original(*args, **kwargs)


def _run_closure(hook: Hook, closure: Callable[[], Any]) -> Any:
    loss = closure()
    _fence(hook)
    return loss


@not_compiled
def _fence(hook: Hook) -> None:
    hook.runtime.fence()
