"""Generate and launch the kernel of a sweep."""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.vector import F32, I8, I32, I64, Code, Value, Variable
from fxcompress.kernels.sweeps import TOTALS, Sweep

_ARGUMENTS = ("pieces", "table", "totals", "claimed", "count", "stride")
_pack_arguments = struct.Struct(f"{len(_ARGUMENTS)}Q").pack

_LANES = 16
"""The same on every processor, so that ranks on different ones get the same totals."""
_BYTE = 8
_AHEAD = 512
"""Entries by which fetching leads reading."""

_MEANINGS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"sqrt": Value.sqrt, "max": Value.max, "min": Value.min, "sum": operator.add, "least": Value.min},
    "if_negative": lambda test, chosen, otherwise: (test < 0).where(chosen, otherwise),
}


def _bit_of(lane: int) -> int:
    return lane ^ (_BYTE - 1)


class SweepKernel:
    def __init__(self, sweep: Sweep, code: Code) -> None:
        self.code, self._sweep, self._at = code, sweep, code.arguments(_ARGUMENTS)
        at = self._at
        with code.tasks(), code.claims(code.pointer(at["claimed"], I64), at["count"], code.index(1)) as piece:
            row, start, padded, real = ((code.pointer(at["pieces"], I64) + (piece * 4 + k)).load() for k in range(4))
            table = code.pointer(at["table"], I64) + row * (1 + len(sweep.forms))
            with code.when(table.load() > 0):
                self._addresses = [(table + (1 + k)).load() for k in range(len(sweep.forms))]
                self._numbers = {
                    k: code.pointer(address, F32).load()
                    for k, address in enumerate(self._addresses)
                    if sweep.forms[k].kind == "number"
                }
                whole = start + (real & -_LANES)
                main = self._pass(start, whole, _LANES, None)
                rest = self._pass(whole, start + padded, _BYTE, start + real)
                for k, op in enumerate(sweep.totals):
                    total = _MEANINGS[op](main[k], rest[k])
                    (code.pointer(at["totals"], F32) + (at["count"] * k + piece)).store(total)

    def _pass(self, start: Value, stop: Value, lanes: int, real_end: Value | None) -> list[Value]:
        code, sweep = self.code, self._sweep
        totals = [Variable(code.constant(TOTALS[op], F32, lanes)) for op in sweep.totals]
        with code.loop(start, stop, lanes) as position:
            count = None if real_end is None else real_end - position
            values: list[Any] = []
            for op, terms, number in sweep.terms:
                inputs = [values[each] for each in terms]
                if op in TOTALS:
                    totals[int(number)].value = _MEANINGS[op](totals[int(number)].value, *inputs)
                    values.append(None)
                elif op in _MEANINGS:
                    values.append(_MEANINGS[op](*inputs))
                elif op == "number":
                    values.append(code.constant(number, F32, lanes))
                else:
                    values.append(getattr(self, f"_{op}")(int(number), position, lanes, count, *inputs))
        return [each.value.folded(_MEANINGS[op]).scalars()[0] for each, op in zip(totals, sweep.totals, strict=True)]

    def _floats(self, operand: int, count: Value | None) -> tuple[Floats, Value | None]:
        kind, dtype = self._sweep.forms[operand]
        return Floats(self.code, self._addresses[operand], dtype), count if kind == "array" else None

    def _input(self, operand: int, position: Value, lanes: int, count: Value | None) -> Value:
        if operand in self._numbers:
            return self._numbers[operand].splat(lanes)
        floats, count = self._floats(operand, count)
        floats.prefetch(position + _AHEAD, level=1)
        return floats.load(position, lanes, count)

    def _store(self, operand: int, position: Value, lanes: int, count: Value | None, value: Value) -> Value:
        floats, count = self._floats(operand, count)
        floats.store(position, value, count)
        return floats.load(position, lanes, count)

    def _is_real(self, _: int, position: Value, lanes: int, count: Value | None) -> Value:
        ones = self.code.constant(1, F32, lanes)
        return ones if count is None else (self.code.lane_numbers(lanes) < count.to(I32)).where(ones, 0)

    def _address(self, operand: int, *_: Any) -> Value:
        return self._addresses[operand]

    def _signs(self, operand: int, position: Value, lanes: int, _: Value | None, scales: Value) -> Value:
        code = self.code
        to_the_top = code.vector([code.constant(31 - _bit_of(lane), I32) for lane in range(lanes)])

        def line(offset: Value | int) -> Value:
            bits = code.pointer(self._addresses[operand] + offset + (position >> 3), ir.IntType(lanes)).load()
            flips = (~bits.to(I32, signed=False) << to_the_top) & -(1 << 31)
            return (flips ^ code.pointer(scales + offset, I32).load()).view(F32)

        if self._sweep.lines == 1:
            return line(0)
        total, stride = Variable(line(0)), self._at["stride"]
        with code.loop(stride, stride * self._sweep.lines, stride) as offset:
            total.value += line(offset)
        return total.value

    def _pack(self, operand: int, position: Value, lanes: int, _: Value | None, value: Value) -> None:
        is_plus = value.shuffled(value, [_bit_of(lane) for lane in range(lanes)]) >= 0
        (self.code.pointer(self._addresses[operand], I8) + (position >> 3)).store(is_plus.view(I8))


@functools.cache
def _kernel(target: Target, sweep: Sweep) -> Kernel:
    return Kernel(SweepKernel(sweep, Code(target.converts_halves)).code, target)


def run_sweep(sweep: Sweep, pieces: Tensor, table: Tensor, totals: Tensor, stride: int) -> None:
    claimed, addresses = ctypes.c_int64(), (each.data_ptr() for each in (pieces, table, totals))
    arguments = _pack_arguments(*addresses, ctypes.addressof(claimed), len(pieces), stride)
    _kernel(host_target(), sweep).run(min(torch.get_num_threads(), len(pieces)), arguments)
