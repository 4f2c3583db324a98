"""What a collective was constructed with, checked."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast, get_args

from fabric_pg._arguments import (
    as_backend,
    as_count,
    as_name,
    as_optional_seconds,
    as_ranks,
    as_seconds,
    require_in_world,
)
from fabric_pg._c10d.backends import require_backend
from fabric_pg._comm.cuda import CheckMode
from fabric_pg._control.tracker import WORLD
from fabric_pg._insight.insight import OnDivergence
from fabric_pg._network.options import NetworkOptions
from fabric_pg._runtime.abort_steps import Step
from fabric_pg._runtime.mesh import as_mesh, groups_of, solve
from fabric_pg._text import fingerprint

NODE = "node"
BUILT_IN = (WORLD, NODE)
# Every rank reads that of every other.
_LONGEST_SHARED_PART = 1000


@dataclass(frozen=True)
class Settings:
    """The constructor's arguments, each in its one inner form."""

    groups: dict[str, tuple[int, ...]]
    mesh: dict[str, int]
    data_parallel: str | None
    backend: str | None
    timeout: float | None
    warn_after: float | None
    heartbeat_timeout: float | None
    teardown_timeout: float
    stop_signals: tuple[int, ...]
    check: CheckMode
    on_abort: tuple[Step, ...]
    on_divergence: OnDivergence
    report_dir: str | None
    max_restarts: int
    commit_every: int | Literal["auto"]
    spares: int
    network: NetworkOptions

    @classmethod
    def parse(
        cls,
        *,
        groups: Any = None,
        mesh: Any = None,
        backend: Any = None,
        timeout: Any = None,
        heartbeat_timeout: Any = 60,
        teardown_timeout: Any = 10,
        check: Any = "auto",
        data_parallel: Any = None,
        warn_after: Any = 60,
        stop_signals: Any = (),
        on_abort: Any = (),
        on_divergence: Any = "warn",
        report_dir: Any = None,
        max_restarts: Any = 0,
        commit_every: Any = "auto",
        spares: Any = 0,
        **network: Any,
    ) -> "Settings":
        if not isinstance(check, bool) and check != "auto":
            raise ValueError(f"`check` must be 'auto', True or False, not {check!r}.")
        if not isinstance(on_divergence, str) or on_divergence not in get_args(OnDivergence):
            raise ValueError(f"`on_divergence` must be 'warn', 'raise' or 'ignore', not {on_divergence!r:.200}.")
        settings = cls(
            groups={} if groups is None else _as_groups(groups),
            mesh={} if mesh is None else as_mesh(mesh),
            data_parallel=None if data_parallel is None else as_name("data_parallel", data_parallel),
            backend=as_backend(backend),
            timeout=as_optional_seconds("timeout", timeout),
            heartbeat_timeout=as_optional_seconds("heartbeat_timeout", heartbeat_timeout),
            teardown_timeout=as_seconds("teardown_timeout", teardown_timeout),
            warn_after=as_optional_seconds("warn_after", warn_after),
            stop_signals=_as_signals(stop_signals),
            check=check,
            on_abort=_as_steps(on_abort),
            on_divergence=cast(OnDivergence, on_divergence),
            report_dir=None if report_dir is None else _as_folder(report_dir),
            max_restarts=as_count("max_restarts", max_restarts, 0),
            commit_every=_as_interval(commit_every),
            spares=as_count("spares", spares, 0),
            network=NetworkOptions.parse(**network),
        )
        for name in (*settings.mesh, *settings.groups):
            if name in BUILT_IN:
                raise ValueError(f"{name!r} is a built-in group. Choose another name in `groups` or `mesh`.")
            if name in settings.mesh and name in settings.groups:
                raise ValueError(f"{name!r} is in both `groups` and `mesh`. Rename one of them.")
        if data_parallel not in (None, *settings.mesh):
            raise ValueError(
                f"`data_parallel` is {data_parallel!r}, which is no axis of `mesh` ({settings.mesh}). "
                f"Declare it, as in `mesh={{{data_parallel!r}: -1, 'tp': 2}}`."
            )
        return settings

    @property
    def declared_names(self) -> tuple[str, ...]:
        return (*BUILT_IN, *self.mesh, *self.groups)

    def declared_groups(self, rank: int, world_size: int) -> dict[str, tuple[int, ...]]:
        """The groups of `mesh` and `groups` as `rank` sees them. Raises if they do not fit the world."""
        for name, ranks in self.groups.items():
            require_in_world(f"groups[{name!r}]", ranks, world_size)
        # All ranks must open them in one order, whatever the order of their dicts.
        return groups_of(rank, solve(self.mesh, world_size)) | dict(sorted(self.groups.items()))

    def require_fit(self, rank: int, world_size: int, backend: str) -> None:
        """Raise what can be known to be wrong without asking another rank."""
        self.declared_groups(rank, world_size)
        require_backend(backend)

    def working_size(self, launched: int) -> int:
        """The world's size. Raises if `spares` leaves too few ranks."""
        size = launched - self.spares
        if size < 2:
            raise ValueError(
                f"`spares` is {self.spares}, which leaves {max(size, 0)} of the {launched} launched processes to work. "
                f"A spare takes its state from another rank, so launch {self.spares + 2} or more, or have fewer."
            )
        try:
            self.declared_groups(0, size)
        except ValueError as misfit:
            raise ValueError(f"{misfit} Of the {launched} launched processes, `spares` takes {self.spares}.") from None
        return size

    def elastic_mesh(self, full_size: int) -> dict[str, int]:
        """`mesh` with -1 for the axis that shrinks in a recovery, which is `data_parallel` if that is given."""
        return self.mesh if self.data_parallel is None else solve(self.mesh, full_size) | {self.data_parallel: -1}

    def renumbered(self, ranks_in: Callable[[Iterable[int]], tuple[int, ...]], full_size: int) -> "Settings":
        """For a generation after the first."""
        groups = {name: ranks_in(seats) for name, seats in self.groups.items()}
        return replace(self, groups=groups, mesh=self.elastic_mesh(full_size))

    def plain(self) -> dict[str, Any]:
        """The arguments of `parse`, without the steps, which are code."""
        own = {name: value for name, value in vars(self).items() if name not in ("on_abort", "network")}
        return own | vars(self.network)

    def shared_part(self) -> str:
        """The settings on which all ranks must agree, as text."""
        groups = {name: list(ranks) for name, ranks in sorted(self.groups.items())}
        axis = "" if self.data_parallel is None else f", data_parallel={self.data_parallel!r}"
        text = f"groups={groups}, mesh={self.mesh}{axis}, check={self.check!r}"
        if self.max_restarts or self.spares:
            text += f", max_restarts={self.max_restarts}, commit_every={self.commit_every!r}, spares={self.spares}"
        return fingerprint(text, _LONGEST_SHARED_PART)


