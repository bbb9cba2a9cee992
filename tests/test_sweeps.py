"""The kernels that optimizers are written in, against plain torch."""

import numpy as np
import pytest
import torch
from gpu_optimizers import agreement
from helpers import slow
from hypothesis import given, settings
from hypothesis import strategies as st

from fxcompress.kernels.sweep_call import Lines, Operand, Rows
from fxcompress.kernels.sweeps import Form, if_positive, traced
from fxcompress.optim import OnebitLamb, ZeroOneAdam

DTYPES = torch.float32, torch.float16, torch.bfloat16


def every_kind_of_term(at):
    value = (at.x * at.factor * 2 - at.summed_signs("given") + at.signs("given")).apply("min", 3).apply("max", -3)
    value = if_positive(at.is_real, value / (at.x * at.x + 1).apply("sqrt"), -7)
    value = value + at.extra if at.has("extra") else value
    at.total("sum", at.store("x", value) * at.is_real)
    at.total("least", at.store("wide", value))
    at.store("packed", value)


def check(sizes, dtype, copies, device):
    """The first tensor is in two rows. The second has an operand more, and the third is left out."""
    lengths = [-(-size // 8) * 8 + 16 for size in sizes]
    members, starts = np.array([0, *range(len(sizes))]), np.array([0, 8, *[0] * (len(sizes) - 1)])
    cut = np.array([8, lengths[0] - 8, *lengths[1:]])
    rows, offsets, total = Rows(sizes, members, starts, cut, device), cut.cumsum() - cut, sum(lengths)
    before = [torch.randn(size).to(dtype) for size in sizes]
    extras = [torch.randn(size) if at == 1 else None for at, size in enumerate(sizes)]
    factors, chosen = np.arange(len(sizes)) + 0.5, np.arange(len(sizes)) != 2
    lines = torch.randint(256, (copies, 4 + -(-total // 32) * 4), dtype=torch.uint8)
    scales = lines.view(torch.float32)[:, 0].uniform_()

    xs, given = [each.to(device, copy=True) for each in before], lines.to(device)
    wide, packed = torch.zeros(total).to(device), torch.zeros(total // 8, dtype=torch.uint8).to(device)
    operands = rows.numbers({"factor": factors}) | {
        "x": rows.arrays(xs, dtype),
        "extra": rows.arrays([each if each is None else each.to(device) for each in extras]),
        "wide": Operand(Form("padded"), wide.data_ptr() + 4 * offsets, wide),
        "packed": Operand(Form("bits"), packed.data_ptr() + offsets // 8, packed),
        "given": Operand(Form("bits"), given.data_ptr() + 4 + offsets // 8, given),
        "given_scale": Operand(Form("number"), np.full_like(offsets, given.data_ptr()), given),
    }
    sums, leasts = (
        each.cpu() for each in rows.sweep(every_kind_of_term, (), operands, chosen, Lines(copies, lines.shape[1]))
    )

    signs = (torch.from_numpy(np.unpackbits(lines[:, 4:].numpy(), axis=1))[:, :total] * 2.0 - 1) * scales[:, None]
    parts = zip((signs.sum(0) - signs[0]).split(lengths), wide.cpu().split(lengths), strict=True)
    for at, (others, found) in enumerate(parts):
        x, size = before[at].float(), sizes[at]
        if not chosen[at]:
            assert torch.equal(xs[at].cpu(), before[at])
            assert (found.any(), sums[at], leasts[at]) == (False, 0, torch.inf)
            continue
        expected = (x * factors[at] * 2 - others[:size]).clamp(-3, 3) / (x * x + 1).sqrt()
        torch.testing.assert_close(found[:size], expected + (extras[at] if at == 1 else 0), atol=1e-5, rtol=0)
        assert (found[size:] == -7).all()
        assert torch.equal(xs[at].cpu(), found[:size].to(dtype))
        assert float(sums[at]) == pytest.approx(float(xs[at].cpu().double().sum()), abs=1e-6 * size + 1e-4)
        assert leasts[at] == -7
    is_plus = (wide.cpu() >= 0) & torch.from_numpy(chosen.repeat(lengths))
    assert np.array_equal(packed.cpu().numpy(), np.packbits(is_plus.numpy()))


@settings(max_examples=15)
@given(st.lists(st.integers(1, 300), min_size=2, max_size=4), st.sampled_from(DTYPES), st.sampled_from([1, 2, 7]))
def test_any_sizes(sizes, dtype, copies):
    check(sizes, dtype, copies, torch.device("cpu"))


@pytest.mark.usefixtures("target")
def test_each_target_on_several_pieces_and_threads(threads):
    threads(2)
    check([200_003, 77, 9], torch.float16, 3, torch.device("cpu"))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1100), slow(torch.float16, 9000), slow(torch.float32, 3)])
def test_cuda(gpu, dtype, size):
    check([size, 13, 9], dtype, 2, gpu)


@pytest.mark.parametrize(("kind", "dtype"), [slow(OnebitLamb, torch.bfloat16), slow(ZeroOneAdam, torch.float32)])
def test_optimizers_agree_between_devices(gpu, kind, dtype):
    assert agreement(kind, dtype, [(9, 5), (3,)])[0] == "right"


def test_unused_operands_are_not_read_and_numbers_are_multiplied_first():
    def rule(at):
        at.unused + 1
        at.store("x", at.first * (at.x * at.second))

    forms = {"unused": Form("array"), "x": Form("array"), "first": Form("number"), "second": Form("number")}
    sweep = traced(rule, (), tuple(forms.items()), 1)
    assert sweep.names == ("x", "first", "second")
    [product, _] = [term for term in sweep.terms if term.op == "mul"]
    assert {sweep.names[int(sweep.terms[at].number)] for at in product.terms} == {"first", "second"}


def test_a_tensor_that_does_not_fit_is_refused_before_its_address_is_used():
    rows = Rows([8], *np.array([[0], [0], [8]]), torch.device("cpu"))
    for tensor in (torch.zeros(7), torch.zeros(8).half(), torch.zeros(8, device="meta")):
        with pytest.raises(ValueError, match=r"expected 8 entries of torch\.float32 on cpu"):
            rows.arrays([tensor])
