"""The hooks on the places where the results of collectives become lasting: optimizer steps and checkpoints."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.serialization

from fabric_pg._compat import not_compiled
from fabric_pg._lightning.hook import Hook
from fabric_pg._patches.table import Patch, look_up
from fabric_pg._process.logs import log
from fabric_pg._runtime import runs


def optimizer_step(hook: Hook, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A Trainer's optimizer gets the forward and the backward pass as a closure, and steps right after it."""
    if hook.is_traced_alone:
        return hook.trace_original(optimizer, *args, **kwargs)
    if args:
        args = (functools.partial(_run_closure, hook, args[0]), *args[1:])
    elif kwargs.get("closure") is not None:
        kwargs["closure"] = functools.partial(_run_closure, hook, kwargs["closure"])
    else:
        _before_update(hook)
    result = hook.trace_original(optimizer, *args, **kwargs)
    _after_update(hook, optimizer)
    return result


def save_checkpoint(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    """After a failure a rank may still save, unless an aborted call may have written to what it saves."""
    runtime = hook.runtime
    runtime.raise_if_left_out()
    if is_refused_quietly(hook):
        return None
    if runtime.failure is None or runtime.fence.is_model_in_doubt:
        runtime.fence.wait(is_thorough=True)
    # The ranks need not come to the `on_exception` hooks together.
    insight = None if getattr(hook.owner, "interrupted", False) else runtime.insight
    # A sharded model is gathered on the way.
    with insight.saving_checkpoint() if insight else contextlib.nullcontext(), runtime.fence.confirming_calls():
        return hook.original(*args, **kwargs)


def is_refused_quietly(hook: Hook) -> bool:
    """Raising would cut the Trainer's `on_exception` hooks short."""
    runtime = hook.runtime
    if not (
        runtime.fence.is_model_in_doubt and getattr(hook.owner, "interrupted", False) and sys.exc_info()[1] is not None
    ):
        return False
    if runtime.rank == 0:
        log.warning("The checkpoints are left as they are: %s.", runtime.fence.why_in_doubt)
    return True


def remove_checkpoint(hook: Hook, *args: Any, **kwargs: Any) -> None:
    """`ModelCheckpoint` removes the older file once it believes that it has written a new one."""
    if not hook.runtime.fence.is_model_in_doubt:
        hook.original(*args, **kwargs)


@functools.cache
def guard_torch_save() -> None:
    """Many programs write their own checkpoints. This is the step before `torch.save` opens, and empties, the file."""
    original = look_up("torch", torch.serialization, Patch.OPEN_FILE.attribute)

    @functools.wraps(original)
    def open_writer(target: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(target, io.BytesIO):
            # A distributed checkpoint writes each tensor to an open file in this way.
            runs.latest_runtime().fence.wait_unless_told(is_thorough=isinstance(target, str | os.PathLike))
        return original(target, *args, **kwargs)

    Patch.OPEN_FILE.install(torch.serialization, open_writer)


def _run_closure(hook: Hook, closure: Callable[[], Any]) -> Any:
    loss = closure()
    _before_update(hook)
    return loss


@not_compiled
def _before_update(hook: Hook) -> None:
    hook.runtime.fence.begin_update()


@not_compiled
def _after_update(hook: Hook, optimizer: Any) -> None:
    hook.runtime.fence.end_update()
    if insight := hook.runtime.insight:
        insight.end_step(optimizer)
