"""The CUDA kernels against the reference, which runs on the CPU. Without a GPU they run in Triton's interpreter."""

import sys
from unittest import mock

import pytest
import torch
from helpers import every_fp8_code, packed, relative_error
from hypothesis import example, given, settings
from hypothesis import strategies as st
from random_weights import random_weight

from fxcompress.formats import fragments
from fxcompress.formats.packing import pack, repack
from fxcompress.formats.quantized import QuantizedWeight, WeightFormat
from fxcompress.kernels import ops, quantized_embedding, quantized_linear, reference

pytest.importorskip("triton")

from gpu_steps import SCHEMES

from fxcompress.kernels.cuda import formulas, linear, routes, tilings, timing, tuning

pytestmark = pytest.mark.usefixtures("gpu")

CUDA = torch.device("cuda", 0)
each_scheme = pytest.mark.parametrize(("scheme", "activations", "dtype"), SCHEMES)
each_generation = pytest.mark.parametrize("gpu", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"], indirect=True)
needs_the_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="it would end a real GPU's context")


def moved(weight, format):
    return repack(weight, WeightFormat.parse(format), CUDA)


def linear_on_gpu(x, weight, bias, format, activations):
    return quantized_linear(
        x.cuda(), moved(weight, format), bias if bias is None else bias.cuda(), format, activations
    ).cpu()


def embedding_on_gpu(indices, weight, format, dtype):
    return quantized_embedding(indices.cuda(), moved(weight, format), format, dtype).cpu()


def assert_close(found, expected):
    """Each value on its own, so that one wrong corner cannot hide in a norm."""
    tolerance = max(2e-3, 2 * torch.finfo(expected.dtype).eps)
    size = float(expected.float().square().mean().sqrt()) if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * max(size, 1))


def layer(format, tokens, dtype):
    parsed = WeightFormat.parse(format)
    x, bias = torch.randn(tokens, parsed.columns).to(dtype), torch.randn(parsed.rows).to(dtype)
    return x, pack(random_weight(parsed)), bias, format


@each_scheme
@settings(max_examples=6)
@given(rows=st.integers(1, 150), columns=st.integers(1, 300), tokens=st.integers(1, 18), with_bias=st.booleans())
def test_linear(scheme, activations, dtype, rows, columns, tokens, with_bias):
    x, weight, bias, format = layer(f"{rows}x{columns} {scheme}", tokens, dtype)
    arguments = x, weight, bias if with_bias else None, format, activations
    assert_close(linear_on_gpu(*arguments), reference.quantized_linear(*arguments))


@each_generation
@pytest.mark.parametrize(
    ("scheme", "activations", "dtype", "tokens"),
    [
        ("int4/32 asymmetric", "float", torch.float16, 17),
        ("int4/128", "float", torch.bfloat16, 70),
        ("int4/48", "float", torch.bfloat16, 260),
        ("int8/64 asymmetric", "float", torch.float16, 130),
        ("int8 balanced", "float", torch.float32, 130),
        ("int8 asymmetric", "int8", torch.bfloat16, 33),
        ("fp8", "fp8", torch.bfloat16, 33),
    ],
)
def test_every_tiling_that_tuning_tries_whole_and_split(scheme, activations, dtype, tokens):
    x, weight, bias, format = layer(f"70x530 {scheme}", tokens, dtype)
    expected = reference.quantized_linear(x, weight, bias, format, activations)
    problem = linear.problem_of(x.shape, dtype, CUDA, format, activations)
    candidates = tilings.candidates(problem)
    assert len(candidates) <= 6
    weight, bias = moved(weight, format), bias.cuda()
    inputs = routes.prepare(problem, formulas.Source.copy_of(x.cuda()), weight)
    for tiling in (*candidates, candidates[0]._replace(parts=3)):
        assert_close(routes.multiply(problem, tiling, inputs, weight, bias, dtype).cpu(), expected)


