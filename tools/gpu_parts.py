"""The steps of gpu_check.py for the parts of a fused graph."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from gpu_steps import BF16, GPU, Result, require
from random_formulas import GATE, RMS_NORM, ROTARY, random_operands
from random_weights import random_weight
from torch import Tensor

from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels import quantized_linear
from fxcompress.kernels.cuda.parts import on_cuda
from fxcompress.kernels.cuda.timing import seconds_per_call
from fxcompress.kernels.cuda.tuning import agrees
from fxcompress.kernels.fused import Append, Attend, Part, Product, Round

_HEAD, _GROUP = 64, 2


def _race(fused: Callable[..., Tensor], unfused: Callable[[Tensor], Tensor], largest: Tensor) -> Result:
    """`fused` takes what makes a function of each part, then the largest tensor, whose copies take turns."""
    ours = functools.partial(fused, functools.cache(on_cuda))
    require(agrees(ours(largest), fused(lambda part: part, largest)), "wrong")
    seconds = seconds_per_call(ours, largest)
    return f"{seconds * 1e6:.1f} us, {seconds_per_call(unfused, largest) / seconds:.2f}x unfused", "", True


def gated_layer(scheme: str, activations: str, width: int, tokens: int) -> Result:
    format = f"{width}x{width} {scheme}"
    settings = WeightFormat.parse(format), ActivationFormat.parse(activations), BF16
    before, after = Round(*settings, RMS_NORM), Product(*settings, GATE)
    with GPU:
        (x, gain), up = random_operands(RMS_NORM, (tokens, width), BF16), torch.randn(tokens, width).to(BF16)

    def fused(made: Callable[[Part], Any], weight: Tensor) -> Tensor:
        return made(after)(made(before)(weight, x, gain), weight, None, up)

    def unfused(weight: Tensor) -> Tensor:
        return F.silu(quantized_linear(F.rms_norm(x, [width], gain, 1e-5), weight, None, format, activations)) * up

    return _race(fused, unfused, pack(random_weight(settings[0], GPU)))


def decode_step(heads: int, tokens: int) -> Result:
    append, attend = Append(ROTARY), Attend(None, is_causal=False)
    with GPU:
        key, cos, sin = random_operands(ROTARY, (1, heads, 1, _HEAD), BF16)
        query, mask = torch.randn(1, heads * _GROUP, 1, _HEAD).to(BF16), torch.arange(tokens + 1).view(1, 1, 1, -1) > 1
        cache = torch.randn(1, heads, tokens, _HEAD).to(BF16)

    def fused(made: Callable[[Part], Any], past: Tensor) -> Tensor:
        keys = made(append)(past, key, cos, sin)
        return made(attend)(query, keys, keys, mask)

    def unfused(past: Tensor) -> Tensor:
        first, second = key.chunk(2, -1)
        keys = torch.cat([past, key * cos + torch.cat([-second, first], -1) * sin], 2).repeat_interleave(_GROUP, 1)
        return F.scaled_dot_product_attention(query, keys, keys, mask).transpose(1, 2).contiguous()

    return _race(fused, unfused, cache)


def steps(small: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    for scheme, activations in (("int4/128", "float"), ("int8", "int8")):
        for tokens in (1,) if small else (1, 512, 2048):
            name = f"fused norm, {scheme} and gate, {tokens} tokens"
            yield name, functools.partial(gated_layer, scheme, activations, 64 if small else 8192, tokens)
    yield "fused rotation, cache and grouped heads", functools.partial(decode_step, *((2, 5) if small else (16, 2047)))
