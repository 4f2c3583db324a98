"""Opens a job while Lightning creates torch's default group, so that the ranks watch each other from the start."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed import Store

from fabric_pg._c10d.intercept import GlooRequest, intercepting_gloo, intercepting_rendezvous
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg._runtime.generation import OpeningStage
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.world import after_rendezvous, ahead_of_default_group


@contextlib.contextmanager
def opening_with_default_group(runtime: Runtime, device: torch.device) -> Iterator[None]:
    """For a block that may call `init_process_group`. `Runtime.open_on` does the rest afterwards."""

    def meet(store: Store, rank: int, size: int, seconds: float) -> Store:
        if runtime.is_open:
            return store
        spec = after_rendezvous(store, rank, size, runtime.settings.timeout or seconds, device)
        runtime.open(spec, until=OpeningStage.RENDEZVOUS)
        return runtime.current.spec.store or store

    def build_gloo(request: GlooRequest) -> bool:
        if dist.is_initialized() or (runtime.is_open and runtime.current.network is not None):
            return False
        # The job has not begun to open if the strategy has brought a store of its own.
        timeout = runtime.settings.timeout or request.seconds
        spec = ahead_of_default_group(request.store, request.rank, request.size, timeout, device)
        runtime.open(spec, until=OpeningStage.NETWORK)
        runtime.current.build_default_gloo(request)
        return True

    try:
        with (
            nccl_watchdog_disabled(device.type == "cuda"),
            intercepting_rendezvous(meet),
            intercepting_gloo(build_gloo),
        ):
            yield
    except BaseException as error:
        runtime.report(error, close=True)
        raise
