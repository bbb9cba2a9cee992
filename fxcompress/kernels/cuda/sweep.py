"""A sweep on CUDA. The kernel gets it as constant text, a term to a line, and unrolls the terms when it is compiled."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.kernels.cuda.formulas import apply, index_at, length, number_at, op_at
from fxcompress.kernels.cuda.results import narrow
from fxcompress.kernels.formulas import Term
from fxcompress.kernels.sweeps import HAVE_OPERANDS, TOTALS, Sweep

_TILE = tl.constexpr(1024)


@functools.cache
def _text_of(sweep: Sweep) -> str:
    def line(term: Term) -> str:
        op, terms, number = term
        if op not in HAVE_OPERANDS:
            return " ".join(map(str, (op, *(terms or [number]))))
        kind, dtype = sweep.forms[int(number)]
        op = "uniform" if op == "input" and kind == "number" else op
        return " ".join(map(str, (op, number, FLOAT_TYPES.index(dtype), int(kind == "padded"), *terms)))

    return "\n".join(map(line, sweep.terms))


@triton.constexpr_function
def _totals_before(text: str, at: int) -> int:
    return sum(line.split()[0] in ("sum", "least") for line in text.splitlines()[:at])


@triton.jit
def _floats(address: tl.tensor, type: tl.constexpr) -> tl.tensor:
    """`type` is a position in `FLOAT_TYPES`."""
    return address.to(tl.pointer_type(tl.float32 if type == 0 else tl.float16 if type == 1 else tl.bfloat16))


@triton.jit
def _signs(bits: tl.tensor, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Each entry loads its byte, from the cache. Sharing it between threads would take shared memory."""
    packed = tl.load(bits.to(tl.pointer_type(tl.uint8)) + (places >> 3), mask=inside, other=0).to(tl.int32)
    return tl.where((packed & (128 >> (places & 7).to(tl.int32))) != 0, 1.0, -1.0)


@triton.jit
def _pack(bits: tl.tensor, values: tl.tensor, first: tl.tensor, padded_end: tl.tensor) -> None:
    shares = tl.where(values.to(tl.int32, bitcast=True) >= 0, 128 >> (tl.arange(0, _TILE) & 7), 0)
    packed, bytes = tl.sum(shares.reshape(_TILE // 8, 8), 1).to(tl.uint8), tl.arange(0, _TILE // 8)
    tl.store(bits.to(tl.pointer_type(tl.uint8)) + (first >> 3) + bytes, packed, mask=first + bytes * 8 < padded_end)


@triton.jit
def _tile(
    text: tl.constexpr,
    addresses: tl.tuple,
    totals: tl.tuple,
    first: tl.tensor,
    padded_end: tl.tensor,
    real_end: tl.tensor,
    stride: tl.tensor,
    lines: tl.constexpr,
) -> tl.tuple:
    places = first + tl.arange(0, _TILE)
    masks = places < real_end, places < padded_end
    values, results = (), ()
    for at in tl.static_range(length(text)):
        if op_at(text, at) == "number":
            value = tl.full((), number_at(text, at), tl.float32)
        elif op_at(text, at) == "is_real":
            value = masks[0].to(tl.float32)
        elif op_at(text, at) == "address":
            value = addresses[index_at(text, at)]
        elif op_at(text, at) == "uniform":
            value = tl.load(_floats(addresses[index_at(text, at)], 0))
        elif op_at(text, at) == "input":
            value = _floats(addresses[index_at(text, at)], index_at(text, at, 2)) + places
            value = tl.load(value, mask=masks[index_at(text, at, 3)], other=0.0).to(tl.float32)
        elif op_at(text, at) == "signs":
            value = _signs(addresses[index_at(text, at)], places, masks[1])
        elif op_at(text, at) == "lines":
            value = tl.zeros((_TILE,), tl.float32)
            for line in range(lines):
                scale = tl.load(_floats(values[index_at(text, at, -1)] + line * stride, 0))
                value += _signs(addresses[index_at(text, at)] + line * stride, places, masks[1]) * scale
        elif op_at(text, at) == "store":
            targets = _floats(addresses[index_at(text, at)], index_at(text, at, 2)) + places
            value = narrow(values[index_at(text, at, -1)], targets.dtype.element_ty)
            tl.store(targets, value, mask=masks[index_at(text, at, 3)])
            value = value.to(tl.float32)
        elif op_at(text, at) == "pack":
            value = values[index_at(text, at, -1)]
            _pack(addresses[index_at(text, at)], value, first, padded_end)
        elif op_at(text, at) == "sum":
            value = totals[_totals_before(text, at)] + tl.where(masks[1], values[index_at(text, at)], 0.0)
            results += (value,)  # type: ignore[assignment]
        elif op_at(text, at) == "least":
            value = tl.where(masks[1], values[index_at(text, at)], float("inf"))
            value = tl.minimum(totals[_totals_before(text, at)], value)
            results += (value,)  # type: ignore[assignment]
        elif op_at(text, at) == "if_positive":
            value = values[index_at(text, at)] > 0
            value = tl.where(value, values[index_at(text, at, 2)], values[index_at(text, at, 3)])
        else:
            value = apply(op_at(text, at), values[index_at(text, at)], values[index_at(text, at, -1)])
        values += (value,)  # type: ignore[assignment]
    return results


@triton.jit(do_not_specialize=["count", "stride"])
def sweep_kernel(
    pieces: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    text: tl.constexpr,
    operands: tl.constexpr,
    empty_totals: tl.constexpr,
    lines: tl.constexpr,
) -> None:
    """A program takes one piece. `empty_totals` has a line for each total, with its op and first value."""
    piece = tl.program_id(0).to(tl.int64)
    table += tl.load(pieces + 4 * piece) * (1 + operands)
    if tl.load(table) != 0:
        start, padded = tl.load(pieces + 4 * piece + 1), tl.load(pieces + 4 * piece + 2)
        real = tl.load(pieces + 4 * piece + 3)
        addresses, totals = (), ()
        for at in tl.static_range(operands):
            addresses += (tl.load(table + 1 + at),)  # type: ignore[assignment]
        for at in tl.static_range(length(empty_totals)):
            totals += (tl.full((_TILE,), number_at(empty_totals, at), tl.float32),)  # type: ignore[assignment]
        for first in range(start, start + padded, _TILE):
            totals = _tile(text, addresses, totals, first, start + padded, start + real, stride.to(tl.int64), lines)
        for at in tl.static_range(length(empty_totals)):
            total = tl.sum(totals[at]) if op_at(empty_totals, at) == "sum" else tl.min(totals[at])
            tl.store(out + at * count + piece, total)


def launch(sweep: Sweep, pieces: Tensor, table: Tensor, totals: Tensor, stride: int) -> None:
    constants = _text_of(sweep), len(sweep.forms), "\n".join(f"{op} {TOTALS[op]}" for op in sweep.totals), sweep.lines
    sweep_kernel[(len(pieces),)](pieces, table, totals, len(pieces), stride, *constants, enable_fp_fusion=False)


def run_sweep(sweep: Sweep, pieces: Tensor, table: Tensor, totals: Tensor, stride: int) -> None:
    with torch.cuda.device(pieces.device):
        launch(sweep, pieces, table, totals, stride)
