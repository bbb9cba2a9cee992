"""The quantized and pruned ops in standard ONNX, with their weights still packed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21 as op
from torch import Tensor

from fxcompress import kernels
from fxcompress.formats.packing import unpack
from fxcompress.formats.portable import Digits, digits_of, to_parts
from fxcompress.formats.pruned import SparseFormat
from fxcompress.formats.quantized import (
    FP8,
    SMALLEST_PEAK,
    ActivationFormat,
    QuantizedWeight,
    WeightFormat,
)
from fxcompress.formats.tiles import PANEL
from fxcompress.formats.windows import Window
from fxcompress.kernels.pruned_call import Formats

OPSET = 21
"""The first with 4-bit types and blocked DequantizeLinear."""

_FLOAT, _UINT8, _INT64 = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT64
_LONGEST_EXACT_SUM = 2**31 // 255**2
"""Columns for which MatMulInteger's 32-bit sum of two uint8 factors cannot overflow."""


def _constant(tensor: Tensor, bits: int | None = None) -> Any:
    """Narrow types are stored as they are. `bits` of 4 packs byte codes into ONNX's uint4."""
    if bits == 4:
        packed = Digits("codes", 16).packed(tensor.flatten()).numpy()
        return op.Constant(value=ir.PackedTensor(packed, ir.DataType.UINT4, shape=list(tensor.shape)))
    return op.Constant(value=ir.tensor(tensor.contiguous()))


def _filled(tensor: Tensor) -> Any:
    """For one whose values are all the same."""
    return op.Expand(_constant(tensor.flatten()[0]), list(tensor.shape))


def _number(value: float) -> Any:
    return op.Constant(value_float=value)


def _narrow(values: Any, dtype: ir.DataType) -> Any:
    if dtype == _FLOAT:
        return values
    limit = torch.finfo(torch.float16).max
    return op.Cast(op.Where(op.IsInf(values), values, op.Clip(values, _number(-limit), _number(limit))), to=dtype)


def _reshape_last(values: Any, axes: int, shape: list[int]) -> Any:
    """Give the last `axes` axes a new shape."""
    return op.Reshape(
        values, op.Concat(op.Shape(values, end=-axes), op.Constant(value_ints=shape), axis=0), allowzero=1
    )


