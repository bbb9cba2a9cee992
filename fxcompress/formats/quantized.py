"""What a quantized weight and a quantized activation mean, apart from any memory layout."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.bit_fields import CHUNK

GROUP_MULTIPLE = 16
"""Groups hold whole vectors on every instruction set."""

LARGEST_GROUP = 1 << 16
"""Columns whose products fit a 32-bit sum: 65,536 * 255 * 127 is below 2 ** 31."""

WIDTHS = 1, 2, 3, 4, 8
BITS_OF_TYPE = {"fp8": 8, "ternary": 2, "binary": 1}

FP8 = torch.float8_e4m3fn
FP8_LIMIT = 448

SMALLEST_PEAK = 2.0**-119
"""The floor under a group's largest activation, which keeps its scale and the inverse normal numbers."""

_SIZE = r"([1-9]\d{0,9})"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def in_groups(values: Tensor, group: int) -> Tensor:
    """Split the last axis into [groups, group], padding a ragged last group with zeros."""
    missing = -values.shape[-1] % group
    return (F.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, group))


def _check_group(group: int | None) -> None:
    if group is not None and (not 0 < group <= LARGEST_GROUP or group % GROUP_MULTIPLE):
        raise ValueError(f"a group must be a multiple of {GROUP_MULTIPLE} up to {LARGEST_GROUP}, not {group}")


def _check_narrow_group(group: int | None, bits: int) -> None:
    if bits < 4 and group and group % CHUNK:
        raise ValueError(f"with fewer than 4 bits to a weight, a group must be a multiple of {CHUNK}, not {group}")


def _grouped(number: str, group: int | None) -> str:
    return f"{number}/{group}" if group else number


@dataclass(frozen=True)
class WeightFormat:
    """The shape and number format of a weight. Ops take its text form: "768x3072 int4/64 asymmetric"."""

    rows: int
    columns: int
    bits: int
    group: int | None = None
    """Columns that share a scale. None is one scale per row."""
    symmetric: bool = True
    balanced: bool = False
    """Whether a `Balance` comes with the codes."""
    fp8: bool = False
    """Whether the codes are e4m3 floats, not integers."""
    ternary: bool = False

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS:
            raise ValueError(f"weights have 1, 2, 3, 4 or 8 bits, not {self.bits}")
        if self.ternary and (self.bits != 2 or not self.symmetric):
            raise ValueError("ternary weights have 2 bits and are symmetric")
        if self.binary and not self.symmetric:
            raise ValueError("binary weights are symmetric")
        if self.fp8 and (self.bits != 8 or not self.symmetric):
            raise ValueError("fp8 weights have 8 bits and are symmetric")
        _check_group(self.group)
        _check_narrow_group(self.group, self.bits)

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def parse(cls, text: str) -> Self:
        numbers = r"(int[2-9]|fp8|ternary|binary)"
        found = re.fullmatch(rf"{_SIZE}x{_SIZE} {numbers}(?:/{_SIZE})?( asymmetric)?( balanced)?", text)
        if not found:
            raise ValueError(f"{text!r} is not a weight format such as '768x3072 int4/64 asymmetric'")
        rows, columns, number, group, asymmetric, balanced = found.groups()
        flags = not asymmetric, bool(balanced), number == "fp8", number == "ternary"
        bits = BITS_OF_TYPE.get(number) or int(number[-1])
        return cls(int(rows), int(columns), bits, int(group) if group else None, *flags)

    @property
    def binary(self) -> bool:
        """Whether each weight is its scale or minus that. The codes are 2 and 0, around a zero of 1."""
        return self.bits == 1

    @property
    def scheme(self) -> str:
        """The text form without the shape."""
        number = "fp8" if self.fp8 else "ternary" if self.ternary else "binary" if self.binary else f"int{self.bits}"
        return _grouped(number, self.group) + " asymmetric" * (not self.symmetric) + " balanced" * self.balanced

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.scheme}"

    @property
    def group_width(self) -> int:
        return min(self.group or self.columns, self.columns)

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_width)

    @property
    def midpoint(self) -> int:
        """The code for zero in a symmetric integer format."""
        return (self.largest_code + 1) // 2

    @property
    def largest_code(self) -> int:
        return 2 if self.binary or self.ternary else (1 << self.bits) - 1


