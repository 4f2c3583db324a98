"""A way out of the first NCCL call on a route, which blocks in native code until the peers have come to connect."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup

from fabric_pg._c10d.cuda import as_on_this_thread, is_capturing
from fabric_pg._c10d.nccl import abort_nccl, nccl_backends_of
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.waiting import run_interruptibly

T = TypeVar("T")


class FirstCalls:
    """Runs them on a spare thread, which the caller gives up if the job fails. An abort cannot reach them."""

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self.connected: set[Hashable] = set()

    def run(self, route: Hashable, call: Callable[[], T], group: ProcessGroup, device: torch.device) -> T:
        if route in self.connected or is_capturing():
            return call()
        self._control.use_gpu(device)

        def connect_and_call() -> T:
            try:
                return call()
            finally:
                # The job's abort may have come before there was a communicator.
                for backend in nccl_backends_of([group]) if self._control.has_failed else ():
                    abort_nccl(backend)

        result = run_interruptibly(self._control, "connect", as_on_this_thread(connect_and_call, device))
        self.connected.add(route)
        return result
