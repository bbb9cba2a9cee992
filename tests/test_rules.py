"""The pattern language, the driver, and the normalization rules."""

import pytest
import torch
import torch.nn.functional as F
from helpers import NO_PLAN, Function, op_names, relative_error
from torch import nn
from transformers.pytorch_utils import Conv1D

import fxcompress
from fxcompress import RuleError
from fxcompress.rules import Skip, aten, call, constant, fake, rule, var


def rewritten(function, *rules, plan=NO_PLAN, bound=1e-6, **members):
    model, x = Function(function, **members), torch.randn(2, 5, 64)
    small = fxcompress.compile(model, plan, example_inputs=x, rules=rules)
    with torch.no_grad():
        assert relative_error(small(x.clone()), model(x.clone())) < bound
    return small


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.linear(x),
        lambda self, x: self.conv1d(x),
        lambda self, x: F.linear(x, self.weight, self.bias),
        lambda self, x: F.linear(x, self.weight.to(x.dtype)),
        lambda self, x: x @ self.weight.T,
        lambda self, x: x @ self.conv1d.weight + self.bias,
        lambda self, x: self.bias + torch.matmul(x, self.weight.transpose(0, 1)),
        lambda self, x: torch.mm(x.view(-1, x.shape[-1]), self.weight.t()).view(*x.shape[:2], 32),
    ],
)
def test_every_spelling_of_linear_becomes_one_quantized_op(function):
    members = {
        "linear": nn.Linear(64, 32),
        "conv1d": Conv1D(32, 64),
        "weight": torch.randn(32, 64),
        "bias": torch.randn(32),
    }
    assert op_names(rewritten(function, plan="int8", bound=0.02, **members)) == ["fxcompress.quantized_linear"]


@pytest.mark.parametrize(
    ("function", "remains"),
    [
        (lambda self, x: x @ self.weight + self.weight[:1], "aten.add"),
        (lambda self, x: torch.addmm(x[0], x[1], self.weight), "aten.add"),
        (lambda self, x: torch.addmm(self.weight[0], x[0], self.weight, alpha=2), "aten.addmm"),
        (lambda self, x: torch.add(x @ self.weight, self.weight[0], alpha=2), "aten.add"),
        (lambda self, x: (x.view(-1, 64) @ self.weight).view(x.shape[1], x.shape[0], 64), "aten.view"),
        (lambda self, x: x @ x.mT, "aten.matmul"),
        (lambda self, x: x.to(x.dtype, copy=True).add_(1) + x, "aten.to"),
    ],
)
def test_near_misses_keep_their_meaning(function, remains):
    assert remains in op_names(rewritten(function, weight=torch.randn(64, 64)))


@rule(call(aten.mul, var("x"), call(aten.sigmoid, var("x"))) | call(aten.mul, call(aten.sigmoid, var("x")), var("x")))
def fuse_silu(x):
    return call(aten.silu, x)


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda _, x: x * x.sigmoid(), ["aten.silu"]),
        (lambda _, x: x.sigmoid() * x, ["aten.silu"]),
        (lambda _, x: x.cos() * x.sigmoid(), ["aten.cos", "aten.sigmoid", "aten.mul"]),
    ],
)
def test_alternatives_and_repeated_names(function, ops):
    assert op_names(rewritten(function, fuse_silu)) == ops


def test_a_match_whose_inner_value_escapes_is_declined():
    small = rewritten(lambda _, x: x * (gate := x.sigmoid()) + gate, fuse_silu)
    assert "fuse_silu skipped mul in '': sigmoid is also used outside the match" in str(small.report)


def test_no_match_across_a_write():
    def forward(_, x):
        gate = x.sigmoid()
        x.view(-1).add_(1)
        return x * gate

    assert "writes to a tensor in the middle" in rewritten(forward, fuse_silu).report.declined[0]


def test_a_copy_that_is_written_is_not_merged_with_its_source():
    @rule(call(aten.mul, var("x"), 1))
    def drop_times_one(x):
        return x

    assert op_names(rewritten(lambda _, x: (x * 1).cos() * 2, drop_times_one)) == ["aten.cos", "aten.mul"]
    assert "aten.mul" in op_names(rewritten(lambda _, x: (x * 1).cos_() + x, drop_times_one))


def test_conditions_and_reasons():
    @rule(call(aten.pow, var("x").where(lambda x: fake(x).ndim == 3), var("power")))
    def square(x, power):
        return call(aten.mul, x, x) if power == 2 else Skip(f"the power is {power}")

    small = rewritten(lambda _, x: x**2 + x**3 + x[0] ** 2, square)
    assert op_names(small).count("aten.pow") == 2
    assert [reason.rpartition(": ")[2] for reason in small.report.declined] == ["the power is 3"]


def test_a_rule_that_branches_on_a_size_narrows_the_graph():
    @rule(call(aten.neg, var("x")))
    def mark_long_inputs(x):
        return call(aten.abs, x) if fake(x).shape[0] > 3 else Skip("short")

    small = fxcompress.compile(Function(lambda _, x: -x), NO_PLAN, rules=[mark_long_inputs])
    assert [small(torch.ones(size))[0].item() for size in (5, 2, 9)] == [1, -1, 1]


def test_a_new_constant_is_quantized_and_shared_between_graphs():
    @rule(call(aten.mul, call(aten.linear, var("x"), constant("weight")), var("factor")))
    def fold_factor(x, weight, factor):
        return call(aten.linear, x, weight.value * factor)

    layer = nn.Linear(64, 64, bias=False)
    small = rewritten(lambda self, x, flag=0: self.layer(x) * 3, fold_factor, plan="int8", bound=0.02, layer=layer)
    size, x = small.report.bytes, torch.randn(2, 5, 64)
    assert op_names(small) == ["fxcompress.quantized_linear"]
    assert torch.equal(small(x, flag=1), small(x))
    assert small.report.bytes == size


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: call(aten.sum, x), r"replaced cos, torch.float32 \[.*\], by torch.float32 \[\]"),
        (lambda x: call(aten.cos, x), "keep matching their own results"),
        (lambda x: call(aten.sin, call(aten.cos, call(aten.cos, x))), "keep matching their own results"),
        (lambda x: call(aten.mm, x), "invalid call of aten.mm"),
        (lambda x: None, "must return a replacement or a Skip"),
    ],
)
def test_faulty_rules_are_named(replacement, message):
    with pytest.raises(RuleError, match=message):
        rewritten(lambda _, x: x.cos(), rule(call(aten.cos, var("x")))(replacement))


def test_a_parameter_that_nothing_captures_is_an_error():
    with pytest.raises(RuleError, match="takes 'y', which its pattern does not capture"):
        rule(call(aten.cos, var("x")))(lambda y: y)
