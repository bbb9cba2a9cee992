"""Choose a tiling by measuring, and remember the choice in Triton's cache folder."""

import functools
import hashlib
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from fxcompress.kernels import reference
from fxcompress.kernels.cuda import timing
from fxcompress.kernels.cuda.routes import run_linear
from fxcompress.kernels.cuda.tilings import Problem, Tiling, candidates

_FILE = "fxcompress-tiling.txt"
_WORTHWHILE = 0.97
"""A later candidate must bring the time down to this share, so that noise does not choose."""


def _cache(problem: Problem) -> triton.runtime.cache.CacheManager:
    key = repr((problem, candidates(problem), triton.__version__))
    return get_cache_manager(hashlib.sha256(key.encode()).hexdigest())


def _remembered(problem: Problem) -> Tiling | None:
    path = _cache(problem).get_file(_FILE)
    stored = Path(path).read_bytes() if path else None
    return next((tiling for tiling in candidates(problem) if repr(tiling).encode() == stored), None)


@functools.cache
def tiling_for(problem: Problem) -> Tiling:
    return _remembered(problem) or candidates(problem)[0]


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Whether each token's result is the reference's, but for rounding to 16 bits on the way."""
    tolerance = max(3e-3, 1.5 * torch.finfo(expected.dtype).eps)
    errors, sizes = (found.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1)
    return bool((errors <= tolerance * sizes.clamp(min=sizes.mean())).all())


def tune(problem: Problem, weight: Tensor, bias: Tensor | None) -> None:
    """Time each candidate that gives the reference's result, unless that was done before."""
    if _remembered(problem):
        return
    format, generator = problem.format, torch.Generator().manual_seed(0)
    # One token short, so that the ragged edge is checked too.
    x = torch.randn(problem.tokens - 1, format.columns, generator=generator, device="cpu")
    x = x.to(weight.device, problem.dtype)
    expected = reference.quantized_linear(x, weight, bias, str(format), str(problem.activations))
    best, best_seconds = None, torch.inf
    for tiling in candidates(problem):
        run = functools.partial(run_linear, problem, tiling, x, bias=bias)
        try:
            is_right = agrees(run(weight), expected)
        except OutOfResources:
            continue
        if is_right and (seconds := timing.seconds_per_call(run, weight)) < _WORTHWHILE * best_seconds:
            best, best_seconds = tiling, seconds
    if best is None:
        raise RuntimeError(f"No kernel for a '{format}' weight gives the reference's result on {problem.gpu.name}.")
    _cache(problem).put(repr(best).encode(), _FILE)
    tiling_for.cache_clear()
