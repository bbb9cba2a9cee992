"""The live tiles of a layout as compressed sparse rows, in time and memory that grow with their number."""

import functools
from typing import NamedTuple, Self

import numpy as np

from fxcompress.formats.block_spans import Sparsity
from fxcompress.formats.quantized import ceil_div

_ROWS_AT_ONCE = 256


class Reach(NamedTuple):
    """Query i stands at position offset + i among the keys, and sees `before` keys before it and `after` after it."""

    offset: int = 0
    before: int | None = None
    after: int | None = None


class Region(NamedTuple):
    """Tiles of `height` queries and `width` keys. Both divide the block, and rows count from position 0."""

    height: int
    width: int
    first_row: int
    end_row: int
    columns: int
    before: int | None = None
    after: int | None = None

    @classmethod
    def of(cls, height: int, width: int, queries: int, keys: int, reach: Reach) -> Self:
        rows = reach.offset // height, ceil_div(reach.offset + queries, height)
        return cls(height, width, *rows, ceil_div(keys, width), reach.before, reach.after)

    @property
    def rows(self) -> int:
        return self.end_row - self.first_row


class BlockIndex(NamedTuple):
    """Row r of head h has the ascending `columns[starts[h * rows + r] : starts[h * rows + r + 1]]`."""

    heads: int
    rows: int
    starts: np.ndarray
    columns: np.ndarray

    def coordinates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The head, row and column of each tile."""
        lines = np.repeat(np.arange(self.heads * self.rows), np.diff(self.starts))
        return lines // max(self.rows, 1), lines % max(self.rows, 1), self.columns.astype(np.int64)

    def transposed(self, columns: int) -> "BlockIndex":
        heads, rows, own_columns = self.coordinates()
        lines = heads * columns + own_columns
        starts = starts_of(np.bincount(lines, minlength=self.heads * columns))
        return BlockIndex(self.heads, columns, starts, rows[np.argsort(lines, kind="stable")].astype(np.int32))


def starts_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def expanded(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers of several ranges, one range after another."""
    return np.arange(counts.sum()) + np.repeat(starts - starts_of(counts)[:-1], counts)


parsed = functools.lru_cache(maxsize=256)(Sparsity.parse)


def _tile_ranges(sparsity: Sparsity, period: int, region: Region, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starts and lengths of ascending ranges that do not overlap, as [heads, rows, ranges]."""
    block, height, width = sparsity.pattern.block, region.height, region.width
    count = np.array(sparsity.extent(ceil_div(region.end_row * height, block), ceil_div(region.columns * width, block)))
    sparsity.pattern.check_reaches(int(count))
    heads = np.arange(period).reshape(-1, 1, 1)
    spans = [np.broadcast_arrays(*span, heads, rows) for span in sparsity.spans(heads, rows * height // block, count)]
    starts, ends = (np.concatenate([span[side] for span in spans], axis=2) * (block // width) for side in (0, 1))
    ends = np.minimum(ends, region.columns)
    if region.before is not None:
        starts = np.maximum(starts, (rows * height - region.before) // width)
    if region.after is not None:
        ends = np.minimum(ends, ((rows + 1) * height - 1 + region.after) // width + 1)
    order = np.argsort(starts, axis=2, kind="stable")
    starts, ends = np.take_along_axis(starts, order, 2), np.take_along_axis(ends, order, 2)
    starts[..., 1:] = np.maximum(starts[..., 1:], np.maximum.accumulate(ends, axis=2)[..., :-1])
    return starts, np.maximum(ends - starts, 0)


@functools.lru_cache(maxsize=256)
def block_index(layout: str, heads: int, region: Region) -> BlockIndex:
    """The index has one period of the heads."""
    sparsity = parsed(layout)
    period = sparsity.pattern.period(heads)
    counts, columns = [np.zeros((period, 0), np.int64)], [[np.zeros(0, np.int32)] for _ in range(period)]
    for first in range(region.first_row, region.end_row, _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, region.end_row)).reshape(1, -1, 1)
        starts, lengths = _tile_ranges(sparsity, period, region, rows)
        counts.append(lengths.sum(2))
        for head, pieces in enumerate(columns):
            pieces.append(expanded(starts[head].ravel(), lengths[head].ravel()).astype(np.int32))
    joined = np.concatenate([piece for pieces in columns for piece in pieces])
    return BlockIndex(period, region.rows, starts_of(np.concatenate(counts, axis=1)), joined)
