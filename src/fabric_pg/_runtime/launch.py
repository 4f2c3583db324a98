"""Opens a job while Lightning creates torch's default group, so that the ranks watch each other from the start."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store

from fabric_pg._c10d.intercept import GlooRequest, RendezvousRequest, intercepting_gloo, intercepting_rendezvous
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg._elastic.invitation import Invitation
from fabric_pg._network.ports import Address
from fabric_pg._patches.table import Patch
from fabric_pg._runtime import joining
from fabric_pg._runtime.generation import OpeningStage
from fabric_pg._runtime.rendezvous import JobIsRunning
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.world import WorldSpec, after_rendezvous, ahead_of_default_group


class _OtherWorld(RuntimeError):
    """Leaves `init_process_group`, whose rank and world size will not be those of the job."""

    def __init__(self, spec: WorldSpec, invitation: Invitation | None) -> None:
        super().__init__("Spares and rejoining need a strategy that calls `torch.distributed.init_process_group`.")
        self.spec, self.invitation = spec, invitation


@contextlib.contextmanager
def opening_with_default_group(runtime: Runtime, device: torch.device, on_seated: Callable[[], None]) -> Iterator[None]:
    """For a block that may call `init_process_group`. `Runtime.open_on` does the rest afterwards.

    A spare waits in that call. `on_seated` runs before it returns, if the ranks are not those that it has asked for.
    """
    original, is_new = dist.init_process_group, functools.cache(joining.may_be_restarted)

    def meet(request: RendezvousRequest) -> tuple[Store, int, int]:
        rank, size, address = request.rank, request.size, None
        if runtime.is_open:
            return request.run()
        if runtime.settings.spares and size > 0:
            runtime.settings.working_size(size)
        if is_new() and request.uses_environment and size > 1:
            address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            found = joining.find_store_or_job(runtime, lambda: request.run()[0], address, rank, size)
        else:
            found, rank, size = request.run()
        timeout = runtime.settings.timeout or request.seconds
        if isinstance(found, Invitation):
            raise _OtherWorld(ahead_of_default_group(None, rank, size, timeout, device), found)
        spec = replace(after_rendezvous(found, rank, size, timeout, device), address_for_rejoining=address)
        if runtime.settings.spares:
            raise _OtherWorld(spec, None)
        runtime.open(spec, until=OpeningStage.RENDEZVOUS)
        return runtime.current.spec.store or found, rank, size

    def build_gloo(request: GlooRequest) -> bool:
        if dist.is_initialized() or (runtime.is_open and runtime.current.network is not None):
            return False
        # The job has not begun to open if the strategy has brought a store of its own.
        timeout = runtime.settings.timeout or request.seconds
        spec = ahead_of_default_group(request.store, request.rank, request.size, timeout, device)
        runtime.open(spec, until=OpeningStage.NETWORK)
        runtime.current.build_default_gloo(request)
        return True

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        while True:
            with contextlib.suppress(JobIsRunning):
                return find_place(*args, **kwargs)

    def find_place(backend: Any = None, *args: Any, **kwargs: Any) -> None:
        try:
            return original(backend, *args, **kwargs)
        except _OtherWorld as other:
            spec, invitation = other.spec, other.invitation
        seconds = kwargs["timeout"].total_seconds() if kwargs.get("timeout") else None
        arguments = {"backend": backend, "seconds": seconds, "device_id": kwargs.get("device_id")}
        kind = runtime.settings.backend or ("nccl" if "nccl" in str(backend) else "gloo")
        spec = replace(spec, backend=kind, init_arguments=arguments)
        joining.begin(runtime, spec, invitation)
        return on_seated()

    try:
        with (
            nccl_watchdog_disabled(device.type == "cuda"),
            intercepting_rendezvous(meet),
            intercepting_gloo(build_gloo),
            Patch.INIT_PROCESS_GROUP.installed(dist, init_process_group),
        ):
            yield
    except BaseException as error:
        runtime.report(error, close=True)
        raise
