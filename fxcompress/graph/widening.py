"""Examples to trace in place of a call's own tensors, because a trace freezes an axis of size 1."""

from collections.abc import Iterator

from torch import Tensor

from fxcompress.graph.caches import cache_tensors
from fxcompress.graph.calls import Call
from fxcompress.graph.examples import resized
from fxcompress.graph.tracing import DECODING, copies

_PAST = 5


def _grown(call: Call, first: int, second: int) -> list[list[int]]:
    old = [tensor.shape for tensor in call.leaves]
    # Past three axes, the second is one of channels or heads.
    wanted = [(first, second if len(shape) <= 3 else 1) for shape in old]
    shapes = [
        [new[axis] if size == 1 and axis < 2 else size for axis, size in enumerate(shape)]
        for shape, new in zip(old, wanted, strict=True)
    ]
    cached = [position for position in cache_tensors(call.structure) if len(old[position]) == 4]
    if not cached:
        return shapes
    for position in (position for position in cached if old[position][2] == 1):
        shapes[position][2] = _PAST
    # A mask covers the cache and the new tokens, and must go on doing so.
    past, more = old[cached[0]][2], shapes[cached[0]][2] - old[cached[0]][2]
    names = call.structure.leaf_names()
    masks = [position for position, name in enumerate(names) if name.endswith("mask") and len(old[position]) == 2]
    others = {old[position][2] for position in cached} - {past}  # a cache for cross-attention
    for position in (position for position in masks if old[position][1] > past and old[position][1] not in others):
        shapes[position][1] += more + (second - 1) * (old[position][1] == past + 1)
    return shapes


def widened(call: Call) -> Iterator[list[Tensor]]:
    """Boldest first."""
    tried = [[list(tensor.shape) for tensor in call.leaves]]
    batch_first = all(shape[0] == 1 for shape in tried[0] if shape)
    growths = ((2, 3), (2, 1)) if batch_first else ((2, 2), (1, 3))
    if DECODING in call.structure.keys:  # with one query, models build no causal mask
        growths = ((2, 1), (1, 1))
    for wider in (_grown(call, *growth) for growth in growths):
        if wider not in tried and all(tensor.numel() for tensor in call.leaves):
            tried.append(wider)
            yield [resized(tensor, shape) for tensor, shape in zip(copies(call.leaves), wider, strict=True)]
