"""The attention steps of gpu_check.py."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
import triton
import triton.testing
from flex_peer import flex_on
from gpu_steps import BF16, F16, F32, GPU, Result, require
from random_attention import BIGBIRD, error_in_tolerances, random_call
from triton.runtime.errors import OutOfResources

import fxcompress
from fxcompress import kernels
from fxcompress.kernels.cuda.attention import run_forward
from fxcompress.kernels.cuda.attention_work import Tiling, default_tiling
from fxcompress.kernels.cuda.tilings import gpu_of
from fxcompress.kernels.cuda.tuning import agrees

CASES: dict[str, dict[str, Any]] = {
    "block 16, bfloat16": {"block": 16, "dtype": BF16, "sizes": (64, 64)},
    "block 32, causal, grouped, float16": {"block": 32, "dtype": F16, "heads": (4, 2), "reach": (0, None, 0)},
    "block 64, masks, float32": {"block": 64, "dtype": F32, "sizes": (40, 24), "padding": "bool", "bias": "float"},
    "block 128, window, bfloat16": {"block": 128, "dtype": BF16, "sizes": (128, 128), "reach": (3, 300, 0)},
}
TARGETS = {16: 2, 32: 2, 64: 2, 128: 1.2}
"""The speed-up that is wanted over FlexAttention on an H100, by block."""


def check(settings: dict[str, Any], lengths: tuple[int, ...]) -> Result:
    for length in lengths:
        require(error_in_tolerances(random_call(length, **settings, device=GPU)) <= 1, f"wrong at {length} tokens")
    return "right", "", True


def _milliseconds(run: Callable[[], object]) -> float:
    run()
    return float(triton.testing.do_bench_cudagraph(run, 10, return_mode="median"))


def _other_tilings(default: Tiling, block: int) -> list[Tiling]:
    step = default.step * 2
    wider = default._replace(step=step, other=min(block, step))
    return [wider, default._replace(stages=2), default._replace(warps=max(default.warps // 2, 2))]


def race(block: int, length: int, heads: int) -> Result:
    layout = fxcompress.Layout.from_config({**BIGBIRD, "block": block}, heads=heads, length=length)
    call = random_call(length, block=block, heads=(heads, heads), sizes=(64, 64), dtype=BF16, device=GPU)
    tensors = [each.contiguous() for each in call[:3]]
    call = call._replace(query=tensors[0], key=tensors[1], value=tensors[2])
    out, statistics = kernels.sparse_attention(*call)
    ours = _milliseconds(lambda: fxcompress.sparse_attention(*call[:3], layout))
    backward = _milliseconds(lambda: kernels.sparse_attention_backward(out, out, statistics, *call))
    dense = _milliseconds(lambda: F.scaled_dot_product_attention(*call[:3]))
    figures = [f"{ours * 1e3:.0f} us, backward {backward * 1e3:.0f} us, {dense / ours:.1f}x dense"]
    for tiling in _other_tilings(default_tiling(call, gpu_of(GPU), is_backward=False), block):
        try:
            other = _milliseconds(functools.partial(run_forward, call, tiling, *call.results()))
        except OutOfResources:
            continue
        figures += [f"{other * 1e3:.0f} us with {tuple(tiling)}"] * (other < 0.95 * ours)
    target = f"{TARGETS[block]}x FlexAttention"
    if triton.knobs.runtime.interpret:
        return f"{figures[0]} (FlexAttention needs a real GPU)", target, True
    side, times = min(block, 64), []
    for options in (
        {"BLOCK_M": side, "BLOCK_N": side},
        {} if block == 128 else {"BLOCK_M": side, "BLOCK_N": side, "num_warps": 2},
    ):
        flex = flex_on(layout, GPU, **options)
        require(agrees(out, flex(*tensors)), "it differs from FlexAttention")
        times.append(_milliseconds(functools.partial(flex, *tensors)))
    return ", ".join([*figures, f"{min(times) / ours:.2f}x FlexAttention"]), target, min(times) / ours >= TARGETS[block]


def steps(small: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    for name, settings in CASES.items():
        yield f"attention, {name}", functools.partial(check, settings, (33,) if small else (127, 1025))
    for block in (128,) if small else TARGETS:
        length, heads = (2 * block, 1) if small else (16_384, 12)
        yield f"attention, bigbird, block {block}, {length} tokens", functools.partial(race, block, length, heads)
