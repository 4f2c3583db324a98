"""Keeps the members of a group in step when an exception ends an operation on one of them.

The exception may come at any line: a bad argument, no memory, Ctrl+C. If the rank catches it and continues, its next
call must not be paired with its peers' last.
"""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import torch

from fabric_pg._compat import not_compiled, skip_frame, without_autocast
from fabric_pg._errors import nested_call_error

F = TypeVar("F", bound=Callable[..., Any])


class Stage(enum.Enum):
    """How far an operation has come."""

    IDLE = enum.auto()
    # Nothing has been sent. An exception uses up the call's number, which the check compares.
    PREPARING = enum.auto()
    # From the start of the first exchange to the end of the last. An exception fails the job.
    EXCHANGING = enum.auto()
    # The peers need nothing more, so an exception concerns this rank alone.
    COMPLETE = enum.auto()


# Looking these up in their class would slow down the smallest collectives.
_PREPARING, _EXCHANGING, _COMPLETE = Stage.PREPARING, Stage.EXCHANGING, Stage.COMPLETE


class Peers(Protocol):
    """The group that an operation runs on."""

    def skip_call(self) -> None: ...

    def fail_with(self, error: BaseException) -> None: ...


class _Progress(threading.local):
    """The stage of each thread's current operation."""

    stage = Stage.IDLE


progress = _Progress()


def all_or_nothing(peers_of: Callable[[Any], Peers | None], is_p2p: bool = False) -> Callable[[F], F]:
    """Decorates an operation. `peers_of` gets its first argument, and gives None if the group is not open.

    It also keeps `torch.compile` and autocast out of the operation.
    """

    @not_compiled
    def handle_error(owner: Any, error: BaseException) -> None:
        if progress.stage is Stage.COMPLETE or (peers := peers_of(owner)) is None:
            return
        if progress.stage is Stage.EXCHANGING:
            peers.fail_with(error)
        elif not is_p2p:
            peers.skip_call()
        elif not isinstance(error, TypeError | ValueError):
            # Point-to-point calls have no number by which the peer could tell that one is missing.
            peers.fail_with(error)

    def decorate(function: F) -> F:
        @skip_frame
        @functools.wraps(function)
        def operation(*args: Any, **kwargs: Any) -> Any:
            # No function may be called outside the `try`: each call is a chance for a signal handler to raise.
            outer = progress.stage
            try:
                progress.stage = _PREPARING
                return _run(function, args, kwargs, outer)
            except BaseException as error:
                handle_error(args[0], error)
                raise
            finally:
                progress.stage = outer

        return cast(F, operation)

    return decorate


def begin_exchange() -> Stage:
    """Returns the stage before, for `return_to`."""
    before, progress.stage = progress.stage, _EXCHANGING
    return before


def return_to(stage: Stage) -> None:
    """If nothing has been sent after all."""
    progress.stage = stage


def complete() -> None:
    """Call it after the last exchange, if what follows may well raise."""
    progress.stage = _COMPLETE


def require_no_call_under_way() -> None:
    if progress.stage is Stage.EXCHANGING:
        raise nested_call_error()


@not_compiled
def _run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], outer: Stage) -> Any:
    if outer is _EXCHANGING:
        raise nested_call_error()
    has_grad = torch.is_grad_enabled()
    try:
        with without_autocast():
            result = function(*args, **kwargs)
    except BaseException:
        # The exception may have come on the way into or out of a `no_grad` block.
        torch.set_grad_enabled(has_grad)
        raise
    progress.stage = _COMPLETE
    return result
