"""The hooks that give `rank_zero_first` and `prepare_data` our barrier in place of Lightning's.

Lightning's makes a new Gloo group, with a timeout of 10,000 days. No abort reaches a rank that waits for the others
to join that group. And an exception in the block first meets a barrier, so it cannot leave.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fabric_pg._lightning.hook import Hook, internal
from fabric_pg._patches.table import Patch
from fabric_pg._runtime.runtime import Runtime


@contextlib.contextmanager
def rank_zero_first(hook: Hook, *args: Any, **kwargs: Any) -> Iterator[None]:
    with contextlib.ExitStack() as block:
        with _our_barrier(hook, "fabric"):
            block.enter_context(hook.original(*args, **kwargs))
        yield


def prepare_data(hook: Hook) -> None:
    with _our_barrier(hook, "trainer.connectors.data_connector"):
        hook.original()


def _our_barrier(hook: Hook, module: str) -> contextlib.AbstractContextManager[None]:
    runtime = hook.runtime
    if runtime.size == 1 or not runtime.can_wait_for_all:
        return contextlib.nullcontext()
    return Patch.INFINITE_BARRIER.installed(internal(hook.owner, module), lambda: _barrier(runtime, hook.__name__))


@contextlib.contextmanager
def _barrier(runtime: Runtime, op: str) -> Iterator[Callable[[], None]]:
    try:
        yield functools.partial(runtime.wait_for_all, op)
    except BaseException as error:
        runtime.report(error)
        raise
    runtime.wait_for_all(op)
