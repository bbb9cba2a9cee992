"""Block-sparse attention: bigbird with one random block, 12 heads of 64, float32."""

import functools

import pytest
import real_models as zoo
import torch
import torch.nn.functional as F
import transformers
from flex_peer import flex_on
from lifecycle import stage
from random_attention import BIGBIRD

import fxcompress
from fxcompress import Layout, sparse_attention, sparse_matmul, sparse_softmax


def problem(block, length=4096, heads=12, size=64):
    layout = Layout.from_config({**BIGBIRD, "block": block}, heads=heads, length=length)
    return layout, torch.randn(3, 1, heads, length, size).unbind()


@pytest.mark.parametrize(
    ("block", "shape", "target"),
    [
        (64, (), 1.5),
        (16, (), 2),
        (32, (), None),
        (128, (), None),
        (32, (1024, 16, 80), None),
        (64, (16_384, 8, 128), None),
    ],
)
@torch.no_grad()
def test_forward(race, block, shape, target):
    layout, tensors = problem(block, *shape)
    ours, flex = (
        functools.partial(sparse_attention, *tensors, layout),
        functools.partial(flex_on(layout, "cpu"), *tensors),
    )
    torch.testing.assert_close(ours(), flex())
    race(ours, {"FlexAttention": flex}, target, seconds=0.1)


def with_backward(attend, tensors):
    leaves, gradient = [each.detach().requires_grad_() for each in tensors], torch.randn_like(tensors[0])
    return lambda: torch.autograd.grad(attend(*leaves), leaves, gradient)


def test_forward_and_backward(race):
    layout, tensors = problem(64)
    ours = with_backward(functools.partial(sparse_attention, layout=layout), tensors)
    race(ours, {"dense": with_backward(F.scaled_dot_product_attention, tensors)}, 6.3)


@pytest.mark.parametrize(("queries", "keys"), [(32, 32), (128, 128), (1, 256), (1, 4096)])
def test_short_calls(race, queries, keys):
    layout, (query, *others) = problem(64, keys)
    tensors = query[:, :, -queries:], *others
    ours = functools.partial(sparse_attention, *tensors, layout, offset=keys - queries)
    race(ours, {"dense": functools.partial(F.scaled_dot_product_attention, *tensors)})


def test_building_blocks(race):
    layout, (query, key, value) = problem(64)

    def ours():
        weights = sparse_softmax(sparse_matmul(query, key, layout, "sdd", trans_b=True), layout)
        return sparse_matmul(weights, value, layout, "dsd")

    race(ours, {"dense steps": lambda: (query @ key.mT).softmax(3) @ value})


@pytest.mark.parametrize("block", [16, 64])
def test_first_call_and_growth(benchmark, record, block):
    short, long = benchmark.pedantic(lambda: [stage("attend", str(block), str(length)) for length in (4096, 40_960)])
    growth = {name: long[name] / short[name] for name in ("blocks", "seconds", "memory")}
    figure = ", ".join(
        [f"first call {short['first call']:.2f} s", *(f"{ratio:.1f}x {name}" for name, ratio in growth.items())]
    )
    # The square of the length would give 100x. The margin is for data that no longer fits the caches.
    is_linear = max(growth.values()) < 2 * growth["blocks"]
    record(figure, "2 s, growth with the blocks", short["first call"] < 2 and is_linear)


@torch.no_grad()
def test_bert_at_4096_tokens(race):
    """The peer's longer table holds other numbers, which changes no time."""
    model = transformers.AutoModel.from_pretrained(zoo.BERT)
    longer = transformers.AutoModel.from_pretrained(
        zoo.BERT, max_position_embeddings=4096, ignore_mismatched_sizes=True
    )
    plan = fxcompress.Plan(fxcompress.Quantize(), fxcompress.SparseAttention(**BIGBIRD, block=64, positions=4096))
    inputs = zoo.inputs_for(model, 1, 512)
    inputs = {name: tensor.repeat(1, 8) for name, tensor in inputs.items()}
    assert inputs["input_ids"].shape == (1, 4096)
    small = fxcompress.compile(model, plan, example_inputs=inputs)
    race(functools.partial(small, **inputs), {"float32": functools.partial(longer, **inputs)}, 3.5, rounds=3)
