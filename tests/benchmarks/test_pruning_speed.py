"""The pruned linear op, whole models with units cut out, and the axis analysis."""

import functools
import math

import pytest
import real_models as zoo
import torch
import torch.nn.functional as F
from helpers import packed
from random_weights import random_pruned
from torch.utils.flop_counter import FlopCounterMode

import fxcompress
from fxcompress import Plan, Prune, kernels
from fxcompress.algorithms.thinning import Quota
from fxcompress.graph.axes.analysis import analyse
from fxcompress.graph.axes.flow import Flow
from fxcompress.graph.axes.groups import Groups


@pytest.mark.parametrize("tokens", [1, 256])
@pytest.mark.parametrize("shape", [(4096, 4096), (3072, 768), (768, 3072)], ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize(
    ("unit", "scheme", "target"),
    [("blocks", None, 5), ("blocks", "int8", 5), ("blocks", "int4/32", 5), ("weights", None, 2.5), ("2:4", None, None)],
)
def test_pruned_linear(race, unit, scheme, target, shape, tokens):
    """A tenth of the weights stay, rounded up, but for 2:4. A dense float layer runs on torch's kernel."""
    quotas = {"blocks": Quota(math.ceil(shape[1] / 160), None, (16, 16)), "weights": Quota(math.ceil(shape[1] / 10))}
    weight, indices, *texts = random_pruned(shape, quotas.get(unit, Quota(2, 4)), scheme)
    x, whole = torch.randn(tokens, shape[1]), torch.randn(shape)
    ours = functools.partial(kernels.pruned_linear, x, weight, indices, None, *texts, "int8" if scheme else "float")
    if scheme:
        codes, format = packed(whole, *{"int8": (8,), "int4/32": (4, 32)}[scheme])
        dense = functools.partial(kernels.quantized_linear, x, codes, None, format, "int8")
    race(ours, {"dense": dense if scheme else functools.partial(F.linear, x, whole)}, target)


def operations(run):
    def attention(query, key, value, *_, **__):
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "batch", "length"),
    [
        (zoo.DISTILBERT, 1, 32),
        (zoo.DISTILBERT, 8, 128),
        (zoo.GPT2, 2, 256),
        (zoo.SMOLLM2, 2, 256),
        (zoo.T5, 8, 128),
        (zoo.VIT, 2, 0),
        (zoo.RESNET, 1, 0),
        (zoo.RESNET, 8, 0),
    ],
)
def test_structured(race, name, batch, length):
    model = zoo.load_model(name)
    inputs, units = zoo.inputs_for(model, batch, length), ["channels"] if name == zoo.RESNET else ["heads", "neurons"]
    small = fxcompress.compile(model, Plan(*(Prune(unit=unit, keep=0.5) for unit in units)), example_inputs=inputs)
    ours, original = (torch.no_grad()(functools.partial(module, **inputs)) for module in (small, model))
    ratio = operations(original) / operations(ours)
    race(ours, {f"the original, with {ratio:.2f}x the operations": original}, round(0.9 * ratio, 2), rounds=7)


@pytest.mark.parametrize("copies", [1, 10])
def test_analysis(benchmark, record, copies):
    model = zoo.load_model(zoo.SMOLLM2)
    if copies > 1:  # ten times as deep, and narrow so that it fits in memory
        sizes = {"num_hidden_layers": 300, "hidden_size": 72, "intermediate_size": 32, "head_dim": 8}
        model = type(model)(type(model.config)(num_attention_heads=9, num_key_value_heads=3, **sizes)).eval()
    graph = fxcompress.compile(model, Plan(), example_inputs=torch.ones(2, 9, dtype=torch.long)).graph_module.graph

    def run():
        analyse(graph, flow := Flow())
        return Groups(flow).candidates()

    assert len(benchmark.pedantic(run, rounds=3)) >= 60 * copies
    seconds = benchmark.stats["median"]
    record(f"{len(graph.nodes)} nodes, {seconds:.2f} s", "1 ms a node", seconds < len(graph.nodes) / 1000)
