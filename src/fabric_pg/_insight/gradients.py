"""Finds the rank whose gradient is the first to have a NaN or an infinity, before the reduction gives it to all."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._c10d import ddp
from fabric_pg._c10d.cuda import is_capturing
from fabric_pg._compat import backward_pass_id, largest_magnitudes, run_after_backward, storage_id, version_of
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._insight.host_copy import HostCopy
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import logging_errors
from fabric_pg._text import name_some, plural

# A rank whose GPU had it earlier may see it later. Its claim gets so many ticks to arrive.
_TICKS_FOR_CLAIMS = 4
_MOST_UNREAD = 4096
_MOST_LOSSES = 64
# The steps of other optimizers may come between the scaling of a loss and its backward pass.
_MOST_OPTIMIZERS = 8

Named = list[tuple[str, Tensor]]


class _When(NamedTuple):
    """A backward pass. It is the same on all ranks, and sorts by time."""

    step: int
    passes_in_step: int


class _Finding(NamedTuple):
    """The parameters whose gradient was not finite on this rank, in the order of the backward pass."""

    when: _When
    names: list[str]


class GradientWatch:
    """For one run. It checks a gradient at the last moment at which that is this rank's alone."""

    def __init__(self, control: ControlPlane, run: int, step: Callable[[], int], warn: Callable[[str], None]) -> None:
        self._control = control
        self._run = run
        self._step = step
        self._warn = warn
        self._models: weakref.WeakKeyDictionary[DistributedDataParallel, _Model] = weakref.WeakKeyDictionary()
        self._pass, self._passes_in_step, self._queued_pass = -1, 0, -1
        # Of the present reduction: the addresses of its buckets, and the addresses and versions of checked gradients.
        self._buckets: set[int] = set()
        self._checked: set[tuple[int, int]] = set()
        # The latest losses that a gradient scaler has scaled with no step between them, and the scale.
        self._scaled: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MOST_LOSSES)
        self._steps_since_scaled = 0
        self._unread: deque[tuple[_When, list[str], HostCopy]] = deque(maxlen=_MOST_UNREAD)
        self._finding: _Finding | None = None
        self._claims_end: Deadline | None = None
        self._is_done = False

    @property
    def is_undecided(self) -> bool:
        """Whether this rank has found one, and does not yet know whether it was the first."""
        return self._finding is not None and not self._is_done

    def watch(self, model: DistributedDataParallel) -> None:
        self._models[model] = _Model(model)

    def note_scaled(self, loss: Tensor, scale: Tensor) -> None:
        if self._steps_since_scaled:
            self._scaled.clear()
        self._scaled.append((loss.detach(), scale))
        self._steps_since_scaled = 0

    def end_step(self) -> None:
        self._passes_in_step = 0
        self._steps_since_scaled += 1
        if self._steps_since_scaled == _MOST_OPTIMIZERS:
            self._scaled.clear()
        self._begin_reduction()
        self.read(Deadline(0))

    def before_reduction(self, bucket: Tensor) -> None:
        """Unless the gradients are views of it, DDP overwrites them only in its final callback, which follows ours."""
        if self._finding is not None or not self._models:
            return
        self._count_pass()
        if bucket.is_cpu and _is_finite(bucket):
            return
        if (address := _values_of(bucket).data_ptr()) in self._buckets:
            self._begin_reduction()
        self._buckets.add(address)
        if views := [pair for model in self._models.values() for pair in model.gradients_in(bucket)]:
            self.check(views)
        elif self._queued_pass != self._pass:
            self._queued_pass = self._pass
            run_after_backward(self._check_models)

    def check(self, gradients: Named) -> None:
        """In the order of the model."""
        gradients = [(name, values) for name, gradient in gradients if (values := _values_of(gradient)).numel()][::-1]
        if self._finding is not None or not gradients or is_capturing():
            return
        self._count_pass()
        when, names = _When(self._step(), self._passes_in_step), [name for name, _ in gradients]
        with torch.no_grad():
            if gradients[0][1].is_cpu:
                peaks = [0.0 if _is_finite(values) else math.nan for _, values in gradients]
                self._judge(when, names, [*map(float, self._alibis()), *peaks])
                return
            copy = HostCopy([*self._alibis(), *largest_magnitudes([values for _, values in gradients])])
        self._unread.append((when, names, copy))
        self.read(Deadline(0))

    def read(self, deadline: Deadline) -> None:
        """What the GPU has finished."""
        while self._unread and not is_capturing() and self._unread[0][2].poll(deadline.remaining):
            when, names, copy = self._unread.popleft()
            # An aborted call leaves any values behind.
            if not self._control.has_failed:
                self._judge(when, names, copy.values())

    def tick(self, store: ControlStore) -> None:
        """Runs on the store worker. The rank with the earliest claim is the one that warns."""
        if (finding := self._finding) is None or self._is_done:
            return
        control, count_key = self._control, f"non-finite/{self._run}/{list(finding.when)}"
        claim = [-self._run, *finding.when, control.rank]
        if self._claims_end is None:
            store.count(count_key, add=1)
            self._claims_end = Deadline(_TICKS_FOR_CLAIMS * control.tick)
        if store.lower("non-finite", claim) != claim:
            self._is_done = True
        elif not self._claims_end.remaining:
            # No claim that comes after all can undercut this.
            store.lower("non-finite", [-self._run])
            self._report(finding, others=store.count(count_key) - 1)

    def decide_now(self, store: ControlStore) -> None:
        """For a job that has failed, perhaps of this very NaN."""
        self.tick(store)
        self._claims_end = Deadline(0)
        self.tick(store)

    def _report(self, finding: _Finding, others: int) -> None:
        control, self._is_done = self._control, True
        text = (
            f"The first NaN or infinity is in step {finding.when.step} on "
            f"{describe_ranks([control.rank], control.processes)}, in the gradient of {name_some(finding.names)}."
        )
        if others == control.size - 1:
            self._warn(f"{text} All ranks had one in that step, so suspect the weights or the learning rate.")
        elif others:
            self._warn(f"{text} So had {others} other {plural('rank', others)}. The reduction spreads it to the rest.")
        else:
            self._warn(f"{text} The reduction spreads it to the other ranks. Look at this rank's batch.")

    def _begin_reduction(self) -> None:
        self._buckets.clear()
        self._checked.clear()

    def _count_pass(self) -> None:
        if (current := backward_pass_id()) != self._pass:
            self._pass, self._passes_in_step = current, self._passes_in_step + 1

    def _check_models(self) -> None:
        with logging_errors("look for a NaN in the gradients"):
            gradients = [pair for model in self._models.values() for pair in model.gradients()]
            # With reentrant checkpointing each segment has a backward pass of its own, and so comes here.
            states = [(_values_of(gradient).data_ptr(), version_of(gradient)) for _, gradient in gradients]
            self.check([pair for pair, state in zip(gradients, states, strict=True) if state not in self._checked])
            self._checked.update(states)

    def _alibis(self) -> list[Tensor]:
        """If there are any and all are finite, a gradient that is not is the overflow that a scaler provokes."""
        # A scale that has sunk below 1 is no longer to blame.
        return [loss.sum(dtype=torch.float32) / (scale >= 1) for loss, scale in self._scaled]

    def _judge(self, when: _When, names: list[str], values: list[float]) -> None:
        alibis, peaks = values[: -len(names)], values[-len(names) :]
        found = [name for name, peak in zip(names, peaks, strict=True) if not math.isfinite(peak)]
        if found and self._finding is None and not (alibis and all(map(math.isfinite, alibis))):
            self._finding = _Finding(when, found)


