"""On whose behalf a foreign call is made: the library's function, the Trainer's hook, and the user's line."""

import contextlib
import enum
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from fabric_pg._diagnosis.hints import DDP_GRADIENTS
from fabric_pg._process.logs import log_once
from fabric_pg._process.stacks import is_users, line_of, module_of
from fabric_pg._transports.protocol import NOWHERE, Call, EarlierCall, Moment

_REMEMBERED = 4
_MOST_FUNCTIONS = 20_000
_OWN_NCCL = "fabric_pg._transports.nccl"

# By the start of 'module:function'. Of the frames between a call and the user's line, the outermost gives the name.
_NAMES = {
    "torch.nn.parallel.distributed:__init__": "DDP's set-up",
    "torch.nn.parallel.distributed:_pre_forward": "DDP's forward pass",
    "torch.nn.parallel.distributed:_post_forward": "DDP's forward pass",
    "torch.nn.parallel.distributed:backward": DDP_GRADIENTS,
    "torch.nn.modules._functions:": "SyncBatchNorm",
    "torch.distributed.algorithms.join:__exit__": "Join",
    "torch.distributed.algorithms.ddp_comm_hooks.": DDP_GRADIENTS,
    "torch.distributed.checkpoint.": "a distributed checkpoint",
    "torch.distributed.fsdp.": "FSDP",
    "torch.distributed.optim.zero_redundancy_optimizer:": "ZeroRedundancyOptimizer",
    "torch.distributed.pipelining.": "pipelining",
    "torch.distributed.tensor.": "DTensor",
    "torch.distributed.distributed_c10d:all_gather_object": "dist.all_gather_object",
    "torch.distributed.distributed_c10d:broadcast_object_list": "dist.broadcast_object_list",
    "torch.distributed.distributed_c10d:gather_object": "dist.gather_object",
    "torch.distributed.distributed_c10d:scatter_object_list": "dist.scatter_object_list",
}
# Within a forward or backward pass, the calls of these write only to activations, gradients and buffers.
IN_A_PASS = ("DDP's forward pass", "SyncBatchNorm", "FSDP", "DTensor")


class Caller(enum.Enum):
    """What has called the operator, and so will wait for its work."""

    # `torch.distributed`'s functions, which give the work to Python.
    PYTHON = enum.auto()
    # DDP's reducer in a backward pass.
    AUTOGRAD = enum.auto()
    # DDP's native functions, which wait at once.
    DDP = enum.auto()
    # Our own call on CUDA tensors.
    OURS = enum.auto()
    # Functional collectives, or the program through a method of the process group.
    OTHER = enum.auto()


_CALLERS = {
    "torch.distributed.distributed_c10d": Caller.PYTHON,
    "torch.autograd.graph": Caller.AUTOGRAD,
    "torch.nn.parallel.distributed": Caller.DDP,
    "torch.distributed.utils": Caller.DDP,
    _OWN_NCCL: Caller.OURS,
}


class _Function(NamedTuple):
    """What is known of one function on a stack."""

    is_users: bool
    name: str
    caller: Caller
    # It keeps the id, which is quicker to look up, from being used again.
    code: CodeType


class _Subject(threading.local):
    """What each thread's calls are about. Unlike their origin, the ranks must agree on it."""

    terms: tuple[str, ...] = ()

    def swap(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        earlier, self.terms = self.terms, terms
        return earlier


_subject = _Subject()


class Subject:
    """A context whose calls pair only with those of the same subject, such as "key 'loss'"."""

    def __init__(self, text: str) -> None:
        self._terms = (text,)

    def __enter__(self) -> None:
        self._outer = _subject.swap(self._terms)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        _subject.swap(self._outer)


def has_subject() -> bool:
    """Whether this thread's calls are for a logged value or a metric."""
    return bool(_subject.terms)


class Origins:
    """Describes one collective's foreign calls, and remembers the last few."""

    def __init__(self) -> None:
        self._names = _NAMES
        self._locate: Callable[[], Moment] = lambda: NOWHERE
        self._functions: dict[int, _Function] = {}
        self._recent: deque[EarlierCall] = deque(maxlen=_REMEMBERED)
        self._line_of_backward = ""

    def learn(self, names: Mapping[str, str], locate: Callable[[], Moment]) -> None:
        """From a framework: the names of its functions, and how to ask where its loop is."""
        self._names, self._locate, self._functions = _NAMES | dict(names), locate, {}

    def forget_calls(self) -> None:
        self._recent.clear()

    @contextlib.contextmanager
    def in_backward(self, line: str) -> Iterator[None]:
        """On a GPU, the pass runs on a thread that has no line of the user's."""
        self._line_of_backward = line
        try:
            yield
        finally:
            self._line_of_backward = ""

    def moment(self) -> Moment:
        try:
            return self._locate()
        except Exception as error:
            log_once("find the Trainer's hook and batch", error)
            return NOWHERE

    def recent(self) -> list[EarlierCall]:
        return list(self._recent)

    def caller(self, frame: FrameType | None) -> Caller:
        if frame is None:
            return Caller.AUTOGRAD
        return (self._functions.get(id(frame.f_code)) or self._classify(frame)).caller

    def describe(self, op: str, terms: tuple[str, ...], frame: FrameType | None) -> Call:
        caller, known, api, source = self.caller(frame), self._functions.get, "", self._line_of_backward
        while frame is not None:
            is_users_code, name, _, _ = known(id(frame.f_code)) or self._classify(frame)
            if is_users_code:
                source = line_of(frame)
                break
            api, frame = name or api, frame.f_back
        if caller is Caller.AUTOGRAD and op == "all_reduce":
            api = DDP_GRADIENTS
        elif caller is Caller.OURS:
            # It shares its communicator with torch's calls, and must not pair with one.
            api, terms = f"collective.{op}", (*terms, "by the collective")
        return Call(op, terms + _subject.terms, (), (), None, source, api or f"dist.{op}", self.moment())

    def remember(self, group: str, call: Call, number: int | None) -> None:
        call.place(number, tuple(self._recent))
        self._recent.append((group, call.number, call.op, call.terms, call.api, call.moment, call.source))

    def _classify(self, frame: FrameType) -> _Function:
        module, code = module_of(frame), frame.f_code
        path = f"{module}:{code.co_name}"
        name = next((name for start, name in self._names.items() if path.startswith(start)), "")
        if len(self._functions) >= _MOST_FUNCTIONS:
            self._functions.clear()
        function = self._functions[id(code)] = _Function(
            is_users(frame), name, _CALLERS.get(module, Caller.OTHER), code
        )
        return function
