"""Generate the kernels of `quantize`, `dequantize` and `fake_quantize`. A group is read twice, once from the cache."""

import functools
from collections.abc import Callable

from fxcompress.formats.quantized import SMALLEST_PEAK
from fxcompress.formats.tiles import LINE
from fxcompress.kernels.cpu.floats import MAGNITUDE, Floats, nearest_integers
from fxcompress.kernels.cpu.linear_kernel import share_of
from fxcompress.kernels.cpu.vector import F32, I8, I16, I32, Code, Value, Variable
from fxcompress.kernels.groupwise_call import MIXERS, TERNARY_THRESHOLD, Job, Tensors

ARGUMENTS = (*Tensors._fields, "groups", "size", "piece", "tasks")

_AHEAD = 1024
"""Elements by which fetching leads reading."""

_Body = Callable[[Value, Value | None], None]


def _magnitude(values: Value) -> Value:
    return (values.view(I32) & MAGNITUDE).view(F32)


def _ordered(bits: Value) -> Value:
    """Integers in the order of these floats, with NaN beyond infinity. It is its own inverse."""
    return bits ^ (bits.shift_right_signed(31) & MAGNITUDE)


def _clamped(values: Value, low: float, high: float) -> Value:
    """A NaN stays."""
    return values.paired(high)[1].min(values.paired(low)[1].max(values))


def _rounded(values: Value) -> Value:
    return (_magnitude(values) < 2.0**22).where(nearest_integers(values).to(F32), values)


