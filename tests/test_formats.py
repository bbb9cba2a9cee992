import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_weights import random_weight

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.formats import fragments
from fxcompress.formats.packing import pack, unpack
from fxcompress.formats.portable import from_parts, to_parts, two_to_a_byte
from fxcompress.formats.quantized import ActivationFormat, WeightFormat

formats = st.builds(
    WeightFormat,
    rows=st.integers(1, 70),
    columns=st.integers(1, 200),
    bits=st.sampled_from([4, 8]),
    group=st.sampled_from([None, 16, 32, 48, 128]),
    symmetric=st.booleans(),
    balanced=st.booleans(),
)
fp8_formats = formats.map(lambda format: dataclasses.replace(format, bits=8, symmetric=True, fp8=True))


@given(formats | fp8_formats)
def test_text_and_every_layout_round_trip(format):
    weight = random_weight(format)
    assert WeightFormat.parse(str(format)) == format
    in_memory = [unpack(packed, format) for packed in (pack(weight), fragments.pack(weight))]
    for copy in (*in_memory, from_parts(to_parts(weight).__getitem__, format)):
        torch.testing.assert_close(to_parts(copy), to_parts(weight), rtol=0, atol=0)
        assert torch.equal(copy.codes, weight.codes)


@given(formats, st.sampled_from([1e-30, 1e-6, 1.0, 6e4, 1e37]), st.sampled_from([0.0, 5.0]))
def test_rounding_moves_no_value_more_than_half_a_step(format, size, offset):
    format = WeightFormat(format.rows, format.columns, format.bits, format.group, format.symmetric)
    weight = (torch.randn(format.rows, format.columns) + offset) * size
    quantized = round_to_nearest(weight, format)
    steps = quantized.scales.float().repeat_interleave(format.group_width, 1)[:, : format.columns]
    assert ((quantized.dequantize() - weight).abs() <= 0.5001 * steps).all()
    assert steps.max() <= 1.01 * weight.abs().max() / (format.midpoint - 1)


@given(fp8_formats, st.sampled_from([1e-30, 1.0, 1e37]))
def test_fp8_rounding_keeps_three_bits_of_each_value(format, size):
    weight = torch.randn(format.rows, format.columns) * size
    values = round_to_nearest(weight, dataclasses.replace(format, balanced=False)).dequantize()
    torch.testing.assert_close(values, weight, rtol=2**-4, atol=float(weight.abs().max()) / 448 * 2**-9)


@pytest.mark.parametrize("symmetric", [True, False])
def test_zero_rows_stay_zero_and_constant_groups_stay_close(symmetric):
    weight = torch.tensor([0.0, 3.0, -3.0])[:, None].expand(3, 64)
    values = round_to_nearest(weight, WeightFormat(3, 64, 4, 32, symmetric)).dequantize()
    torch.testing.assert_close(values, weight, rtol=2**-7, atol=0)


def test_the_first_of_two_codes_is_the_low_nibble():
    assert two_to_a_byte(torch.tensor([[1, 2, 15]], dtype=torch.uint8)).tolist() == [[0x21, 0x0F]]


@pytest.mark.parametrize(
    "text", ["", "8x8", "8x8 int3", "0x8 int8", "8x8 int4/24", "8x8 int8 fast", "8x8 fp8 asymmetric"]
)
def test_bad_weight_formats_are_refused(text):
    with pytest.raises(ValueError, match=r"format|bits|group"):
        WeightFormat.parse(text)


def test_activation_groups_have_their_own_scales():
    x = torch.cat([torch.full((1, 16), 127.0), torch.full((1, 16), 0.25)], dim=1)
    assert ActivationFormat.parse("int8").round(x)[0, -1] == 0
    assert ActivationFormat.parse("int8/16").round(x)[0, -1] == pytest.approx(0.25)