class _Model:
    """The parameters that one `DistributedDataParallel` reduces."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._parameters = [(name, one) for name, one in ddp.replicated_parameters(model) if one.requires_grad]
        self._has_views = bool(model.gradient_as_bucket_view)
        self._by_bucket: dict[tuple[int, int], Named] = {}

    def gradients(self) -> Named:
        return _gradients_of(self._parameters)

    def gradients_in(self, bucket: Tensor) -> Named:
        if not self._has_views or bucket.is_sparse:
            return []

        def is_inside(parameter: Tensor) -> bool:
            gradient = parameter.grad
            return gradient is not None and not gradient.is_sparse and storage_id(gradient) == storage_id(bucket)

        known = self._by_bucket.get(key := (bucket.data_ptr(), bucket.numel()), [])
        # DDP makes its buckets anew after the first step.
        if not known or not is_inside(known[0][1]):
            known = [pair for pair in self._parameters if is_inside(pair[1])]
            self._by_bucket.update({key: known} if known else {})
        return _gradients_of(known)


def _gradients_of(parameters: Iterable[tuple[str, Tensor]]) -> Named:
    return [(name, gradient) for name, parameter in parameters if (gradient := parameter.grad) is not None]


def _values_of(tensor: Tensor) -> Tensor:
    tensor = tensor._values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_finite(tensor: Tensor) -> bool:
    """A sum is many times as fast as `isfinite`, but may overflow."""
    values = _values_of(tensor)
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())
