"""Masks built from random pieces mean the same once they are taken apart."""

import math

import torch
import torch.nn.functional as F
from helpers import Function
from hypothesis import given, settings
from hypothesis import strategies as st

import fxcompress

FLAGS = [
    "(keys {compare} rows + {number})",
    "(rows - {number} {compare} keys)",
    "(-(keys - rows) {compare} {number})",
    "((rows - keys).abs() {compare} {number})",
    "(rows {compare} {number})",
    "(keys[None].T {compare} rows.T + {number})",
    "(keys[None][rows * 0, keys] {compare} torch.arange(2, n + 5)[3:, None] + {number})",
    "ones.tril({number}).bool()",
    "(ones.triu({number}) == 0)",
    "(self.band[1 : n + 1, 3 : n + 3] {compare} 1)",
    "self.band[-n:, :n].bool()",
    "(padding != 0)[:, None, None, :]",
    "padding.bool()[:, None, :, None].expand(-1, 2, -1, n)",
    "((ones.tril() * padding[:, None, None]) == 0)",
]
COMBINED = [
    "(~{0})",
    "({0} & {1})",
    "({0} | {1})",
    "({0} ^ {1})",
    "({0} == {1})",
    "({0}.float() * {1} > 0)",
    "({0}.int() + {1} >= 1)",
    "(({0} & ones.bool()).mT)",
    "(({0} * ones).tril(1) > 0)",
    "((1 - {0} * ones).triu(-1) != 0)",
    "({0} & ones.bool()).expand(len(padding), 2, n, n).flatten(0, 1).unflatten(0, (-1, 2))",
    "({0} & ones.bool()).expand(len(padding), 2, n, n)[:, 1:].repeat(1, 2, 1, 1)",
]
MASKS = [
    "{0} & ones.bool()",
    "torch.where({0}, ones * 2, -math.inf)",
    "(ones * keys / n).masked_fill({0} & ones.bool(), -math.inf) + {1}.float().log()",
    "torch.where({0}, -math.inf, {1} * ones)",
]


def _filled(template, compare, number):
    return template.format(compare=compare, number=number)


def _joined(templates, parts):
    return st.builds(str.format, st.sampled_from(templates), parts, parts)


_FLAG = st.builds(_filled, st.sampled_from(FLAGS), st.sampled_from(["<", "<=", ">", ">="]), st.integers(-3, 3))
EXPRESSIONS = _joined(MASKS, st.recursive(_FLAG, lambda parts: _joined(COMBINED, parts), max_leaves=5))


def check(expression):
    def forward(self, x, padding):
        n = x.shape[2]
        given = {"keys": torch.arange(n), "rows": torch.arange(n)[:, None], "ones": torch.ones(n, n), "n": n}
        names = {"self": self, "padding": padding, "torch": torch, "math": math, "len": lambda tensor: tensor.shape[0]}
        return F.scaled_dot_product_attention(x, x, x, eval(expression, given | names))

    def inputs(batch, length):
        return torch.randn(batch, 2, length, 16), torch.randint(3, (batch, length))

    model = Function(forward)
    model.register_buffer("band", torch.ones(50, 50).tril(2).triu(-9))
    small = fxcompress.compile(model, fxcompress.SparseAttention(mode="dense"), example_inputs=inputs(3, 7))
    assert small.report.attention[0].layout
    for batch in (inputs(2, 37), inputs(1, 2), inputs(2, 1)):
        torch.testing.assert_close(small(*batch), model(*batch), atol=1e-5, rtol=1e-5)


@settings(max_examples=30)
@given(EXPRESSIONS)
def test_any_mask_keeps_its_meaning(expression):
    check(expression)
