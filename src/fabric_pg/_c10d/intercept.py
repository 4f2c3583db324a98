"""Intercepts the steps of `init_process_group` and `new_group` for which torch offers no argument."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import PrefixStore, Store

from fabric_pg._c10d.backends import Backend, GlooDevice, distributed_c10d, gloo_options, native_c10d
from fabric_pg._patches.shared import SharedPatches
from fabric_pg._patches.table import Patch, look_up


class GlooRequest(NamedTuple):
    """A Gloo backend that torch is about to build on devices of its own choice."""

    # That of the whole process group.
    store: Store
    rank: int
    size: int
    seconds: float
    # Builds it on these devices instead. Blocks until all members have connected.
    build: Callable[[Sequence[GlooDevice]], Backend]


# Returns whether it has built the backend.
GlooInterceptor = Callable[[GlooRequest], bool]

_interceptors: SharedPatches[GlooInterceptor] = SharedPatches()


def intercepting_gloo(interceptor: GlooInterceptor) -> contextlib.AbstractContextManager[None]:
    return _interceptors.used_by(interceptor, _install)


def _install(patches: contextlib.ExitStack) -> None:
    gloo = native_c10d.ProcessGroupGloo
    patches.enter_context(Patch.GLOO_CONSTRUCTOR.installed(gloo, _wrap_constructor(gloo.__init__)))


def _wrap_constructor(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Only `torch.distributed` itself passes exactly these.
        if len(args) == 3 and "timeout" in kwargs and isinstance(args[0], PrefixStore):
            seconds = kwargs["timeout"].total_seconds()
            fields = {name: value for name, value in kwargs.items() if name != "timeout"}

            def build(devices: Sequence[GlooDevice]) -> Backend:
                original(self, *args, gloo_options(devices, seconds, **fields))
                return self

            request = GlooRequest(args[0].underlying_store, args[1], args[2], seconds, build)
            if any(intercept(request) for intercept in list(_interceptors.users)):
                return
        original(self, *args, **kwargs)

    return __init__


class RendezvousRequest(NamedTuple):
    """The step of `init_process_group` that finds the store."""

    # Negative if they are left to the URL or the environment.
    rank: int
    size: int
    seconds: float
    uses_environment: bool
    # Gives the store, the rank and the size. On rank 0 it blocks until all ranks have connected.
    run: Callable[[], tuple[Store, int, int]]


def intercepting_rendezvous(
    intercept: Callable[[RendezvousRequest], tuple[Store, int, int]],
) -> contextlib.AbstractContextManager[None]:
    original = look_up("torch", distributed_c10d, "rendezvous")

    def rendezvous(url: str, rank: int, size: int, *, timeout: timedelta, **kwargs: Any) -> Iterator[Any]:
        def run() -> Any:
            return next(original(url, rank, size, timeout=timeout, **kwargs))

        uses_environment = url == "env://" and rank >= 0 and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        yield intercept(RendezvousRequest(rank, size, timeout.total_seconds(), uses_environment, run))

    return Patch.RENDEZVOUS.installed(distributed_c10d, rendezvous)
