"""Read a tile of a packed weight in a kernel. `layout` is the weight's `FragmentLayout`, and `rows` are int64."""

import math

import triton
import triton.language as tl

from fxcompress.formats import fragments
from fxcompress.kernels.cuda import pairs

_HALF = tl.constexpr(fragments.HALF)


@triton.constexpr_function
def _common_divisor(first: int, second: int) -> int:
    return math.gcd(first, second)


@triton.jit
def load_floats(weight: tl.tensor, section: tl.constexpr, positions: tl.tensor, inside: tl.tensor = None) -> tl.tensor:
    addresses = weight + section + positions
    bits = tl.load(addresses) if inside is None else tl.load(addresses, mask=inside, other=0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_codes(
    weight: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    unit: tl.constexpr,
) -> tl.tensor:
    """The 8-bit codes of `width` columns from `start`, as elements of the type `unit`. Past the end they are 0."""
    per_unit: tl.constexpr = unit.primitive_bitwidth // layout.bits
    row_units: tl.constexpr = layout.row_words * 32 // unit.primitive_bitwidth
    units = tl.multiple_of(start // per_unit, width // per_unit) + tl.arange(0, width // per_unit)[None, :]
    addresses = weight.to(tl.pointer_type(unit)) + rows[:, None] * row_units + units
    return tl.load(addresses, mask=units < row_units, other=0.0)


@triton.jit
def zero_of(grid: tl.tensor) -> tl.tensor:
    return grid & 0xFF


@triton.jit
def scale_of(grid: tl.tensor) -> tl.tensor:
    """It lacks the row's factor."""
    return (grid & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _add_plane(
    codes: tl.tensor,
    weight: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    number: tl.constexpr,
) -> tl.tensor:
    """Set one plane's bits in pairs of codes. The result is [rows, chunks, steps, 4]."""
    bits: tl.constexpr = layout.second_plane_bits if number else layout.bits - layout.second_plane_bits
    place: tl.constexpr = layout.last_place if number or not layout.second_plane_bits else 0
    first: tl.constexpr = layout.first_plane_words * number
    end: tl.constexpr = layout.row_words if number else layout.first_plane_words
    chunk: tl.constexpr = 8 * _HALF // bits
    taken: tl.constexpr = width if width < chunk else chunk
    positions = tl.multiple_of(first + start // chunk * 4, 4) + tl.arange(0, width // taken * 4)[None, :]
    words = tl.load(weight + rows[:, None] * layout.row_words + positions, mask=positions < end, other=0)
    # Triton 3.6 keeps the weights in registers only if all that they are made from is loaded or constant.
    first_step = start % chunk // 8 if width < chunk else 0
    shifts = tl.load(weight + layout.shifts + number * _HALF + first_step + tl.arange(0, taken // 8))
    steps = words.reshape(rows.shape[0], width // taken, 1, 4) >> shifts[None, None, :, None]
    if place:
        steps = steps << place
    if number:
        codes = codes.reshape(steps.shape)
    return pairs.mask_and_set(steps, pairs.both(((1 << bits) - 1) << place), codes)


@triton.jit
def _integer_pairs(
    weight: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    grid: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    # From this float on, neighbours are 1 apart, so a small integer in its low bits is added to it.
    base: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    shape: tl.constexpr = (grid.shape[0], grid.shape[1], width // grid.shape[1] // 2)
    if layout.bits < 8:
        codes = _add_plane(pairs.both(base), weight, layout, rows, start, width, 0)
        if layout.second_plane_bits:
            codes = _add_plane(codes, weight, layout, rows, start, width, 1)
        zeros = pairs.both(base + layout.midpoint) if layout.symmetric else pairs.pick_bytes(grid, 0x5050, base)
        return pairs.subtract(codes.reshape(shape), zeros, dtype)
    else:
        # bfloat16 has room for only 7 bits, and a signed byte is its low 7 bits less its top bit.
        codes = pairs.pick_bytes(load_codes(weight, layout, rows, start, width, tl.uint16).to(tl.int32), 0x4140)
        low = pairs.mask_and_set(codes, pairs.both(0x7F), pairs.both(base))
        top = pairs.mask_and_set(codes, pairs.both(0x80), pairs.both(base))
        signed = pairs.subtract(low, top, dtype).reshape(shape)
        if not layout.symmetric:
            signed = pairs.subtract(signed, pairs.twice((zero_of(grid) - 128).to(tl.float32), dtype), dtype)
        return signed


@triton.jit
def _fp8_pairs(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    # With its fields moved into place, a code is right but for the exponent's bias, subnormal ones included.
    shift: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
    rebias: tl.constexpr = (127 + 120) << 7 if dtype == tl.bfloat16 else (15 + 8) << 10
    high = pairs.pick_bytes(codes.to(tl.int32), 0x1404)
    moved = pairs.mask_and_set(high >> shift, pairs.both(0x7F00 >> shift), high & pairs.both(0x8000))
    return pairs.multiply(moved, pairs.both(rebias), dtype)


@triton.jit
def exact_pairs(
    weight: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Codes less their zeros, as pairs [rows, runs, run / 2], and the grid words [rows, runs, 1] of those runs."""
    run: tl.constexpr = width if layout.groups == 1 else _common_divisor(layout.group, width)
    groups = tl.minimum((start + run * tl.arange(0, width // run)) // layout.group, layout.groups - 1)
    grid = tl.load(weight + layout.grid + groups[None, :].to(tl.int64) * layout.rows + rows[:, None])[:, :, None]
    if layout.fp8:
        codes = load_codes(weight, layout, rows, start, width, tl.uint16)
        return _fp8_pairs(codes, dtype).reshape(rows.shape[0], width // run, run // 2), grid
    else:
        return _integer_pairs(weight, layout, rows, start, width, grid, dtype), grid


@triton.jit
def half_tile(
    weight: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """The weights [rows, width] in a 16-bit type, without their rows' factors."""
    values, grid = exact_pairs(weight, layout, rows, start, width, dtype)
    if layout.groups > 1:
        # The zero in the word's lowest bits is far too small to change how the scale rounds.
        values = pairs.multiply(values, pairs.twice(grid.to(tl.float32, bitcast=True), dtype), dtype)
    return pairs.as_floats(values, dtype).reshape(rows.shape[0], width)


@triton.jit
def float_tile(
    weight: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    with_factors: tl.constexpr,
) -> tl.tensor:
    """The weights [rows, width] in float32."""
    codes, grid = exact_pairs(weight, layout, rows, start, width, tl.float16)
    scales = scale_of(grid)
    if with_factors:
        scales *= load_floats(weight, layout.factors, rows)[:, None, None]
    return (pairs.as_floats(codes, tl.float16).to(tl.float32) * scales[:, :, :, None]).reshape(rows.shape[0], width)
