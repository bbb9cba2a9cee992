"""Load and store float32 vectors from memory of any float type.

Without the instructions, conversions are integer code, because LLVM's own call a C runtime.
"""

from typing import Self

import torch
from llvmlite import ir

from fxcompress.kernels.cpu.vector import F32, I16, I32, I64, Code, Pointer, Value

MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_HALF_INFINITY = 0x7C00
_HALF_SMALLEST_NORMAL = 0x0400
_HALF_REBIAS = (127 - 15) << 23
_HALF_MAX = 65504.0
_HALF_MAX_AS_FLOAT = 0x477FE000
_ONE_HALF = 0x3F000000
_FP8_REBIAS = (127 - 7) << 23
_FP8_SMALLEST_NORMAL = 2.0**-6
_ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 leaves the nearest integer in its low bits."""


def nearest_integers(values: Value) -> Value:
    """As int32, for magnitudes below 2 ** 22. A tie goes to the even one."""
    return (values + _ROUNDER).view(I32) - values.code.constant(_ROUNDER, F32).view(I32)


def _from_half(half: Value) -> Value:
    magnitude = half & 0x7FFF
    normal = (magnitude << 13) + _HALF_REBIAS
    bits = (magnitude >= _HALF_INFINITY).where(normal + _HALF_REBIAS, normal)
    bits = (magnitude < _HALF_SMALLEST_NORMAL).where((magnitude.to(F32) * 2.0**-24).view(I32), bits)
    return bits | ((half & 0x8000) << 16)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to the nearest even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def _to_half(bits: Value) -> Value:
    magnitude = bits & MAGNITUDE
    normal = _drop_bits(magnitude.min(_HALF_MAX_AS_FLOAT) - _HALF_REBIAS, 13)
    # Next to 0.5, float32's spacing is that of the subnormal halves, so the addition does the rounding.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - _ONE_HALF
    half = (magnitude < _HALF_REBIAS + (_HALF_SMALLEST_NORMAL << 13)).where(subnormal, normal)
    special = (magnitude - _INFINITY).min(1) | _HALF_INFINITY
    return (magnitude >= _INFINITY).where(special, half) | ((bits >> 16) & 0x8000)


def _to_bfloat(bits: Value) -> Value:
    is_nan = (bits & MAGNITUDE) > _INFINITY
    return is_nan.where((bits >> 16) | 1, _drop_bits(bits, 16))


def from_fp8(codes: Value) -> Value:
    """The e4m3 floats in the low bytes of 32-bit lanes."""
    as_if_normal = ((codes & 0x7F) << 20) + _FP8_REBIAS
    # This is the smaller of the two just where the code is subnormal.
    as_if_subnormal = as_if_normal.view(F32).multiply_add(2, -_FP8_SMALLEST_NORMAL).view(I32)
    return (as_if_normal.min(as_if_subnormal) | ((codes & 0x80) << 24)).view(F32)


def rounded_to_fp8(values: Value) -> Value:
    """For values within e4m3's range."""
    bits = values.view(I32)
    smallest = values.code.constant(_FP8_SMALLEST_NORMAL, F32).view(I32)
    # Next to this number, float32's spacing is that of e4m3 next to the value, so the addition does the rounding.
    rounder = ((bits & _INFINITY).max(smallest) + (20 << 23) + (1 << 22)).view(F32)
    return values + rounder - rounder


class Floats:
    """An array of `dtype`, read and written as float32."""

    def __init__(self, code: Code, address: Value, dtype: torch.dtype) -> None:
        self.start: Pointer = code.pointer(address, F32 if dtype == torch.float32 else I16)
        self._dtype = dtype

    @classmethod
    def at(cls, start: Pointer, dtype: torch.dtype) -> Self:
        return cls(start.code, Value(start.code, start.code.builder.ptrtoint(start.raw, I64)), dtype)

    @classmethod
    def on_the_stack(cls, code: Code, dtype: torch.dtype, count: int) -> Self:
        return cls.at(code.stack(F32, count), dtype)

    def load(self, offset: Value, lanes: int | None, count: Value | None = None) -> Value:
        stored = (self.start + offset).load(lanes, count)
        if self._dtype == torch.float32:
            return stored
        if self._dtype == torch.float16 and stored.code.converts_halves:
            builder, is_vector = stored.code.builder, bool(lanes)
            half, single = (ir.VectorType(each, lanes) if is_vector else each for each in (ir.HalfType(), F32))
            return Value(stored.code, builder.fpext(builder.bitcast(stored.raw, half), single))
        bits = stored.to(I32, signed=False)
        return (_from_half(bits) if self._dtype == torch.float16 else bits << 16).view(F32)

    def prefetch(self, offset: Value, level: int) -> None:
        (self.start + offset).prefetch(level)

    def store(self, offset: Value, values: Value, count: Value | None = None) -> None:
        if self._dtype == torch.float16 and values.code.converts_halves and values.lanes:
            bits, builder = values.view(I32), values.code.builder
            is_finite = (bits & MAGNITUDE) < _INFINITY
            limited = is_finite.where(values.max(-_HALF_MAX).min(_HALF_MAX), values)
            halves = builder.fptrunc(limited.raw, ir.VectorType(ir.HalfType(), values.lanes))
            values = Value(values.code, builder.bitcast(halves, ir.VectorType(I16, values.lanes)))
        elif self._dtype != torch.float32:
            values = (_to_half if self._dtype == torch.float16 else _to_bfloat)(values.view(I32)).to(I16)
        (self.start + offset).store(values, count)
