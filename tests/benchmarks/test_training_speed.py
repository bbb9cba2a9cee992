"""What compression adds to a training step."""

import copy
import time

import pytest
import torch
from real_models import DISTILBERT, GPT2, RESNET, load_model

from fxcompress import Plan, Prune, Quantize
from fxcompress.training import convert, prepare

PLANS = {
    "int8": "int8",
    "int4": "int4",
    "ternary": Quantize(type="ternary"),
    "binary": Quantize(type="binary"),
    "falling bits": Quantize(bits=4, start_bits=8, period=1000, blend=1e-3, rounding="stochastic"),
    "quarter of the neurons, int4": Plan(Prune(unit="neurons", keep=0.25), Quantize(bits=4, group=32)),
    "topk neurons, int4": Plan(Prune(unit="neurons", keep=0.25, method="topk"), Quantize(bits=4, group=32)),
    "snip_momentum": Prune(unit="blocks", keep=0.25, method="snip_momentum", end=10_000, stride=1000),
}
QUANTIZING = "int8", "int4", "ternary", "binary", "falling bits"
CASES = [
    *((DISTILBERT, plan, 32, 24) for plan in PLANS),
    (DISTILBERT, "int4", 8, 16),
    (GPT2, "int4", 2, 256),
    (RESNET, "int8", 4, 224),
]


def stepper(module, batch):
    optimizer = torch.optim.AdamW(module.train().parameters(), 1e-6, fused=True)

    def step():
        module(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize(("name", "plan", "count", "length"), CASES)
def test_step(race, record, name, plan, count, length):
    model, ids = load_model(name), torch.randint(1000, 20_000, (count, length))
    inputs = {"pixel_values": torch.randn(count, 3, length, length)} if name == RESNET else {"input_ids": ids}
    batch = inputs | {"labels": ids if name == GPT2 else torch.zeros(count, dtype=torch.long)}
    start = time.perf_counter()
    trainable = prepare(model, PLANS[plan], example_inputs=batch)
    prepared, step = time.perf_counter(), stepper(trainable, batch)
    step()
    stepped = time.perf_counter()
    convert(trainable)
    times = prepared - start, stepped - prepared, time.perf_counter() - stepped
    record("prepare {:.1f} s, first step {:.1f} s, convert {:.1f} s".format(*times))
    race(
        step,
        {"float": stepper(copy.deepcopy(model), batch)},
        round(1 / 1.3, 3) if plan in QUANTIZING else None,
        rounds=3,
    )
