"""Launch the pruned linear kernel: check the arguments, choose a route, cut the work into tasks, and call it."""

import functools
import math
import struct
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.packing import CPU
from fxcompress.formats.pruned import SparseFormat
from fxcompress.formats.quantized import ceil_div, round_up
from fxcompress.formats.tiles import LINE, PANEL, layout_of
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.memory import prefer_huge_pages, scratch
from fxcompress.kernels.cpu.pruned_kernel import POINTERS, PrunedVariant, Sizes, generate_expansion, generate_pruned
from fxcompress.kernels.cpu.pruned_products import FloatTiles, IntegerTiles, Lookup, Route, Spread
from fxcompress.kernels.cpu.pruned_weights import SparseCoding
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS, WeightCoding, weight_arguments
from fxcompress.kernels.pruned_call import Formats
from fxcompress.kernels.pruned_costs import dense_from

_STAGED_BYTES = 512 << 10
"""The most that a tile of the spread route takes, so that it stays in a level 2 cache."""

_TASK_PRODUCTS = 1 << 15
"""Multiply-adds that pay for waking a thread."""

_STAGING_COST = 16
"""Staging one input, in multiply-adds."""

_pack_pointers = struct.Struct(f"{len(POINTERS)}Q").pack


def _route(target: Target, formats: Formats, tokens: int) -> tuple[type[Route], int]:
    """And the tokens in its tile. Few heights are used, because each is a kernel of its own."""
    sparse, lanes = formats.sparse, target.lanes
    if sparse.tiled:
        tile = target.integer_tile if formats.activations.quantized else target.float_tile
        most = tile.tokens * tile.vectors * lanes // PANEL
        even = ceil_div(tokens, ceil_div(tokens, most))
        return IntegerTiles if formats.activations.quantized else FloatTiles, min(
            most, even if even < 3 else round_up(even, 4)
        )
    if tokens <= (lanes // 2 if sparse.is_windowed and sparse.window <= lanes else 1):
        return Lookup, 1 << (tokens - 1).bit_length()
    fitting = [lanes * vectors for vectors in (4, 2) if 4 * lanes * vectors * sparse.reach <= _STAGED_BYTES]
    return Spread, min([*fitting, lanes], key=lambda height: ceil_div(tokens, height) * (height + lanes))


def pruned_variant(target: Target, formats: Formats, dtype: torch.dtype, tokens: int) -> PrunedVariant:
    sparse = formats.sparse
    route, height = _route(target, formats, max(1, tokens))
    window = (sparse.kept, sparse.window) if sparse.is_windowed else None
    coding = SparseCoding(
        WeightCoding.of(formats.values) if formats.values else None, 0 if sparse.tiled else sparse.bits, window
    )
    return PrunedVariant(target, route, coding, dtype, height)


def _sizes(sparse: SparseFormat, height: int, tokens: int, threads: int) -> Sizes:
    tiles, tasks = ceil_div(tokens, height), max(1, min(threads, tokens * sparse.rows * sparse.slots // _TASK_PRODUCTS))

    def task_cost(split: tuple[int, int]) -> int:
        products = ceil_div(sparse.panels, split[1]) * PANEL * sparse.slots
        return ceil_div(tiles, split[0]) * (products + _STAGING_COST * sparse.columns)

    splits = [(parts, min(sparse.panels, tasks // parts)) for parts in range(1, tasks + 1)]
    # A lookup may read as far past the staged inputs as an offset can count.
    task_bytes = round_up(4 * ((height + 1) * sparse.reach + (1 << sparse.bits)) + 8 * height + LINE, 2 * LINE)
    return Sizes(tokens, *min(splits, key=task_cost), task_bytes, sparse.columns, sparse.reach)


@functools.cache
def _kernel(variant: PrunedVariant) -> Kernel:
    return Kernel(generate_pruned(variant), variant.target)


@functools.cache
def _expansion(coding: SparseCoding, dtype: torch.dtype, target: Target) -> Kernel:
    return Kernel(generate_expansion(coding, dtype), target)


class _Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    sizes: bytes
    scratch_bytes: int
    formats: Formats
    expected: tuple[object, ...]
    """The shapes and types of the weight and the indices."""
    out_shape: tuple[int, ...]
    expands: bool
    """Whether the kernel makes the dense weight, not the result."""


@functools.lru_cache(maxsize=8192)
def _launch(shape: torch.Size, dtype: torch.dtype, texts: tuple[str, ...], threads: int) -> _Launch:
    """All that follows from shapes and formats, worked out once."""
    formats, tokens = Formats.parse(*texts), math.prod(shape[:-1])
    formats.check_input(shape, dtype)
    sparse, values, variant = formats.sparse, formats.values, pruned_variant(host_target(), formats, dtype, tokens)
    sizes = _sizes(sparse, variant.tile_tokens, tokens, threads)
    of_floats = [{"rows": sparse.rows, "columns": sparse.slots}.get(name, 0) for name in WEIGHT_ARGUMENTS]
    numbers, tasks = (*sizes, *(weight_arguments(values) if values else of_floats)), sizes.token_parts * sizes.row_parts
    weight = ((layout_of(values).nbytes,), torch.uint8) if values else (sparse.float_shape, dtype)
    expected, packed = (*weight, sparse.index_shape, torch.int32), struct.pack(f"{len(numbers)}q", *numbers)
    if tokens >= (dense_from(sparse, dtype, CPU, formats.activations.quantized) or math.inf):
        kernel, dense_shape = _expansion(variant.weight, dtype, variant.target), (sparse.panels * PANEL, sparse.reach)
        return _Launch(kernel, sparse.panels, packed, 1, formats, expected, dense_shape, True)
    kernel, out_shape = _kernel(variant), (*shape[:-1], sparse.rows)  # type: ignore[arg-type]
    return _Launch(kernel, tasks, packed, tasks * sizes.task_bytes, formats, expected, out_shape, False)


def pruned_linear(x: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, *texts: str) -> Tensor:
    dtype = x.dtype
    launch = _launch(x.shape, dtype, texts, torch.get_num_threads())
    kernel, tasks, sizes, scratch_bytes, formats, expected, out_shape, expands = launch
    has_odd_bias = bias is not None and (bias.shape != (formats.sparse.rows,) or bias.dtype is not dtype)
    if has_odd_bias or (weight.shape, weight.dtype, indices.shape, indices.dtype) != expected:
        formats.check_weight(weight, indices, bias, dtype, CPU)
    x, weight, indices, out = x.contiguous(), weight.contiguous(), indices.contiguous(), x.new_empty(*out_shape)
    bias = None if bias is None else bias.contiguous()
    prefer_huge_pages(out)
    addresses = x.data_ptr(), weight.data_ptr(), indices.data_ptr(), 0 if bias is None else bias.data_ptr()
    kernel.run(tasks, _pack_pointers(*addresses, out.data_ptr(), scratch.reserve(scratch_bytes)) + sizes)
    return F.linear(x, out[: formats.sparse.rows, : formats.sparse.columns], bias) if expands else out
