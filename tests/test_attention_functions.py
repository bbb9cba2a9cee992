"""The public attention functions, against dense PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import token_mask
from torch.nn.attention.bias import causal_lower_right

import fxcompress
from fxcompress import Layout, sparse_attention, sparse_matmul, sparse_softmax, to_dense, to_sparse

CONFIG = {"mode": "bigbird", "num_random_blocks": 1, "different_layout_per_head": True}
LAYOUT = Layout.from_config(CONFIG, heads=4, length=100)
LIVE = token_mask(LAYOUT)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(found, expected, inputs):
    gradient = torch.randn_like(expected)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, gradient)] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("length", [1, 127, 129, 1025])
@pytest.mark.parametrize("is_causal", [False, True])
def test_one_layout_takes_any_length(length, is_causal):
    tensors, live = leaves((2, 4, length, 32), *[(2, 2, length, 32)] * 2), token_mask(LAYOUT.at(length))
    expected = F.scaled_dot_product_attention(*tensors, live.tril() if is_causal else live, scale=0.2, enable_gqa=True)
    assert_same_with_gradients(sparse_attention(*tensors, LAYOUT, is_causal=is_causal, scale=0.2), expected, tensors)


@pytest.mark.parametrize("shape", [(2, 4, 100, 100), (100, 100), (2, 1, 1, 100), (4, 100, 1)])
def test_masks_get_gradients(shape):
    *tensors, bias, key_bias = inputs = leaves((2, 4, 100, 8), (2, 2, 100, 8), (2, 2, 100, 24), shape, (2, 100))
    mask = torch.where(LIVE.tril(), bias + key_bias[:, None, None], -torch.inf)
    expected = F.scaled_dot_product_attention(*tensors, mask, enable_gqa=True)
    assert_same_with_gradients(sparse_attention(*tensors, LAYOUT, bias, 0, True, key_mask=key_bias), expected, inputs)


def test_a_tokenizers_mask_is_flags():
    tensors, mask = torch.randn(3, 2, 4, 100, 8), (torch.rand(2, 100) > 0.2).long()
    expected = F.scaled_dot_product_attention(*tensors, LIVE & mask.bool()[:, None, None])
    torch.testing.assert_close(sparse_attention(*tensors, LAYOUT, key_mask=mask), expected)
    torch.testing.assert_close(sparse_attention(*tensors, LAYOUT, mask[:, None, None]), expected)


@pytest.mark.parametrize("mask_needs_gradient", [False, True])
def test_new_queries_after_a_cache_are_the_last_rows(mask_needs_gradient):
    query, key, value = tensors = leaves(*[(1, 4, 100, 8)] * 3)
    key_mask = torch.zeros(1, 100, requires_grad=mask_needs_gradient)
    for options in ({"is_causal": True, "offset": 77}, {"attn_mask": causal_lower_right(23, 100)}):
        found = sparse_attention(query[:, :, 77:], key, value, LAYOUT, key_mask=key_mask, **options)
        assert_same_with_gradients(found, F.scaled_dot_product_attention(*tensors, LIVE.tril())[:, :, 77:], tensors)


@pytest.mark.parametrize(("queries", "keys"), [(100, 40), (40, 100)])
def test_unequal_lengths_start_at_the_top_left(queries, keys):
    query, (key, value) = torch.randn(1, 4, queries, 8), torch.randn(2, 1, 4, keys, 8)
    expected = F.scaled_dot_product_attention(query, key, value, LIVE[:, :queries, :keys])
    torch.testing.assert_close(sparse_attention(query, key, value, LAYOUT), expected)


@pytest.mark.parametrize(("leading", "of_keys"), [((), ()), ((4,), (4,)), ((2, 3, 4), (3, 1)), ((2, 4), (1, 4))])
def test_leading_axes_broadcast(leading, of_keys):
    layout = Layout.from_config({"mode": "bslongformer"}, heads=1, length=70)
    query, (key, value), bias = (
        torch.randn(*leading, 70, 8),
        torch.randn(2, *of_keys, 70, 8),
        torch.randn(*of_keys, 1, 70),
    )
    expected = torch.where(token_mask(layout)[0], query @ key.mT / 8**0.5 + bias, -torch.inf).softmax(-1) @ value
    torch.testing.assert_close(sparse_attention(query, key, value, layout, bias), expected)


def test_a_bias_gets_its_gradient_under_torch_compile():
    *tensors, bias = inputs = leaves(*[(1, 4, 100, 16)] * 3, (100, 100))
    compiled = torch.compile(
        lambda *given: sparse_attention(*given[:3], LAYOUT, given[3]), backend="aot_eager", dynamic=True
    )
    expected = F.scaled_dot_product_attention(*tensors, torch.where(LIVE, bias, -torch.inf))
    assert_same_with_gradients(compiled(*inputs), expected, inputs)


def test_the_functions_run_on_a_gpu(gpu):
    tensors = torch.randn(3, 1, 4, 100, 8)
    query, key, value = tensors.to(gpu)
    weights = sparse_softmax(sparse_matmul(query, key, LAYOUT, "sdd", trans_b=True), LAYOUT, scale=8**-0.5)
    for found in (sparse_matmul(weights, value, LAYOUT, "dsd"), sparse_attention(query, key, value, LAYOUT)):
        torch.testing.assert_close(found.cpu(), sparse_attention(*tensors, LAYOUT))


def test_autocast_and_torch_compile():
    tensors = leaves(*[(1, 4, 100, 16)] * 3)
    with torch.autocast("cpu"):
        assert sparse_attention(tensors[0].bfloat16(), *tensors[1:], LAYOUT).dtype == torch.bfloat16
    unused = Layout.from_config(CONFIG, heads=4, length=100)
    compiled = torch.compile(lambda *given: sparse_attention(*given, unused) * 2, backend="aot_eager", fullgraph=True)
    assert_same_with_gradients(compiled(*tensors), 2 * F.scaled_dot_product_attention(*tensors, LIVE), tensors)


def test_a_model_that_calls_the_function_can_be_compiled():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return sparse_attention(super().forward(x), x, x, LAYOUT)

    model = Layer(32, 32)
    small = fxcompress.compile(model, fxcompress.Plan(), example_inputs=torch.randn(2, 4, 20, 32))
    x = torch.randn(3, 4, 150, 32)
    torch.testing.assert_close(small(x), model(x))
    assert len(small.graphs) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sparse_attention(x, x, x, CONFIG), "must be a fxcompress.Layout"),
        (lambda x: sparse_attention(x, x, x, LAYOUT, dropout_p=0.1), "no dropout"),
        (lambda x: sparse_attention(*[x[:, :2]] * 3, LAYOUT), "layout has 4 heads, and the attention has 2"),
        (lambda x: sparse_attention(x[0, 0, 0], x, x, LAYOUT), "must be tensors of"),
        (lambda x: sparse_matmul(x, x, LAYOUT, "sdd"), r"must be \[batch, 4, size, 100\]"),
        (lambda x: sparse_matmul(x, x, LAYOUT, "dsd"), "a sparse tensor of this layout is"),
        (lambda x: sparse_matmul(x, x, LAYOUT, "ssd"), "mode is"),
        (lambda x: sparse_softmax(to_sparse(x @ x.mT, LAYOUT), LAYOUT, x), "does not broadcast"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.randn(1, 4, 100, 8))


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_products(mode, trans_a, trans_b):
    shapes = {"sdd": [(100, 24), (24, 100)], "dsd": [(100, 100), (100, 24)], "dds": [(24, 100), (100, 100)]}[mode]
    flags = trans_a, trans_b
    inputs = leaves(*((2, 4, *shape[:: -1 if flag else 1]) for shape, flag in zip(shapes, flags, strict=True)))
    given = [to_sparse(each, LAYOUT) if kind == "s" else each for each, kind in zip(inputs, mode[1:], strict=True)]
    a, b = (each * LIVE if kind == "s" else each for each, kind in zip(inputs, mode[1:], strict=True))
    found, expected = (
        sparse_matmul(*given, LAYOUT, mode, trans_a=trans_a, trans_b=trans_b),
        (a.mT if trans_a else a) @ (b.mT if trans_b else b),
    )
    assert_same_with_gradients(
        *((to_dense(found, LAYOUT), expected * LIVE) if mode == "sdd" else (found, expected)), inputs
    )


def test_sparse_tensors_are_ordered_by_head_row_and_column():
    numbers = torch.arange(4 * 7 * 7.0).view(4, 7, 7)
    dense = numbers.repeat_interleave(16, 1).repeat_interleave(16, 2)[None, :, :100, :100]
    assert torch.equal(to_sparse(dense, LAYOUT)[0, :, 0, 0], numbers[LAYOUT.blocks()])


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_building_blocks_make_attention(is_causal):
    query, key, value, bias = inputs = leaves(*[(2, 4, 100, 8)] * 3, (4, 100, 100))
    keeps = torch.arange(100) < torch.tensor([90, 0]).view(2, 1, 1, 1)
    scores = sparse_matmul(query, key, LAYOUT, "sdd", trans_b=True)
    before = scores.clone()
    weights = sparse_softmax(scores, LAYOUT, bias, keeps, scale=0.3, is_causal=is_causal)
    assert torch.equal(scores, before)
    mask = torch.where(keeps & (LIVE.tril() if is_causal else LIVE), bias, -torch.inf)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)
    assert_same_with_gradients(sparse_matmul(weights, value, LAYOUT, "dsd"), expected, inputs)
