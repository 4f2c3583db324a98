"""`TorchCollective`: the plugin's arguments, methods and pickle."""

import copy
import multiprocessing.context
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import Self

from fabric_pg._api.by_value import open_comm_of
from fabric_pg._api.group import Group
from fabric_pg._api.lookup import acting, new_runtime
from fabric_pg._api.operations import Operations
from fabric_pg._api.registry import Registry
from fabric_pg._api.report import Report, build_report
from fabric_pg._api.status import Status, snapshot
from fabric_pg._arguments import Duration, as_backend, as_count, as_optional_seconds, as_ranks, as_seconds
from fabric_pg._c10d.backends import NCCL_NAMES, has_nccl
from fabric_pg._c10d.groups import ABORTED
from fabric_pg._comm.atomicity import all_or_nothing
from fabric_pg._comm.communicator import Communicator
from fabric_pg._control.tracker import WORLD
from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._lightning.connectors import accept_in_plugins
from fabric_pg._lightning.hook import Plugin
from fabric_pg._lightning.state import commit_state, restore_state
from fabric_pg._ops import in_place
from fabric_pg._patches.versions import check_versions
from fabric_pg._runtime.abort_steps import Step
from fabric_pg._runtime.bootstrap import find_rank, open_standalone
from fabric_pg._runtime.recovery import Recovery
from fabric_pg._runtime.runs import recover_and_restart
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.world import DEFAULT_TIMEOUT, on_default_group, on_store

_CREATED = "create_group"
_OWN_ATTRIBUTES = ("_group", "_runtime", "_lease", "_plan_cache")
_INIT_ARGUMENTS = ("device_id", "group_name", "pg_options")


