"""Tensor-parallel layers, in real processes over gloo."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from helpers import relative_error
from processes import in_processes
from torch import nn

from fxcompress import Plan, PlanError, Prune, Quantize
from fxcompress.training import ColumnParallelLinear, RowParallelLinear, convert, prepare

WIDTH, HIDDEN, STEPS = 96, 192, 3
PLANS = {
    "int8": Plan(Quantize(activations="int8")),
    "int4 groups": Plan(Quantize(bits=4, group=32, symmetric=False, activations="int8/32")),
    "static": Plan(Quantize(ranges="static", activations="int4", bits=4)),
    "ternary in one group": Plan(Quantize(type="ternary", groups=1, method="deepspeed", activations="int8")),
    "falling": Plan(Quantize(bits=4, start_bits=6, period=1, rounding="stochastic", activations="float")),
    "fp8": Plan(Quantize(type="fp8", activations="fp8")),
    "2:4": Plan(Prune(unit="2:4")),
    "topk": Plan(Prune(unit="weights", keep=0.3, method="topk"), Quantize(activations="float")),
    "snip": Plan(Prune(unit="blocks", keep=0.5, method="snip_momentum", end=2)),
}


def layers_and_input():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH)), torch.randn(2, 5, WIDTH)


def trained(run, parameters, x):
    """The first output and input gradient, and the last output."""
    optimizer, x, found = torch.optim.SGD(parameters, 0.05), x.clone().requires_grad_(), []
    for _ in range(STEPS):
        (out := run(x)).square().mean().backward()
        found = found or [out.detach(), x.grad.clone()]
        optimizer.step()
        optimizer.zero_grad()
    return found


def run_pair(pair, x):
    out, bias = pair[1](pair[0](x)[0].tanh())
    return out if bias is None else out + bias


def results_on(group, plan, is_gathered):
    (first, _, second), x = layers_and_input()
    pair = nn.ModuleList(
        [
            ColumnParallelLinear.from_linear(first, plan, group=group, gather_output=is_gathered),
            RowParallelLinear.from_linear(
                second, plan, group=group, input_is_parallel=not is_gathered, skip_bias_add=is_gathered
            ),
        ]
    )
    found = trained(functools.partial(run_pair, pair), pair.parameters(), x)
    packed = nn.ModuleList(each.convert() for each in pair.eval())
    size = sum(each.nbytes for each in packed.buffers())
    return *found, run_pair(pair, x).detach(), run_pair(packed, x), size


def refusal(make):
    with pytest.raises(ValueError, match=r".") as raised:
        make()
    return f"{raised.type.__name__}: {raised.value}"


def data_parallel(rank):
    model, x = layers_and_input()
    plan = Plan(
        Prune(unit="neurons", keep=0.5, method="topk", start=1),
        Prune(unit="weights", keep=0.5, method="snip_momentum", end=2),
        Quantize(bits=4, rounding="stochastic", ranges="static"),
    )
    trainable = prepare(model, plan, example_inputs=x)
    wrapped = nn.parallel.DistributedDataParallel(trainable)
    trained(wrapped, wrapped.parameters(), x + rank)
    wrapped.eval()(x)  # this brings rank 0's running ranges
    return copy.deepcopy(trainable.state_dict()), convert(wrapped)(x), trainable(x).detach()


def work(rank):
    groups = {size: dist.new_group(list(range(size))) for size in (1, 2, 3)}
    found = {"data parallel": data_parallel(rank)}
    for size, group in groups.items():
        for number, (name, plan) in enumerate(PLANS.items() if rank < size else ()):
            found[name, size] = results_on(group, plan, is_gathered=number % 2 == 0)
    layer = nn.Linear(96, 64)
    found["refusals"] = [
        refusal(lambda: ColumnParallelLinear.from_linear(layer, "int8")),
        refusal(lambda: RowParallelLinear.from_linear(layer, Quantize(group=48))),
        refusal(lambda: RowParallelLinear.from_linear(layer, Prune(unit="neurons", keep=0.5))),
    ]
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return in_processes(work, 3, tmp_path_factory.mktemp("ranks"))


def test_results_do_not_depend_on_the_number_of_ranks(ranks):
    for name, plan in PLANS.items():
        model, x = layers_and_input()
        whole = prepare(model, plan, example_inputs=x)
        out, gradient, last, packed, size = ranks[0][name, 1]
        if name != "falling":  # its noise goes by the layer's name
            expected = trained(whole, whole.parameters(), x)
            assert max(map(relative_error, (out, gradient, last), (*expected, whole.eval()(x)))) < 2e-3, name
        assert relative_error(packed, last) < 2e-3, name
        assert size < 0.7 * 4 * 2 * WIDTH * HIDDEN
        for count, rank in ((2, 0), (2, 1), (3, 0), (3, 2)):
            *found, own_size = ranks[rank][name, count]
            assert max(map(relative_error, found, (out, gradient, last, packed))) < 1e-5, (name, count)
            assert own_size < size

    uneven, straddling, structured = ranks[0]["refusals"]
    assert "64 features do not divide evenly among 3 ranks" in uneven
    assert straddling.startswith(PlanError.__name__)
    assert "no multiple of the 48" in straddling
    assert "before the model is sharded" in structured

    first, *others = (each["data parallel"] for each in ranks)
    assert int(first[0]["_extra_state"]) == STEPS
    assert relative_error(first[1], first[2]) < 1e-3
    for state, converted, _ in others:
        assert all(torch.equal(state[key], first[0][key]) for key in state)
        assert torch.equal(converted, first[1])
