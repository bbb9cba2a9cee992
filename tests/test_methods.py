"""The quantization methods, as tensor mathematics."""

import pytest
import torch
from helpers import relative_error
from hypothesis import given
from hypothesis import strategies as st

from fxcompress.algorithms.compensation import compensation_for
from fxcompress.algorithms.mixing import widen
from fxcompress.algorithms.moments import Moments
from fxcompress.algorithms.rounding import gptq, round_to_nearest
from fxcompress.formats.headroom import has_headroom
from fxcompress.formats.packing import CPU, pack, packed_bytes
from fxcompress.formats.quantized import WeightFormat

SCHEMES = ["int8", "int4/32 asymmetric", "int4", "int3/64", "int2/32 asymmetric", "ternary/32", "binary", "fp8"]


def format_of(weight, scheme):
    return WeightFormat.parse(f"{len(weight)}x{weight.shape[1]} {scheme}")


def related_inputs(columns, count=2000):
    mixing = torch.randn(columns, columns) * torch.logspace(0, -2, columns)[:, None]
    return torch.randn(count, columns) @ mixing * torch.rand(columns).add(0.1)


@pytest.mark.parametrize("scheme", SCHEMES[1:5])
def test_each_search_lowers_its_own_error(scheme):
    weight = torch.distributions.StudentT(5).sample((64, 200))
    span, clip, hqq = (
        round_to_nearest(weight, format_of(weight, scheme), search=search).dequantize() - weight
        for search in ("span", "clip", "hqq")
    )
    assert clip.square().sum() < 0.95 * span.square().sum()
    assert hqq.abs().pow(0.7).sum() < 0.98 * span.abs().pow(0.7).sum()


def test_clipping_spares_an_important_outlier():
    weight, importance = torch.randn(64, 32).index_fill(1, torch.tensor(3), 7), torch.ones(32)
    importance[3] = 1e4
    plain, weighed = (
        round_to_nearest(weight, format_of(weight, "int3"), None, "clip", each).dequantize()[:, 3]
        for each in (None, importance)
    )
    assert (weighed - 7).abs().max() < 0.04 < (plain - 7).abs().mean()


def test_binary_and_ternary_levels():
    weight = torch.tensor([[3.0, -1.0, 0.0, -4.0]])
    assert round_to_nearest(weight, format_of(weight, "binary")).dequantize().tolist() == [[2, -2, 2, -2]]
    assert round_to_nearest(weight, format_of(weight, "ternary")).dequantize().tolist() == [[3.5, 0, 0, -3.5]]


@given(
    st.sampled_from(SCHEMES), st.sampled_from(["clip", "hqq"]), st.sampled_from([0, 1e-30, 1e36]), st.integers(1, 70)
)
def test_searches_take_any_size_of_value(scheme, search, size, columns):
    weight = torch.randn(3, columns, generator=torch.Generator().manual_seed(columns))
    search = search if scheme.startswith("int") else "clip"
    found = round_to_nearest(weight * size, format_of(weight, scheme), search=search).dequantize()
    assert relative_error(found, weight * size) < 0.75 if size else found.abs().max() < 1e-37


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gptq_lowers_the_error_of_the_outputs(scheme):
    weight, x = torch.randn(40, 300), related_inputs(300)
    format = format_of(weight, scheme)
    (moments := Moments()).add(x[None])
    nearest, compensated = round_to_nearest(weight, format), gptq(weight, format, moments.hessian(0, False))
    errors = [relative_error(x @ each.dequantize().T, x @ weight.T) for each in (nearest, compensated)]
    assert errors[1] < 0.8 * errors[0]


def test_gptq_is_the_papers_recursion_with_the_loudest_inputs_first():
    weight, x = torch.randn(8, 150), related_inputs(150).add_(0.1 * torch.randn(2000, 150))
    found, hessian = gptq(weight, format_of(weight, "int3"), x.T @ x), (x.T @ x).double()
    left, inverse, step = weight.double(), hessian.inverse(), found.scales.double()[:, 0]
    for column in hessian.diagonal().argsort(descending=True):
        error = left[:, column] - (left[:, column] / step).round().clamp(-4, 3) * step
        left = left - error[:, None] * inverse[column] / inverse[column, column]
        inverse = inverse - inverse[:, column, None] * inverse[column] / inverse[column, column]
    assert ((found.dequantize() - left).abs() < 1e-4).all(1).sum() >= 7  # a tie may turn one row another way


@pytest.mark.parametrize("kind", ["few rows", "zeros", "dead and equal columns", "indefinite", "nan"])
def test_gptq_takes_any_hessian(kind):
    weight, x = torch.randn(16, 96), torch.randn(5 if kind == "few rows" else 500, 96)
    if kind == "dead and equal columns":
        x[:, :9], x[:, 9:20] = 0, x[:, 20:21]
    hessian = {"zeros": 0 * x.T @ x, "indefinite": 100 - 99 * torch.eye(96), "nan": x.T @ x * torch.nan}.get(
        kind, x.T @ x
    )
    assert all(each.isfinite().all() for each in compensation_for(hessian))
    found = gptq(weight, format_of(weight, "int4/32"), hessian, search="clip").dequantize()
    assert relative_error(x @ found.T, x @ weight.T) < 0.12


def test_gptq_keeps_pruned_weights_at_zero():
    weight, x = torch.randn(16, 96) * (torch.rand(16, 96) < 0.5), related_inputs(96)
    found = gptq(weight, format_of(weight, "int4/32 asymmetric"), x.T @ x, keeps_zeros=True).dequantize()
    assert not found[weight == 0].any()


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("search", ["span", "roomy"])
def test_sums_are_exact_with_and_without_headroom(search, sign):
    weight = torch.cat([torch.full((1, 96), sign), torch.randn(20, 96)])
    quantized = round_to_nearest(weight, format_of(weight, "int8"), search=search)
    assert has_headroom(quantized) == (search == "roomy")
    for x in (torch.full((13, 96), 127.0), torch.full((13, 96), 127.0).index_fill(1, torch.tensor(95), -1)):
        found = torch.ops.fxcompress.quantized_linear(x, pack(quantized), None, str(quantized.format), "int8")
        torch.testing.assert_close(found, x @ quantized.dequantize().T)


def test_a_budget_goes_to_the_costliest_errors_for_their_size():
    formats = [WeightFormat(rows, 256, 2, 32) for rows in (64, 64, 6400, 64)]

    def bits(spare):
        return [each.bits for each in widen(formats, [100, 1, 100, 0], spare, lambda format: packed_bytes(format, CPU))]

    assert [bits(spare) for spare in (0, 4096, 30_000, 10**9)] == [[2] * 4, [4, 2, 2, 2], [8, 8, 2, 2], [8, 8, 8, 2]]
