"""Time an op on a GPU as a model would run it."""

from collections.abc import Callable

import torch
import triton.testing
from torch import Tensor

_MOST_COPIES = 16


def seconds_per_call(run: Callable[[Tensor], object], weight: Tensor) -> float:
    """The median under a CUDA graph. Copies of the weight take turns, so that a large one is not found in the cache."""
    cache_bytes = torch.cuda.get_device_properties(weight.device).L2_cache_size
    copies = [weight, *(weight.clone() for _ in range(min(_MOST_COPIES, 3 * cache_bytes // weight.nbytes)))]
    torch.cuda.synchronize()  # the timer works on a stream of its own
    milliseconds = triton.testing.do_bench_cudagraph(lambda: [run(copy) for copy in copies], 5, return_mode="median")
    return float(milliseconds) / 1e3 / len(copies)
