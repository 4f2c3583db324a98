"""How the Gloo backends of one generation connect: ours, and those that torch makes."""

import weakref
from dataclasses import replace

from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import GlooDevice
from fabric_pg._c10d.intercept import GlooRequest
from fabric_pg._c10d.tables import registered_groups
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._network.offers import Binding
from fabric_pg._network.transports import variable_asks_for_tls
from fabric_pg._transports.gloo.lazy import AbortHandles


class GlooNetwork:
    """The addresses that the ranks have agreed on, or in an NCCL job the reason why there are none."""

    def __init__(self, rank: int, choice: Binding | Cause, tried: list[GlooDevice] | None = None) -> None:
        """`tried` has devices that are open already. Closing one would take as long as torch's whole launch."""
        self._tried = tried or []
        self.has_built_for_torch = False
        self.choice = choice
        self.binding = choice if isinstance(choice, Binding) else None
        self._obstacle = "" if isinstance(choice, Binding) else choice.message
        self.is_lazy = self.binding is not None and self.binding.is_lazy
        self.abort_handles = AbortHandles()
        self._rank = rank
        self._older_groups = weakref.WeakSet(registered_groups())

    @property
    def why_missing(self) -> str:
        """Empty if there is a binding."""
        return self._obstacle and f"This needs Gloo, and the job was started with NCCL alone, because {self._obstacle}"

    def is_lazy_group(self, group: ProcessGroup) -> bool:
        """Only its abort handle may close the sockets of such a group. The usual way could kill a peer."""
        return self.is_lazy and group not in self._older_groups

    def open_eager_devices(self) -> list[GlooDevice]:
        assert self.binding is not None
        devices, self._tried = self._tried, []
        return devices or replace(self.binding, is_lazy=False).open_devices()

    def close(self) -> None:
        self._tried = []
        self.abort_handles.drop_all()

    def build_for_torch(self, request: GlooRequest) -> bool:
        """A `GlooInterceptor`."""
        if self.binding is None:
            if variable_asks_for_tls():
                raise RuntimeError(f"Gloo was asked for TLS, and cannot be trusted with it, because {self._obstacle}")
            return False
        self.binding.require_resources(self._rank, request.size)
        self.has_built_for_torch = True
        backend = request.build(self.binding.open_devices() if self.is_lazy else self.open_eager_devices())
        if self.is_lazy:
            self.abort_handles.add("torch", backend)
        return True
