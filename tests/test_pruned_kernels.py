"""The sparse formats, and the pruned linear op on each device against its reference."""

import pytest
import torch
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import random_pruned

from fxcompress import kernels
from fxcompress.algorithms.thinning import Quota, best_mask
from fxcompress.formats.pruned import SparseFormat, compress, expand, format_for
from fxcompress.kernels import reference
from fxcompress.kernels.cpu import pruned as cpu_pruned
from fxcompress.kernels.pruned_costs import dense_from

HAS_A_REAL_GPU = torch.cuda.is_available()
TILES, SINGLES, TWO_OF_FOUR = Quota(5, None, (16, 16)), Quota(40), Quota(2, 4)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def arguments(shape, quota, scheme=None, activations="float", tokens=3, dtype=torch.float32, device="cpu"):
    weight, indices, *texts = random_pruned(shape, quota, scheme, dtype, torch.device(device))
    x, bias = (torch.randn(size).to(device, dtype) for size in ((tokens, shape[1]), shape[0]))
    return x, weight, indices, bias, *texts, activations


def assert_matches(given, tolerance=None):
    found, expected = kernels.pruned_linear(*given).cpu(), reference.pruned_linear(*given).cpu()
    assert found.dtype == expected.dtype
    assert relative_error(found, expected) <= (tolerance or TOLERANCES[found.dtype])


@st.composite
def patterns(draw):
    shape = draw(st.integers(1, 70)), draw(st.integers(1, 300))
    window = draw(st.integers(2, 40))
    blocks = [Quota(draw(st.integers(1, 4)), None, block) for block in ((16, 16), (32, 48), (4, 1))]
    return shape, draw(
        st.sampled_from(
            [Quota(draw(st.integers(1, shape[1]))), Quota(draw(st.integers(1, window - 1)), window), *blocks]
        )
    )


@settings(max_examples=200)
@given(patterns())
def test_compression_loses_nothing(pattern):
    shape, quota = pattern
    weight, mask = torch.randn(shape), best_mask(torch.rand(shape), quota)
    format = format_for(mask, quota.block[0] > 4, (quota.kept, quota.window) if quota.window else None)
    values, indices = compress(weight, mask, format)
    assert (values.shape, indices.shape, indices.dtype) == ((shape[0], format.slots), format.index_shape, torch.int32)
    assert torch.equal(expand(values, indices, format), weight * mask)
    assert SparseFormat.parse(str(format)) == format


@pytest.mark.parametrize(
    ("quota", "scheme", "activations", "tokens"),
    [
        (TILES, None, "float", (1, 37)),
        (TILES, "int8", "int8", (1, 37)),
        (TILES, "int4/32 asymmetric", "int8", (2, 37)),
        (TILES, "fp8", "float", (3,)),
        (SINGLES, None, "float", (1, 5, 130)),
        (SINGLES, "int4/16 asymmetric", "float", (1, 20)),
        (TWO_OF_FOUR, None, "float", (2, 70)),
        (Quota(3, 7), "int8", "float", (1,)),
    ],
)
def test_each_route_on_each_instruction_set(target, quota, scheme, activations, tokens):
    for count in tokens:
        assert_matches(arguments((70, 333), quota, scheme, activations, count))


@settings(max_examples=25)
@given(patterns(), st.sampled_from([None, "int8 asymmetric"]), st.integers(0, 100), st.sampled_from(list(TOLERANCES)))
def test_any_shape_on_the_cpu(pattern, scheme, tokens, dtype):
    assert_matches(arguments(*pattern, scheme, "float", tokens, dtype))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("tokens", [1, 100])
def test_threads_split_the_work(threads, count, tokens):
    threads(count)
    assert_matches(arguments((1030, 520), Quota(20, None, (16, 16)), "int8", "int8", tokens))
    assert_matches(arguments((1030, 520), Quota(200), tokens=tokens))


def test_integer_sums_are_exact_at_the_extremes(target):
    x, weight, indices, _, *texts = arguments((16, 4096), Quota(256, None, (16, 16)), "int8", "int8")
    for code in (0, 255):
        weight[: 16 * 4096] = code
        assert_matches((x.fill_(-1), weight, indices, None, *texts), 1e-4)