class GroupwiseKernel:
    def __init__(self, job: Job, lanes: int, is_ragged: bool, code: Code) -> None:
        """`is_ragged` says that a group is not a whole number of vectors."""
        self.code, self.job, self.lanes, self._is_ragged = code, job, lanes, is_ragged
        self.at = at = code.arguments(ARGUMENTS)
        self.x, self.out = (Floats(code, at[name], job.dtype) for name in ("source", "out"))
        with code.tasks() as task:
            pieces = (at["size"] + at["piece"] - 1) // at["piece"] if job.is_given else code.index(1)
            with code.loop(*share_of(at["groups"] * pieces, 1, task, at["tasks"])) as item:
                self.group, offset = (item // pieces, item % pieces * at["piece"]) if job.is_given else (item, 0)
                self.first, self.count = self.group * at["size"] + offset, at["piece"].min(at["size"] - offset)
                self.parameters = code.pointer(at["parameters"], F32) + self.group * (1 if job.scheme.symmetric else 2)
                getattr(self, job.op)()

    def _each(self, body: _Body) -> None:
        if self._is_ragged:
            self.code.for_vectors(self.count, self.lanes, lambda offset, count: body(self.first + offset, count))
        else:
            with self.code.loop(self.first, self.first + self.count, self.lanes) as position:
                body(position, None)

    def _fold(self, initial: list[Value], step: Callable[..., list[Value]]) -> list[Value]:
        """`step` takes a vector of the group, which is filled up with zeros, the mask of the others, and the totals."""
        totals = [Variable(each.splat(self.lanes)) for each in initial]

        def add(position: Value, count: Value | None) -> None:
            is_real = None if count is None else self.code.lane_numbers(self.lanes) < count.to(I32)
            results = step(self.x.load(position, self.lanes, count), is_real, *(each.value for each in totals))
            for total, result in zip(totals, results, strict=True):
                total.value = result

        self._each(add)
        return [total.value for total in totals]

    def _statistics(self) -> tuple[Value, Value]:
        code, scheme = self.code, self.job.scheme
        if self.job.is_given:
            given = code.pointer(self.at["statistics"], F32) + self.group * 2
            return given.load(), (given + 1).load()
        if scheme.is_signs:
            return self._sign_statistics()
        if scheme.symmetric:
            [peaks] = self._fold([code.constant(0, I32)], lambda x, _, peak: [peak.max(x.view(I32) & MAGNITUDE)])
            return code.constant(0, F32), peaks.reduce("smax").view(F32)
        start = _ordered(self.x.load(self.first, None).view(I32))

        def widen(x: Value, is_real: Value | None, low: Value, high: Value) -> list[Value]:
            keys = _ordered(x.view(I32)) if is_real is None else is_real.where(_ordered(x.view(I32)), start)
            return [low.min(keys), high.max(keys)]

        low, high = self._fold([start, start], widen)
        return _ordered(low.reduce("smin")).view(F32), _ordered(high.reduce("smax")).view(F32)

    def _sign_statistics(self) -> tuple[Value, Value]:
        zero, size = self.code.constant(0, F32), self.count.to(F32)
        [sums] = self._fold([zero], lambda x, _, total: [total + _magnitude(x)])
        mean = sums.folded(Value.__add__) / size
        if self.job.scheme.bits == 1:
            return zero, mean
        threshold = mean * TERNARY_THRESHOLD

        def add_large(x: Value, _: Value | None, total: Value, count: Value) -> list[Value]:
            is_large = _magnitude(x) > threshold
            return [total + is_large.where(_magnitude(x), 0), count - is_large.to(I32)]

        sums, counts = self._fold([zero, self.code.constant(0, I32)], add_large)
        return threshold, sums.folded(Value.__add__) / counts.reduce("add").max(1).to(F32)

    def _reach(self, low: Value, high: Value) -> Value:
        """Half of the grid's width, or NaN."""
        if self.job.scheme.symmetric:
            reach = _magnitude(low).view(I32).max(_magnitude(high).view(I32)).view(F32)
        else:
            reach = high * 0.5 - low * 0.5
        return reach + (reach - reach)

    def _load(self, position: Value, count: Value | None) -> Value:
        for line in range(0, self.lanes, LINE // self.job.dtype.itemsize):
            self.x.prefetch(position + self.count.min(8 * _AHEAD) + (_AHEAD + line), level=1)
        return self.x.load(position, self.lanes, count)

    def quantize(self) -> None:
        (low, high), half, one = self._statistics(), self.job.scheme.half, self.code.constant(1, F32)
        reach, codes = self._reach(low, high), self.code.pointer(self.at["out"], I8)
        multiplier = (reach < SMALLEST_PEAK).where(one, one * half / reach)
        offset = None if self.job.scheme.symmetric else low * multiplier * -1 - half
        self.parameters.store(one / multiplier)
        if offset:
            (self.parameters + 1).store(offset)

        def store(position: Value, count: Value | None) -> None:
            scaled = self._load(position, count) * multiplier
            levels = nearest_integers((scaled + offset if offset else scaled).max(-half).min(half - 1))
            if self.job.is_packed:
                pairs = levels.to(I8).view(I16)
                (codes + position // 2).store(((pairs << 4) | ((pairs >> 8) & 0xF)).to(I8), count and count // 2)
            else:
                (codes + position).store(levels.to(I8), count)

        self._each(store)

    def dequantize(self) -> None:
        codes, scale = self.code.pointer(self.at["source"], I8), self.parameters.load()
        offset = None if self.job.scheme.symmetric else (self.parameters + 1).load()

        def store(position: Value, count: Value | None) -> None:
            if self.job.is_packed:
                pairs = (codes + position // 2).load(self.lanes // 2, count and count // 2)
                # Each nibble goes to the top of a byte of its own, where it counts 16 times.
                wide = pairs.to(I16, signed=False)
                levels = (((wide << 12) | wide) & -0x0F10).view(I8).to(I32).to(F32) * (1 / 16)
            else:
                levels = (codes + position).load(self.lanes, count).to(I32).to(F32)
            self.out.store(position, (levels - offset if offset else levels) * scale, count)

        self._each(store)

    def _noise(self, position: Value) -> Value:
        seed = self.code.pointer(self.at["seed"], I32).load()
        start = (self.code.lane_numbers(self.lanes) + position.to(I32)) * MIXERS[0] ^ seed
        bits = functools.reduce(lambda bits, mixer: (bits ^ (bits >> 16)) * mixer, MIXERS[1:], start)
        return (bits >> 8).to(F32) * 2.0**-24 - 0.5

    def _sign_levels(self, threshold: Value, size: Value) -> Callable[[Value, Value], Value]:
        poison = threshold - threshold + (size - size)

        def level(x: Value, _: Value) -> Value:
            signed = (x < 0).where((size * -1).splat(self.lanes), size)
            return (signed if self.job.scheme.bits == 1 else (_magnitude(x) > threshold).where(signed, 0)) + poison

        return level

    def _even_levels(self, low: Value, high: Value) -> Callable[[Value, Value], Value]:
        scheme, reach = self.job.scheme, self._reach(low, high)
        is_flat, step = reach < SMALLEST_PEAK, reach * (1 / scheme.half)
        divisor = is_flat.where(self.code.constant(1, F32), step)
        zero = None if scheme.symmetric else is_flat.where(low, step * _rounded(low / divisor))
        lowest = -scheme.half if scheme.symmetric else 0

        def level(x: Value, position: Value) -> Value:
            scaled = (x - zero if zero else x) / divisor
            scaled = scaled + self._noise(position) if self.job.is_stochastic else scaled
            values = (_clamped(scaled, lowest, lowest + 2 * scheme.half - 1) + 1.5 * 2**23 - 1.5 * 2**23) * step
            return values + zero if zero else values

        return level

    def fake_quantize(self) -> None:
        level = (self._sign_levels if self.job.scheme.is_signs else self._even_levels)(*self._statistics())
        self._each(
            lambda position, count: self.out.store(position, level(self._load(position, count), position), count)
        )
