"""The plugin: its arguments, its methods and its pickle."""

import copy
import multiprocessing.context
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import Self

from fabric_pg import _lightning, _site
from fabric_pg._arguments import Duration, as_backend, as_count, as_optional_seconds, as_ranks, as_seconds
from fabric_pg._by_value import open_channel_of
from fabric_pg._control.abort import Step
from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._group import Group
from fabric_pg._lifetime import Lifetime
from fabric_pg._operations import Operations
from fabric_pg._ops import in_place
from fabric_pg._ops.atomicity import all_or_nothing
from fabric_pg._ops.channel import Channel
from fabric_pg._recovery.succession import Recovery
from fabric_pg._registry import Registry
from fabric_pg._scope import Scope
from fabric_pg._session import require_fit
from fabric_pg._settings import WORLD, Settings
from fabric_pg._status import Status, snapshot
from fabric_pg._threads import Deadline
from fabric_pg._transports.process_groups import ABORTED

_CREATED = "create_group"
_INIT_ARGUMENTS = ("device_id", "group_name", "pg_options")


class TorchCollective(Operations, Lifetime):
    """Named process groups for Fabric and Trainer, on the job's own backend.

    Pass it in ``plugins=[...]`` and use it as ``fabric.collective`` or ``trainer.collective``, or use it alone
    through `setup` and `teardown`. Its own operations run on all ranks, and ``collective[name]`` offers the same
    on a named group. Durations are seconds or a ``timedelta``.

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
        )
        self._begin(settings, Scope(settings.declared_names))

    def _begin(self, settings: Settings, scope: Scope) -> None:
        Operations.__init__(self)
        super()._begin(settings, scope)
        scope.open_on_demand = self._open_on_demand
        _lightning.install()

    @property
    def groups(self) -> Registry:
        """The open groups by name, with ``create``, ``split``, ``adopt``, ``destroy`` and ``destroy_all``."""
        return Registry(self._scope)

    def __getitem__(self, name: str) -> Group:
        return self.groups[name]

    def __contains__(self, name: object) -> bool:
        return name in self.groups

    @property
    def rank(self) -> int:
        """This rank in the world, or after `create_group` in that group, where a non-member has -1."""
        return dist.get_rank() if self._would_borrow() else self._channel().members.index

    @property
    def world_size(self) -> int:
        """The number of ranks in the world, or after `create_group` in that group."""
        return dist.get_world_size() if self._would_borrow() else self._channel().members.size

    @property
    def group(self) -> ProcessGroup:
        """The process group behind this collective's own operations."""
        if self._would_borrow():
            return dist.group.WORLD  # type: ignore[return-value]
        if self.rank < 0:
            return dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]
        return self._channel().hand_out_process_group()

    @property
    def transport(self) -> str:
        """What CPU tensors travel by, such as ``"tcp"``."""
        return self._channel().transport_name

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ``mesh`` as torch's `DeviceMesh`, on the same process groups. Local."""
        return self._scope.acting().device_mesh()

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
        seconds = as_optional_seconds("timeout", timeout) or self._settings.timeout
        with self._opening:
            if self._is_open():
                return self
            if self._sole_device is not None:
                self._open_attached(self._sole_device, alone=True)
            elif store is None and dist.is_initialized():
                if dist.group.WORLD in ABORTED and (job := self._job()) is not None:
                    job.raise_if_failed()
                site = _site.on_default_group(self._choose_backend(backend), seconds)
                self._open(replace(site, is_attached=self._is_attached))
            elif self._is_attached:
                raise RuntimeError("This collective is in `plugins`. Open it with `fabric.launch()` or a Trainer.")
            else:
                rank, size = _site.find_rank(rank, world_size, init_method)
                chosen = self._choose_backend(backend) or ("nccl" if _site.has_nccl() else "gloo")
                require_fit(self._settings, rank, size, chosen)
                seconds = seconds or _site.DEFAULT_TIMEOUT
                site = _site.on_store(store, rank, size, chosen, seconds)
                if store is None:
                    store = _site.connect(init_method, main_address, main_port, rank, size, seconds)
                    site = site.owning_default_group(store, backend, **kwargs)
                self._open(site)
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
        if not self._is_open() and dist.is_initialized():
            self.setup()
        if _CREATED in self.groups:
            raise RuntimeError(f"`{type(self).__name__}` already owns a group. Make more with `groups.create`.")
        self.groups.create(_CREATED, members or self[WORLD].ranks, backend=backend, timeout=timeout)
        self._use_group(_CREATED)
        return self

    def teardown(self) -> Self:
        """Close all groups: in order, or by abort if the job has failed. Every rank calls this, in its own time.

        It may be called twice. On the rank that hosts the job's store, it waits for ranks that still need it.
        """
        if self._session is not None:
            self._session.close()
        return self

    def abort(self, reason: str = "") -> None:
        """Fail the job. Waiting and later calls raise `AbortedError` on every rank.

        Any thread on any one rank may call this. It returns once this rank's groups are aborted and its
        ``on_abort`` steps have run, or after ``teardown_timeout``.
        """
        scope = self._scope.acting()
        if (job := self._job() or scope.job) is None:
            raise scope.not_open()
        job.abort(str(reason))
        job.is_reported = True
        job.await_abort(Deadline(self._settings.teardown_timeout))

    def recover(self, min_ranks: int = 1, timeout: Duration = 60) -> Recovery:
        """Go on after a failure, with the ranks that are left. Every survivor calls this, on its main thread.

        The survivors are renumbered in order, and all groups and torch's default group are rebuilt. A rank that is not
        there within `timeout` is lost. If the job has not failed yet, the exception being handled fails it.

        Raises `PeerFailedError` if fewer than `min_ranks` or no majority are left, or if the others have gone on
        without this rank, and `ValueError` if the mesh no longer fits.
        """
        recovery = self._recover(as_count("min_ranks", min_ranks, 1), as_seconds("timeout", timeout))
        assert recovery is not None
        self._has_unwound = False
        return recovery

    def request_stop(self) -> None:
        """Ask all ranks to stop at their next `agree_to_stop`. Local, and safe in any thread or signal handler."""
        scope = self._scope if self._scope.origin is None else self._scope.acting()
        scope.request_stop()

    @all_or_nothing(lambda collective: open_channel_of(Group(collective._scope, WORLD)))
    def agree_to_stop(self, *, timeout: Duration | None = None) -> bool:
        """Whether any rank has called `request_stop` or got one of the ``stop_signals``.

        Every rank of the world calls this, and all get the same answer. It never touches the GPU.
        """
        scope = self._scope.acting()
        world = scope.channel(WORLD)
        return world.exchange(lambda: in_place.vote(world, "agree_to_stop", scope.is_stop_requested), timeout)

    def status(self) -> Status:
        """An immutable snapshot of this rank's groups and pending calls. Local, and any thread may call it."""
        return snapshot(self._scope.acting())

    def __enter__(self) -> Self:
        return self.setup()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Tell the peers of an exception at once. A collective that stands alone is also torn down."""
        _lightning.report(self, error, close=not self._is_attached)

    def __repr__(self) -> str:
        declared = (f"{name}={value}" for name in ("groups", "mesh") if (value := getattr(self._settings, name)))
        return f"{type(self).__name__}({', '.join(declared)})"

    def _channel(self) -> Channel:
        return self._scope.acting().channel(self._own_group)

    def _handle(self) -> Group:
        return Group(self._scope.acting(), self._own_group)

    def _use_group(self, name: str) -> None:
        self._own_group, self._repeats = name, None

    def _choose_backend(self, asked: str | None) -> str | None:
        if isinstance(asked, str) and ":" in asked:
            asked = "nccl" if "nccl" in asked.lower() else "gloo"
        own, backend = self._settings.backend, as_backend(asked)
        if own and backend and own != backend:
            raise ValueError(f"`backend` is {backend!r}, but this {type(self).__name__} is on {own!r}. Leave it out.")
        return own or backend

    def _would_borrow(self) -> bool:
        """Like Lightning's class, a collective that was never set up works on an existing default group."""
        is_new = self._session is None and self._scope.origin is None
        return is_new and not self._is_attached and dist.is_initialized()

    def _open_on_demand(self) -> None:
        if self._session is None and (self._sole_device is not None or self._would_borrow()):
            self.setup()

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint that holds the collective loads with ``weights_only=True``."""
        state = {
            "version": FORMAT_VERSION,
            "collective": self._scope.origin or self._scope.uid,
            "settings": self._settings.plain(),
            "own_group": self._own_group,
            "attributes": {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES},
        }
        if multiprocessing.context.get_spawning_popen() is not None and self._scope.origin is None:
            # On its way to a worker it is no copy but the collective itself, and takes its code along.
            state["worker"] = (self._settings.on_abort, self._is_attached)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        on_abort, is_attached = state.get("worker", ((), False))
        settings = Settings.parse(**state["settings"], on_abort=on_abort)
        origin = None if "worker" in state else state["collective"]
        self._begin(settings, Scope(settings.declared_names, state["collective"], origin))
        self._own_group, self._is_attached = state["own_group"], is_attached
        vars(self).update(state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._settings = self._settings
        return twin


_OWN_ATTRIBUTES = (
    "_group", "_settings", "_scope", "_session", "_own_group", "_is_attached", "_sole_device", "_opening", "_repeats",
    "_lineage", "_recovery_timeouts", "_is_terminating", "_strategies", "_has_unwound", "_seen_error",
    "_lease",
)  # fmt: skip