def _in_groups(values: Any, width: int, group: int) -> Any:
    if missing := -width % group:
        values = op.Pad(values, [0, missing], None, [-1])
    return _reshape_last(values, 1, [(width + missing) // group, group])


def _ungrouped(groups: Any, width: int, group: int) -> Any:
    missing = -width % group
    values = _reshape_last(groups, 2, [width + missing])
    return op.Slice(values, [0], [width], [-1]) if missing else values


def _quantize_rows(values: Any, format: ActivationFormat) -> tuple[Any, Any]:
    """Float codes and scales along the last axis."""
    if format.peak is None:
        peak, clipped = op.Max(op.ReduceMax(op.Abs(values), [-1]), _number(SMALLEST_PEAK)), values
    else:
        peak, clipped = _number(format.peak), op.Clip(values, _number(-format.peak), _number(format.peak))
    scaled = op.Mul(clipped, op.Div(_number(format.limit), peak))
    codes = op.Cast(op.Cast(scaled, to=ir.DataType.FLOAT8E4M3FN), to=_FLOAT) if format.fp8 else op.Round(scaled)
    total = op.ReduceSum(values, [-1])  # ReduceMax may lose a NaN
    return codes, op.Add(op.Div(peak, _number(format.limit)), op.Sub(total, total))


class _Weight:
    """The constants of one weight, each made once. A table is stored by row, so that an embedding can gather it."""

    def __init__(self, weight: QuantizedWeight, is_table: bool) -> None:
        self.format = format = weight.format
        self.balance = [_constant(part) for part in weight.balance or ()]
        self._is_table = is_table = is_table or format.bits < 4  # ONNX has no types for those
        # ONNX Runtime's default zero is not the midpoint for unsigned codes, so zeros are always given.
        zeros = weight.all_zeros()
        if is_table:
            parts = to_parts(weight)
            self._digits = {digits: _constant(parts[digits.name]) for digits in digits_of(format)}
            self._scales, self._zeros = (
                _constant(weight.scales),
                _constant(zeros) if weight.zeros is not None else _filled(zeros),
            )
        else:
            dtype = FP8 if format.fp8 else torch.uint8
            self._codes, self._zeros = (_constant(part.view(dtype).T, format.bits) for part in (weight.codes, zeros))
            self._scales = _constant(weight.scales.T)

    def _unpacked(self, indices: Any = None) -> Any:
        """Rows of a table, a code to an element."""
        parts = []
        for digits, stored in self._digits.items():
            rows = stored if indices is None else op.Gather(stored, indices)
            if self.format.fp8:  # Gather takes no fp8, so the table holds bytes
                values = _constant(torch.arange(256, dtype=torch.uint8).view(FP8).float())
                return op.Gather(values, op.Cast(rows, to=ir.DataType.INT32))
            if self.format.bits == 8:
                return rows
            powers, radix, unit = (
                _constant(torch.tensor(each, dtype=torch.int32)) for each in (digits.powers, *digits[1:])
            )
            each = op.Mod(op.Div(op.Unsqueeze(op.Cast(rows, to=ir.DataType.INT32), [-1]), powers), radix)
            parts.append(_ungrouped(op.Mul(each, unit), self.format.columns, len(digits.powers)))
        return op.Cast(functools.reduce(op.Add, parts), to=_UINT8)

    def by_column(self) -> tuple[Any, Any, Any]:
        """Codes [columns, rows], and float32 scales and zeros [groups, rows]. A runtime folds this at load."""
        parts = op.Cast(self._scales, to=_FLOAT), self._zeros
        if not self._is_table:
            return self._codes, *parts
        codes, scales, zeros = (op.Transpose(part, perm=[1, 0]) for part in (self._unpacked(), *parts))
        if self.format.fp8:
            codes, zeros = (op.Cast(part, to=ir.DataType.FLOAT8E4M3FN) for part in (codes, zeros))
        return codes, scales, zeros

    def gather(self, indices: Any) -> Any:
        width, group = self.format.columns, self.format.group_width
        codes = op.Cast(self._unpacked(indices), to=_FLOAT)
        scales, zeros = (
            op.Unsqueeze(op.Cast(op.Gather(part, indices), to=_FLOAT), [-1]) for part in (self._scales, self._zeros)
        )
        values = _ungrouped(op.Mul(op.Sub(_in_groups(codes, width, group), zeros), scales), width, group)
        return op.Mul(values, self.balance[1]) if self.balance else values


def _integer_product(x: Any, weight: _Weight, activations: ActivationFormat) -> Any:
    # Both factors are unsigned: ONNX Runtime's uint8 x int8 kernel saturates on processors without VNNI.
    codes, scales, zeros = weight.by_column()
    inputs, input_scales = _quantize_rows(x, activations)
    unsigned = op.Cast(op.Add(inputs, _number(128)), to=_UINT8)
    sums = op.MatMulInteger(unsigned, codes, _constant(torch.tensor(128, dtype=torch.uint8)), op.Squeeze(zeros, [0]))
    return op.Mul(op.Mul(op.Cast(sums, to=_FLOAT), op.Squeeze(scales, [0])), input_scales)


def _float_product(x: Any, weight: _Weight, activations: ActivationFormat) -> Any:
    width = weight.format.columns
    if activations.quantized:
        group = min(activations.group or width, width)
        x = _ungrouped(op.Mul(*_quantize_rows(_in_groups(x, width, group), activations)), width, group)
    return op.MatMul(x, op.DequantizeLinear(*weight.by_column(), axis=0, block_size=weight.format.group_width))


def _slot_columns(indices: Any, format: SparseFormat) -> Any:
    """As `formats.pruned.slot_columns`, with the rows that fill the last panel."""
    rows, slots = format.panels * PANEL, op.Range(0, format.slots, 1)
    if format.tiled:
        columns = op.Add(
            op.Mul(op.Gather(op.Cast(indices, to=_INT64), op.Div(slots, PANEL), axis=1), PANEL), op.Mod(slots, PANEL)
        )
        return op.Gather(columns, op.Div(op.Range(0, rows, 1), PANEL))
    words = op.Unsqueeze(op.Transpose(op.Cast(indices, to=ir.DataType.UINT32), perm=[0, 2, 1]), [-1])
    shifts = op.Cast(op.Range(0, 32, format.bits), to=ir.DataType.UINT32)
    offsets = op.Mod(op.Cast(op.BitShift(words, shifts, direction="RIGHT"), to=_INT64), 1 << format.bits)
    return op.Add(op.Reshape(offsets, [rows, format.slots]), op.Mul(op.Div(slots, format.kept), format.window))


def _pruned_product(x: Any, values: Any, indices: Any, formats: Formats) -> Any:
    """`values` are float32 [rows, slots]. A runtime folds the dense weight at load, and the file stays small."""
    sparse = formats.sparse
    columns = op.Slice(_slot_columns(indices, sparse), [0], [sparse.rows], [0])
    dense = op.ScatterElements(op.ConstantOfShape([sparse.rows, sparse.reach]), columns, values, axis=1)
    if formats.activations.quantized:
        x = op.Mul(*_quantize_rows(x, formats.activations))
    return op.MatMul(x, op.Transpose(op.Slice(dense, [0], [sparse.columns], [1]), perm=[1, 0]))


def translations(tensors: Mapping[str, Tensor], tables: set[str]) -> dict[Any, Callable[..., Any]]:
    """The translation table for one export. Both arguments go by the name of a packed weight's graph input."""
    weights: dict[str, _Weight] = {}

    def find(packed: ir.Value, format: str) -> _Weight:
        name = str(packed.name)
        if name not in weights:
            weights[name] = _Weight(unpack(tensors[name], WeightFormat.parse(format)), name in tables)
        return weights[name]

    def linear(x: Any, weight: Any, bias: Any, format: str, activations: str) -> Any:
        found, rounding, dtype = find(weight, format), ActivationFormat.parse(activations), x.dtype
        x = op.Cast(x, to=_FLOAT)
        if found.balance:
            x = op.Mul(op.Sub(x, found.balance[0]), found.balance[1])
        per_channel = found.format.bits == 8 and found.format.groups == 1 and found.format.columns <= _LONGEST_EXACT_SUM
        is_integer = per_channel and rounding.quantized and not rounding.fp8 and not rounding.group
        result = _integer_product(x, found, rounding) if is_integer else _float_product(x, found, rounding)
        for addend in [*found.balance[2:], *([] if bias is None else [op.Cast(bias, to=_FLOAT)])]:
            result = op.Add(result, addend)
        return _narrow(result, dtype)

    def convolution(
        x: Any, weight: Any, bias: Any, residual: Any, window: str, format: str, activations: str, low: Any, high: Any
    ) -> Any:
        """ONNX's own Conv takes the inputs unrounded. To round each patch, a graph would have to copy them all out."""
        found, (kernel, stride, before, after, dilation, groups), dtype = (
            find(weight, format),
            Window.parse(window),
            x.dtype,
        )
        matrix, addends = (
            found.gather(op.Range(0, found.format.rows, 1)),
            [] if bias is None else [op.Cast(bias, to=_FLOAT)],
        )
        if found.balance:
            addends.append(op.Sub(found.balance[2], op.MatMul(matrix, found.balance[0])))
        axes = len(kernel) + 1
        filters = op.Transpose(op.Reshape(matrix, [found.format.rows, *kernel, -1]), perm=[0, axes, *range(1, axes)])
        is_batched, x = len(x.shape) > axes, op.Cast(x, to=_FLOAT)
        settings = {"strides": stride, "pads": before + after, "dilations": dilation, "group": groups}
        addend = functools.reduce(op.Add, addends) if addends else None
        result = op.Conv(x if is_batched else op.Unsqueeze(x, [0]), filters, addend, kernel_shape=kernel, **settings)
        result = result if is_batched else op.Squeeze(result, [0])
        result = result if residual is None else op.Add(result, op.Cast(residual, to=_FLOAT))
        if (low, high) != (None, None):
            bounds = (None if each is None else _number(float(each)) for each in (low, high))
            result = op.Relu(result) if (low, high) == (0, None) else op.Clip(result, *bounds)
        return _narrow(result, dtype)

    def embedding(indices: Any, weight: Any, format: str, dtype: int) -> Any:
        return _narrow(find(weight, format).gather(indices), ir.DataType(dtype))

    def pruned(x: Any, weight: Any, indices: Any, bias: Any, sparsity: str, format: str, activations: str) -> Any:
        formats = Formats.parse(sparsity, format, activations)
        if formats.values:
            values = find(weight, format).gather(op.Range(0, formats.sparse.rows, 1))
        else:
            values = op.Reshape(op.Transpose(op.Cast(weight, to=_FLOAT), perm=[0, 2, 1]), [-1, formats.sparse.slots])
            values = op.Slice(values, [0], [formats.sparse.rows], [0])
        result = _pruned_product(op.Cast(x, to=_FLOAT), values, indices, formats)
        return _narrow(result if bias is None else op.Add(result, op.Cast(bias, to=_FLOAT)), x.dtype)

    return {
        kernels.quantized_linear: linear,
        kernels.quantized_convolution: convolution,
        kernels.quantized_embedding: embedding,
        kernels.pruned_linear: pruned,
    }
