"""Reducing Python numbers without losing a bit, although a rank may hold an int where another holds a float.

Each number takes four lanes of a tensor, in which ints and floats travel side by side.
"""

import math
import struct
from collections.abc import Sequence

Number = int | float

WIDTH = 4
LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1
_HALF = 1 << 32
_FLOAT, _BITS = struct.Struct("=d"), struct.Struct("=q")


def spread_for_sum(numbers: Sequence[Number]) -> list[Number]:
    """In float64, where halves of 32 bits add up exactly for two million ranks."""
    lanes: list[Number] = []
    for number in numbers:
        lanes += (number, 1, 0, 0) if isinstance(number, float) else (-0.0, 0, *divmod(number, _HALF))
    return lanes


def read_sums(lanes: Sequence[float]) -> list[Number]:
    sums = []
    for start in range(0, len(lanes), WIDTH):
        floats, has_floats, high, low = lanes[start : start + WIDTH]
        integers = int(high) * _HALF + int(low)
        sums.append(floats + integers if has_floats else integers)
    return sums


def spread_for_extreme(numbers: Sequence[Number], op: str) -> list[int]:
    """In int64. A flag beside each kind says whether any rank has one."""
    neutral, flag = (LOWEST, 1) if op == "max" else (HIGHEST, -1)
    lanes: list[int] = []
    for number in numbers:
        if isinstance(number, float):
            # A NaN wins, as it does among tensors.
            key = ~neutral if math.isnan(number) else _in_order(_BITS.unpack(_FLOAT.pack(number))[0])
            lanes += (key, flag, neutral, 0)
        else:
            lanes += (neutral, 0, number, flag)
    return lanes


def read_extremes(lanes: Sequence[int], op: str) -> list[Number]:
    extremes = []
    for start in range(0, len(lanes), WIDTH):
        key, has_floats, integer, has_integers = lanes[start : start + WIDTH]
        # Of a NaN and a number, `min` and `max` keep the first.
        candidates = [_FLOAT.unpack(_BITS.pack(_in_order(key)))[0]] * abs(has_floats) + [integer] * abs(has_integers)
        extremes.append(max(candidates) if op == "max" else min(candidates))
    return extremes


def _in_order(bits: int) -> int:
    """Between the bits of floats and integers that sort as the floats do. It is its own inverse."""
    return bits ^ HIGHEST if bits < 0 else bits
