"""Generate and launch the kernel of a sweep."""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.vector import F32, I8, I32, I64, Code, Value, Variable
from fxcompress.kernels.sweeps import TOTALS, Sweep, uniform_terms

_ARGUMENTS = ("pieces", "table", "totals", "claimed", "count", "stride", "signs_of_byte", "byte_of_signs")
_pack_arguments = struct.Struct(f"{len(_ARGUMENTS)}Q").pack

_LANES = 16
"""The same on every processor, so that ranks on different ones get the same totals."""
_BYTE = 8
_PARTS = 4
_UNROLLED_LINES = 4
_AHEAD = 256
"""Entries by which fetching leads reading."""

_MEANINGS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"sqrt": Value.sqrt, "max": Value.max, "min": Value.min, "sum": operator.add, "least": Value.min},
    "if_positive": lambda test, chosen, otherwise: (test > 0).where(chosen, otherwise),
}


_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_SIGNS_OF_BYTE = torch.tensor(2.0 * _BITS - 1, dtype=torch.float32, device="cpu")
_BYTE_OF_SIGNS = torch.from_numpy(np.packbits(1 - _BITS, axis=1, bitorder="little"))
"""By the mask of negative lanes. Both tables move work from the vector units, which are the bottleneck."""
_TABLES = _SIGNS_OF_BYTE.data_ptr(), _BYTE_OF_SIGNS.data_ptr()


class _Loop:
    """What a loop keeps in registers."""

    def __init__(self, code: Code, sweep: Sweep, uniform: dict[int, Value], lanes: int) -> None:
        self.lanes, self._ops = lanes, sweep.totals
        self.uniform = {at: value.splat(lanes) for at, value in uniform.items()}
        self.totals = [Variable(code.constant(TOTALS[op], F32, lanes)) for op in sweep.totals]

    def total(self, at: int) -> Value:
        return self.totals[at].value.folded(_MEANINGS[self._ops[at]]).scalars()[0]


class SweepKernel:
    def __init__(self, sweep: Sweep, code: Code) -> None:
        self.code, self._sweep, self._at = code, sweep, code.arguments(_ARGUMENTS)
        at = self._at
        with code.tasks(), code.claims(code.pointer(at["claimed"], I64), at["count"], code.index(1)) as piece:
            row, start, padded, real = ((code.pointer(at["pieces"], I64) + (piece * 4 + k)).load() for k in range(4))
            table = code.pointer(at["table"], I64) + row * (1 + len(sweep.forms))
            with code.when(table.load() > 0):
                self._addresses = [(table + (1 + k)).load() for k in range(len(sweep.forms))]
                self._uniform: dict[int, Value] = {}
                for k in sorted(uniform_terms(sweep.terms, sweep.forms)):
                    self._uniform[k] = self._once(*sweep.terms[k])
                totals = self._piece(start, padded, real)
                for k, total in enumerate(totals):
                    (code.pointer(at["totals"], F32) + (at["count"] * k + piece)).store(total)

    def _piece(self, start: Value, padded: Value, real: Value) -> list[Value]:
        """A core reads faster from several places at once, so a sweep that only reads takes parts in turn."""
        code, ops = self.code, self._sweep.totals
        parts = 1 if any(term.op == "store" for term in self._sweep.terms) else _PARTS
        part = (real // parts) & -_LANES
        main, rest = (_Loop(code, self._sweep, self._uniform, lanes) for lanes in (_LANES, _BYTE))
        with code.loop(start, start + part, _LANES) as position:
            for at in range(parts):
                self._vector(main, position + part * at, None)
        with code.loop(start + part * parts, start + padded, _BYTE) as position:
            self._vector(rest, position, start + real - position)
        return [_MEANINGS[op](main.total(at), rest.total(at)) for at, op in enumerate(ops)]

    def _once(self, op: str, terms: tuple[int, ...], number: float) -> Value:
        if op == "input":
            return self.code.pointer(self._addresses[int(number)], F32).load()
        return _MEANINGS[op](*map(self._uniform.get, terms)) if terms else self.code.constant(number, F32)

    def _vector(self, loop: _Loop, position: Value, count: Value | None) -> None:
        """`count` is the number of real entries from here on, where padding may be near."""
        values: list[Any] = []
        for at, (op, terms, number) in enumerate(self._sweep.terms):
            inputs = [values[each] for each in terms]
            if at in loop.uniform:
                values.append(loop.uniform[at])
            elif op in TOTALS:
                total = loop.totals[int(number)]
                total.value = _MEANINGS[op](total.value, *inputs)
                values.append(None)
            elif op in _MEANINGS:
                values.append(_MEANINGS[op](*inputs))
            else:
                values.append(getattr(self, f"_{op}")(int(number), position, loop.lanes, count, *inputs))

    def _floats(self, operand: int, count: Value | None) -> tuple[Floats, Value | None]:
        kind, dtype = self._sweep.forms[operand]
        return Floats(self.code, self._addresses[operand], dtype), count if kind == "array" else None

    def _input(self, operand: int, position: Value, lanes: int, count: Value | None) -> Value:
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

    def _signs(self, operand: int, position: Value, lanes: int, _: Value | None, offset: Value | int = 0) -> Value:
        first = self.code.pointer(self._addresses[operand] + offset, I8) + (position >> 3)
        table = self.code.pointer(self._at["signs_of_byte"], F32)
        bytes = [(first + at).load().to(I64, signed=False) for at in range(lanes // _BYTE)]
        parts = [(table + each * _BYTE).load(_BYTE) for each in bytes]
        return parts[0].shuffled(parts[-1], range(lanes))

    def _lines(self, operand: int, position: Value, lanes: int, _: Value | None, scales: Value) -> Value:
        def line(offset: Value) -> Value:
            return self._signs(operand, position, lanes, None, offset) * self.code.pointer(scales + offset, F32).load()

        stride, (rounds, extra) = self._at["stride"], divmod(self._sweep.lines - 1, _UNROLLED_LINES)
        total = Variable(functools.reduce(operator.add, (line(stride * at) for at in range(1 + extra))))
        if rounds:
            with self.code.loop(stride * (1 + extra), stride * self._sweep.lines, stride * _UNROLLED_LINES) as offset:
                for at in range(_UNROLLED_LINES):
                    total.value += line(offset + stride * at)
        return total.value

    def _pack(self, operand: int, position: Value, lanes: int, _: Value | None, value: Value) -> None:
        first = self.code.pointer(self._addresses[operand], I8) + (position >> 3)
        table = self.code.pointer(self._at["byte_of_signs"], I8)
        for at in range(lanes // _BYTE):
            is_minus = value.shuffled(value, range(at * _BYTE, (at + 1) * _BYTE)).view(I32) < 0
            (first + at).store((table + is_minus.view(I8).scalars()[0].to(I64, signed=False)).load())


@functools.cache
def _kernel(target: Target, sweep: Sweep) -> Kernel:
    return Kernel(SweepKernel(sweep, Code(target.converts_halves)).code, target)


def run_sweep(sweep: Sweep, pieces: Tensor, table: Tensor, totals: Tensor, stride: int) -> None:
    claimed, addresses = ctypes.c_int64(), (each.data_ptr() for each in (pieces, table, totals))
    arguments = _pack_arguments(*addresses, ctypes.addressof(claimed), len(pieces), stride, *_TABLES)
    _kernel(host_target(), sweep).run(min(torch.get_num_threads(), len(pieces)), arguments)
