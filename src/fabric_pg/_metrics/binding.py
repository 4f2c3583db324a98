"""Binds torchmetrics' metrics to a group, over which they then sync."""

import copy
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

from torch.nn import Module
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import jit_distributed_available

from fabric_pg._comm.atomicity import all_or_nothing
from fabric_pg._comm.communicator import Communicator
from fabric_pg._compat import not_compiled, skip_frame
from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._metrics.states import States, merge
from fabric_pg._ops.values.operation import Operation
from fabric_pg._patches.table import Patch
from fabric_pg._runtime.runtime import Runtime


class GroupHandle(Protocol):
    """A `Group`, as far as this layer knows it."""

    @property
    def name(self) -> str: ...

    def _comm(self) -> Communicator: ...

    def _bound_runtime(self) -> Runtime: ...


def bind(group: GroupHandle, module: Module) -> None:
    parts = list(module.modules()) if isinstance(module, Module) else []
    if not any(isinstance(part, Metric | MetricCollection) for part in parts):
        raise TypeError(
            f"`metric` must be a torchmetrics `Metric`, `MetricCollection` or wrapper, not {module!r:.200}."
        )
    for part in parts:
        patches = [Patch.COLLECTION_COMPUTE] if isinstance(part, MetricCollection) else []
        if isinstance(part, Metric):
            # A wrapper's `forward` gets the value of one batch through its children's `compute`.
            patches = [Patch.METRIC_SYNC, Patch.METRIC_FORWARD] if len(_metrics_in(part)) > 1 else [Patch.METRIC_SYNC]
            Patch.METRIC_CACHE.install(part, False)
            part._computed = None
        for patch in patches:
            patch.install(part, MetricBinding(group, part, patch.attribute))


def _metrics_in(module: Module) -> list[Metric]:
    return [part for part in module.modules() if isinstance(part, Metric)]


def _binding_of(metric: Module) -> "MetricBinding | None":
    binding = vars(metric).get("sync")
    return binding if isinstance(binding, MetricBinding) else None


def _is_kept_local(metric: Metric, is_distributed: Callable[[], bool] | None = None) -> bool:
    """By the user's own function. The default one asks for torch's default group, which we can do without."""
    is_distributed = is_distributed or metric.distributed_available_fn
    return is_distributed is not jit_distributed_available and not (is_distributed and is_distributed())


def _self_of(frame: types.FrameType) -> Any:
    """Before Python 3.13, reading `f_locals` keeps all of a frame's variables alive, so only a method's are read."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


@all_or_nothing(lambda comm: comm)
def _merge(comm: Communicator, metrics: dict[str, Metric], compute_groups: list[list[str]] | None) -> list[States]:
    return merge(Operation(comm, None, "compute"), metrics, compute_groups)


class MetricBinding:
    """What ``bind_metric`` puts in place of a metric's method. The name is public for the sake of pickles alone.

    torchmetrics' own ``dist_sync_fn`` comes too late: it is called for each tensor, and a member with fewer hangs.
    """

    def __init__(self, group: GroupHandle, metric: Any, method: str, was_loaded: bool = False) -> None:
        self._group = group
        self._metric = metric
        self._method = method
        self._was_loaded = was_loaded
        # Set by a collection that has fetched them with those of its other metrics.
        self._fetched: States | None = None
        self._is_paused = False

    @skip_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `copy.copy` of a metric shares this object, which would sync the original and leave the copy's value local.
        caller = _self_of(sys._getframe(1)) if isinstance(self._metric, Metric) else None
        if caller is not self._metric and isinstance(caller, Metric) and vars(caller).get(self._method) is self:
            vars(caller)[self._method] = MetricBinding(self._group, caller, self._method, self._was_loaded)
            return getattr(caller, self._method)(*args, **kwargs)
        run = self._sync if self._method == "sync" else self._compute if self._method == "compute" else self._on_batch
        return run(*args, **kwargs)

    @not_compiled
    def _sync(
        self,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        metric = self._metric
        if metric._is_synced and should_sync:
            # torchmetrics has an error for this.
            self._original()
        if not should_sync or self._is_paused or _is_kept_local(metric, distributed_available):
            return
        if self._group._bound_runtime().groups.is_new:
            # Under stock DDP, a local value would pass for that of all ranks.
            self._original(dist_sync_fn, process_group, should_sync, distributed_available)
            return
        states, self._fetched = self._fetched, None
        if states is None:
            (states,) = self._fetch({"": metric})
        metric._cache, metric._is_synced = {name: getattr(metric, name) for name in metric._defaults}, True
        for name, state in states.items():
            setattr(metric, name, state)

    @not_compiled
    def _compute(self) -> Any:
        bindings = {}
        # By name, since the members may have added their metrics in different orders.
        for name, metric in sorted(self._metric.items(keep_base=True, copy_state=False), key=operator.itemgetter(0)):
            if _binding_of(metric) is None:
                bind(self._group, metric)
            binding = _binding_of(metric)
            # A wrapper may change its children's states before it has them computed.
            is_plain = type(metric)._wrap_compute is Metric._wrap_compute and metric._to_sync and not metric._is_synced
            is_ours = binding is not None and not binding._is_paused and binding._is_for(self._group)
            if binding is not None and is_plain and is_ours and not _is_kept_local(metric):
                bindings[name] = binding
        has_groups = getattr(self._metric, "_groups_checked", False)
        groups = sorted(map(sorted, self._metric.compute_groups.values())) if has_groups else None
        try:
            fetched = self._fetch({name: binding._metric for name, binding in bindings.items()}, groups)
            for binding, states in zip(bindings.values(), fetched, strict=True):
                binding._fetched = states
            return self._original()
        finally:
            for binding in bindings.values():
                binding._fetched = None

    def _on_batch(self, *args: Any, **kwargs: Any) -> Any:
        bindings = [
            binding for binding in map(_binding_of, _metrics_in(self._metric)) if binding and not binding._is_paused
        ]
        try:
            for binding in bindings:
                binding._is_paused = not (self._metric.dist_sync_on_step or binding._metric.dist_sync_on_step)
            return self._original(*args, **kwargs)
        finally:
            for binding in bindings:
                binding._is_paused = False

    def _original(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._metric), self._method)(self._metric, *args, **kwargs)

    def _is_for(self, group: GroupHandle) -> bool:
        return self._group is group or self._group.name == group.name

    def _fetch(self, metrics: dict[str, Metric], compute_groups: list[list[str]] | None = None) -> list[States]:
        comm = self._comm() if any(metric._defaults for metric in metrics.values()) else None
        if comm is None or comm.members.ranks == (comm.control.rank,):
            return [{} for _ in metrics]
        return _merge(comm, metrics, compute_groups)

    def _comm(self) -> Communicator | None:
        """None where no job runs. After its own job, though, a metric holds only a part of the data, and raises."""
        runtime = self._group._bound_runtime()
        has_ended_well = not runtime.groups.is_open and runtime.failure is None
        return None if runtime.groups.is_new or (self._was_loaded and has_ended_well) else self._group._comm()

    def __getattr__(self, name: str) -> Any:
        """TorchScript looks at `forward`, and must find the metric's own."""
        if name not in ("__name__", "__func__", "__globals__", "_torchscript_modifier"):
            raise AttributeError(name)
        return getattr(types.MethodType(getattr(type(self._metric), self._method), self._metric), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MetricBinding":
        return MetricBinding(self._group, copy.deepcopy(self._metric, memo), self._method, self._was_loaded)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "group": self._group, "metric": self._metric, "method": self._method}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        MetricBinding.__init__(self, state["group"], state["metric"], state["method"], was_loaded=True)
