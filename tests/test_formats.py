import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import random_weight

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.formats import fragments
from fxcompress.formats.packing import pack, unpack
from fxcompress.formats.portable import from_parts, to_parts
from fxcompress.formats.quantized import ActivationFormat, QuantizedWeight, WeightFormat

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


narrow_formats = st.builds(
    "{}x{} {}".format,
    st.integers(1, 40),
    st.integers(1, 300),
    st.sampled_from(["int3", "int3/64 asymmetric", "int2/32 asymmetric balanced", "int2", "ternary/96", "binary/32"]),
).map(WeightFormat.parse)


@settings(max_examples=100)
@given(formats | fp8_formats | narrow_formats)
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


@pytest.mark.parametrize(
    ("scheme", "codes", "stored"),
    [
        ("int4", [1, 2, 15], {"codes": [0x21, 0x0F]}),
        ("int3", [1, 6, 3, 4, 7], {"codes": [0b00_11_10_01, 0b11], "high_bits": [0b11010]}),
        ("int2", [1, 2, 3, 0, 2], {"codes": [0b00_11_10_01, 0b10]}),
        ("ternary", [1, 2, 0, 0, 2, 1], {"codes": [1 + 2 * 3 + 2 * 81, 1]}),
        ("binary", [2, 0, 0, 2, 0, 0, 0, 0, 2], {"codes": [0b1001, 1]}),
    ],
)
def test_saved_codes_start_in_the_low_bits(scheme, codes, stored):
    format, scales = WeightFormat.parse(f"1x{len(codes)} {scheme}"), torch.ones(1, 1, dtype=torch.bfloat16)
    parts = to_parts(QuantizedWeight(format, torch.tensor([codes], dtype=torch.uint8), scales))
    assert {name: part[0].tolist() for name, part in parts.items()} == stored | {"scales": [1]}


@pytest.mark.parametrize(("scheme", "bits"), [("int3", 3), ("int2", 2), ("ternary", 2), ("binary", 1)])
def test_narrow_codes_take_only_their_bits_in_memory(scheme, bits):
    weight = random_weight(WeightFormat.parse(f"32x2048 {scheme}"))
    assert all(0 < each.nbytes - 32 * 256 * bits < 512 for each in (pack(weight), fragments.pack(weight)))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "8x8",
        "8x8 int5",
        "8x8 int1",
        "8x8 int2/16",
        "8x8 binary asymmetric",
        "0x8 int8",
        "8x8 int4/24",
        "8x8 int8 fast",
        "8x8 fp8 asymmetric",
    ],
)
def test_bad_weight_formats_are_refused(text):
    with pytest.raises(ValueError, match=r"format|bits|group|symmetric"):
        WeightFormat.parse(text)


def test_activation_groups_have_their_own_scales():
    x = torch.cat([torch.full((1, 16), 127.0), torch.full((1, 16), 0.25)], dim=1)
    assert ActivationFormat.parse("int8").round(x)[0, -1] == 0
    assert ActivationFormat.parse("int8/16").round(x)[0, -1] == pytest.approx(0.25)


def test_static_and_4_bit_activations():
    x = torch.tensor([[0.4, -9.0, 3.6], [torch.inf, 0, 0]])
    assert ActivationFormat.parse("int4 static 7.0").round(x)[0].tolist() == [0, -7, 4]
    assert ActivationFormat.parse("int4 static 7.0").round(x)[1].isnan().all()
    assert ActivationFormat.parse("int4").round(x)[0].tolist() == pytest.approx([0, -9, 27 / 7])
