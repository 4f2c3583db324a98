"""The patches on torch that tell what the program is doing: loading data, saving, scaling a loss, reducing in FSDP."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fabric_pg._c10d import fsdp
from fabric_pg._compat import not_compiled
from fabric_pg._control.journal import Activity, Journal
from fabric_pg._patches.shared import SharedPatches
from fabric_pg._patches.table import Patch
from fabric_pg._process.logs import logging_errors

Function = Callable[..., Any]


class Listener(Protocol):
    """The insight of one generation."""

    @property
    def journal(self) -> Journal: ...

    def end_epoch(self) -> None: ...

    def note_scaled(self, loss: Tensor, scale: Tensor) -> None: ...

    def check_gradients(self, gradients: list[tuple[str, Tensor]]) -> None: ...


_patches = SharedPatches[Listener]()


def probing(listener: Listener) -> contextlib.AbstractContextManager[None]:
    return _patches.used_by(listener, _install)


def _install(undo: contextlib.ExitStack) -> None:
    replacements: list[tuple[Patch, str, Callable[[Function], Function]]] = [
        (Patch.NEXT_BATCH, "torch.utils.data.dataloader", _loading),
        (Patch.WRITE_FILE, "torch.serialization", _saving),
        (Patch.SCALE, "torch.amp.grad_scaler", _scaling),
        (Patch.SHARDED_SCALE, "torch.distributed.fsdp.sharded_grad_scaler", _scaling),
        (Patch.FSDP1_REDUCE, fsdp.RUNTIME_1, functools.partial(_reducing, fsdp.gradients_1)),
        (Patch.FSDP1_REDUCE_WHOLE, fsdp.RUNTIME_1, functools.partial(_reducing, fsdp.gradients_1)),
        (Patch.FSDP2_REDUCE, fsdp.RUNTIME_2, functools.partial(_reducing, fsdp.gradients_2)),
    ]
    for patch, name, wrap in replacements:
        with logging_errors(f"watch `{patch.path}`"):
            module = importlib.import_module(name)
            original = getattr(patch.target(module), patch.attribute)
            undo.enter_context(patch.installed(module, functools.wraps(original)(wrap(original))))


def _listeners() -> list[Listener]:
    """Compiled code goes without."""
    return [] if is_dynamo_compiling() else list(_patches.users)


@contextlib.contextmanager
def _doing(activity: Activity, listeners: list[Listener]) -> Iterator[None]:
    for listener in listeners:
        listener.journal.begin_activity(activity)
    try:
        yield
    finally:
        for listener in listeners:
            listener.journal.end_activity()


def _loading(original: Function) -> Function:
    def next_batch(iterator: Any) -> Any:
        if not (listeners := _listeners()):
            return original(iterator)
        try:
            with _doing("loading", listeners):
                return original(iterator)
        except StopIteration:
            for listener in listeners:
                listener.end_epoch()
            raise

    return next_batch


def _saving(original: Function) -> Function:
    def write(*args: Any, **kwargs: Any) -> Any:
        with _doing("saving", _listeners()):
            return original(*args, **kwargs)

    return write


def _scaling(original: Function) -> Function:
    # Dynamo breaks its graph at the original too.
    @not_compiled
    def scale(scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        for listener in _listeners() if scaler.is_enabled() else ():
            with logging_errors("watch the gradient scaler"):
                listener.note_scaled(outputs if isinstance(outputs, Tensor) else scaler._scale, scaler._scale)
        return scaled

    return scale


def _reducing(gradients_of: Function, original: Function) -> Function:
    def reduce(*args: Any, **kwargs: Any) -> Any:
        for listener in _listeners()[:1]:
            with logging_errors("look for a NaN in the gradients"):
                listener.check_gradients(gradients_of(*args[:2]))
        return original(*args, **kwargs)

    return reduce
