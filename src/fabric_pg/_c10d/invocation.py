"""One call of a `c10d::` operator: its arguments, and how to pass it on to its backend."""

import functools
from abc import ABC, abstractmethod
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import REDUCE_OPS, Backend, NativeWork, options
from fabric_pg._c10d.work import unbox

_Key = torch._C.DispatchKey
_BELOW = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
_DEVICES = {_Key.CPU: "cpu", _Key.SparseCPU: "cpu", _Key.CUDA: "cuda", _Key.SparseCUDA: "cuda"}
_REDUCTIONS = {int(native): name for name, native in REDUCE_OPS.items()}
_MILLISECOND = timedelta(milliseconds=1)

_routes: dict[int, tuple[Any, str]] = {}


def route_of(keys: Any) -> tuple[Any, str]:
    """From the dispatcher's keys for a call: those below the door, and "cpu", "cuda" or nothing."""
    if (route := _routes.get(keys.raw_repr())) is None:
        below = keys & _BELOW
        route = _routes[keys.raw_repr()] = (below, _DEVICES.get(below.highestPriorityTypeId(), ""))
    return route


@functools.cache
def shows_reductions() -> bool:
    """Whether a kernel can tell which reduction a call has. It cannot in torch 2.7."""
    return hasattr(torch.classes.c10d.ReduceOp(), "op")


class Invocation(ABC):
    """A call on its way to a backend."""

    __slots__ = ("arguments", "caller", "device_type", "group", "is_async", "name")

    name: str
    arguments: tuple[Any, ...]
    group: ProcessGroup
    device_type: str
    # True also where torch does not tell, which in 2.7 is for most operators.
    is_async: bool
    # The innermost Python frame. Autograd's own threads have none.
    caller: FrameType | None

    @property
    @abstractmethod
    def reduction(self) -> str: ...

    @property
    @abstractmethod
    def timeout(self) -> float | None: ...

    @abstractmethod
    def get(self, name: str, default: Any = None) -> Any:
        """An argument, by its name in the operator's schema."""

    @abstractmethod
    def run(self) -> Any:
        """Pass the call on as it is, and give what its caller must get."""

    @abstractmethod
    def start(self, timeout: timedelta | None = None, tag: int | None = None) -> NativeWork:
        """Pass the call on, with these two in place of its own if it has such."""

    @abstractmethod
    def work_in(self, result: Any) -> NativeWork | None:
        """From what `run` has given. A call that blocks, or is coalesced with others, may have none."""

    @abstractmethod
    def returning(self, work: NativeWork) -> Any:
        """What the caller must get for a call that was not passed on."""

    def forget_caller(self) -> None:
        """For a call that outlives its kernel. A frame keeps its variables alive."""
        self.caller = None


class Operator:
    """One of the dispatcher's operators, whose arguments differ between versions of torch."""

    def __init__(self, name: str) -> None:
        overload = getattr(torch.ops.c10d, name).default
        arguments = overload._schema.arguments
        self.name = name
        self.places = {argument.name: place for place, argument in enumerate(arguments)}
        self.defaults = tuple(argument.default_value for argument in arguments)
        self.async_flag = "asyncOp" if "asyncOp" in self.places else "async_op"
        self.returns_outputs = len(overload._schema.returns) == 2
        self.redispatch = overload._handle.redispatch_boxed


class DispatchedCall(Invocation):
    """A call as a kernel gets it."""

    __slots__ = ("_keys", "_operator")

    def __init__(self, operator: Operator, keys: Any, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        self._operator, self.name, self.arguments, self.caller = operator, operator.name, arguments, caller
        self._keys, self.device_type = route_of(keys)
        self.group = ProcessGroup.unbox(arguments[operator.places["process_group"]])
        self.is_async = self.get(operator.async_flag, True)

    @property
    def reduction(self) -> str:
        return _REDUCTIONS.get(self.get("reduce_op").op(), "premul_sum") if shows_reductions() else "any reduction"

    @property
    def timeout(self) -> float | None:
        milliseconds: int = self.get("timeout", -1)
        return milliseconds / 1000 if milliseconds > 0 else None

    def get(self, name: str, default: Any = None) -> Any:
        # The dispatcher leaves out the last arguments if they have their default values.
        place = self._operator.places.get(name)
        return default if place is None or place >= len(self.arguments) else self.arguments[place]

    def run(self) -> Any:
        return self._operator.redispatch(self._keys, *self.arguments)

    def start(self, timeout: timedelta | None = None, tag: int | None = None) -> NativeWork:
        operator = self._operator
        arguments = [*self.arguments, *operator.defaults[len(self.arguments) :]]
        for name, value in (("timeout", timeout and timeout // _MILLISECOND), ("tag", tag)):
            if value is not None and name in operator.places:
                arguments[operator.places[name]] = value
        return self.work_in(operator.redispatch(self._keys, *arguments))

    def work_in(self, result: Any) -> NativeWork | None:
        return unbox(result[1] if self._operator.returns_outputs else result)

    def returning(self, work: NativeWork) -> Any:
        return (self.arguments[0], work.boxed()) if self._operator.returns_outputs else work.boxed()


class BlockingAllReduce(Invocation):
    """The commonest small call, as `ProcessGroup.allreduce` gets it. The dispatcher would double its time."""

    __slots__ = ("_options",)

    def __init__(self, group: ProcessGroup, tensors: list[Tensor], settings: Any, caller: FrameType | None) -> None:
        self.name, self.arguments, self.group, self.caller = "allreduce_", (tensors,), group, caller
        self.device_type, self.is_async, self._options = "cuda" if tensors[0].is_cuda else "cpu", False, settings

    @property
    def reduction(self) -> str:
        return _REDUCTIONS.get(int(self._options.reduceOp.op), "premul_sum")

    @property
    def timeout(self) -> float | None:
        seconds: float = self._options.timeout.total_seconds()
        return seconds if seconds > 0 else None

    def get(self, name: str, default: Any = None) -> Any:
        return default

    def run(self) -> Any:
        return self._pass_on(self._options)

    def start(self, timeout: timedelta | None = None, tag: int | None = None) -> NativeWork:
        return self._pass_on(options("Allreduce", reduceOp=self._options.reduceOp, timeout=timeout))

    def work_in(self, result: Any) -> NativeWork | None:
        return result

    def returning(self, work: NativeWork) -> Any:
        return work

    def _pass_on(self, settings: Any) -> NativeWork:
        tensors = self.arguments[0]
        backend: Backend = self.group._get_backend(tensors[0].device)
        return backend.allreduce(tensors, settings)
