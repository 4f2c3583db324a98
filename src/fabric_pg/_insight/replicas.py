"""Compares the replicas of a model that DDP trains.

The ranks post digests to the store, and the first of them compares those that have the same label. So no rank makes a
collective call for it, and a digest that only some ranks take, as with uneven inputs, harms nothing.
"""

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fabric_pg._c10d import ddp
from fabric_pg._c10d.cuda import is_capturing
from fabric_pg._c10d.groups import common_name
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis import divergence
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.divergence import Replica
from fabric_pg._insight.host_copy import HostCopy
from fabric_pg._process.clock import Deadline
from fabric_pg._text import clip
from fabric_pg._transports.check import digest

# A prime, so that no pattern of calls keeps missing it.
_EVERY = 101
# So many of a rank's digests are in the store.
_KEPT = 16
# While some are missing, the ticks between two looks for them double up to this.
_LONGEST_PAUSE = 32
_SET_UP, _END = "set-up", "end"
_FROZEN = "it was frozen, or not yet there, when the model was set up. Unfreeze it before, or set the model up again."
_OUTSIDE = "it is in the optimizer, but not in the module that was set up. Make it a part of that module."


def is_due(steps: int, calls: int, calls_in_step: int) -> bool:
    """After each of the first steps, then ever more rarely. The ranks agree on the calls even if not on the steps."""
    is_early = steps <= 4 or (steps < _EVERY and steps.bit_count() == 1)
    return is_early or (calls_in_step > 0 and calls // calls_in_step % _EVERY == 0)


class _Model:
    """One `DistributedDataParallel`, and the optimizers that have stepped it. It keeps none of them alive."""

    def __init__(self, model: DistributedDataParallel, name: str, entered: dict[str, int]) -> None:
        """`entered` has the number of the last call in each group."""
        self.name = name
        self.group = common_name(model.process_group)
        self.ranks = dist.get_process_group_ranks(model.process_group)
        self.steps = 0
        self.compared_steps = 0
        self.has_ended = False
        # The last step at which the replicas were the same.
        self.agreed: int | None = None
        self._model = weakref.ref(model)
        self._entered = entered
        self._keys = f"gloo/{self.group}", f"nccl/{self.group}"
        # The calls up to the latest step, and the steps since the last of them.
        self._point = self._named_point = (self._calls(), 0)
        self._occasions = Counter[str]()
        self._reduced = {name for name, one in ddp.replicated_parameters(model) if one.requires_grad}
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()

    @property
    def model(self) -> DistributedDataParallel | None:
        return self._model()

    def count_step(self, optimizer: Optimizer) -> bool:
        """Counts it if the optimizer is one of this model's. Returns whether a digest is due."""
        if optimizer not in self._optimizers and (model := self.model) is not None:
            replicated = {id(one) for _, one in ddp.replicated_parameters(model)}
            self._optimizers[optimizer] = not replicated.isdisjoint(map(id, _trained_by(optimizer)))
        if not self._optimizers.get(optimizer):
            return False
        (earlier, steps), calls = self._point, self._calls()
        self._point = (calls, steps + 1 if calls == earlier else 1)
        self.steps += 1
        return is_due(self.steps, calls, calls - earlier)

    def name_digest(self, occasion: str) -> str:
        """The same on ranks that are at the same point, also if one has skipped a step or had fewer batches."""
        point = max(self._point, (self._calls(), 0))
        if point != self._named_point:
            self._occasions.clear()
        self._named_point, self.compared_steps = point, self.steps
        # The weights may change between two checkpoints at one point.
        self._occasions[occasion] += 1
        return f"{self.name}/{point}/{occasion}/{self._occasions[occasion]}"

    def note_agreement(self, step: int) -> None:
        self.agreed = step

    def parameters(self, elsewhere: set[int]) -> tuple[dict[str, Tensor], dict[str, str]]:
        """By name, and why DDP does not reduce some that are trained. `elsewhere` has the ids of all modules' own."""
        found = dict(ddp.replicated_parameters(model)) if (model := self.model) is not None else {}
        unreduced = {name: _FROZEN for name, one in found.items() if one.requires_grad and name not in self._reduced}
        for index, one in (pair for optimizer in self._own_optimizers() for pair in enumerate(_trained_by(optimizer))):
            if id(one) not in elsewhere and one.requires_grad and ddp.is_whole(one):
                name = f"parameter {index} of the optimizer, of shape {list(one.shape)}"
                found[name], unreduced[name] = one, _OUTSIDE
        return found, unreduced

    def settings(self) -> dict[str, str]:
        groups = [group for optimizer in self._own_optimizers() for group in optimizer.param_groups]
        return {
            name if len(groups) == 1 else f"param_groups[{index}][{name!r}]": clip(text, 100)
            for index, group in enumerate(groups)
            for name, value in group.items()
            if (text := _as_setting(value))
        }

    def _calls(self) -> int:
        return sum(self._entered.get(key, 0) for key in self._keys)

    def _own_optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer, is_own in self._optimizers.items() if is_own]