def _as_groups(value: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(value, Mapping):
        raise TypeError(f"`groups` must map names to ranks, such as {{'eval': [0, 1]}}, not {value!r:.200}.")
    return {as_name("groups key", name): as_ranks(f"groups[{name!r}]", value[name]) for name in value}


def _as_interval(value: Any) -> int | Literal["auto"]:
    if not isinstance(value, str):
        return as_count("commit_every", value, 1)
    if value != "auto":
        raise ValueError(f"`commit_every` must be 'auto' or a number of optimizer steps, not {value!r:.200}.")
    return "auto"


def _as_folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`report_dir` must be the path of a folder, or None, not {value!r:.200}.")
    if not (path := os.fsdecode(value)).strip() or "\0" in path or "://" in path:
        raise ValueError(f"`report_dir` must be the path of a local folder, or None, not {value!r:.200}.")
    return path


def _as_signals(value: Any) -> tuple[int, ...]:
    """Plain numbers, which a checkpoint can hold."""
    if value is None:
        return ()
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    return tuple(dict.fromkeys(map(_as_signal, given)))


def _as_signal(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError(f"`stop_signals` takes signals, such as `signal.SIGTERM` or 'SIGTERM', not {value!r:.200}.")
    number = value
    if isinstance(value, str):
        number = signal.Signals.__members__.get("SIG" + value.upper().removeprefix("SIG"), 0)
    if number not in signal.valid_signals():
        raise ValueError(
            f"`stop_signals` has {value!r:.200}, which is no signal on this system. Use one such as 'SIGTERM'."
        )
    if number in (getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")):
        raise ValueError(f"`stop_signals` has {value!r:.200}, which no process can catch. Use one such as 'SIGTERM'.")
    return int(number)


def _as_steps(value: Any) -> tuple[Step, ...]:
    if value is None:
        return ()
    steps = tuple(value) if isinstance(value, Iterable) else (value,)
    for step in steps:
        if isinstance(step, type):
            raise TypeError(f"`on_abort` takes instances, not classes. Write {step.__name__}().")
        if not callable(step):
            raise TypeError(f"`on_abort` takes `Abort` steps or functions of the state, not {step!r}.")
    return steps
