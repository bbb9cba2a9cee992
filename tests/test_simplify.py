"""What the simplify pass removes, and the nearest cases that it must leave."""

import pytest
import torch
import torch.nn.functional as F
from helpers import NO_PLAN, Function, op_names
from torch import nn

import fxcompress
from fxcompress.graph.nodes import fake


def simplified(function, *inputs, **members):
    model = Function(function, **members)
    small = fxcompress.compile(model, NO_PLAN, example_inputs=inputs)
    torch.testing.assert_close(small(*inputs), model(*inputs))
    return small


def shapes_of(small, op):
    nodes = small.graph_module.graph.find_nodes(op="call_function", target=op)
    return [[size if isinstance(size, int) else None for size in fake(node).shape] for node in nodes]


def test_idle_ops_go():
    small = simplified(lambda _, x: (x[:, :].view(x.shape).expand(x.shape) * 1 + 0).sin(), torch.randn(3, 4))
    assert op_names(small) == ["aten.sin"]


def test_arithmetic_that_changes_the_type_stays():
    assert op_names(simplified(lambda _, x: (x * 1.0).neg(), torch.arange(4))) == ["aten.mul", "aten.neg"]


def test_repeats_are_merged_and_constants_folded():
    small = simplified(lambda self, x: x.sin() * (self.w + 1).exp() + x.sin(), torch.randn(3, 4), w=torch.randn(4))
    assert op_names(small) == ["aten.sin", "aten.mul", "aten.add"]


def test_equal_numbers_of_another_type_are_no_repeat():
    simplified(lambda _, x: ((x + 2).neg(), (x + 2.0).neg()), torch.arange(4))


def test_results_stay_the_callers_own():
    x = torch.randn(3, 4)
    small = simplified(lambda self, x: (x * 1, x.sin(), x.sin(), (self.w + 1)[1:]), x, w=torch.zeros(4))
    results = small(x)
    assert len({each.data_ptr() for each in (x, *results)}) == 5
    results[3].zero_()
    assert small(x)[3].tolist() == [1, 1, 1]


def test_nothing_is_merged_across_a_write():
    def function(_, x):
        y = x.cos()
        before, copy = y.sin(), y * 1
        y[0] += 1
        return before + y.sin() + copy

    simplified(function, torch.randn(3, 4))


def test_random_numbers_are_drawn_each_time():
    small = fxcompress.compile(Function(lambda _, x: torch.rand_like(x) - torch.rand_like(x)), NO_PLAN)
    assert small(torch.zeros(9)).any()


def block(self, x):
    y = self.norm(x)
    query, key = (layer(y).view(*x.shape[:2], 2, 8).transpose(1, 2) for layer in (self.query, self.key))
    x = x + F.scaled_dot_product_attention(query, key, key, is_causal=self.is_causal).transpose(1, 2).reshape(x.shape)
    return x + self.out(x * x.pow(2).mean(-1, keepdim=True))


def block_members(is_causal=False):
    return {"norm": nn.LayerNorm(16), "is_causal": is_causal} | {
        name: nn.Linear(16, 16) for name in ("query", "key", "out")
    }


@pytest.mark.parametrize("index", [0, 2, -1, slice(-1, None), slice(0, 1)], ids=str)
def test_one_token_is_computed_alone_as_far_back_as_the_keys(index):
    small = simplified(lambda self, x: block(self, x)[:, index], torch.randn(2, 5, 16), **block_members())
    assert [shape[1] for shape in shapes_of(small, torch.ops.aten.linear.default)] == [1, None, 1]


def test_a_causal_query_keeps_its_position():
    small = simplified(lambda self, x: block(self, x)[:, -1], torch.randn(2, 5, 16), **block_members(is_causal=True))
    assert [shape[1] for shape in shapes_of(small, torch.ops.aten.linear.default)] == [None, None, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: block(self, x)[..., 0],
        lambda self, x: self.norm(x)[..., -1:],
        lambda self, x: (y := block(self, x))[:, 0] + y[:, -1],
        lambda self, x: (x - x.mean(1, keepdim=True))[:, 0],
        lambda self, x: x.sin().reshape(x.shape[0], 16, -1)[:, 1],
        lambda self, x: (x.sin() * x[:1].cos())[-1],
    ],
)
def test_other_reads_keep_their_result(function):
    simplified(function, torch.randn(2, 5, 16), **block_members())
