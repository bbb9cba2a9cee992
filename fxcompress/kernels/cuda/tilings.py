"""How a linear op is cut up on a GPU: the default way, and the others that tuning tries."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from fxcompress.formats.bit_fields import CHUNK
from fxcompress.formats.fragments import layout_of
from fxcompress.formats.quantized import FP8, LARGEST_GROUP, ActivationFormat, WeightFormat, ceil_div

_FEWEST_TOKENS, _MOST_TOKENS = 16, 4096
_DENSE_TOKENS = 1024
"""From here on, one pass to dequantize a weight costs less than cuBLAS gains."""

_MOST_PARTS = 8
_PART_BYTES = 1 << 19
"""Weight bytes per part below which a second launch costs more than the added programs gain."""


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    shared_bytes: int

    @property
    def has_warpgroups(self) -> bool:
        """Whether tensor cores read operands from shared memory, which leaves the registers for a larger tile."""
        return self.capability[0] == 9


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    if found.major < 8 or torch.version.hip:
        raise RuntimeError(f"The CUDA kernels need an NVIDIA GPU of compute capability 8.0 or more, not {found.name}.")
    return Gpu(found.name, (found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin)


class Problem(NamedTuple):
    """Calls that are run in the same way."""

    gpu: Gpu
    format: WeightFormat
    activations: ActivationFormat
    dtype: torch.dtype
    tokens: int
    """Rounded by `token_class`."""

    @property
    def staged_type(self) -> torch.dtype | None:
        """What the inputs become for the tensor cores. None is where they go in as they are."""
        format, activations = self.format, self.activations
        if not activations.quantized and not format.balanced and self.dtype != torch.float32:
            return None
        one_scale = format.groups == 1 and (activations.group or format.columns) >= format.columns
        if activations.quantized and format.bits == 8 and one_scale:
            if not format.fp8 and format.columns <= LARGEST_GROUP:
                return torch.int8
            if format.fp8 and self.gpu.capability >= (8, 9):
                return FP8
        return torch.float16

    @property
    def input_bytes(self) -> int:
        return (self.staged_type or self.dtype).itemsize


def token_class(tokens: int) -> int:
    return min(max(triton.next_power_of_2(tokens), _FEWEST_TOKENS), _MOST_TOKENS)


class Tiling(NamedTuple):
    """One program's tile, and the shares that the columns are split into."""

    rows: int
    tokens: int
    columns: int
    warps: int
    stages: int
    parts: int = 1
    products: int = 1
    """Matrix products that a step over the tile's columns is written as."""


DENSE = Tiling(0, 0, 0, 0, 0)
"""No tiles: the weight is dequantized, and cuBLAS multiplies."""


def _fitted(problem: Problem, rows: int, tokens: int, columns: int, warps: int, waves: int) -> Tiling:
    """A tiling within the GPU's shared memory, with parts enough for `waves` programs on each processor."""
    format, gpu = problem.format, problem.gpu
    columns = min(columns, max(triton.next_power_of_2(format.columns), 2 * CHUNK))
    grid_words = ceil_div(columns, format.group_width & -format.group_width) if format.groups > 1 else 1
    stage_bytes = rows * (columns * format.bits // 8 + 4 * grid_words) + tokens * columns * problem.input_bytes
    stages = max(2, min(4, gpu.shared_bytes // stage_bytes))
    programs = ceil_div(format.rows, rows) * ceil_div(problem.tokens, tokens)
    most_parts = min(_MOST_PARTS, format.columns // (2 * columns), 4 * layout_of(format).words // _PART_BYTES)
    parts = max(1, min(most_parts, waves * gpu.processors // programs))
    # Triton may carry a lone product's operands around the loop, and gives each byte a register for that.
    products = 2 if problem.input_bytes == 1 and not gpu.has_warpgroups else 1
    return Tiling(rows, tokens, columns, warps, stages, parts, products)


def _tiles(problem: Problem) -> list[tuple[int, int, int, int, int]]:
    """Arguments for `_fitted`, the default first."""
    tokens, line = problem.tokens, 128 // problem.input_bytes
    if tokens <= 32:
        # Memory is the limit. Several small programs on each processor keep loads in flight, and hide dequantizing.
        deep = 1024 // max(4, problem.format.bits) * 16 // tokens
        tiles = [(64, deep, 4, 3), (64, deep, 4, 0), (64, 2 * deep, 4, 0), (64, deep // 2, 4, 6), (128, deep, 8, 2)]
        return [(rows, tokens, columns, warps, waves) for rows, columns, warps, waves in tiles]
    if tokens <= 128:
        deep = 128 if problem.gpu.has_warpgroups or tokens == 64 else line
        tiles = [(128, deep, 8, 1), (128, line, 4, 2), (64, 128, 4, 0), (64, line, 4, 2), (64, line, 4, 4)]
        return [(rows, tokens, columns, warps, waves) for rows, columns, warps, waves in tiles]
    wide, square, small = (128, 256, line, 8, 1), (128, 128, line, 8, 1), (64, 128, line, 4, 1)
    others = [(128, 128, line, 4, 1), (256, 128, line, 8, 1)]
    if problem.staged_type == FP8:  # it has two sets of sums, so no larger tile fits the registers
        return [square, small, (128, 64, line, 4, 1)]
    fills_the_gpu = problem.format.rows * tokens >= 0.75 * problem.gpu.processors * 128 * 256
    fits_the_registers = problem.gpu.has_warpgroups and problem.dtype.itemsize == 2
    return [wide, square, small, *others] if fills_the_gpu and fits_the_registers else [square, wide, small, *others]


def candidates(problem: Problem) -> list[Tiling]:
    """Six at most, the default first."""
    tilings = list(dict.fromkeys(_fitted(problem, *tile) for tile in _tiles(problem)))
    if problem.input_bytes == 1 or problem.tokens <= 128:
        return tilings
    return [DENSE, *tilings] if problem.tokens >= _DENSE_TOKENS else [*tilings, DENSE]