@pytest.mark.parametrize("activations", ["int8", "int8/16", "int8/8208"])
def test_inputs_wider_than_one_tile(activations):
    arguments = *layer("3x16500 int8", 2, torch.float32), activations
    assert_close(linear_on_gpu(*arguments), reference.quantized_linear(*arguments))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_integer_code_has_its_value(bits, symmetric, dtype):
    codes = (torch.arange(64)[:, None] * 37 + torch.arange(64)).remainder(2**bits).to(torch.uint8)
    format, scales = WeightFormat(64, 64, bits, 16, symmetric), 2.0 ** torch.randint(-6, 3, (64, 4))
    zeros = None if symmetric else torch.randint(2**bits, (64, 4), dtype=torch.uint8)
    weight = QuantizedWeight(format, codes, scales.bfloat16(), zeros)
    found = linear_on_gpu(torch.eye(64, dtype=dtype), pack(weight), None, str(format), "float")
    assert torch.equal(found.float(), weight.dequantize().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_fp8_code_has_its_value(dtype):
    weight, values = every_fp8_code()
    arguments = pack(weight), str(weight.format)
    assert torch.equal(embedding_on_gpu(torch.tensor(0), *arguments, dtype).float(), values)
    found = linear_on_gpu(torch.eye(254, dtype=dtype), arguments[0], None, arguments[1], "float")
    assert torch.equal(found[:, 0].float(), values)


def test_integer_sums_are_exact():
    format = WeightFormat(2, 4000, 8, symmetric=False)
    codes, zeros = torch.tensor([[255, 0], [0, 255]], dtype=torch.uint8).split(1, dim=1)
    weight = QuantizedWeight(format, codes.expand(2, 4000), torch.ones(2, 1, dtype=torch.bfloat16), zeros)
    found = linear_on_gpu(torch.full((1, 4000), 127.0), pack(weight), None, str(format), "int8")
    assert found.tolist() == [[127 * 255 * 4000, -127 * 255 * 4000]]


@each_scheme
@settings(max_examples=4)
@given(rows=st.integers(1, 70), columns=st.integers(1, 300), count=st.integers(0, 20))
@example(rows=3, columns=290, count=9)
def test_embedding(scheme, activations, dtype, rows, columns, count):
    _, weight, _, format = layer(f"{rows}x{columns} {scheme}", 0, dtype)
    arguments = torch.randint(rows, (count, 2), dtype=torch.int32).T, weight, format, dtype
    assert torch.equal(embedding_on_gpu(*arguments), reference.quantized_embedding(*arguments))


@each_scheme
def test_a_nan_or_infinity_shows_in_its_own_row_only(scheme, activations, dtype):
    x, *others = layer(f"20x100 {scheme}", 5, dtype)
    x[1:4, 99] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    found = linear_on_gpu(x, *others, activations)
    assert found[[0, 4]].isfinite().all()
    assert found[1].isnan().all()
    assert not found[2:4].isfinite().any()


@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize(("bits", "group"), [(4, 16), (8, 16), (8, None)])
def test_outliers_near_the_float16_limit_stay_finite(bits, group, activations):
    matrix = torch.eye(32) * 65504
    (weight, format), (one, one_format) = packed(matrix, bits, group, False), packed(torch.eye(32), bits, group)
    for found in (
        linear_on_gpu(torch.eye(32).half()[:4], weight, None, format, activations),
        linear_on_gpu(matrix.half()[:4], one, None, one_format, activations),
        embedding_on_gpu(torch.arange(4), weight, format, torch.float16),
    ):
        assert relative_error(found, matrix[:4]) < 0.01


@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize(("inputs", "weights"), [(0, 1), (1, 0), (1e-25, 1), (1e30, 1), (1, 1e-25), (1, 1e30)])
def test_float32_values_far_outside_the_range_of_float16(activations, inputs, weights):
    weight, format = packed(torch.randn(20, 64) * weights, 4, 32)
    arguments = torch.randn(3, 64) * inputs, weight, None, format, activations
    assert relative_error(linear_on_gpu(*arguments), reference.quantized_linear(*arguments)) < 1e-3


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (64,), (2, 3, 2, 64)])
def test_any_leading_axes_and_strides(shape):
    weight, format = packed(torch.randn(20, 64))
    x, bias = torch.randn(*shape, 2).half(), torch.randn(40).half()
    spaced = torch.stack([moved(weight, format)] * 2, dim=2)[..., 0]
    found = quantized_linear(x.cuda()[..., 1], spaced, bias.cuda()[::2], format, "float")
    assert_close(found.cpu(), reference.quantized_linear(x[..., 1], weight, bias[::2], format, "float"))


