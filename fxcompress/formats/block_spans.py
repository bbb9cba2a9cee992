"""What each pattern means: the ranges of key blocks that a row of query blocks sees. Ranges may overlap or be empty.

ONNX export runs this same code on symbolic arrays, so it never branches on an array, and keeps to a few functions.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from fxcompress.formats.block_patterns import BlockPattern

Array = Any
Span = tuple[Array, Array]
Role = Literal["plain", "causal", "cross"]


class Grid(NamedTuple):
    """The blocks that are asked for. Ranges lie along the third axis."""

    heads: Array
    """[heads, 1, 1]"""
    rows: Array
    """[1, rows, 1]"""
    count: Array
    """Blocks in a row, as an array without axes."""
    open_ended: bool
    """Whether rows must come out the same however many follow them."""


class Sparsity(NamedTuple):
    """A pattern, and how an attention op uses it."""

    pattern: BlockPattern
    role: Role = "plain"
    """"causal": a row does not depend on the rows after it. "cross": rows past the last key repeat that key's row."""

    def __str__(self) -> str:
        return f"{self.role} {BlockPattern(**self.pattern.config).model_dump_json(exclude_defaults=True)}"

    @classmethod
    def parse(cls, text: str) -> Self:
        role, _, settings = text.partition(" ")
        if role not in get_args(Role):
            raise ValueError(f"a layout starts with one of {get_args(Role)}, not {role[:20]!r}")
        return cls(BlockPattern.model_validate_json(settings), role)  # type: ignore[arg-type]

    def extent(self, end_row: Array, key_blocks: Array) -> Array:
        """The number of blocks that the layout is built for."""
        return np.maximum(key_blocks, 1 if self.role == "cross" else end_row)

    def spans(self, heads: Array, rows: Array, count: Array) -> list[Span]:
        rows = np.minimum(rows, count - 1) if self.role == "cross" else rows
        return list(_spans(self.pattern, Grid(heads, rows, count, self.role == "causal")))


def _spans(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    limit = grid.rows + 1 if pattern.unidirectional or grid.open_ended else grid.count
    for start, end in _PARTS[pattern.mode](pattern, grid):
        yield np.maximum(start, 0), np.minimum(end, limit)


def _where_inside(grid: Grid, start: Array, end: Array, otherwise_empty: Span) -> Span:
    return otherwise_empty[0], np.where((grid.rows >= start) & (grid.rows < end), otherwise_empty[1], 0)


def _band(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    reach = pattern.num_sliding_window_blocks // 2
    yield grid.rows - reach, grid.rows + (reach + 1)


def _globals(pattern: BlockPattern, grid: Grid, horizontal: bool) -> Iterator[Span]:
    starts, ends = np.array(pattern.global_ranges or [(0, 0)]).T
    yield starts, ends
    if horizontal:
        yield _where_inside(grid, starts, ends, (0, grid.count))


def _longformer(pattern: BlockPattern, grid: Grid) -> list[Span]:
    return [*_band(pattern, grid), *_globals(pattern, grid, horizontal=True)]


def _scrambled(number: Array) -> Array:
    """A 32-bit hash in 64-bit arithmetic. Saved modules depend on it, so it never changes."""
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        number = (number ^ number // 0x8000) * factor % (1 << 32)
    return number ^ number // 0x10000


def _random(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    """Floyd's way to draw distinct columns, with a hash of the place as the generator."""
    if not pattern.num_random_blocks:
        return
    choices = grid.rows + 1 if pattern.unidirectional or grid.open_ended else grid.count
    heads = grid.heads * pattern.different_layout_per_head
    place = _scrambled(_scrambled(_scrambled(np.int64(pattern.seed)) ^ (heads + 1)) ^ grid.rows)
    drawn: Array = place * 0 - 1
    for draw in range(pattern.num_random_blocks):
        top = choices - (pattern.num_random_blocks - draw)
        column = _scrambled(place ^ (draw + 1)) % np.maximum(top + 1, 1)
        is_taken = np.any(drawn == column, axis=2, keepdims=True) | (top < 0)
        drawn = np.concatenate([drawn, np.where(is_taken, top, column)], axis=2)
    yield drawn, drawn + 1


def _fixed(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    window, width = pattern.num_local_blocks, pattern.num_global_blocks
    first = window - (1 + grid.heads % pattern.num_different_global_patterns) * width

    def global_range(window_start: Array) -> Span:
        start = window_start + first if grid.open_ended else np.minimum(window_start + first, grid.count - width)
        return start, start + width

    own = grid.rows // window * window
    yield own, own + window
    yield global_range(np.arange(0, grid.count, window, like=grid.count))
    if pattern.horizontal_global_attention:
        for window_start in (own, (grid.count - 1) // window * window):
            yield _where_inside(grid, *global_range(window_start), (0, grid.count))


def _variable(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    bounds, last = np.cumsum([0, *pattern.local_window_blocks]), pattern.local_window_blocks[-1]
    yield _where_inside(grid, bounds[:-1], bounds[1:], (bounds[:-1], bounds[1:]))
    repeated = np.maximum(grid.rows - bounds[-1], 0) // last * last + bounds[-1]
    yield _where_inside(grid, repeated, repeated + last, (repeated, repeated + last))
    yield from _globals(pattern, grid, pattern.horizontal_global_attention)
    yield from _random(pattern, grid)


def _table(rows: Sequence[Sequence[Any]], filler: Any) -> np.ndarray:
    width = max(1, *map(len, rows))
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows], dtype=np.int64)


def _lines(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    for origin, lines in ((grid.rows, pattern.diagonals), (0, pattern.columns or [()])):
        starts = origin + _table(lines, -(1 << 30))[:, None]
        yield starts, starts + 1


def _per_head(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    for number, each in enumerate(pattern.patterns):
        for start, end in _spans(each, grid):
            yield start, np.where(grid.heads % len(pattern.patterns) == number, end, 0)


def _custom(pattern: BlockPattern, grid: Grid) -> Iterator[Span]:
    table = _table([row for rows in pattern.spans for row in rows], (0, 0))
    # With the rows outermost, one that the mask lacks is out of range, and not another head's.
    table = table.reshape(len(pattern.spans), -1, *table.shape[1:]).swapaxes(0, 1)
    places = grid.rows * table[0, ..., 0].size + np.arange(table[0, ..., 0].size).reshape(len(pattern.spans), 1, -1)
    starts, ends = (np.take(np.asarray(table[..., side].ravel(), like=grid.count), places) for side in (0, 1))
    yield starts, ends


_PARTS: dict[str, Any] = {
    "dense": lambda pattern, grid: [(0, grid.count)],
    "fixed": _fixed,
    "variable": _variable,
    "bigbird": lambda pattern, grid: [*_longformer(pattern, grid), *_random(pattern, grid)],
    "bslongformer": _longformer,
    "local_sliding_window": _band,
    "lines": _lines,
    "per_head": _per_head,
    "custom": _custom,
}
