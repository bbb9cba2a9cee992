"""Where a dense kernel beats the pruned one. The CPU's figures are measured; the GPU's follow from its bandwidths."""

import math

import torch

from fxcompress.formats.pruned import SparseFormat
from fxcompress.kernels.cpu.targets import multiplies_bfloat16

_LEVEL_WITH_INTEGERS = {(True, True): 0.75, (True, False): 0.2, (False, False): 0.07}
"""The density at which a dense integer kernel draws level, by whether ours has tiles, and integer activations."""

_LEVEL_WITH_BFLOAT16 = {True: 0.55, False: 0.25}
_CPU_EXPANSION_TOKENS = 384
_GPU_LEVEL_TILES = 1 / 8
_GPU_EXPANSION_WORK = {True: 80, False: 8}
"""Tokens times density for which the pruned kernel takes as long as writing out and reading the dense weight."""


def beats_dense_integers(format: SparseFormat, has_integer_activations: bool) -> bool:
    return format.density <= _LEVEL_WITH_INTEGERS[format.tiled, has_integer_activations]


def dense_from(
    format: SparseFormat, dtype: torch.dtype, device: torch.device, has_integer_activations: bool = False
) -> int | None:
    """From how many tokens the op writes out the dense weight, and uses torch's kernel."""
    if device.type == "cuda":
        excess = format.density - _GPU_LEVEL_TILES * format.tiled
        return math.ceil(_GPU_EXPANSION_WORK[format.tiled] / excess) if excess > 0 else None
    is_slower = (
        dtype == torch.bfloat16 and multiplies_bfloat16() and format.density > _LEVEL_WITH_BFLOAT16[format.tiled]
    )
    return _CPU_EXPANSION_TOKENS if is_slower and not has_integer_activations else None
