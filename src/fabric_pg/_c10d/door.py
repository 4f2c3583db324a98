"""The door through which every `torch.distributed` call of the process passes.

It is a kernel on each `c10d::` operator of torch's dispatcher, just above the backends, so it also sees the calls of
DDP's reducer and of compiled graphs. It is never taken out again: a thread that waits for the GIL in a kernel would
crash. While no handler is registered, it passes every call on.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import NativeWork, native_c10d
from fabric_pg._c10d.invocation import (
    BlockingAllReduce,
    DispatchedCall,
    Invocation,
    Operator,
    route_of,
    shows_reductions,
)
from fabric_pg._c10d.work import intercept_waits
from fabric_pg._compat import has_plain_keys, is_observed, not_compiled, set_compiler, skip_frame
from fabric_pg._patches.table import Patch


class Handler(Protocol):
    """Takes the calls of some process groups."""

    def make(self, invocation: Invocation) -> Any:
        """Make the call in the kernel's place, or return `NotImplemented` to leave it to the next handler."""

    def await_tensor(self, tensor: Tensor) -> None:
        """Called before a functional collective waits for its result, in native code that would ignore an error."""


# The latest comes first. It is replaced and never changed, since any thread may be reading it.
_handlers: tuple[Handler, ...] = ()
_libraries: list[torch.library.Library] = []
_lock = threading.RLock()


def add_handler(handler: Handler) -> None:
    """Ahead of all others, also if it is there already."""
    global _handlers
    with _lock:
        if not _libraries:
            _install()
        _handlers = (handler, *(other for other in _handlers if other is not handler))


def remove_handler(handler: Handler) -> None:
    global _handlers
    with _lock:
        _handlers = tuple(other for other in _handlers if other is not handler)


def remove_all_handlers() -> None:
    """For a forked child, and for benchmarks that compare with Gloo."""
    global _handlers, _lock
    _handlers, _lock = (), threading.RLock()


def handlers() -> tuple[Handler, ...]:
    return _handlers


def _install() -> None:
    intercept_waits()
    collectives, functional = (torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional"))
    _libraries.extend((collectives, functional))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "process_group" in (operator := Operator(name.partition("::")[2])).places:
            collectives.impl(operator.name, _kernel_of(operator), "BackendSelect", with_keyset=True)
    functional.impl("wait_tensor", _wait_tensor, "BackendSelect", with_keyset=True)
    if shows_reductions():
        Patch.ALLREDUCE.install(native_c10d, _shorten(ProcessGroup.allreduce))
    os.register_at_fork(after_in_child=remove_all_handlers)


def _kernel_of(operator: Operator) -> Callable[..., Any]:
    # After a graph break, Dynamo would compile the kernel. `not_compiled` takes longer than a small exchange.
    @skip_frame
    def kernel(keys: Any, *arguments: Any) -> Any:
        compiler = set_compiler(None)
        try:
            caller = sys._getframe().f_back
            if caller is not None and caller.f_globals is globals():
                caller = caller.f_back
            invocation = DispatchedCall(operator, keys, arguments, caller)
            for handler in _handlers if invocation.device_type else ():
                if (result := handler.make(invocation)) is not NotImplemented:
                    return result
            return invocation.run()
        finally:
            set_compiler(compiler)

    return kernel


def _shorten(original: Callable[..., NativeWork]) -> Callable[..., NativeWork]:
    @skip_frame
    def allreduce(self: ProcessGroup, *arguments: Any, **keywords: Any) -> NativeWork:
        compiler = set_compiler(None)
        try:
            if _handlers and not keywords and _is_plain(*arguments) and not is_observed():
                invocation = BlockingAllReduce(self, arguments[0], arguments[1], sys._getframe().f_back)
                for handler in _handlers:
                    if (result := handler.make(invocation)) is not NotImplemented:
                        return result
            return original(self, *arguments, **keywords)
        finally:
            set_compiler(compiler)

    return allreduce


def _is_plain(tensors: Any = None, settings: Any = None, *more: Any) -> bool:
    """Whether the call blocks, and the dispatcher would do nothing but pass it on."""
    if more or type(settings) is not native_c10d.AllreduceOptions or getattr(settings, "asyncOp", True):
        return False
    if type(tensors) is not list or len(tensors) != 1 or type(tensor := tensors[0]) is not Tensor:
        return False
    return not tensor.requires_grad and has_plain_keys(tensor)


@not_compiled
def _wait_tensor(keys: Any, tensor: Tensor) -> Any:
    below, device_type = route_of(keys)
    for handler in _handlers if device_type else ():
        handler.await_tensor(tensor)
    return torch.ops._c10d_functional.wait_tensor.default.redispatch(below, tensor)
