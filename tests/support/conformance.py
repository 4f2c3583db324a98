"""One body of checks for every transport and group shape, against what one process computes."""

import contextlib
import functools
import math
from dataclasses import dataclass, replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all", "send"]
REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter"]
LAYOUTS = ["contiguous", "column", "transposed", "offset", "conjugate"]
MODES = {"grad": contextlib.nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}
# Around the size up to which data rides with the check, and one that the transports cut into parts.
SHAPES = [(), (0,), (1,), (3,), (2, 0, 3), (3, 5), (2, 3, 4), (1024,), (1025,), (70, 61), (300_001,)]


def ops_for(dtype):
    if dtype.is_complex:
        return ["sum", "mean", "prod"]
    return ["sum", "prod", "min", "max", *(["mean"] if dtype.is_floating_point else ["band", "bor", "bxor"])]


@dataclass(frozen=True)
class Case:
    kind: str
    dtype: torch.dtype
    shape: tuple
    op: str = "sum"
    layout: str = "contiguous"
    mode: str = "grad"
    async_op: bool = False
    uneven: bool = False
    root: int = 0
    seed: int = 0


@st.composite
def _cases(draw):
    dtype = draw(st.sampled_from(DTYPES))
    return Case(
        kind=draw(st.sampled_from(MOVES + REDUCTIONS)),
        dtype=dtype,
        shape=draw(st.sampled_from(SHAPES)),
        op=draw(st.sampled_from(ops_for(dtype))),
        layout=draw(st.sampled_from(LAYOUTS)),
        mode=draw(st.sampled_from(list(MODES))),
        async_op=draw(st.booleans()),
        uneven=draw(st.booleans()),
        root=draw(st.integers(0, 3)),
        seed=draw(st.integers(0, 1000)),
    )


@functools.cache
def random_cases(count=150):
    """Drawn ahead, so that one launch serves them all."""
    drawn = []

    @settings(max_examples=count)
    @given(_cases())
    def draw(case):
        drawn.append(case)

    draw()
    return drawn


def every_dtype_and_op(shape):
    moves = [Case(kind, dtype, shape, root=1) for kind in MOVES for dtype in DTYPES]
    return moves + [
        Case(kind, dtype, shape, op, root=1) for kind in REDUCTIONS for dtype in DTYPES for op in ops_for(dtype)
    ]


