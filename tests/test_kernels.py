"""Every kernel that this machine can run, against the reference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import every_fp8_code, packed, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import random_weight

from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import QuantizedWeight, WeightFormat
from fxcompress.kernels import quantized_embedding, quantized_linear, reference

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SCHEMES = [
    ("int8", "int8", torch.float32),
    ("int8 asymmetric balanced", "int8/16", torch.bfloat16),
    ("int8/48 asymmetric", "float", torch.float16),
    ("int8/64", "int8", torch.float16),
    ("int4", "int8/48", torch.float32),
    ("int4/32 asymmetric balanced", "int8", torch.float32),
    ("int4/64", "int8/64", torch.float32),
    ("int4/16 balanced", "float", torch.float32),
    ("int3/32 asymmetric", "int8", torch.float32),
    ("int3", "float", torch.float32),
    ("int2/64 asymmetric", "int4/64", torch.float32),
    ("ternary", "int8/32", torch.float16),
    ("binary/96", "int8 static 2.5", torch.float32),
    ("int8 asymmetric", "int4", torch.float32),
    ("fp8", "fp8 static 3.0", torch.float32),
    ("fp8/48 balanced", "fp8/48", torch.bfloat16),
]


def assert_matches_reference(*arguments):
    found, expected = quantized_linear(*arguments), reference.quantized_linear(*arguments)
    torch.testing.assert_close(found, expected, rtol=max(1e-5, 2 * torch.finfo(found.dtype).eps), atol=3e-5)


@pytest.mark.usefixtures("target")
class TestEachTarget:
    @pytest.mark.parametrize(("scheme", "activations", "dtype"), SCHEMES)
    @settings(max_examples=20)
    @given(
        rows=st.integers(1, 150),
        columns=st.integers(1, 300),
        tokens=st.sampled_from([1, 3, *range(11, 24)]),
        bias=st.booleans(),
    )
    def test_linear(self, scheme, activations, dtype, rows, columns, tokens, bias):
        format = WeightFormat.parse(f"{rows}x{columns} {scheme}")
        x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(dtype) if bias else None
        assert_matches_reference(x, pack(random_weight(format)), bias, str(format), activations)

    @pytest.mark.parametrize(("scheme", "activations", "dtype"), SCHEMES)
    @settings(max_examples=10)
    @given(rows=st.integers(1, 70), columns=st.integers(1, 200), count=st.integers(0, 20))
    def test_embedding(self, scheme, activations, dtype, rows, columns, count):
        format = WeightFormat.parse(f"{rows}x{columns} {scheme}")
        arguments = torch.randint(rows, (2, count)), pack(random_weight(format)), str(format), dtype
        assert torch.equal(quantized_embedding(*arguments), reference.quantized_embedding(*arguments))

    def test_every_fp8_code_has_its_value(self):
        weight, values = every_fp8_code()
        found = quantized_embedding(torch.tensor(0), pack(weight), str(weight.format), torch.float32)
        assert torch.equal(found, values)

    @pytest.mark.parametrize("bits", [2, 3, 4, 8])
    @pytest.mark.parametrize("columns", [64, 140_000])
    def test_the_largest_codes_do_not_saturate(self, bits, columns):
        top = 2**bits - 1
        codes, zeros = torch.tensor([[top, 0], [0, top]], dtype=torch.uint8).split(1, dim=1)
        format = WeightFormat(2, columns, bits, symmetric=False)
        weight = QuantizedWeight(format, codes.expand(2, columns), torch.ones(2, 1, dtype=torch.bfloat16), zeros)
        signs = torch.tensor([[1.0], [-1.0], [1.0]])
        found = quantized_linear((127 * signs).expand(3, columns), pack(weight), None, str(format), "int8")
        torch.testing.assert_close(found, signs * signs[:2].T * (127.0 * top * columns), rtol=2e-7, atol=0)

    @pytest.mark.parametrize(("scheme", "activations", "dtype"), SCHEMES)
    @pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
    def test_a_nan_or_infinity_shows_in_its_own_row_only(self, scheme, activations, dtype, poison):
        format = WeightFormat.parse(f"20x100 {scheme}")
        x = torch.randn(3, 100).to(dtype)
        x[1, 99] = poison
        found = quantized_linear(x, pack(random_weight(format)), None, str(format), activations)
        assert found[[0, 2]].isfinite().all()
        assert (found[1].isnan() if poison is torch.nan else ~found[1].isfinite()).all()


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(700, 70, 2000), (5, 1000, 500), (97, 333, 777)])
def test_any_number_of_threads_gives_the_reference(threads, count, tokens, rows, columns):
    threads(count)
    weight, format = packed(torch.randn(rows, columns) / columns**0.5)
    assert_matches_reference(torch.randn(tokens, columns), weight, torch.randn(rows), format, "int8")


def test_python_threads_do_not_disturb_each_other():
    weight, format = packed(torch.randn(256, 512), 4, 64)
    inputs = [torch.randn(tokens, 512) for tokens in (1, 9, 40, 300)] * 25

    def run(x):
        return quantized_linear(x, weight, None, format, "int8/64")

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(run, inputs)), map(run, inputs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_half_value_passes_through_unchanged(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()][:, None]
    weight, format = packed(torch.tensor([[127.0]]) / 128)
    found = quantized_linear(values, weight, None, format, "float")
    assert torch.equal(found, (values.float() * (127 / 128)).to(dtype))


@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize("bits", [4, 8])
def test_outliers_near_the_float16_limit_stay_finite(bits, activations):
    matrix = torch.eye(32) * 65504
    weight, format = packed(matrix, bits, symmetric=False)
    one, one_format = packed(torch.eye(32), bits)
    for found in (
        quantized_linear(torch.eye(32).half(), weight, None, format, activations),
        quantized_linear(matrix.half(), one, None, one_format, activations),
        quantized_embedding(torch.arange(32), weight, format, torch.float16),
    ):
        assert relative_error(found, matrix) < 0.01


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 1e30])
def test_zero_tiny_and_huge_inputs(size):
    weight, format = packed(torch.randn(20, 64))
    arguments = torch.randn(3, 64) * size, weight, None, format, "int8"
    assert relative_error(quantized_linear(*arguments), reference.quantized_linear(*arguments)) < 1e-5


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (64,), (2, 3, 4, 64)])
def test_any_leading_axes(shape):
    weight, format = packed(torch.randn(20, 64))
    assert_matches_reference(torch.randn(shape), weight, None, format, "int8")


def test_non_contiguous_arguments():
    weight, format = packed(torch.randn(20, 64))
    spaced = torch.stack([weight, weight], dim=1)[:, 0]
    found = quantized_linear(x := torch.randn(64, 9).T, spaced, bias := torch.randn(40)[::2], format, "int8")
    assert torch.equal(found, quantized_linear(x.contiguous(), weight, bias.contiguous(), format, "int8"))
    indices = torch.randint(20, (5, 4), dtype=torch.int32).T
    arguments = weight, format, torch.float32
    assert torch.equal(quantized_embedding(indices, *arguments), reference.quantized_embedding(indices, *arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 63)}, "inputs of width 64"),
        ({"x": torch.zeros(())}, "inputs of width 64"),
        ({"x": torch.zeros(2, 64).double()}, "not torch.float64"),
        ({"weight": torch.zeros(10, dtype=torch.uint8)}, "weight is uint8"),
        ({"format": "2000x64 int8/32"}, "weight is uint8"),
        ({"bias": torch.zeros(19)}, "bias must be"),
        ({"bias": torch.zeros(20).half()}, "bias must be"),
        ({"activations": "int8/64"}, "same group"),
        ({"activations": "int9"}, "not an activation format"),
    ],
)
def test_bad_arguments_never_reach_the_kernel(change, message):
    weight, format = packed(torch.randn(20, 64), group=32)
    arguments = {"x": torch.zeros(2, 64), "weight": weight, "bias": None, "format": format, "activations": "int8"}
    with pytest.raises((ValueError, TypeError), match=message):
        quantized_linear(**arguments | change)


@pytest.mark.parametrize("index", [-1, 20, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        quantized_embedding(torch.tensor([0, index]), *packed(torch.randn(20, 64)), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_opcheck(dtype):
    weight, format = packed(torch.randn(20, 70), 4, 32)
    x, bias = torch.randn(2, 5, 70).to(dtype), torch.randn(20).to(dtype)
    for op, arguments in (
        (quantized_linear, (x, weight, bias, format, "int8")),
        (quantized_embedding, (torch.randint(20, (2, 5)), weight, format, dtype)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_ops_run_under_torch_compile(mode):
    weight, format = packed(torch.randn(20, 64))

    def tied(indices):
        return quantized_linear(
            quantized_embedding(indices, weight, format, torch.float32), weight, None, format, "int8"
        )

    with mode():
        indices = torch.randint(20, (2, 5))
        assert torch.equal(torch.compile(tied, fullgraph=True)(indices), tied(indices))
