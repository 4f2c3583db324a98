"""From the states that a torchmetrics `Metric` has on each member to those that one process would have."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from fabric_pg._comm.atomicity import complete
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._ops.values.fusion import reduce_all
from fabric_pg._ops.values.operation import Operation
from fabric_pg._ops.values.sharing import collect_within

States = dict[str, Any]

# A sum of this many bytes is reduced. Gathering it would take that much memory for every member.
_LARGE = 1 << 16
_FOLDS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    dim_zero_sum: torch.add,
    dim_zero_max: torch.maximum,
    dim_zero_min: torch.minimum,
}


class _Large(NamedTuple):
    """Stands in for a state in the first exchange."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class _Holding(NamedTuple):
    """One member's states of one metric. A plain tuple on its way."""

    updates: int
    states: States


def merge(operation: Operation, by_name: Mapping[str, Metric], compute_groups: list[list[str]] | None) -> list[States]:
    """All in one call, unless some are large. `compute_groups` are those that this member's collection has formed."""
    metrics = list(by_name.values())
    operation.terms = tuple(_describe(name, metric) for name, metric in by_name.items())
    stand_ins: dict[int, _Large] = {}
    own = [holding and tuple(holding) for holding in (_holding_of(metric, stand_ins) for metric in metrics)]
    by_member, groupings = zip(*collect_within(operation, (own, compute_groups)), strict=True)
    _require_same_groups(operation, groupings)
    every_state = (state for holdings in by_member for holding in holdings if holding for state in holding[1].values())
    if not any(isinstance(state, _Large) for state in every_state):
        complete()
    merged, known = [], dict[tuple[Any, ...], Any]()
    for metric, holdings in zip(metrics, zip(*by_member, strict=True), strict=True):
        # An idle member's defaults would spoil a mean or a stack, and may lack the others' shape.
        busy = [_Holding(*holding) for holding in holdings if holding is not None]
        states = {}
        for name in metric._defaults if busy else ():
            values = [holding.states[name] for holding in busy]
            # The metrics of a compute group share their states.
            if (key := (metric._reductions[name], *map(id, values))) not in known:
                known[key] = _merge_state(operation, metric, name, values, [holding.updates for holding in busy])
            states[name] = known[key]
        merged.append(states)
    return merged


def _describe(name: str, metric: Metric) -> str:
    kind = type(metric).__name__
    text = f"{kind}({', '.join(metric._defaults)})"
    return text if name in ("", kind) else f"{name}: {text}"


def _require_same_groups(operation: Operation, groupings: Sequence[list[list[str]] | None]) -> None:
    values = {member: f"compute groups {groups}" for member, groups in enumerate(groupings) if groups}
    if len(set(values.values())) > 1:
        operation.disagree(Reason.COMPUTE_GROUPS_DIFFER, values, {})


def _holding_of(metric: Metric, stand_ins: dict[int, _Large]) -> _Holding | None:
    """None on a member that has seen no data. A state from a checkpoint counts as data."""
    states = {name: getattr(metric, name) for name in metric._defaults}
    if not metric._update_count and all(
        _is_default(states[name], default) for name, default in metric._defaults.items()
    ):
        return None
    for name, state in states.items():
        if isinstance(state, Tensor) and state.nbytes > _LARGE and metric._reductions[name] is dim_zero_sum:
            states[name] = stand_ins.setdefault(id(state), _Large(state.dtype, tuple(state.shape)))
    return _Holding(metric._update_count, states)


def _is_default(state: Any, default: Any) -> bool:
    if isinstance(state, Tensor) and isinstance(default, Tensor):
        own = state.to(default.device)
        return own.shape == default.shape and bool(((own == default) | (own.isnan() & default.isnan())).all())
    return isinstance(state, list) and not state


def _merge_state(operation: Operation, metric: Metric, name: str, values: list[Any], updates: list[int]) -> Any:
    reduction, default = metric._reductions[name], metric._defaults[name]
    if any(isinstance(value, _Large) for value in values):
        total = _add_large(operation, getattr(metric, name), values, is_busy=_holding_of(metric, {}) is not None)
        return _without_extra_defaults(total, default, len(values))
    if isinstance(default, list):
        entries = list(itertools.chain.from_iterable(value if isinstance(value, list) else [value] for value in values))
        # `compute` must take a list in any case, because it gets one in one process.
        return (
            reduction(entries)
            if callable(reduction) and reduction not in (dim_zero_cat, *_FOLDS, dim_zero_mean)
            else entries
        )
    if len(values) == 1:
        return values[0]
    device = getattr(metric, name).device if isinstance(getattr(metric, name), Tensor) else metric.device
    values = [torch.as_tensor(value, device=device) for value in values]
    if reduction in _FOLDS:
        folded = functools.reduce(_FOLDS[reduction], values)
        return _without_extra_defaults(folded, default, len(values)) if reduction is dim_zero_sum else folded
    if reduction is dim_zero_cat:
        return dim_zero_cat(values)
    if reduction is dim_zero_mean:
        return _mean(values, updates)
    return reduction(torch.stack(values)) if callable(reduction) else torch.stack(values)


def _add_large(operation: Operation, own: Tensor, values: list[Any], is_busy: bool) -> Tensor:
    if all(isinstance(value, _Large) and value == values[0] for value in values):
        share = own if is_busy else torch.zeros(values[0].shape, dtype=values[0].dtype, device=own.device)
        with torch.no_grad():
            return reduce_all(operation, "sum", [share]).tensors[0]
    shares: list[Tensor | None] = collect_within(operation, own if is_busy else None)
    return functools.reduce(_FOLDS[dim_zero_sum], (share.to(own.device) for share in shares if share is not None))


def _without_extra_defaults(total: Tensor, default: Any, members: int) -> Tensor:
    """Each member has started from the default, and one process would have done so once."""
    has_offset = isinstance(default, Tensor) and bool(default.count_nonzero()) and bool(default.isfinite().all())
    return total - (members - 1) * default.to(total) if has_offset else total


def _mean(values: list[Tensor], updates: list[int]) -> Tensor:
    """By the number of updates, as in the metric's own `forward`. Most such states are constants."""
    if all(torch.equal(value, values[0]) for value in values):
        return values[0]
    weights = [max(count, 1) for count in updates]
    return functools.reduce(_FOLDS[dim_zero_sum], map(torch.mul, values, weights)) / sum(weights)
