"""`quantize`, `dequantize` and `fake_quantize`."""

import json

import pytest
import torch
from helpers import shared_file
from hypothesis import given, settings
from hypothesis import strategies as st

from fxcompress import dequantize, fake_quantize, quantize
from fxcompress.kernels import ops, reference

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
CODINGS = [(8, True, F32), (8, False, BF16), (4, True, F16), (4, False, F32)]
GRIDS = [(8, True, F16), (3, False, F32), (14, False, F32), (2, True, F32), (1, True, BF16)]
SIZES = st.sampled_from([1, 3, 8, 32, 50, 2080])


def cases(kind):
    return json.loads(shared_file("reference/quantizers.json").read_text())[kind]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_codes_match(x, groups, bits, symmetric, device="cpu"):
    codes, parameters = expected = reference.quantize(x, groups, bits, symmetric)
    assert_same(quantize(x.to(device), groups, bits, symmetric), expected)
    found = dequantize(codes.to(device), parameters.to(device), bits, x.dtype)
    assert_same(found, reference.dequantize(codes, parameters, bits, x.dtype))


def assert_grid_matches(x, groups, bits, symmetric, device="cpu"):
    for seed in [None, torch.tensor(-77, dtype=torch.int32)][: 1 + (bits > 2)]:
        found = ops.fake_quantize(x.to(device), groups, bits, symmetric, None, seed and seed.to(device)).cpu()
        expected = reference.fake_quantize(x, groups, bits, symmetric, None, seed)
        sums_differ = max(1e-5, torch.finfo(x.dtype).eps) * (bits <= 2)
        torch.testing.assert_close(found, expected, rtol=sums_differ, atol=0, equal_nan=True)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("size", [3, 8, 32, 50])
def test_each_target(size):
    for check, settings_of in ((assert_codes_match, CODINGS), (assert_grid_matches, GRIDS)):
        for bits, symmetric, dtype in settings_of:
            check(torch.randn(5, 2 * size).to(dtype), 10, bits, symmetric)


@pytest.mark.parametrize(("bits", "symmetric", "dtype"), CODINGS)
@settings(max_examples=8)
@given(rows=st.integers(1, 5), size=SIZES, shift=st.sampled_from([0, 40]))
def test_codes(device, bits, symmetric, dtype, rows, size, shift):
    assert_codes_match((torch.randn(2 * size, rows) + shift).to(dtype).T, 2 * rows, bits, symmetric, device)


@pytest.mark.parametrize(("bits", "symmetric", "dtype"), GRIDS)
@settings(max_examples=8)
@given(rows=st.integers(1, 5), size=SIZES)
def test_grids(device, bits, symmetric, dtype, rows, size):
    assert_grid_matches(torch.randn(size, rows).to(dtype).T, rows, bits, symmetric, device)


@pytest.mark.parametrize("groups", [1, 2])
def test_groups_of_any_size(device, threads, groups):
    threads(2)
    x = torch.randn(2, 17_002 if device.type == "cuda" else 1_100_002)
    assert_codes_match(x, groups, 4, False, device)
    assert_grid_matches(x, groups, 4, True, device)
    assert fake_quantize(x.to(device), groups, 2).cpu().unique().numel() == 1 + 2 * groups


def test_zero_constant_huge_and_poisoned_groups(device):
    x = torch.tensor([0, 5, -5, 1e-44, 1, 1, 1, 1])[:, None].repeat(1, 18)
    x[4:, 17] = torch.tensor([-3e38, torch.nan, torch.inf, -torch.inf])
    for bits, symmetric, _ in CODINGS:
        values = dequantize(*quantize(x.to(device), 8, bits, symmetric), bits).cpu()
        assert values[:5].isfinite().all()
        assert values[5:].isnan().all()
        torch.testing.assert_close(values[:4], x[:4], rtol=1 / 8, atol=1e-5)
    for bits, symmetric, _ in GRIDS:
        values = fake_quantize(x.to(device), 8, bits, symmetric).cpu()
        assert values[:5].isfinite().all()
        assert values[5:].isnan().all()
        torch.testing.assert_close(values[:4], x[:4], rtol=1 / 128 * symmetric, atol=1e-5)


