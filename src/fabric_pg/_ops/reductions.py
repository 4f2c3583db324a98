"""Reducing every dtype with the few that the transports know."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fabric_pg._c10d.backends import REDUCE_OPS
from fabric_pg._transports.protocol import NATIVE_DTYPES, Capabilities

_ALIASES = {"avg": "mean", "product": "prod"}
_BITWISE = ("band", "bor", "bxor")
_ON_BOOLS = {"sum": "max", "bor": "max", "prod": "min", "band": "min"}
_16_BIT_FLOATS = (torch.float16, torch.bfloat16)
# Integers wrap alike in a wider type. uint64 has none, and travels as its bits.
_INTEGERS = {
    torch.bool: torch.uint8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def as_reduction(op: Any) -> str:
    if isinstance(op, str):
        name = _ALIASES.get(op.lower(), op.lower())
        if name in REDUCE_OPS:
            return name
    elif isinstance(op, ReduceOp):
        for name, native in REDUCE_OPS.items():
            if op == native:
                return name
    known = ", ".join(repr(name) for name in (*REDUCE_OPS, *_ALIASES))
    raise ValueError(f"`op` is {op!r}, which is not a known reduction. Use {known}, or the same as a `ReduceOp`.")


def require_reducible(argument: str, dtype: torch.dtype, op: str) -> None:
    if problem := _why_irreducible(dtype, op):
        raise TypeError(f"`op` is {op!r}, but `{argument}` is {dtype}: {problem}.")


@functools.cache
def _why_irreducible(dtype: torch.dtype, op: str) -> str:
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if is_integer and op == "mean":
        return "it cannot hold a mean. Convert it with `.float()` first"
    if not is_integer and op in _BITWISE:
        return "that needs integers or bools"
    if dtype.is_complex and op in ("min", "max"):
        return "complex numbers have no order"
    if (is_integer and dtype not in (*NATIVE_DTYPES, *_INTEGERS)) or "float4" in str(dtype):
        return "torch has no arithmetic for it. Convert it first"
    return ""


def nccl_can_reduce(dtype: torch.dtype, op: str) -> bool:
    return op not in _BITWISE and not (dtype.is_complex and op == "prod")


@dataclass(frozen=True)
class Reduction:
    """How flat values of one dtype travel. `encode` gives the values themselves where it can."""

    op: str
    dtype: torch.dtype
    members: int
    capabilities: Capabilities

    @functools.cached_property
    def wire_op(self) -> str:
        if self.dtype is torch.bool:
            return _ON_BOOLS.get(self.op, self.op)
        return "sum" if self.op == "mean" and not (self.capabilities.has_mean or self._is_exact) else self.op

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the values travel as they are, and the reduction of that is the result."""
        return self._is_exact or (
            self.dtype in NATIVE_DTYPES
            and self.op == self.wire_op
            and not (self._compares and self.dtype.is_floating_point)
        )

    @property
    def _is_exact(self) -> bool:
        return self.dtype in self.capabilities.exact_dtypes

    @property
    def _wide(self) -> torch.dtype:
        if self.dtype.is_complex:
            return torch.promote_types(self.dtype, torch.complex64)
        if self.dtype in NATIVE_DTYPES or (
            self.capabilities.adds_16_bit_floats and self.dtype in _16_BIT_FLOATS and not self._compares
        ):
            return self.dtype
        return _INTEGERS.get(self.dtype, torch.float32)

    @property
    def _compares(self) -> bool:
        return self.op in ("min", "max")

    def encode(self, values: Tensor) -> Tensor:
        if self.is_plain:
            return values
        if self.dtype is torch.uint64:
            return self._flip_top_bit(values.view(torch.int64))
        values = values.to(self._wide)
        if self.dtype.is_complex and self.op != "prod":
            return torch.view_as_real(values).view(-1)
        if self._compares and self.dtype.is_floating_point:
            # Gloo and NCCL drop a NaN or keep it, depending on the rank that has it. As an integer it wins.
            limits = torch.iinfo(_BITS[values.dtype])
            keys = _in_order(values.view(_BITS[values.dtype]))
            return keys.masked_fill_(values.isnan(), limits.max if self.op == "max" else limits.min)
        return values

    def decode(self, wire: Tensor) -> Tensor:
        if self.is_plain:
            return wire
        if self.dtype is torch.uint64:
            return self._flip_top_bit(wire).view(torch.uint64)
        if self.op == "mean" and self.wire_op == "sum":
            wire.div_(self.members)
        if self._compares and self.dtype.is_floating_point:
            wire = _in_order(wire)
        return wire.view(self._wide).to(self.dtype)

    def _flip_top_bit(self, bits: Tensor) -> Tensor:
        return bits ^ torch.iinfo(torch.int64).min if self._compares else bits


find_reduction = functools.lru_cache(maxsize=256)(Reduction)


@functools.cache
def is_plain_reduction(op: str, dtype: torch.dtype, capabilities: Capabilities) -> bool:
    """Whether a transport can reduce such values as they are."""
    return op in REDUCE_OPS and not _why_irreducible(dtype, op) and Reduction(op, dtype, 1, capabilities).is_plain


def _in_order(bits: Tensor) -> Tensor:
    """Between the bits of floats and integers that sort as the floats do. It is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