@pytest.mark.parametrize("quota", [Quota(15, None, (16, 16)), Quota(120), TWO_OF_FOUR])
def test_bfloat16_takes_the_dense_kernel_for_many_tokens(monkeypatch, quota):
    monkeypatch.setattr("fxcompress.kernels.pruned_costs.multiplies_bfloat16", lambda: True)
    cpu_pruned._launch.cache_clear()
    given = arguments((70, 333), quota, tokens=400, dtype=torch.bfloat16)
    assert dense_from(SparseFormat.parse(given[4]), torch.bfloat16, torch.device("cpu")) <= 400
    assert_matches(given)
    cpu_pruned._launch.cache_clear()


@pytest.mark.parametrize(
    ("quota", "scheme", "activations", "tokens", "dtype"),
    [
        (TILES, None, "float", 20, torch.bfloat16),
        (TILES, "int8 asymmetric", "int8", 3, torch.float32),
        (Quota(20, None, (16, 16)), "fp8", "float", 100, torch.float16),
        (SINGLES, None, "float", 1, torch.float32),
        (SINGLES, "int4/32 asymmetric", "float", 5, torch.float16),
        (TWO_OF_FOUR, None, "float", 2, torch.float16),
        (Quota(3, 7), None, "float", 40, torch.float32),
    ],
)
def test_cuda(gpu, quota, scheme, activations, tokens, dtype):
    assert_matches(arguments((40, 333), quota, scheme, activations, tokens, dtype, gpu))


def test_many_tokens_on_a_two_of_four_weight_use_torchs_sparse_kernel(gpu, monkeypatch):
    from fxcompress.kernels.cuda import pruned

    converted = []
    convert = (
        torch.sparse.to_sparse_semi_structured if HAS_A_REAL_GPU and pruned._has_sparse_cores(gpu) else torch.clone
    )
    monkeypatch.setattr(pruned, "_has_sparse_cores", lambda _: True)
    monkeypatch.setattr(pruned, "_SPARSE_CORE_PRODUCTS", 64**3)
    monkeypatch.setattr("torch.sparse.to_sparse_semi_structured", lambda dense: converted.append(1) or convert(dense))
    x, weight, *others = arguments((64, 64), TWO_OF_FOUR, tokens=64, dtype=torch.float16, device=gpu)
    for tokens, conversions in ((32, 0), (64, 1), (64, 1)):
        assert_matches((x[:tokens], weight, *others))
        assert len(converted) == conversions
    assert_matches((x, weight.neg_(), *others))


@pytest.mark.parametrize("quota", [TILES, SINGLES, Quota(5, 40)])
def test_any_indices_are_safe(device, quota):
    for tokens in (1, 90):
        x, weight, indices, *others = arguments((20, 333), quota, tokens=tokens, device=device)
        rubbish = torch.randint(-(2**31), 2**31, indices.shape, dtype=torch.int32).to(device)
        assert kernels.pruned_linear(x, weight, rubbish, *others).shape == (tokens, 20)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[:, 1:], "takes inputs of width 333"),
        (0, lambda x: x.half(), "values .* must be torch.float16"),
        (1, lambda weight: weight[1:], r"values .* must be torch.float32 \[3, 48, 16\]"),
        (2, lambda indices: indices.long(), "indices .* must be torch.int32"),
        (3, lambda bias: bias[1:], "the bias must be"),
        (4, lambda _: "40x333 41:333", "a multiple of 16"),
        (4, lambda _: "40x333 2:300", "a window is"),
        (5, lambda _: "40x333 int8", "has 40x48 unbalanced values"),
        (6, lambda _: "int8", "does not take 'int8' activations"),
    ],
)
def test_wrong_arguments_are_refused(device, position, change, message):
    given = list(arguments((40, 333), SINGLES, device=device))
    given[position] = change(given[position])
    with pytest.raises(ValueError, match=message):
        kernels.pruned_linear(*given)


def test_the_op_is_well_registered_and_takes_strided_inputs():
    x, *others = arguments((40, 64), Quota(2, None, (16, 16)), "int8", "int8", tokens=6)
    assert set(torch.library.opcheck(kernels.pruned_linear, (x, *others)).values()) == {"SUCCESS"}
    assert_matches((x.view(2, 3, 64).transpose(0, 1), *others))