def test_rows_beyond_32_bit_offsets():
    """Memory that is never touched takes no room."""
    format, (last, last_format) = "140000x65536 int8", packed(torch.randn(1, 65536))
    layout, last_layout = (fragments.layout_of(WeightFormat.parse(each)) for each in (format, last_format))
    weight, words = torch.empty(layout.shape, dtype=torch.int32, device=CUDA), moved(last, last_format).flatten()
    weight.view(-1)[layout.shifts - layout.row_words : layout.shifts] = words[: layout.row_words]
    weight.view(-1)[layout.grid + 139_999] = words[last_layout.grid]
    weight.view(-1)[layout.factors + 139_999] = words[last_layout.factors]
    assert layout.shifts > 2**31
    found = quantized_embedding(torch.tensor([139_999], dtype=torch.int32).cuda(), weight, format, torch.float32)
    assert torch.equal(found.cpu(), reference.quantized_embedding(torch.tensor([0]), last, last_format, torch.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"x": torch.zeros(2, 63).cuda()}, "inputs of width 64"),
        (lambda: {"x": torch.zeros(2, 64)}, "another is on cpu"),
        (lambda: {"x": torch.zeros(2, 64).double().cuda()}, "not torch.float64"),
        (lambda: {"weight": packed(torch.randn(20, 64))[0].cuda()}, "move the compiled module itself"),
        (lambda: {"format": "2000x64 int8"}, "weight is int32"),
        (lambda: {"bias": torch.zeros(19).cuda()}, "bias must be"),
    ],
)
def test_bad_arguments_never_reach_the_kernel(change, message):
    weight, format = packed(torch.randn(20, 64))
    arguments = {"x": torch.zeros(2, 64).cuda(), "weight": moved(weight, format), "bias": None, "format": format}
    with pytest.raises((ValueError, TypeError), match=message):
        quantized_linear(**arguments | change(), activations="int8")


@needs_the_interpreter
@pytest.mark.parametrize("index", [-1, 20, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(Exception, match="index is out of range"):
        embedding_on_gpu(torch.tensor([0, index]), *packed(torch.randn(20, 64)), torch.float32)


def test_without_triton_the_error_says_what_to_install(monkeypatch):
    ops.cuda_module.cache_clear()
    for name in [name for name in sys.modules if name.startswith("fxcompress.kernels.cuda.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"need triton\. Install it"):
        linear_on_gpu(*layer("20x64 int8", 2, torch.float16), "float")


def test_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(major=7, minor=5))
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or more"):
        linear_on_gpu(*layer("20x64 int8", 2, torch.float16), "float")


class TestTuning:
    @pytest.fixture
    def tuned(self, monkeypatch):
        """Each candidate is twice as fast as the one before, and those in `wrong` are wrong."""
        x, weight, _, format = layer("70x1100 int4/32", 4, torch.float16)
        self.problem, self.timed = linear.problem_of(x.shape, x.dtype, CUDA, format, "float"), []

        def seconds(run, weight):
            self.timed.append(run.args[1])
            return 0.5 ** len(self.timed)

        def tuned(wrong=()):
            def run(problem, tiling, *arguments, bias):
                result = routes.run_linear(problem, tiling, *arguments, bias)
                result[-1] *= 1 + 0.02 * (tiling in wrong)
                return result

            monkeypatch.setattr(tuning, "run_linear", run)
            tuning.tune(self.problem, moved(weight, format), None)
            return tuning.tiling_for(self.problem)

        monkeypatch.setattr(timing, "seconds_per_call", seconds)
        return tuned

    def test_the_fastest_right_tiling_is_chosen_once(self, tuned):
        *right, wrong = tilings.candidates(self.problem)
        assert tuning.tiling_for(self.problem) == right[0]
        assert tuned([wrong]) == right[-1] != right[0]
        tuning.tiling_for.cache_clear()
        assert tuned() == right[-1]
        assert self.timed == right

    def test_it_is_an_error_if_none_is_right(self, tuned):
        with pytest.raises(RuntimeError, match=r"No kernel .* gives the reference's result"):
            tuned(tilings.candidates(self.problem))

    def test_a_damaged_record_is_not_used(self, tuned):
        tuning._cache(self.problem).put(b"Tiling(rows=1\xff", tuning._FILE)
        assert tuning.tiling_for(self.problem) == tilings.candidates(self.problem)[0]
        assert tuned() == tilings.candidates(self.problem)[-1]
