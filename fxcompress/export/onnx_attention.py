"""The attention op in standard ONNX: a loop over rows of blocks, each of which gathers only the keys that it sees.

The graph works the layout out from its input's length, so one file takes any length.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from fxcompress.export.onnx_arrays import Writer
from fxcompress.formats.block_index import parsed
from fxcompress.formats.block_spans import Array, Sparsity

_LOWEST = {ir.DataType.FLOAT: torch.finfo(torch.float32).min, ir.DataType.FLOAT16: torch.finfo(torch.float16).min}


def _count_up(count: Array) -> Array:
    return np.arange(0, count, 1, like=count)


def _in_blocks(write: Writer, tensor: Array, block: int, lead: Any, count: Array) -> Array:
    """[batch, heads * count, block, size]"""
    batch, heads, tokens, size = tensor.sizes(4)
    padded = write("Pad", tensor.to("FLOAT"), [lead, count * block - tokens - lead], None, [2])
    return padded.reshape(batch, heads * count, block, size)


def _mask_reader(write: Writer, mask: ir.Value) -> Callable[[Array, Array, Array], Array]:
    """What a mask adds for some heads, queries and keys. Axes of size 1 broadcast."""
    given: Array = write("Expand", mask, [1, 1, 1, 1])
    batch, *sizes = given.sizes(4)
    flat = given.reshape(batch, -1)

    def read(*places: Array) -> Array:
        head, row, column = (np.maximum(np.minimum(at, size - 1), 0) for at, size in zip(places, sizes, strict=True))
        values = np.take(flat, (head * sizes[1] + row) * sizes[2] + column, axis=1)
        if mask.dtype == ir.DataType.BOOL:
            return np.where(values, 0.0, -math.inf)
        return np.where(values.to("FLOAT") == _LOWEST[mask.dtype], -math.inf, values.to("FLOAT"))  # type: ignore[index]

    return read


def _ranges(write: Writer, sparsity: Sparsity, period: Array, rows: Array, count: Array) -> list[Array]:
    """Starts and ends, as [period, rows, ranges]."""
    heads = _count_up(period).reshape(-1, 1, 1)
    frame = rows * heads * 0
    spans = [(frame + start + end * 0, frame + end + start * 0) for start, end in sparsity.spans(heads, rows, count)]
    return [write("Concat", *(span[side] for span in spans), axis=2) for side in (0, 1)]


def sparse_attention(
    query: Any,
    key: Any,
    value: Any,
    padding: Any,
    bias: Any,
    layout: str,
    offset: Any,
    before: Any,
    after: Any,
    scale: Any,
) -> tuple[ir.Value, ir.Value]:
    write, sparsity, dtype = Writer(), parsed(layout), query.dtype
    query, key, value = map(write.array, (query, key, value))
    offset, before, after = (None if each is None else write("Squeeze", each) for each in (offset, before, after))
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = query.sizes(4), value.sizes(4)
    block, period = sparsity.pattern.block, write.array(1) if sparsity.pattern.is_uniform else heads
    first_row, lead, columns = offset // block, offset % block, (keys + (block - 1)) // block
    rows = (lead + queries + (block - 1)) // block
    numbers = (first_row + _count_up(rows)).reshape(1, -1, 1)
    starts, ends = _ranges(write, sparsity, period, numbers, sparsity.extent(first_row + rows, columns))
    scaled = query.to("FLOAT") * (write("Pow", size.to("FLOAT"), -0.5) if scale is None else scale)
    query_blocks = _in_blocks(write, scaled, block, lead, rows)
    key_blocks, value_blocks = (_in_blocks(write, each, block, 0, columns) for each in (key, value))
    read_padding, read_bias = (None if mask is None else _mask_reader(write, mask) for mask in (padding, bias))
    head_numbers, all_columns, within = _count_up(heads), _count_up(columns), np.arange(block)
    head_column = head_numbers.reshape(-1, 1)

    def attend(row: Array) -> Array:
        start, end = (np.take(each, row, axis=1).reshape(period, -1, 1) for each in (starts, ends))
        live = np.any((all_columns >= start) & (all_columns < end), axis=1, keepdims=False).to("INT64")
        most = np.maximum(write("ReduceMax", write("ReduceSum", live, [1]), keepdims=0), 1)
        chosen = write.largest(live, most)
        is_live = write("GatherElements", live, chosen, axis=1)
        # Heads that see fewer blocks than others fill up with blocks past the last key.
        chosen, places = (
            np.take(each, head_numbers % period) for each in (chosen, np.where(is_live > 0, chosen, columns))
        )
        sources = head_column // (heads // key_heads) * columns + chosen
        seen_keys = np.take(key_blocks, sources, axis=1).reshape(batch, heads, -1, size)
        seen_values = np.take(value_blocks, sources, axis=1).reshape(batch, heads, -1, value_size)
        key_tokens = (places.reshape(heads, -1, 1) * block + within).reshape(heads, 1, -1)
        query_tokens = (row * block - lead) + within[:, None]
        is_seen = key_tokens < keys
        if before is not None:
            is_seen = is_seen & (key_tokens >= query_tokens + (offset - before))
        if after is not None:
            is_seen = is_seen & (key_tokens <= query_tokens + (offset + after))
        addends: Array = np.where(is_seen, 0.0, -math.inf)
        for read, tokens in ((read_padding, 0 * row), (read_bias, query_tokens)):
            addends = addends if read is None else addends + read(head_column.reshape(-1, 1, 1), tokens, key_tokens)
        scores = np.take(query_blocks, head_numbers * rows + row, axis=1) @ seen_keys.transpose(0, 1, 3, 2)
        weights = write("Softmax", scores + addends, axis=-1)
        return np.where(write("ReduceMax", addends, [-1]) == -math.inf, 0.0, weights @ seen_values)

    out = write.stacked(rows, attend).transpose(1, 2, 0, 3, 4).reshape(batch, heads, -1, value_size)
    out = write("Cast", write("Slice", out, [lead], [lead + queries], [2]), to=dtype)
    return out.value, write.array(0.0).value  # no graph reads the statistics
