"""The quantized convolution against its reference, and that against torch's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import random_convolution

from fxcompress.formats.packing import repack, unpack
from fxcompress.formats.quantized import WeightFormat
from fxcompress.formats.windows import Window
from fxcompress.kernels import quantized_convolution, reference

SCHEMES = [
    ("int8", "int8", torch.float32),
    ("int8 asymmetric balanced", "int8 static 3.0", torch.bfloat16),
    ("int4/32 asymmetric", "int8/32", torch.float32),
    ("int8", "float", torch.float16),
]
PLAIN = Window.parse("3x3 stride 1x1 pad 1x1 and 1x1 dilation 1x1 groups 1")


@st.composite
def layers(draw, most=9):
    rank, is_pointwise = draw(st.integers(1, 2)), draw(st.integers(0, 3)) == 0
    bounds = (1, 1 if is_pointwise else 4), (1, 3), *[(0, 0 if is_pointwise else 3)] * 2, (1, 2)
    window = Window(*(draw(st.tuples(*[st.integers(*each)] * rank)) for each in bounds), draw(st.integers(1, 3)))
    sizes = [
        max(1, span - before - after) + draw(st.integers(0, most))
        for span, before, after in zip(window.spans, window.before, window.after, strict=True)
    ]
    channels, outputs = (window.groups * draw(st.integers(1, 40)) for _ in range(2))
    return window, (*draw(st.sampled_from([(), (1,), (2,)])), channels, *sizes), outputs


def assert_matches(arguments, device="cpu", tolerance=3e-5):
    x, weight, bias, residual, window, format, *rest = arguments
    weight = repack(weight, WeightFormat.parse(format), torch.device(device))
    moved = (each if each is None else each.to(device) for each in (x, weight, bias, residual))
    found, expected = quantized_convolution(*moved, window, format, *rest), reference.quantized_convolution(*arguments)
    tolerance = max(tolerance, 4 * torch.finfo(x.dtype).eps)
    torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)


@given(layers())
def test_the_reference_is_a_convolution(layer):
    x, weight, bias, _, text, format, *_ = arguments = random_convolution(*layer, "int8 balanced", "float")
    window, quantized = Window.parse(text), unpack(weight, WeightFormat.parse(format))
    matrix, (centre, _, shift) = quantized.dequantize(), quantized.balance
    padded = F.pad(x, [side for pair in [*zip(window.before, window.after, strict=True)][::-1] for side in pair])
    expected = (F.conv1d, F.conv2d)[len(window.kernel) - 1](
        padded,
        window.as_weight(matrix),
        bias + shift - matrix @ centre,
        window.stride,
        0,
        window.dilation,
        window.groups,
    )
    assert relative_error(reference.quantized_convolution(*arguments), expected) < 1e-5


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(("scheme", "activations", "dtype"), SCHEMES)
@settings(max_examples=25)
@given(layer=layers(), is_fused=st.booleans())
def test_on_each_target(scheme, activations, dtype, layer, is_fused):
    assert_matches(random_convolution(*layer, scheme, activations, dtype, is_fused))


@pytest.mark.parametrize(("scheme", "activations", "dtype"), SCHEMES)
@settings(max_examples=4)
@given(layer=layers(most=1), is_fused=st.booleans())
def test_on_cuda(gpu, scheme, activations, dtype, layer, is_fused):
    assert_matches(random_convolution(*layer, scheme, activations, dtype, is_fused), gpu, 5e-3)


def test_cuda_stages_a_run_of_patches_at_a_time(gpu, monkeypatch):
    monkeypatch.setattr("fxcompress.kernels.cuda.convolution._STAGED_BYTES", 0)
    monkeypatch.setattr("fxcompress.kernels.cuda.convolution._FEWEST_STAGED", 5)
    assert_matches(random_convolution(PLAIN._replace(groups=2), (2, 4, 2, 3), 6, "int8 asymmetric", "int8"), gpu, 5e-3)


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize(("shape", "outputs", "groups"), [((3, 64, 40, 33), 40, 1), ((1, 300, 3, 3), 330, 3)])
def test_any_number_of_threads(threads, count, shape, outputs, groups):
    threads(count)
    x, *rest = random_convolution(PLAIN._replace(groups=groups), shape, outputs, "int8", "int8", is_fused=True)
    assert_matches((x, *rest))
    assert_matches((x.relu(), *rest))


def test_a_nan_reaches_just_its_neighbours_through_a_clamp():
    x, *rest = random_convolution(PLAIN, (1, 8, 6, 6), 16, "int8", "int8", is_fused=True)
    x[0, 3, 0, 2] = torch.nan
    assert quantized_convolution(x, *rest).isnan().all(1)[0].nonzero().tolist() == [
        [y, x] for y in (0, 1) for x in (1, 2, 3)
    ]


def test_an_empty_batch(device):
    assert_matches(random_convolution(PLAIN, (0, 8, 6, 6), 16, "int8", "int8"), device)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(1, 7, 6, 6), "8 channels and 2 more axes"),
        (0, torch.zeros(1, 1, 8, 6, 6), "8 channels and 2 more axes"),
        (1, torch.zeros(9, dtype=torch.uint8), "weight is uint8"),
        (2, torch.zeros(9), "bias must be"),
        (3, torch.zeros(1, 16, 6, 5), "residual must be"),
        (4, "3x3 stride 0x1 pad 0x0 and 0x0 dilation 1x1 groups 1", "not a window"),
        (4, "5x1 stride 1x1 pad 0x0 and 0x0 dilation 1x1 groups 1", "does not divide"),
        (4, "3x3 stride 1x1 pad 0x0 and 0x0 dilation 4x4 groups 1", "smaller than the window"),
    ],
)
def test_bad_arguments_never_reach_the_kernel(position, value, message):
    arguments = list(random_convolution(PLAIN, (1, 8, 6, 6), 16, "int8", "int8"))
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        quantized_convolution(*arguments)


def test_opcheck():
    arguments = random_convolution(PLAIN, (2, 8, 6, 5), 16, "int8", "int8", is_fused=True)
    assert set(torch.library.opcheck(quantized_convolution, arguments).values()) == {"SUCCESS"}
