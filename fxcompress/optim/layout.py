"""Where each entry lies: in a bucket, which has one scale, and in the chunk of it that one rank serves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxcompress.formats.quantized import ceil_div

SMALL = 1 << 14
"""Tensors below this many entries share buckets of at least this many."""

_ALIGNMENT = 16


def shared_buckets(sizes: Sequence[int]) -> list[int]:
    """The number of tensors in each. Small ones come last."""
    counts, filled = [], SMALL
    for size in sizes:
        if filled >= SMALL:
            counts.append(0)
            filled = 0
        counts[-1] += 1
        filled += size
    return counts


class Segments(NamedTuple):
    """The parts of tensors that lie in one chunk. Each field has a value for each part."""

    member: np.ndarray
    start: np.ndarray
    length: np.ndarray
    """With padding."""
    server: np.ndarray

    def where(self, chosen: np.ndarray) -> "Segments":
        return Segments(*(each[chosen] for each in self))

    @property
    def offset(self) -> np.ndarray:
        """When they are laid end to end."""
        return self.length.cumsum() - self.length


class Layout:
    """A message has a line for each rank: the scales of the segments that it serves, then their signs."""

    def __init__(self, sizes: Sequence[int], buckets: Sequence[int], workers: int, is_deepspeeds: bool) -> None:
        multiple = workers * (math.lcm(workers, 8) if is_deepspeeds else 8)
        segments, first = [], 0
        for count in buckets:
            lengths = [ceil_div(size, 8) * 8 for size in sizes[first : first + count]]
            lengths[-1] += -sum(lengths) % multiple
            chunk, position = sum(lengths) // workers, 0
            for member, length in enumerate(lengths, first):
                for server in range(position // chunk, ceil_div(position + length, chunk)):
                    start, end = max(position, server * chunk), min(position + length, (server + 1) * chunk)
                    segments.append((member, start - position, end - start, server))
                position += length
            first += count
        self.buckets = np.array(buckets)
        self.segments = Segments(*np.array(segments, dtype=np.int64).T.copy())

        self.scale_at, self.signs_at = np.zeros((2, len(segments)), dtype=np.int64)
        """Bytes from the start of a segment's line."""
        header = 4 * int(np.bincount(self.segments.server).max())
        for server in range(workers):
            is_served = self.segments.server == server
            self.scale_at[is_served] = 4 * np.arange(is_served.sum())
            self.signs_at[is_served] = header + self.segments.where(is_served).offset // 8
        signs = int(self.segments.length.sum()) // (8 * workers)
        self.line = ceil_div(header + signs, _ALIGNMENT) * _ALIGNMENT
        """Bytes."""
