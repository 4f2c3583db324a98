"""`sum`, `mean`, `min`, `max`, `any` and `all` of the user's values, and their gradients."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabric_pg._comm.atomicity import complete
from fabric_pg._ops import in_place
from fabric_pg._ops.reductions import require_reducible
from fabric_pg._ops.validation import is_bare, require_input, require_no_tangent, require_storage, require_untraced
from fabric_pg._ops.values import scalars
from fabric_pg._ops.values.fusion import Reduced, Weight, move, reduce_all, reduce_numbers, weigh
from fabric_pg._ops.values.graph import Gradients, add_up, attach, models_of
from fabric_pg._ops.values.nesting import PyTree
from fabric_pg._ops.values.operation import Convention, Operation, require_convention
from fabric_pg._ops.values.scalars import Number
from fabric_pg._text import clip

# Total weights that leave float32 most of its range.
_LOWEST_TOTAL, _HIGHEST_TOTAL = 2.0**-10, 2.0**30
# The same for float64 on a GPU, for each weight.
_LOWEST_ON_GPU, _HIGHEST_ON_GPU = 1e-200, 1e200


def reduce(operation: Operation, x: Any, weight: Any = None, grad: Convention = "sum") -> Any:
    require_convention(grad)
    if type(x) is float and weight is None:
        operation.terms = ("x: number",)
        return reduce_numbers(operation, (x,))[0]
    weight, tree = _as_weight(weight), PyTree(x, "x")
    leaves = _Leaves(tree, operation.op)
    is_on_gpu_alone = leaves.tensors and not leaves.numbers and not any(tensor.is_cpu for tensor in leaves.tensors)
    if is_on_gpu_alone and isinstance(weight, float) and weight and not _LOWEST_ON_GPU <= weight <= _HIGHEST_ON_GPU:
        raise ValueError(f"`weight` is {weight}. For CUDA tensors, scale it to between 1e-200 and 1e200.")
    options = {"weighted": weight is not None, f"grad={grad!r}": leaves.has_gradients}
    operation.terms = (*leaves.terms, *(term for term, applies in options.items() if applies))
    if leaves.has_gradients:
        operation.expect_backward()
    with torch.no_grad():
        reduced = reduce_all(operation, operation.op, leaves.tensors, leaves.numbers, weight)
        if weight is not None and (scale := _better_scale(reduced)) is not None:
            weight = (weight.double() if isinstance(weight, Tensor) else weight) / scale
            reduced = reduce_all(operation, operation.op, leaves.tensors, leaves.numbers, weight)
    if leaves.numbers:
        operation.confirm_read(weight)
    complete()
    tensors = reduced.tensors
    if leaves.has_gradients:
        tensors = _join_the_graph(operation, leaves.tensors, reduced, 1.0 if weight is None else weight, grad)
    return tree.with_leaves(leaves.restore(tensors, reduced.numbers))


def vote(operation: Operation, flag: Any) -> bool:
    is_one_value = isinstance(flag, Tensor | np.ndarray) and math.prod(flag.shape) == 1
    if not (is_one_value or isinstance(flag, int | float | np.bool_ | np.number)):
        raise TypeError(f"`flag` must be one truth value, not {_describe(flag)}. Reduce it on this rank first.")
    if isinstance(flag, Tensor) and is_bare(flag):
        require_storage("flag", flag)
    is_any, is_set = operation.op == "any", bool(flag)
    operation.confirm_read(flag)
    ballot = bytearray([is_set == is_any])
    operation.replay(in_place.tally, torch.frombuffer(ballot, dtype=torch.uint8))
    return bool(ballot[0]) == is_any


class _Leaves:
    """Sorted into tensors and numbers."""

    def __init__(self, tree: PyTree, op: str) -> None:
        self._op = op
        self._originals = tree.leaves
        self.tensors: list[Tensor] = []
        self.numbers: list[Number] = []
        self.terms: list[str] = []
        self.has_gradients = False
        self._is_number: list[bool] = []
        records = torch.is_grad_enabled()
        for path, leaf in zip(tree.paths, tree.leaves, strict=True):
            value = _as_tensor_or_number(path, leaf, op)
            self._is_number.append(not isinstance(value, Tensor))
            if isinstance(value, Tensor):
                self.has_gradients |= (needs_grad := records and value.requires_grad)
                require_reducible(path, value.dtype, "sum" if op == "mean" else op)
                self.terms.append(f"{path}: {_term(value.dtype, value.shape, value.is_cpu, needs_grad)}")
                self.tensors.append(value)
            else:
                self.terms.append(f"{path}: number")
                self.numbers.append(value)
        # The check cannot tell which leaves share a GPU, and so a batch.
        if len(gpus := {tensor.device for tensor in self.tensors if not tensor.is_cpu}) > 1:
            raise ValueError(f"The tensors in `x` are on {sorted(map(str, gpus))}. Move them to one, or to the CPU.")

    def restore(self, tensors: Sequence[Tensor], numbers: Sequence[Number]) -> list[Any]:
        sources: tuple[Any, Any] = (iter(tensors), iter(numbers))
        pairs = zip(self._originals, self._is_number, strict=True)
        return [self._restore(original, next(sources[is_number])) for original, is_number in pairs]

    def _restore(self, original: Any, result: Any) -> Any:
        if isinstance(original, Tensor):
            return result
        if isinstance(original, np.ndarray):
            return result.numpy()
        if isinstance(original, bool | np.bool_) and self._op in ("min", "max") and result in (0, 1):
            return bool(result)
        return result.item() if isinstance(result, Tensor) else result


def _as_tensor_or_number(path: str, leaf: Any, op: str) -> Tensor | Number:
    if isinstance(leaf, Tensor):
        require_input(path, leaf)
        return leaf
    if isinstance(leaf, np.generic) and leaf.dtype.kind in "biufc":
        leaf = leaf.item()
    if isinstance(leaf, float):
        return leaf
    if isinstance(leaf, int):
        if not scalars.LOWEST <= leaf <= scalars.HIGHEST:
            raise ValueError(f"`{path}` does not fit in 64 bits. Convert it with `float()`.")
        return int(leaf)
    if isinstance(leaf, complex):
        return torch.tensor(leaf, dtype=torch.complex128, device="cpu")
    if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and leaf.dtype.char not in "gG":
        # As in NumPy, the mean of integers has 64 bits.
        dtype = np.float64 if op == "mean" and leaf.dtype.kind in "biu" else leaf.dtype.newbyteorder("=")
        return torch.from_numpy(leaf.astype(dtype, order="C"))
    raise TypeError(
        f"`{clip(path)}` is {_describe(leaf)}, which cannot be reduced. Give numbers, tensors and NumPy arrays, in "
        "dicts, lists, tuples and dataclasses. For other objects there is `collect`."
    )


@functools.lru_cache(maxsize=4096)
def _term(dtype: torch.dtype, shape: torch.Size, is_cpu: bool, needs_grad: bool) -> str:
    name = str(dtype).removeprefix("torch.")
    return f"{name}{list(shape)}{' on the GPU' * (not is_cpu)}{' with grad' * needs_grad}"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"a {type(value).__name__} of {value.dtype} and shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _as_weight(weight: Any) -> Weight | None:
    if weight is None:
        return None
    is_array = isinstance(weight, Tensor | np.ndarray) and math.prod(weight.shape) == 1
    if not (is_array or isinstance(weight, int | float | np.integer | np.floating | np.bool_)):
        raise TypeError(f"`weight` must be one number, not {_describe(weight)}.")
    if isinstance(weight, Tensor):
        require_no_tangent("weight", weight)
        require_untraced("weight")
        if is_bare(weight):
            require_storage("weight", weight)
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("`weight` requires grad, and gets none. Detach it, or divide one `sum` by another.")
        # Looking at it would make the host wait for the GPU.
        if weight.is_cuda:
            return weight.detach().reshape(()).clone()
    number = float(weight.item() if is_array else weight)
    if not 0 <= number < math.inf:
        raise ValueError(f"`weight` must be 0 or more, and finite, not {number}.")
    return number


def _better_scale(reduced: Reduced) -> float | None:
    """What all members divide their weights by, if products with them may have overflowed or lost digits.

    A total on the GPU is not looked at, since the host would have to wait for it.
    """
    total = float(reduced.totals.get("cpu", 0))
    if not total > 0 or _LOWEST_TOTAL <= total <= _HIGHEST_TOTAL:
        return None
    return min(total, sys.float_info.max)


def _join_the_graph(
    operation: Operation, inputs: list[Tensor], reduced: Reduced, weight: Weight, grad: Convention
) -> list[Tensor]:
    chosen = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
    values, backward = [reduced.tensors[index] for index in chosen], operation.for_backward()
    totals, models = reduced.totals, models_of(values)
    # Of a minimum or maximum: where this rank's value is the result.
    wins = [(inputs[index] == reduced.tensors[index]) for index in chosen] if operation.op in ("min", "max") else []

    def differentiate(gradients: Gradients) -> Gradients:
        sums = add_up(backward, gradients, models, wins) if grad == "sum" else gradients
        return [
            None if total is None else own_part(index, total, sums) for index, total in enumerate(sums[: len(chosen)])
        ]

    def own_part(index: int, gradient: Tensor, sums: Gradients) -> Tensor:
        if wins and (ties := sums[len(chosen) + index]) is not None:
            return gradient * wins[index] / ties.clamp(min=1)
        if operation.op == "mean":
            return weigh(gradient, _share(weight, totals[gradient.device.type], gradient.device))
        return gradient

    results = list(reduced.tensors)
    for index, result in zip(
        chosen, attach(values, [inputs[index] for index in chosen], differentiate, operation, grad), strict=True
    ):
        results[index] = result
    return results


def _share(weight: Weight, total: Weight, device: torch.device) -> Weight:
    total = move(total, device)
    return move(weight, device) / (total + (total == 0))