@dataclass(eq=False)
class _Digest:
    """This rank's side of one comparison."""

    model: _Model
    label: str
    # None at set-up and at the end.
    step: int | None
    names: list[str]
    unreduced: dict[str, str]
    settings: dict[str, str]
    copy: HostCopy | None


class ReplicaWatch:
    """One rank's part in one run."""

    def __init__(self, control: ControlPlane, run: int, raises: bool, warn: Callable[[str], None]) -> None:
        self._control = control
        self._run = run
        self._raises = raises
        self._warn = warn
        self._models: list[_Model] = []
        self._counts = Counter[str]()
        # A digest waits for the GPU, then for the store worker, and on the group's first rank for the other ranks.
        self._unread: deque[_Digest] = deque(maxlen=_KEPT)
        self._unposted: deque[tuple[_Digest, list[Any]]] = deque(maxlen=_KEPT)
        self._unjudged: deque[_Digest] = deque(maxlen=_KEPT)
        self._posted: deque[tuple[str, int, int | None]] = deque(maxlen=_KEPT)
        self._slots = itertools.cycle(range(_KEPT))
        self._idle_ticks = 0
        self._latest: _Digest | None = None
        self._has_warned = False

    def watch(self, model: DistributedDataParallel) -> None:
        group = common_name(model.process_group)
        self._counts[group] += 1
        watched = _Model(model, f"{self._run}/{group}/{self._counts[group]}", self._control.tracker.entered)
        if len(watched.ranks) > 1:
            self._models = [*(other for other in self._models if other.model is not None), watched]
            self._add(_Digest(watched, f"{watched.name}/{_SET_UP}", None, ddp.layout(model), {}, {}, None))

    def end_step(self, optimizer: Optimizer, step: int) -> None:
        for model in self._models:
            if model.count_step(optimizer):
                self._take(model, "step", step)
        self.read(Deadline(0))

    def compare(self, occasion: str, step: int, only_if_stepped: bool) -> None:
        for model in () if self._control.has_failed else self._models:
            if model.steps > model.compared_steps or not only_if_stepped:
                self._take(model, occasion, step)

    def end(self) -> None:
        """An empty digest, which all ranks take. It ends the wait for earlier ones that only some have taken."""
        for model in self._models:
            if not model.has_ended:
                model.has_ended = True
                self._add(_Digest(model, f"{model.name}/{_END}", None, [], {}, {}, None))

    def read(self, deadline: Deadline) -> None:
        """What the GPU has finished. For the program's thread."""
        while self._unread and ((copy := self._unread[0].copy) is None or not is_capturing()):
            if copy is not None and not copy.poll(deadline.remaining):
                return
            own = self._unread.popleft()
            self._unposted.append((own, own.names if copy is None else copy.values()))
            own.copy = None

    @property
    def is_undecided(self) -> bool:
        """Whether there is anything for `is_decided` to wait for."""
        return self._latest is not None

    def is_decided(self, store: ControlStore) -> bool:
        """Runs on the store worker. Whether this rank has done its part for the latest digest, and may go on."""
        self._idle_ticks = 0
        self.tick(store)
        if (latest := self._latest) is None:
            return True
        if (judge := latest.model.ranks[0]) == self._control.rank:
            # The others wait for the verdict on an empty one only if it could be an error.
            return not any(own.names or self._raises for own in self._unjudged)
        return not self._raises or store.posts("judged", [judge]).get(judge) == latest.label

    def stop_waiting(self) -> None:
        self._latest = None

    def tick(self, store: ControlStore) -> None:
        """Runs on the store worker."""
        if self._unposted:
            self._post(store)
        self._idle_ticks += 1
        is_time = self._idle_ticks.bit_count() == 1 or self._idle_ticks % _LONGEST_PAUSE == 0
        if not (self._unjudged and is_time):
            return
        posts = store.posts("digests", {rank for own in self._unjudged for rank in own.model.ranks})
        by_label = {rank: {label: rest for label, *rest in entries} for rank, entries in posts.items()}
        for own in list(self._unjudged):
            if all(own.label in by_label.get(rank, ()) for rank in own.model.ranks):
                self._judge(store, own, {rank: by_label[rank][own.label] for rank in own.model.ranks})

    def _add(self, own: _Digest) -> None:
        self._unread.append(own)
        self._latest = own
        self.read(Deadline(0))

    def _take(self, model: _Model, occasion: str, step: int) -> None:
        elsewhere = {id(one) for other in self._models if other.model for one in other.model.parameters()}
        parameters, unreduced = model.parameters(elsewhere)
        if not parameters or self._has_warned or is_capturing():
            return
        label = model.name_digest(occasion)
        copy = HostCopy([_sum_of_bits(one) for one in parameters.values()])
        self._add(_Digest(model, label, step, list(parameters), unreduced, model.settings(), copy))

    def _post(self, store: ControlStore) -> None:
        rank, self._idle_ticks = self._control.rank, 0
        while self._unposted:
            own, values = self._unposted.popleft()
            hash_, slot = digest.__wrapped__(values), None
            # The details are large, and those of one rank serve for all that have its hash.
            first, its_hash = store.claim(f"replica/{own.model.group}", own.label, [rank, hash_])
            if first == rank or its_hash != hash_:
                slot = next(self._slots)
                store.post(f"replica/{slot}", [own.label, Replica(values=values, settings=own.settings)])
            self._posted.append((own.label, hash_, slot))
            if own.model.ranks[0] == rank:
                self._unjudged.append(own)
        store.post("digests", list(self._posted))

    def _judge(self, store: ControlStore, own: _Digest, entries: dict[int, list[Any]]) -> None:
        """`entries` has each rank's hash, and the slot with its details if it has posted any."""
        earlier = [other for other in self._unjudged if other.model is own.model]
        # Those of the model's that some rank has not taken by now, it never will.
        for other in earlier[: earlier.index(own) + 1]:
            self._unjudged.remove(other)
        hashes = {rank: hash_ for rank, (hash_, _) in entries.items()}
        if len(variants := divergence.variants_of(hashes)) == 1:
            if own.step is not None:
                own.model.note_agreement(own.step)
        elif not self._has_warned and store.failure() is None:
            details = {}
            for ranks in variants[: divergence.MOST_VARIANTS]:
                poster = next(rank for rank in ranks if entries[rank][1] is not None)
                details[ranks[0]] = store.posts(f"replica/{entries[poster][1]}", [poster])[poster]
            # A rank that is far ahead has overwritten them, and a later digest will differ too.
            if all(label == own.label for label, _ in details.values()):
                self._report(store, _explain(own, hashes, {rank: replica for rank, (_, replica) in details.items()}))
        store.post("judged", own.label)

    def _report(self, store: ControlStore, cause: Cause) -> None:
        self._has_warned = True
        if self._raises:
            self._control.publish(store, cause)
        # Along an axis of a mesh there are several groups.
        elif store.claim("diverged", self._run, self._control.rank) == self._control.rank:
            self._warn(f"T{cause.message[1:]}\nTo make this an error, or to silence it, see `on_divergence`.")


def _explain(own: _Digest, hashes: dict[int, int], replicas: dict[int, Replica]) -> Cause:
    if own.step is None:
        return divergence.for_layouts(hashes, replicas)
    return divergence.for_weights(hashes, replicas, own.names, own.unreduced, (own.model.agreed, own.step))


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _as_setting(value: object) -> str:
    """Empty for what is no setting, or could be read only by waiting for the GPU."""
    if isinstance(value, Tensor):
        return repr(value.item()) if value.is_cpu and value.numel() == 1 else ""
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_setting, value))})"
    return str(value) if isinstance(value, int | float | str) else ""


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Integers add up to the same in any order, on any device."""
    data = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    if not (rest := data.numel() % 8):
        return data.view(torch.int64).sum() if data.numel() else data.sum()
    return data[-rest:].sum() + _sum_of_bits(data[:-rest])
