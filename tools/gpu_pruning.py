"""The steps of gpu_check.py for the pruned linear op."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from gpu_steps import BF16, F16, F32, GPU, Result, require
from random_weights import random_pruned

from fxcompress import kernels
from fxcompress.algorithms.thinning import Quota
from fxcompress.kernels import reference
from fxcompress.kernels.cuda.timing import seconds_per_call
from fxcompress.kernels.cuda.tuning import agrees

CASES: dict[str, tuple[str, str | None, torch.dtype, float | None]] = {
    "blocks, bfloat16": ("blocks", None, BF16, 5),
    "blocks, int4, float16": ("blocks", "int4/32 asymmetric", F16, None),
    "weights, float32": ("weights", None, F32, 2.5),
    "weights, int8, bfloat16": ("weights", "int8", BF16, None),
    "2:4, float16": ("2:4", None, F16, None),
}
"""The unit, the values' scheme, the type, and the speed-up that is wanted over cuBLAS with a tenth of the weights."""


def race(case: tuple[str, str | None, torch.dtype, float | None], width: int, counts: tuple[int, ...]) -> Result:
    unit, scheme, dtype, target = case
    quota = {"blocks": Quota(max(1, width // 160), None, (16, 16)), "weights": Quota(width // 10), "2:4": Quota(2, 4)}
    weight, indices, *texts = random_pruned((width, width), quota[unit], scheme, dtype, GPU)
    dense, speed_ups = torch.randn(width, width).to(GPU, dtype), {}
    for tokens in counts:
        x = torch.randn(tokens, width).to(GPU, dtype)

        def run(values: torch.Tensor, op: Any = kernels.pruned_linear, x: torch.Tensor = x) -> Any:
            return op(x, values, indices, None, *texts, "float")

        require(agrees(run(weight), run(weight, reference.pruned_linear)), f"wrong at {tokens} tokens")
        speed_ups[tokens] = seconds_per_call(functools.partial(F.linear, x), dense) / seconds_per_call(run, weight)
    figure = ", ".join(f"{ratio:.2f}x cuBLAS at {tokens}" for tokens, ratio in speed_ups.items())
    return (
        figure,
        f"{target}x at 1 and 256" if target else "",
        all(speed_ups.get(at, torch.inf) >= (target or 0) for at in (1, 256)),
    )


def steps(small: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    for name, case in CASES.items():
        yield (
            f"pruned linear, {name}",
            functools.partial(race, case, *((32, (1,)) if small else (8192, (1, 16, 256, 2048)))),
        )