class TorchCollective(Operations, Plugin):
    """Named process groups for Fabric and Trainer, on the job's own backend.

    Pass it in ``plugins=[...]`` and use it as ``fabric.collective`` or ``trainer.collective``, or use it alone
    through `setup` and `teardown`. Its own operations run on all ranks, and ``collective[name]`` offers the same
    on a named group. Durations are seconds or a ``timedelta``.

    Unless its docstring says otherwise, every member of the group makes each call, and all in the same order. A call
    that is described as local needs no other rank. Many operations share these arguments:

    - `x` is a number, a tensor or a NumPy array, or nested dicts, lists, tuples and dataclasses of them. Dicts are
      matched by key.
    - `grad="sum"` gives the backward pass of the sum of all members' losses, and every member must run it. That is
      right when DDP averages over the same group. `grad="local"` gives that of this rank's loss alone, which is right
      when all members hold the same loss, as in tensor parallelism. Operations that work in place record no gradient.
    - `op` is a `ReduceOp`, or "sum", "mean", "prod", "min", "max", "band", "bor" or "bxor".
    - `src` and `dst` are global ranks. `group_src` and `group_dst` count within the group. Left out, the root is the
      group's first member.
    - `timeout` replaces the group's deadline for one call. With `async_op=True` a call returns a `Work` at once.

    Args:
        groups: Global ranks by name, opened at launch.
        mesh: Sizes by axis, row-major; one may be -1. Each axis names this rank's group along it.
        data_parallel: An axis of the mesh. DDP averages over it, and the samplers shard by it.
        backend: "nccl" or "gloo" for CUDA tensors. Default: the strategy's. CPU tensors always work.
        timeout: The deadline of one operation. Default: the strategy's.
        warn_after: A call that waits this long logs once who is waiting for whom. None for never.
        heartbeat_timeout: A rank that is silent this long is dead. None for debuggers that stop all threads.
        teardown_timeout: The deadline of an abort, and of closing this rank's own groups.
        stop_signals: Signals that mean `request_stop`, by number or by name.
        check: Whether to compare each call between ranks. "auto" does so before CPU tensors move, and beside
            NCCL calls. True always does so before, and False never.
        on_abort: Steps to run, in order, after the groups are aborted.
        on_divergence: If the replicas of a DDP model differ: "warn" once, "raise" a `MismatchError`, or "ignore" it.
        report_dir: Where the job makes a folder for ``fabric-pg top`` and for the record of a failure. Default: a
            private one in the temporary folder.
        max_restarts: How often ``trainer.fit`` recovers by itself, from its state in memory. With Fabric, use
            `restartable`.
        commit_every: Optimizer steps between a Trainer's commits. "auto" spends at most 2% of the time on them.
        spares: The last so many launched processes stand by, to take the place of a lost rank. The world is the rest.
    """

    # Without this, `__getitem__` would make the collective look iterable.
    __iter__ = None

    def __init__(
        self,
        *,
        groups: Mapping[str, Sequence[int] | Tensor] | None = None,
        mesh: Mapping[str, int] | None = None,
        data_parallel: str | None = None,
        backend: str | None = None,
        timeout: Duration | None = None,
        warn_after: Duration | None = 60,
        heartbeat_timeout: Duration | None = 60,
        teardown_timeout: Duration = 10,
        stop_signals: Sequence[int | str] | int | str = (),
        check: bool | Literal["auto"] = "auto",
        on_abort: Sequence[Step] | Step = (),
        on_divergence: Literal["warn", "raise", "ignore"] = "warn",
        report_dir: str | Path | None = None,
        max_restarts: int = 0,
        commit_every: int | Literal["auto"] = "auto",
        spares: int = 0,
    ) -> None:
        settings = Settings.parse(
            groups=groups,
            mesh=mesh,
            data_parallel=data_parallel,
            backend=backend,
            timeout=timeout,
            warn_after=warn_after,
            heartbeat_timeout=heartbeat_timeout,
            teardown_timeout=teardown_timeout,
            stop_signals=stop_signals,
            check=check,
            on_abort=on_abort,
            on_divergence=on_divergence,
            report_dir=report_dir,
            max_restarts=max_restarts,
            commit_every=commit_every,
            spares=spares,
        )
        self._begin(new_runtime(settings))

    def _begin(self, runtime: Runtime) -> None:
        check_versions()
        Operations.__init__(self)
        self._runtime, self._lease = runtime, runtime.lease()
        runtime.set_up_by(self.setup)
        accept_in_plugins()

    @property
    def groups(self) -> Registry:
        """The open groups by name, with ``create``, ``split``, ``adopt``, ``destroy`` and ``destroy_all``."""
        return Registry(self._runtime)

    def __getitem__(self, name: str) -> Group:
        """The group of this name. A declared one can be taken before launch."""
        return self.groups[name]

    def __contains__(self, name: object) -> bool:
        return name in self.groups

    @property
    def rank(self) -> int:
        """This rank in the world, or after `create_group` in that group, where a non-member has -1."""
        return dist.get_rank() if self._runtime.would_borrow else self._comm().members.index

    @property
    def world_size(self) -> int:
        """The number of ranks in the world, or after `create_group` in that group."""
        return dist.get_world_size() if self._runtime.would_borrow else self._comm().members.size

    @property
    def group(self) -> ProcessGroup:
        """The process group behind this collective's own operations."""
        if self._runtime.would_borrow:
            return dist.group.WORLD  # type: ignore[return-value]
        if self.rank < 0:
            return dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]
        return self._comm().expose_process_group()

    @property
    def transport(self) -> str:
        """What CPU tensors travel by, such as ``"tcp"``."""
        return self._comm().transport_name

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ``mesh`` as torch's `DeviceMesh`, on the same process groups. Local."""
        runtime = acting(self._runtime)
        if not runtime.groups.is_open:
            raise runtime.why_not_open()
        return runtime.current.device_mesh()

    def setup(
        self,
        main_address: str | None = None,
        main_port: int | str | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        backend: str | None = None,
        timeout: Duration | None = None,
        init_method: str | None = None,
        store: Store | None = None,
        **kwargs: Any,
    ) -> Self:
        """Open the groups without Fabric or Trainer. Every rank calls this; on an open collective it is a no-op.

        It joins torch's default group, or creates it from the arguments and torchrun's variables. Given a
        `store`, it leaves torch's process-wide tables alone, so that ranks can be threads. `kwargs` go to
        ``init_process_group``.
        """
        if unknown := [name for name in kwargs if name not in _INIT_ARGUMENTS]:
            raise TypeError(f"`setup()` has no argument `{unknown[0]}`.")
        if store is not None and not isinstance(store, Store):
            raise TypeError(f"`store` must be a `torch.distributed.Store`, not {store!r}.")
        runtime = self._runtime
        seconds = as_optional_seconds("timeout", timeout) or runtime.settings.timeout
        with runtime.opening_lock:
            if runtime.is_open:
                return self
            if runtime.sole_device is not None:
                runtime.open_on(runtime.sole_device, is_alone=True)
            elif store is None and dist.is_initialized():
                if dist.group.WORLD in ABORTED and runtime.failure is not None:
                    raise runtime.failure.error()
                runtime.require_no_spares()
                spec = on_default_group(self._choose_backend(backend), seconds)
                runtime.open(replace(spec, is_attached=runtime.is_attached))
            elif runtime.is_attached:
                raise RuntimeError("This collective is in `plugins`. Open it with `fabric.launch()` or a Trainer.")
            else:
                rank, size = find_rank(rank, world_size, init_method)
                chosen = self._choose_backend(backend) or ("nccl" if has_nccl() else "gloo")
                spec = on_store(store, rank, size, chosen, seconds or DEFAULT_TIMEOUT)
                arguments = {"backend": backend, **kwargs}
                open_standalone(runtime, spec, init_method, main_address, main_port, arguments)
        return self

    def create_group(
        self,
        ranks: Iterable[int] | Tensor | None = None,
        timeout: Duration | None = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Run this collective's own operations on these ranks from now on, as Lightning's class does.

        Every rank calls this. As in torch's ``new_group``, the ranks are sorted, and default to all.
        """
        for name, value in kwargs.items():
            if name not in ("group_desc", "use_local_synchronization", "device_id") and value is not None:
                raise TypeError(f"`create_group()` has no argument `{name}`. See `groups.adopt` for such a group.")
        members = None if ranks is None else sorted(as_ranks("ranks", ranks))
        if not self._runtime.is_open and dist.is_initialized():
            self.setup()
        if _CREATED in self.groups:
            raise RuntimeError(f"`{type(self).__name__}` already owns a group. Make more with `groups.create`.")
        self.groups.create(_CREATED, members or self[WORLD].ranks, backend=backend, timeout=timeout)
        self._runtime.use_group(_CREATED)
        self._plan_cache = None
        return self

    def teardown(self) -> Self:
        """Close all groups: in order, or by abort if the job has failed. Every rank calls this, in its own time.

        It may be called twice. On the rank that hosts the job's store, it waits for ranks that still need it.
        """
        self._runtime.close()
        return self

    def abort(self, reason: str = "") -> None:
        """Fail the job. Waiting and later calls raise `AbortedError` on every rank.

        Any thread on any one rank may call this. It returns once this rank's groups are aborted and its
        ``on_abort`` steps have run, or after ``teardown_timeout``.
        """
        acting(self._runtime).abort(str(reason))

    def recover(self, min_ranks: int = 1, timeout: Duration = 60) -> Recovery:
        """Continue after a failure, with the ranks that are left. Every survivor calls this, on its main thread.

        Spares take the numbers of lost ranks, the rest are renumbered in order, and all groups and torch's default
        group are rebuilt. A rank that is not there within `timeout` is lost. One that is left without a whole row of
        the mesh stands by in this call. If the job has not failed yet, the exception being handled fails it.

        Raises `PeerFailedError` if fewer than `min_ranks` or no majority are left, or if the others have continued
        without this rank, and `ValueError` if the ranks fill no row of the mesh.
        """
        limits = as_count("min_ranks", min_ranks, 1), as_seconds("timeout", timeout)
        acting(self._runtime)
        recovery = recover_and_restart(self._runtime, *limits)
        assert recovery is not None
        return recovery

    def commit(self, state: MutableMapping[str, Any]) -> None:
        """Keep a copy of `state` in memory that outlives any one rank, or any one host if there are several.

        Every rank of the world calls this, at the same step. `state` is a dict as for ``fabric.save``, and may hold
        loaders from ``setup_dataloaders``. Each rank's random generators are kept too. A fault during a commit leaves
        the last whole one. On a GPU it queues the copies, and returns.

        Raises `TypeError` on all ranks if some value cannot be copied, and `ValueError` if their keys differ.
        """
        commit_state(acting(self._runtime), state)

    def restore(self, state: MutableMapping[str, Any]) -> bool:
        """Fill `state` in place, as ``fabric.load`` does, from the newest commit that is whole and known to be right.

        Every rank of the world calls this. Shards are cut anew if the number of ranks has changed. Returns False on all
        ranks, and changes nothing, if there is no such commit. Raises `ValueError` on all if it does not fit `state`.
        """
        return restore_state(acting(self._runtime), state)

    def request_stop(self) -> None:
        """Ask all ranks to stop at their next `agree_to_stop`. Local, and safe in any thread or signal handler."""
        runtime = self._runtime if self._runtime.origin is None else acting(self._runtime)
        runtime.request_stop()

    @all_or_nothing(lambda collective: open_comm_of(Group(collective._runtime, WORLD)))
    def agree_to_stop(self, *, timeout: Duration | None = None) -> bool:
        """Whether any rank has called `request_stop` or got one of the ``stop_signals``.

        Every rank of the world calls this, and all get the same answer. It never touches the GPU.
        """
        runtime = acting(self._runtime)
        world = runtime.groups.get(WORLD)
        return world.exchange(lambda: in_place.vote(world, "agree_to_stop", runtime.is_stop_requested), timeout)

    def status(self) -> Status:
        """An immutable snapshot of this rank's groups and pending calls. Local, and any thread may call it."""
        return snapshot(acting(self._runtime))

    def report(self, *, timeout: Duration | None = None) -> Report:
        """Who has waited for whom, how long, and at which line. Every rank of the world calls this, and gets the same.

        It prints as a table. It never waits for the GPU, and so lacks the waits that are still queued there.
        """
        runtime = acting(self._runtime)
        world = Group(runtime, WORLD)
        is_first = world.rank == 0
        runtime.current.traffic.stream_timer.read()
        own = runtime.current.control.journal.timings()
        everyones = world.gather_object(own, [None] * world.world_size if is_first else None, timeout=timeout)
        report = build_report(dict(enumerate(everyones))) if is_first else None
        return cast(Report, world.broadcast_object_list([report], timeout=timeout)[0])

    def __enter__(self) -> Self:
        """Calls `setup`."""
        return self.setup()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Tell the peers of an exception at once. A collective that stands alone is also torn down."""
        self._runtime.report(error, close=not self._runtime.is_attached)

    def __repr__(self) -> str:
        settings = self._runtime.settings
        declared = (f"{name}={value}" for name in ("groups", "mesh") if (value := getattr(settings, name)))
        return f"{type(self).__name__}({', '.join(declared)})"

    def _comm(self) -> Communicator:
        return acting(self._runtime).groups.get(self._runtime.own_group)

    def _handle(self) -> Group:
        return Group(acting(self._runtime), self._runtime.own_group)

    def _find_group(self, group: Any) -> Operations | None:
        if isinstance(group, str):
            return self[group]
        return group if isinstance(group, Operations) else None

    def _choose_backend(self, asked: str | None) -> str | None:
        if isinstance(asked, str) and (":" in asked or asked.lower() in NCCL_NAMES):
            asked = "nccl" if "nccl" in asked.lower() else "gloo"
        own, backend = self._runtime.settings.backend, as_backend(asked)
        if own and backend and own != backend:
            raise ValueError(f"`backend` is {backend!r}, but this {type(self).__name__} is on {own!r}. Leave it out.")
        return own or backend

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint that holds the collective loads with ``weights_only=True``."""
        runtime = self._runtime
        state = {
            "version": FORMAT_VERSION,
            "collective": runtime.origin or runtime.uid,
            "settings": runtime.settings.plain(),
            "own_group": runtime.own_group,
            "attributes": {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES},
        }
        if multiprocessing.context.get_spawning_popen() is not None and runtime.origin is None:
            # On its way to a worker it is no copy but the collective itself, and takes its code along.
            state["worker"] = (runtime.settings.on_abort, runtime.is_attached)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        on_abort, is_attached = state.get("worker", (state.get("on_abort", ()), False))
        settings = Settings.parse(**state["settings"], on_abort=on_abort)
        self._begin(new_runtime(settings, state["collective"], None if "worker" in state else state["collective"]))
        self._runtime.use_group(state["own_group"])
        if is_attached:
            self._runtime.attach(sole_device=None)
        vars(self).update(state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo) | {"on_abort": self._runtime.settings.on_abort})
        return twin