def values(case, giver, taker=0, length_of=0):
    """Small whole numbers, so that every result is exact in any order of reduction."""
    shape = case.shape
    if case.uneven and shape and case.kind in ("all_gather", "reduce_scatter", "all_to_all"):
        shape = (shape[0] * (length_of % 3) // 2, *shape[1:])
    low, high = -2 if case.dtype.is_signed else 0, 2 if case.dtype is torch.bool else 3
    start, length = case.seed * 100 + giver * 10 + taker, math.prod(shape)
    real, imaginary = (part[start : start + length].view(shape) for part in _noise(low, high))
    return (torch.complex(real.float(), imaginary.float()) if case.dtype.is_complex else real).to(case.dtype, copy=True)


@functools.cache
def _noise(low, high):
    """Drawing numbers for each case would take longer than the calls."""
    return torch.randint(low, high, (2, 1 << 19), generator=torch.Generator().manual_seed(0), dtype=torch.int8)


def reduced(case, pieces):
    wide = torch.complex128 if case.dtype.is_complex else torch.float64 if case.dtype.is_floating_point else torch.int64
    fold = {"sum": torch.add, "mean": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
    fold |= {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}
    total = functools.reduce(fold[case.op], (piece.to(wide) for piece in pieces))
    return (total / len(pieces) if case.op == "mean" else total).to(case.dtype)


class Buffers:
    """Tensors in a given layout, and a record of all memory around them that a call must leave alone."""

    def __init__(self, case, device):
        self.case, self.device, self.expected = case, device, []

    def make(self, content, result=None):
        tensor, base = self._lay_out(content)
        self.expected.append((base, self._lay_out(content if result is None else result)[1]))
        return tensor

    def empty(self, result):
        return self.make(torch.ones(()).to(result.dtype).expand(result.shape), result)

    def assert_right(self):
        tolerance = {"rtol": None, "atol": None} if self.case.op == "mean" else {"rtol": 0, "atol": 0}
        for actual, expected in self.expected:
            if actual.dtype.itemsize == 1 and actual.dtype.is_floating_point:
                actual, expected = actual.float(), expected.float()
            if not torch.equal(actual.view(-1).view(torch.uint8), expected.view(-1).view(torch.uint8)):
                torch.testing.assert_close(actual.cpu(), expected.cpu(), **tolerance)

    def _lay_out(self, content):
        shape, layout = content.shape, self.case.layout
        padded = {"column": (*shape, 3), "transposed": shape[::-1], "offset": (3, *shape)}.get(layout, shape)
        base = torch.ones(padded, dtype=content.dtype, device=self.device)
        if layout == "column":
            tensor = base[..., 1]
        elif layout == "transposed":
            tensor = base.permute(tuple(reversed(range(base.dim()))))
        else:
            tensor = base[1] if layout == "offset" else base.conj() if layout == "conjugate" else base
        return tensor.copy_(content), base


def check_cases(group, cases, device="cpu"):
    for case in cases:
        try:
            check_case(group, case, device)
        except Exception as error:
            raise AssertionError(f"{case} on member {group.rank} of {group.ranks}: {error}") from error
    return len(cases)


def check_case(group, case, device="cpu"):
    with MODES[case.mode]():
        # Over shared memory, the second time repeats the plan of the first.
        for seed in (case.seed, case.seed + 2):
            _check_case(group, replace(case, seed=seed), device)


def _check_case(group, case, device):
    me, members, buffers = group.rank, range(group.world_size), Buffers(case, device)
    make, empty = buffers.make, buffers.empty
    root = case.root % group.world_size
    global_root = group.ranks[root]
    match case.kind:
        case "broadcast":
            result = make(values(case, me), values(case, root))
            call = functools.partial(group.broadcast, result, global_root)
        case "all_reduce":
            result = make(values(case, me), reduced(case, [values(case, member) for member in members]))
            call = functools.partial(group.all_reduce, result, case.op)
        case "reduce":
            total = reduced(case, [values(case, member) for member in members])
            result = make(values(case, me), total if me == root else None)
            call = functools.partial(group.reduce, result, op=case.op, group_dst=root)
        case "all_gather":
            result = [empty(values(case, member, length_of=member)) for member in members]
            call = functools.partial(group.all_gather, result, make(values(case, me, length_of=me)))
        case "gather":
            result = [empty(values(case, member)) if me == root else make(values(case, 7)) for member in members]
            call = functools.partial(group.gather, make(values(case, me)), result, global_root)
        case "scatter":
            result = empty(values(case, root, me))
            pieces = [make(values(case, me, member)) for member in members] if me == root else None
            call = functools.partial(group.scatter, result, pieces, global_root)
        case "reduce_scatter":
            result = empty(reduced(case, [values(case, member, me, length_of=me) for member in members]))
            pieces = [make(values(case, me, member, length_of=member)) for member in members]
            call = functools.partial(group.reduce_scatter, result, pieces, case.op)
        case "all_to_all":
            result = [empty(values(case, member, me, length_of=member + 2 * me)) for member in members]
            pieces = [make(values(case, me, member, length_of=me + 2 * member)) for member in members]
            call = functools.partial(group.all_to_all, result, pieces)
        case "send":
            receiver, tag = (root + 1) % group.world_size, case.seed % 2
            if receiver == root or me not in (root, receiver):
                return
            if me == root:
                result, call = None, functools.partial(group.send, make(values(case, me)), group.ranks[receiver], tag)
            else:
                result = empty(values(case, root))
                call = functools.partial(group.recv, result, global_root, tag)
    assert (call(async_op=True).wait() if case.async_op else call()) is result
    buffers.assert_right()
