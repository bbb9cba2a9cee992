"""The steps of gpu_check.py. Each raises on a wrong result, or returns a figure, its target and whether it is met."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.testing
from gpu_llama import Llama, Shape
from random_weights import random_weight
from torch import Tensor

import fxcompress
from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import FP8, WeightFormat
from fxcompress.kernels import quantized_embedding, quantized_linear, reference
from fxcompress.kernels.cuda import linear, routes, tilings
from fxcompress.kernels.cuda.timing import seconds_per_call
from fxcompress.kernels.cuda.tuning import agrees

GPU = torch.device("cuda", 0)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

Result = tuple[str, str, bool]


class Sizes(NamedTuple):
    ragged: str
    checked_tokens: tuple[int, ...]
    side: int
    """Of the square weight that is timed."""
    token_share: int
    """What the timed numbers of tokens are divided by."""
    huge: tuple[int, int]
    """Tokens and rows whose product needs 64-bit offsets."""
    llama: Shape
    repeats: int
    """Of the check of each tiling."""


FULL = Sizes("1030x2090", (1, 50, 1100), 8192, 1, (66_000, 33_000), Shape(), 5)
SMALL = Sizes("70x90", (3,), 128, 128, (40, 70), Shape(1, 64, 128, 4, 2, 100, 16), 0)

SCHEMES = [
    ("int4/128", "float", BF16),
    ("int4/32 asymmetric", "float", F16),
    ("int4/48 asymmetric balanced", "int8/48", F32),
    ("int4", "int8", BF16),
    ("int8", "float", F16),
    ("int8/64 asymmetric", "float", BF16),
    ("int8", "int8", BF16),
    ("int8 asymmetric balanced", "int8", F32),
    ("int8", "int4 static 2.5", F32),
    ("int3/64 asymmetric", "float", BF16),
    ("int2/32 asymmetric", "int4/32", F16),
    ("ternary", "float", F16),
    ("binary/96", "float", BF16),
    ("fp8", "float", BF16),
    ("fp8/32", "fp8/32", F16),
    ("fp8", "fp8", BF16),
]

RACES = [
    *(("int4/128", "float", tokens, {"bf16": 2.8, "torch int4": 2 if tokens == 16 else 0}) for tokens in (1, 16)),
    *(("int4/128", "float", tokens, {"bf16": 0.0, "torch int4": 2.0}) for tokens in (32, 64, 128)),
    *(("int4/128", "float", tokens, {"bf16": 0.0}) for tokens in (256, 512)),
    ("int4/128", "float", 1024, {"bf16": 0.75}),
    ("int4/32 asymmetric", "float", 1, {"bf16": 0.0}),
    ("int8", "float", 1, {"bf16": 0.0}),
    *(("int8", "int8", tokens, {"bf16": 1.5, "bare int8 product": 0}) for tokens in (1024, 4096)),
    *(("fp8", "fp8", tokens, {"bf16": 1.5, "bare fp8 product": 0}) for tokens in (1024, 4096)),
]
"""With the speed-up that is wanted over each peer on an H100, or 0."""

DECODE_TARGET = 2.3


def machine() -> str:
    return f"{tilings.gpu_of(GPU).name}, torch {torch.__version__}, Triton {triton.__version__}"


def _random(*shape: int, dtype: torch.dtype = F32) -> Tensor:
    return torch.randn(shape, device=GPU).to(dtype)


def _weight(text: str) -> Tensor:
    return pack(random_weight(WeightFormat.parse(text), GPU))


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def check_scheme(sizes: Sizes, scheme: str, activations: str, dtype: torch.dtype) -> Result:
    format = f"{sizes.ragged} {scheme}"
    weight, parsed = _weight(format), WeightFormat.parse(format)
    for tokens in sizes.checked_tokens:
        arguments = _random(tokens, parsed.columns, dtype=dtype), weight, _random(parsed.rows, dtype=dtype)
        expected = reference.quantized_linear(*arguments, format, activations)
        require(agrees(quantized_linear(*arguments, format, activations), expected), f"wrong at {tokens} tokens")
    problem = linear.problem_of(arguments[0].shape, dtype, GPU, format, activations)
    split = tilings.candidates(problem._replace(tokens=16))[0]._replace(parts=3)
    require(agrees(routes.run_linear(problem, split, *arguments), expected), "wrong when split")
    lookup = torch.randint(parsed.rows, (3, 7), device=GPU), weight, format, dtype
    require(torch.equal(quantized_embedding(*lookup), reference.quantized_embedding(*lookup)), "wrong embedding")
    return "right", "", True


def check_huge(sizes: Sizes) -> Result:
    tokens, rows = sizes.huge
    format, x = f"{rows}x64 int8", _random(tokens, 64, dtype=BF16)
    arguments = _weight(format), None, format, "int8"
    require(agrees(quantized_linear(x, *arguments)[-9:], reference.quantized_linear(x[-9:], *arguments)), "wrong")
    return "right", "", True


def check_modes(sizes: Sizes, simulated: bool) -> Result:
    """Recording shows that the ops use the current stream and never wait for it."""
    format = f"{sizes.ragged} int4/32"
    weight, indices = _weight(format), torch.arange(5, device=GPU)

    def tied(indices: Tensor) -> Tensor:
        return quantized_linear(quantized_embedding(indices, weight, format, F16), weight, None, format, "int8")

    tied(indices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = tied(indices)
    indices += 9
    graph.replay()
    require(torch.equal(replayed, tied(indices)), "wrong in a CUDA graph")
    if not simulated:
        require(torch.equal(torch.compile(tied, fullgraph=True)(indices), replayed), "wrong under torch.compile")
    return "right" + " (torch.compile needs a real GPU)" * simulated, "", True


def bandwidth(sizes: Sizes) -> Result:
    source = _random(2 * sizes.side, sizes.side)
    seconds = seconds_per_call(torch.empty_like(source).copy_, source)
    return f"{2 * source.nbytes / seconds / 1e9:.0f} GB/s, read and written", "", True


def _peer_seconds(peer: str, x: Tensor) -> float:
    side = x.shape[1]
    if peer == "bf16":
        return seconds_per_call(functools.partial(F.linear, x), _random(side, side, dtype=BF16))
    if peer == "torch int4":
        codes = torch.randint(256, (side, side // 2), device=GPU, dtype=torch.uint8)
        grid, packed = _random(side // 128, side, 2, dtype=BF16), torch._convert_weight_to_int4pack(codes, 8)
        return seconds_per_call(lambda weight: torch._weight_int4pack_mm(x, weight, 128, grid), packed)
    dtype, one = torch.int8 if "int8" in peer else FP8, torch.ones((), device=GPU)
    inputs, weight = ((each * 30).to(dtype) for each in (x, _random(side, side)))
    if dtype == FP8:
        return seconds_per_call(lambda weight: torch._scaled_mm(inputs, weight.T, one, one, out_dtype=BF16), weight)
    return seconds_per_call(lambda weight: torch._int_mm(inputs, weight.T), weight)


def race(sizes: Sizes, scheme: str, activations: str, tokens: int, targets: dict[str, float]) -> Result:
    format = f"{sizes.side}x{sizes.side} {scheme}"
    tokens = max(tokens // sizes.token_share, min(tokens, 32))
    x, weight = _random(tokens, sizes.side, dtype=BF16), _weight(format)
    problem = linear.problem_of(x.shape, BF16, GPU, format, activations)
    default = functools.partial(routes.run_linear, problem, tilings.candidates(problem)[0], x, bias=None)

    def ours(weight: Tensor) -> Tensor:
        return quantized_linear(x, weight, None, format, activations)

    with linear.Tuning():
        tuned = ours(weight)
    expected = reference.quantized_linear(x, weight, None, format, activations)
    require(agrees(tuned, expected) and agrees(default(weight), expected), "wrong")
    for tiling in tilings.candidates(problem):  # a race shows only when the GPU is full, and not every time
        results = (routes.run_linear(problem, tiling, x, weight, None) for _ in range(sizes.repeats))
        require(all(agrees(each, expected) for each in results), f"wrong with {tiling}")
    seconds, default_seconds = seconds_per_call(ours, weight), seconds_per_call(default, weight)
    ratios = {peer: _peer_seconds(peer, x) / seconds for peer in targets}
    figures = [
        f"{seconds * 1e6:.1f} us (untuned {default_seconds * 1e6:.1f})",
        f"{weight.nbytes / seconds / 1e9:.0f} GB/s",
        *(f"{ratio:.2f}x {peer}" for peer, ratio in ratios.items()),
    ]
    wanted = ", ".join(f"{target}x {peer}" for peer, target in targets.items() if target)
    return ", ".join(figures), wanted, all(ratios[peer] >= target for peer, target in targets.items())


def decode(sizes: Sizes) -> Result:
    with GPU:
        model, inputs = Llama(sizes.llama), (torch.tensor([7]), torch.tensor([sizes.llama.context // 2]))
    start = time.perf_counter()
    small = fxcompress.compile(model, fxcompress.Quantize(bits=4, group=128), example_inputs=inputs)
    compiling = time.perf_counter() - start
    small.tune(*inputs)
    expected = small(*inputs)
    likeness = float(F.cosine_similarity(expected.float(), model(*inputs).float()))
    require(likeness > 0.5, f"the logits have a cosine of {likeness:.2f} to the original's")
    ours, theirs = (
        triton.testing.do_bench_cudagraph(functools.partial(each, *inputs), 50, return_mode="median")
        for each in (small, model)
    )
    small.use_cuda_graphs()
    require(all(torch.equal(small(*inputs), expected) for _ in range(3)), "a replay differs from a plain call")
    figures = f"{ours:.2f} ms a token, {theirs / ours:.2f}x bf16, cosine {likeness:.3f}, compiled in {compiling:.0f} s"
    return figures, f"{DECODE_TARGET}x bf16", theirs / ours >= DECODE_TARGET


def steps(sizes: Sizes) -> Iterator[tuple[str, Callable[[], Result]]]:
    torch.manual_seed(0)
    for scheme, activations, dtype in SCHEMES:
        name = f"{scheme}, {activations} activations, {str(dtype).removeprefix('torch.')}"
        yield name, functools.partial(check_scheme, sizes, scheme, activations, dtype)
    yield "64-bit offsets", functools.partial(check_huge, sizes)
    yield "CUDA graph, torch.compile", functools.partial(check_modes, sizes, triton.knobs.runtime.interpret)
    yield "memory copy", functools.partial(bandwidth, sizes)
    for scheme, activations, tokens, targets in RACES:
        name = f"{scheme}, {activations} activations, {tokens} tokens"
        yield name, functools.partial(race, sizes, scheme, activations, tokens, targets)
    yield "Llama-shaped int4 decode", functools.partial(decode, sizes)
