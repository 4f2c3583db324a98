"""The torch process groups that one generation is responsible for: it creates, aborts and releases them."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh

from fabric_pg._c10d.abort import REAP_SECONDS, abort_group, abort_in_parallel
from fabric_pg._c10d.backends import Backend, backend_name, require_known_backend
from fabric_pg._c10d.groups import ABORTED, keep_at_exit, keep_forever
from fabric_pg._c10d.intercept import GlooInterceptor, GlooRequest, intercepting_gloo
from fabric_pg._c10d.nccl import nccl_backends_of
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg._c10d.stores import tcp_client_of
from fabric_pg._c10d.tables import forget_all_groups, is_registered, registered_groups
from fabric_pg._comm.communicator import Communicator
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import connect_interruptibly, tracking
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._network.disconnect import disconnect_from
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.exit import end_within
from fabric_pg._process.logs import log
from fabric_pg._process.threads import Task, run_in_parallel
from fabric_pg._runtime.world import WorldSpec

T = TypeVar("T")

# One takes up to a tenth of this, unless a CUDA graph holds its communicator.
_NCCL_ABORT_SECONDS = 1.0


class ProcessGroups:
    """The default group, those behind our named groups, and for a collective in `plugins` all of the process."""

    def __init__(self, spec: Callable[[], WorldSpec], comms: Callable[[], list[Communicator]]) -> None:
        self._spec = spec
        self._comms = comms
        # Those that we have aborted or released, and that the program may still hold.
        self.former: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        self.are_aborted = False
        # The GPU to which the default group is bound.
        self.device: torch.device | None = None
        self._own_default: ProcessGroup | None = None
        self._borrowed_default: weakref.ref[ProcessGroup] | None = None
        self._device_mesh: DeviceMesh | None = None
        if spec().handover is not None:
            self._note_borrowed()

    @property
    def is_borrowed_current(self) -> bool:
        """Whether the default group that this generation has borrowed is still torch's."""
        borrowed = self._borrowed_default and self._borrowed_default()
        return borrowed is not None and borrowed is dist.group.WORLD

    @property
    def is_outdated(self) -> bool:
        """Whether the default group on which this generation runs has been destroyed or replaced."""
        return self._borrowed_default is not None and not self.is_borrowed_current

    @property
    def are_exposed(self) -> bool:
        """Whether the program has been given one of ours."""
        return any(map(is_registered, self._owned()))

    def in_scope(self) -> list[ProcessGroup]:
        """Those that a failure would abort now."""
        spec, groups = self._spec(), [self._own_default, *self._owned()]
        if not spec.is_attached:
            # Somebody else's communicator is aborted only if one of our calls may be stuck in it.
            busy = (comm.process_group for comm in self._comms() if comm.cuda and comm.cuda.may_be_busy)
            groups += [holder.peek() for holder in busy if holder is not None]
        elif spec.default_group != "none":
            groups += registered_groups()
        return list({group for group in groups if group is not None})

    def with_traffic(self) -> list[ProcessGroup]:
        """Those whose foreign calls we take. The ranks of a later default group may not be the job's."""
        spec = self._spec()
        if spec.is_attached and spec.default_group != "none" and not self.is_outdated:
            return registered_groups()
        return [group for group in (self._own_default, *self._owned()) if group is not None]

    def nccl_backends(self) -> list[Backend]:
        return nccl_backends_of(self.in_scope())

    def open_default(self, control: ControlPlane, network: GlooNetwork, prefix: str) -> ProcessGroup | None:
        """Create torch's default group if that is up to us. Returns it if the world can use it."""
        spec = self._spec()
        if spec.default_group == "owned" or (spec.handover and spec.handover.lacks_default_group):
            self._create_default(control, network, prefix)
        self._note_borrowed()
        default = None if spec.default_group == "none" else dist.group.WORLD
        if self._own_default is not None:
            require_known_backend(self._own_default)
        self.device = None if default is None else default.bound_device_id
        return default if default is not None and backend_name(default) == spec.backend else None

    def device_mesh(
        self, network: GlooNetwork, sizes: dict[str, int], comm_of: Callable[[str], Communicator]
    ) -> DeviceMesh:
        spec = self._spec()
        if not sizes:
            raise ValueError("There is no `device_mesh` without a mesh. Pass one, such as `mesh={'dp': -1}`.")
        if spec.default_group == "none":
            if not spec.is_attached:
                raise RuntimeError("A `DeviceMesh` needs torch's default group. Call `setup()` without `store`.")
            if not dist.is_initialized():
                self._init_default(dist.HashStore(), spec.timeout, network.build_for_torch, backend=spec.backend)
        groups = [comm_of(axis).expose_process_group() for axis in sizes]
        if self._device_mesh is None or self._device_mesh.get_all_groups() != groups:
            ranks = torch.arange(spec.size, device="cpu").view(*sizes.values())
            self._device_mesh = DeviceMesh.from_group(groups, spec.device_type, ranks, mesh_dim_names=tuple(sizes))
        return self._device_mesh

    def abort(
        self,
        control: ControlPlane,
        network: GlooNetwork | None,
        abort_transports: Callable[[], None],
        cause: Cause,
        seconds: float,
    ) -> None:
        """Abort all groups and our transports in parallel, within `seconds`."""

        store, groups = self._spec().store, self.in_scope()
        on_gpu = [group for group in groups if backend_name(group) == "nccl"]

        def abort_one(group: ProcessGroup) -> None:
            abort_group(group, with_gloo=not (network and network.is_lazy_group(group)))

        def abort_nccl_groups() -> None:
            try:
                if on_gpu:
                    control.await_publication(store, seconds / 2)
                tasks = [Task("abort", functools.partial(abort_one, group), may_run_inline=True) for group in on_gpu]
                if tasks:
                    atexit.register(_leave_aborted_nccl, os.getpid(), tasks, seconds)
                if control.has_lost_store and store is not None and (client := tcp_client_of(store)):
                    disconnect_from(client.host, client.port)
                Deadline(_NCCL_ABORT_SECONDS).poll_until(lambda: all(task.poll(0) for task in tasks))
            finally:
                control.note_gpu_free()
            for task in tasks:
                if not task.poll(seconds):
                    raise TimeoutError("NCCL's abort has not ended")
                task.result()

        def abort_lazy(network: GlooNetwork) -> None:
            # By then the peers know too, and start no connection that would kill this process.
            clock.sleep(min(2 * control.tick, seconds / 2))
            network.abort_handles.close_sockets()

        self.former.update(groups)
        ABORTED.update(dict.fromkeys(self.former, cause.message))
        aborts: list[Callable[[], None]] = [abort_transports, abort_nccl_groups]
        aborts += [functools.partial(abort_one, group) for group in groups if group not in on_gpu]
        if network is not None and network.is_lazy:
            aborts.append(functools.partial(abort_lazy, network))
        self.are_aborted = abort_in_parallel(aborts, Deadline(seconds))

    def note_release(self) -> None:
        """Call it before the communicators close."""
        self._device_mesh = None
        self.former.update(self._owned())

    def close(self, deadline: Deadline, has_failed: bool, is_exiting: bool) -> None:
        if self._own_default is not None:
            self.former.add(self._own_default)
            seconds = min(deadline.remaining, REAP_SECONDS) if has_failed else deadline.remaining
            run_in_parallel("reaper", [self._destroy_default], Deadline(seconds))
        if has_failed:
            (keep_forever if is_exiting else keep_at_exit)(self.former)

    def _owned(self) -> list[ProcessGroup]:
        holders = (comm.process_group for comm in self._comms() if comm.process_group and comm.process_group.is_owned)
        return [group for holder in holders if (group := holder.peek()) is not None]

    def _note_borrowed(self) -> None:
        if self._spec().default_group == "borrowed" and dist.group.WORLD is not None:
            self._borrowed_default = weakref.ref(dist.group.WORLD)

    def _create_default(self, control: ControlPlane, network: GlooNetwork, prefix: str) -> None:
        spec = self._spec()
        assert spec.store is not None
        arguments, store = dict(spec.init_arguments), PrefixStore(f"{prefix}/default", spec.store)
        seconds = arguments.pop("seconds", None) or spec.timeout
        # Like torch's own default, it takes CPU tensors in an NCCL job too.
        takes_both = spec.backend == "nccl" and network.binding is not None
        arguments["backend"] = arguments["backend"] or ("cpu:gloo,cuda:nccl" if takes_both else spec.backend)
        if spec.handover is None:
            create = functools.partial(self._init_default, store, seconds, network.build_for_torch, **arguments)
            connect_default_group(control, spec.launch_timeout, create)
            return

        def build(request: GlooRequest) -> bool:
            patience = max(seconds, spec.launch_timeout)
            return connect_default_group(control, patience, lambda: network.build_for_torch(request))

        # On this thread, but for Gloo's part: a call that was left behind could yet write to torch's tables.
        excepthook = sys.excepthook
        try:
            forget_all_groups()
            self._init_default(store, seconds, build, **arguments)
        finally:
            # torch wraps it anew each time.
            sys.excepthook = excepthook
        if spec.default_group == "borrowed":
            self._own_default = None

    def _init_default(self, store: Store, seconds: float, build_gloo: GlooInterceptor, **arguments: Any) -> None:
        spec, timeout = self._spec(), timedelta(seconds=seconds)
        with nccl_watchdog_disabled(spec.backend == "nccl"), intercepting_gloo(build_gloo):
            dist.init_process_group(store=store, rank=spec.rank, world_size=spec.size, timeout=timeout, **arguments)
        self._own_default = dist.group.WORLD

    def _destroy_default(self) -> None:
        group, self._own_default = self._own_default, None
        if group is dist.group.WORLD:
            dist.destroy_process_group()


def _leave_aborted_nccl(pid: int, aborts: list[Task[None]], seconds: float) -> None:
    """At exit, ahead of Lightning's hook that destroys the default group."""
    if os.getpid() != pid:
        return
    if not all(abort.poll(0) for abort in aborts):
        log.warning("NCCL's abort has not ended. If that holds up the exit, the process ends in %g s.", seconds)
        end_within(seconds)
    # `nccl2` answers a shutdown after an abort with a native backtrace, which would bury the cause.
    if dist.group.WORLD is not None and dist.group.WORLD in ABORTED:
        keep_forever(registered_groups())
        forget_all_groups()


def connect_default_group(control: ControlPlane, timeout: float, connect: Callable[[], T]) -> T:
    with tracking(control, PendingOp.on_world("default-group", "setup", control.size, timeout)):
        return connect_interruptibly(control, connect)
