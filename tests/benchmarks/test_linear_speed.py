"""The linear op as a graph calls it, activation quantization included."""

import functools

import peers
import pytest
import torch
from helpers import packed

from fxcompress.kernels import quantized_linear

LAYERS = [(768, 768), (3072, 768), (768, 3072), (4096, 4096)]
BEYOND_THE_CACHE = (32768, 8192)


@functools.lru_cache(maxsize=1)
def contenders(rows, columns, bits, group):
    session = peers.int8_linear(rows, columns) if bits == 8 else peers.int4_linear(rows, columns, group)
    return *packed(torch.randn(rows, columns), bits, group), session


def race_linear(race, shape, tokens, bits, group, target):
    weight, format, session = contenders(*shape, bits, group)
    x, activations = torch.randn(tokens, shape[1]), f"int8/{group}" if group else "int8"
    ours = functools.partial(quantized_linear, x, weight, None, format, activations)
    race(ours, {"ONNX Runtime": peers.runner(session, {"x": x})}, target)


def shape_id(shape):
    return "x".join(map(str, shape))


@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 32, 64, 256, 1024])
@pytest.mark.parametrize("shape", LAYERS, ids=shape_id)
def test_int8(race, shape, tokens):
    race_linear(race, shape, tokens, 8, None, target=1)


@pytest.mark.parametrize("tokens", [64, 256, 1024])
@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("shape", LAYERS, ids=shape_id)
def test_int4(race, shape, group, tokens):
    """Activations have the weights' groups, as they do in MatMulNBits."""
    race_linear(race, shape, tokens, 4, group, target=2)


@pytest.mark.parametrize("group", [32, 128])
def test_int4_one_token_beyond_the_cache(race, group):
    race_linear(race, BEYOND_THE_CACHE, 1, 4, group, target=1.3)