@dataclass(frozen=True)
class ActivationFormat:
    """How a linear op rounds its input. Ops take its text form: "float", "int8", "int4/64" or "fp8 static 2.5"."""

    quantized: bool
    group: int | None = None
    """Columns that share a scale. None is one scale per token."""
    fp8: bool = False
    bits: int = 8
    peak: float | None = None
    """The fixed magnitude that gets the largest code. Larger values are clipped to it."""

    def __post_init__(self) -> None:
        _check_group(self.group)
        if self.peak is not None and (self.group or not SMALLEST_PEAK <= self.peak <= torch.finfo(torch.float32).max):
            raise ValueError("a static range is one positive, finite number, and has no groups")

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(rf"float|(int8|int4|fp8)(?:/{_SIZE})?(?: static (\d[\d.e+-]{{0,30}}))?", text)
        if not found:
            known = "use 'float', 'int8', 'int4', 'fp8' or, grouped, 'int8/64'"
            raise ValueError(f"{text!r} is not an activation format: {known}")
        number, group, peak = found.groups()
        bits = 4 if number == "int4" else 8
        return cls(text != "float", int(group) if group else None, number == "fp8", bits, float(peak) if peak else None)

    def __str__(self) -> str:
        static = "" if self.peak is None else f" static {self.peak!r}"
        return _grouped("fp8" if self.fp8 else f"int{self.bits}", self.group) + static if self.quantized else "float"

    @property
    def limit(self) -> int:
        """The code that a group's largest value gets. The lowest integer is left out, so codes can be negated."""
        return FP8_LIMIT if self.fp8 else (1 << (self.bits - 1)) - 1

    def check_fits(self, weights: WeightFormat) -> None:
        if self.quantized and self.fp8 != weights.fp8:
            raise ValueError(f"'{self}' activations need {'fp8' if self.fp8 else 'integer'} weights")
        if weights.group and self.group and weights.group != self.group:
            raise ValueError(f"'{self}' activations must have the same group as the weights, {weights.group}")
        _check_narrow_group(self.group, weights.bits)

    def round(self, x: Tensor) -> Tensor:
        """The float32 values that this format holds for `x`. A NaN or an infinity turns its group into NaN."""
        if not self.quantized:
            return x
        width = x.shape[-1]
        grouped = in_groups(x, min(self.group or width, width))
        peak = grouped.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK)
        if self.peak is not None:
            grouped, peak = grouped.clamp(-self.peak, self.peak), peak - peak + self.peak
        limit = torch.full_like(peak, self.limit)  # CUDA would multiply by a plain number's inverse
        scaled = grouped * (limit / peak)
        codes = scaled.to(FP8).float() if self.fp8 else scaled.round()
        return (codes * (peak / limit)).flatten(-2)[..., :width]


class Balance(NamedTuple):
    """Moves the offset and the outlier channels of a layer's input out of the way of rounding.

    x @ W.T equals ((x - centre) * gain) @ (W / gain).T + shift, where shift is W @ centre. All three are float32.
    """

    centre: Tensor
    gain: Tensor
    shift: Tensor


@dataclass(frozen=True)
class QuantizedWeight:
    """The weight (codes - zeros) * scales, times the balance's gain if it has one."""

    format: WeightFormat
    codes: Tensor
    """uint8 [rows, columns], one code to a byte."""
    scales: Tensor
    """bfloat16 [rows, groups]: half the size of float32, with the same range."""
    zeros: Tensor | None = None
    """uint8 [rows, groups], or None where the format is symmetric."""
    balance: Balance | None = None

    def rows(self, start: int = 0, stop: int | None = None, step: int = 1) -> "QuantizedWeight":
        taken = slice(start, stop, step)
        codes, zeros = self.codes[taken].contiguous(), None if self.zeros is None else self.zeros[taken]
        balance = self.balance and self.balance._replace(shift=self.balance.shift[taken])
        return QuantizedWeight(replace(self.format, rows=len(codes)), codes, self.scales[taken], zeros, balance)

    def all_zeros(self) -> Tensor:
        """`zeros`, also where the format is symmetric."""
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 0 if self.format.fp8 else self.format.midpoint, dtype=torch.uint8)

    def grid_values(self) -> Tensor:
        """The float32 values of the codes, which multiply a balanced input."""
        codes = in_groups(self.codes, self.format.group_width)
        values = codes.view(FP8).float() if self.format.fp8 else codes.float().sub_(self.all_zeros()[..., None])
        return values.mul_(self.scales[..., None]).flatten(1)[:, : self.format.columns]

    def dequantize(self) -> Tensor:
        """The float32 weight that this stands for."""
        values = self.grid_values()
        return values if self.balance is None else values.mul_(self.balance.gain)

    def linear(self, x: Tensor, activations: ActivationFormat) -> Tensor:
        """The float32 product of a float32 input with this weight."""
        if self.balance is None:
            return F.linear(activations.round(x), self.grid_values())
        centre, gain, shift = self.balance
        return F.linear(activations.round((x - centre) * gain), self.grid_values(), shift)


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast float32 results. Finite ones stop at float16's limit, which rounding error alone could pass."""
    if dtype == torch.float16:
        limit = torch.finfo(dtype).max
        values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
    return values.to(dtype)
