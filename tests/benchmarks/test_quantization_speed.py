"""Convolutions, narrow weights, and `quantize` and `dequantize`."""

import functools

import peers
import pytest
import real_models as zoo
import torch
from helpers import packed, relative_error
from photographs import crops
from torch import nn

import fxcompress
from fxcompress.kernels import quantized_linear


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    model, data = zoo.load_model(zoo.RESNET).requires_grad_(False), crops(zoo.RESNET, 0, 32)
    small = fxcompress.compile(model, "int8", calibration=data)
    images = torch.cat([batch["pixel_values"] for batch in crops(zoo.RESNET, 1, 40)])
    return model, small, peers.static_int8(model, data, tmp_path_factory.mktemp("peer")), images


@pytest.mark.parametrize("batch", [1, 8])
def test_resnet(race, resnet, batch):
    *modules, sessions, images = resnet
    inputs = {"pixel_values": images[:batch]}
    original, ours = (functools.partial(module, **inputs) for module in modules)
    race(ours, {"float32": original} | {name: peers.runner(each, inputs) for name, each in sessions.items()}, 1)


def test_resnet_is_closer_to_float(record, resnet):
    model, small, sessions, images = resnet
    results = [torch.tensor(peers.runner(each, {"pixel_values": images})()[0]) for each in sessions.values()]
    expected = model(images).logits
    ours, *theirs = (relative_error(each, expected) for each in (small(images).logits, *results))
    record(f"{ours:.1%} against {min(theirs):.1%}", "closer", ours < min(theirs))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 32, 3, 2, 1), (1, 3, 224, 224)),
        (nn.Conv2d(24, 16, 1), (1, 24, 112, 112)),
        (nn.Conv2d(512, 512, 3, padding=1, groups=32), (1, 512, 14, 14)),
        (nn.Conv2d(96, 96, 3, padding=2, dilation=2), (4, 96, 65, 65)),
        (nn.Conv2d(3, 768, 16, 16), (2, 3, 224, 224)),
        (nn.Conv1d(384, 384, 3, 2, 1), (1, 384, 3000)),
    ],
    ids=["stem", "narrow", "grouped", "dilated", "patches", "1d"],
)
def test_a_convolution_that_is_quantized_is_faster(race, layer, shape):
    """Each is timed in int8, with both changes of layout. Those that the preset leaves in float have no target."""
    x = torch.randn(shape)
    small = fxcompress.compile(layer.requires_grad_(False), "int8", example_inputs=x)
    target = 1 if small.report.layers[0].format else None
    forced = fxcompress.compile(layer, fxcompress.Quantize(convolutions="always"), example_inputs=x)
    race(functools.partial(forced.graph_module.forward, x), {"float32": functools.partial(layer, x)}, target)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize(("bits", "target"), [(3, None), (2, 1.6), (1, None)])
def test_one_token_beyond_the_cache(race, bits, target, group):
    x, weight = torch.randn(1, 8192), torch.randn(32768, 8192)
    ours, four_bits = (
        functools.partial(quantized_linear, x, codes, None, format, "int8")
        for codes, format in (packed(weight, each, group) for each in (bits, 4))
    )
    race(ours, {"4 bits": four_bits}, target)


@pytest.mark.parametrize("size", [128, 4096])
@pytest.mark.parametrize(("bits", "symmetric"), [(8, True), (4, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("op", ["quantize", "dequantize"])
def test_bandwidth(race, op, dtype, bits, symmetric, size):
    """The peer copies as many bytes as the op reads and writes, between tensors that exist already."""
    x = torch.randn(1 << 26).to(dtype)
    quantize = functools.partial(fxcompress.quantize, x, len(x) // size, bits, symmetric)
    results = quantize()
    source, copy = (torch.ones(sum(each.nbytes for each in (x, *results)) // 8) for _ in range(2))
    ours = quantize if op == "quantize" else functools.partial(fxcompress.dequantize, *results, bits, dtype)
    race(ours, {"a copy": functools.partial(copy.copy_, source)}, 0.7)