def test_deepspeeds_integer_cases(device):
    for case in cases("integer"):
        groups, bits = case["num_groups"], case["bits"]
        codes, parameters = quantize(torch.tensor(case["input"]).half().to(device), groups, bits, case["symmetric"])
        assert codes.cpu().view(groups, -1).tolist() == case["packed" if bits == 4 else "codes"]
        expected = torch.tensor([case["scale"], case["offset"]]).T[:, : parameters.shape[1]]
        torch.testing.assert_close(parameters.cpu(), expected)
        values = dequantize(codes, parameters, bits).cpu().view(groups, -1)
        torch.testing.assert_close(values, torch.tensor(case["dequantized"]))


def test_deepspeeds_training_cases(device):
    for case in cases("training"):
        x, expected = torch.tensor(case["input"]), torch.tensor(case["output"])
        if case["quantizer"] == "binary":  # one bit has no room for its zero
            expected = torch.where(x == 0, expected.max(), expected)
        found = fake_quantize(x.to(device), case["num_groups"], case["bits"], case["quantizer"] != "asymmetric")
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-6, atol=1e-7)
    for case in cases("static_activation"):
        for call in case["calls"]:
            x, bounds = (torch.tensor(each).to(device) for each in (call["input"], [call["range"]]))
            found = fake_quantize(x, 1, case["bits"], case["quantizer"] == "symmetric", bounds=bounds)
            torch.testing.assert_close(found.cpu(), torch.tensor(call["output"]), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("symmetric", [True, False])
def test_stochastic_rounding_keeps_the_mean_on_its_own_grid(symmetric):
    x = torch.tensor([-8.0, 8.0, 0.3, -2.75]).repeat(50_000) + (0 if symmetric else 20)

    def draw(seed):
        return fake_quantize(x, 1, 4, symmetric, stochastic=True, generator=torch.Generator().manual_seed(seed))

    assert (draw(0) - x).view(-1, 4).mean(0).tolist() == pytest.approx([0, -1, 0, 0], abs=0.01)
    assert torch.equal(draw(0), draw(0))
    assert abs(torch.stack([draw(0), draw(1)])[:, 2::4].corrcoef()[0, 1]) < 0.02
    assert fake_quantize(torch.randn(9999), 1, 3, symmetric, stochastic=True).unique().numel() == 8


def test_the_gradient_passes_straight_through_and_the_input_stays():
    x = torch.randn(4, 8, requires_grad=True)
    before, gradient = x.detach().clone(), torch.randn(4, 8)
    fake_quantize(x, 1, 4, bounds=torch.tensor([[-0.1, 0.1]])).backward(gradient)
    assert torch.equal(x.grad, gradient)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda x: quantize(x, 5), "24 elements do not divide into 5"),
        (lambda x: quantize(x, 0), "do not divide"),
        (lambda x: quantize(x[:0]), "0 elements"),
        (lambda x: quantize(x, 1, 3), "4 or 8 bits"),
        (lambda x: quantize(x[:, :5], 1, 4), "must be even"),
        (lambda x: quantize(x.double()), "float64"),
        (lambda x: dequantize(x, x[:, :1]), "codes are int8"),
        (lambda x: dequantize(x.char(), x), "parameters are float32"),
        (lambda x: dequantize(x.char(), torch.ones(5, 1)), "do not divide"),
        (lambda x: fake_quantize(x, 1, 17), "1 to 16 bits"),
        (lambda x: fake_quantize(x, 1, 2, stochastic=True), "round to the nearest"),
        (lambda x: fake_quantize(x, 2, bounds=x[:1, :2]), r"float32 \[2, 2\]"),
    ],
)
def test_bad_arguments_never_reach_a_kernel(run, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(torch.ones(4, 6))


def test_opcheck():
    x = torch.randn(4, 16)
    for op, arguments in (
        (ops.quantize, (x, 4, 4, False)),
        (ops.dequantize, (*quantize(x, 4, 4), 4, F16)),
        (ops.fake_quantize, (x.clone().requires_grad_(), 4, 5, True, None, torch.tensor(3, dtype=torch.int32))),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_a_large_result_is_recycled_only_once_nothing_reads_it():
    codes, parameters = torch.ones(1 << 23, dtype=torch.int8), torch.ones(1, 1)
    view = dequantize(codes, parameters)[5:]
    second = dequantize(codes, 2 * parameters)
    assert (view.max(), second.min()) == (1, 2)
    address = second.data_ptr()
    del second
    third = dequantize(codes, 3 * parameters)
    assert (view.max(), third.min(), third.data_ptr()) == (1, 3, address)
