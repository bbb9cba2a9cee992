"""The attention kernels. A program keeps its own tokens in registers, and streams the live tiles of the others past.

Small tiles are gathered several to a step, so that the tensor cores get operands of their size at any block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_VARYING = ["queries", "keys", "lead", "lowest", "highest", "items_per_line", "slots", "padding_batch", "padding_head"]


class Form(NamedTuple):
    """What is compiled into a kernel, beside its tiling."""

    heads: int
    group: int
    period: int
    size: int
    padded_size: int
    value_size: int
    padded_value_size: int
    has_limits: bool
    padding_lowest: float
    bias_lowest: float
    """The number that hides a key, or 0 for a mask that is boolean or absent."""
    is_base_two: bool
    """Whether scores are scaled so that exp2 takes them. A float mask could overflow on the way."""


@triton.jit
def _item(items: tl.tensor, count: tl.tensor, fields: tl.constexpr, form: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A line is one period of the heads of one sequence. Returns it, the sequence, the head, and the item's fields."""
    line, item = (tl.program_id(0) // count).to(tl.int64), items + tl.program_id(0) % count * fields
    periods: tl.constexpr = form.heads // form.period
    return line, line // periods, line % periods * form.period + tl.load(item), item


@triton.jit
def _tile(
    tensor: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    size: tl.constexpr,
    padded: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Addresses, and which of them exist."""
    columns = tl.arange(0, padded)[None, :]
    inside = ((tokens >= 0) & (tokens < count))[:, None]
    if size != padded:
        inside = inside & (columns < size)
    return tensor + batch * strides[0] + head * strides[1] + tokens.to(tl.int64)[:, None] * strides[2] + columns, inside


@triton.jit
def _load(
    tensor: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    size: tl.constexpr,
    padded: tl.constexpr,
) -> tl.tensor:
    addresses, inside = _tile(tensor, strides, batch, head, tokens, count, size, padded)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def _gathered(tiles: tl.tensor, first: tl.tensor, end: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """The tokens of one step. Where the tiles run out, they are past any end."""
    lanes = tl.arange(0, tiling.step)
    if tiling.step == tiling.other:
        numbers = tl.load(tiles + first)
    else:
        places = first + lanes // tiling.other
        numbers = tl.load(tiles + places, mask=places < end, other=(1 << 30) // tiling.other + 8)
    return numbers * tiling.other + lanes % tiling.other


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3" if right.dtype == tl.float32 else None)


@triton.jit
def _with_mask(
    scores: tl.tensor, visible: tl.tensor, addresses: tl.tensor, inside: tl.tensor, lowest: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    values = tl.load(addresses, mask=inside, other=0)
    if lowest == 0:
        visible = visible & (values != 0)
    else:
        addends = values.to(tl.float32)
        visible, scores = visible & ((addends <= lowest) == 0), scores + addends
    return scores, visible


@triton.jit
def _masked(
    products: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padding: tl.tensor,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    bounds: tl.tuple,
    scale: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:
    """`rows` are queries and `columns` are keys, along either axis. The masks point at this head's start."""
    queries, keys, lowest, highest = bounds
    scores, visible = products * (scale * _LOG2_E if form.is_base_two else scale), columns < keys
    if padding is not None:
        scores, visible = _with_mask(scores, visible, padding + columns, columns < keys, form.padding_lowest)
    if form.has_limits:
        visible = visible & (columns >= rows + lowest) & (columns <= rows + highest)
    if bias is not None:
        addresses = bias + rows.to(tl.int64) * bias_strides[2] + columns.to(tl.int64) * bias_strides[3]
        inside = (rows >= 0) & (rows < queries) & (columns < keys)
        scores, visible = _with_mask(scores, visible, addresses, inside, form.bias_lowest)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _exponential(powers: tl.tensor, form: tl.constexpr) -> tl.tensor:
    return tl.exp2(powers if form.is_base_two else powers * _LOG2_E)


@triton.jit
def _zeros(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """In Triton 3.6, a shape cannot hold a named tuple's field directly."""
    return tl.zeros((rows, columns), tl.float32)


@triton.jit
def _no_scores(rows: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """First peaks and totals. A finite peak keeps a row with no visible key free of NaN."""
    return tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32)


@triton.jit
def _piece(pieces: tl.tensor, slot: tl.tensor, own: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    return pieces + (slot * own + tl.arange(0, own)[:, None]) * width + tl.arange(0, width)[None, :]


@triton.jit
def _finish(
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    statistics: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    form: tl.constexpr,
) -> None:
    inverses = tl.where(totals == 0, 0.0, 1.0 / totals)
    addresses, inside = _tile(out, strides, batch, head, rows, queries, form.value_size, form.padded_value_size)
    tl.store(addresses, (sums * inverses[:, None]).to(out.dtype.element_ty), mask=inside)
    own, is_query = statistics + (batch * form.heads + head) * 2 * queries + rows, (rows >= 0) & (rows < queries)
    tl.store(own, peaks, mask=is_query)
    tl.store(own + queries, inverses, mask=is_query)


@triton.jit(do_not_specialize=_VARYING)
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    padding: tl.tensor,
    bias: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    padding_batch: tl.tensor,
    padding_head: tl.tensor,
    bias_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    lead: tl.tensor,
    tiles: tl.tensor,
    items: tl.tensor,
    items_per_line: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    statistics: tl.tensor,
    pieces: tl.tensor,
    piece_statistics: tl.tensor,
    form: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """The first tile of queries starts `lead` places before query 0."""
    line, batch, head, item = _item(items, items_per_line, 5, form)
    rows, end = tl.load(item + 1) * tiling.own - lead + tl.arange(0, tiling.own), tl.load(item + 3)
    own = _load(query, query_strides, batch, head, rows, queries, form.size, form.padded_size)
    if padding is not None:
        padding += batch * padding_batch + head * padding_head
    if bias is not None:
        bias += batch * bias_strides[0] + head * bias_strides[1]
    key_head, bounds = head // form.group, (queries, keys, lowest, highest)
    sums = _zeros(tiling.own, form.padded_value_size)
    peaks, totals = _no_scores(tiling.own)
    for first in range(tl.load(item + 2), end, tiling.step // tiling.other):
        columns = _gathered(tiles, first, end, tiling)
        products = _product(own, _load(key, key_strides, batch, key_head, columns, keys, form.size, form.padded_size).T)
        scores = _masked(products, rows[:, None], columns[None, :], padding, bias, bias_strides, bounds, scale, form)
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights, factors = _exponential(scores - new_peaks[:, None], form), _exponential(peaks - new_peaks, form)
        values = _load(value, value_strides, batch, key_head, columns, keys, form.value_size, form.padded_value_size)
        sums = _product(weights, values, sums * factors[:, None])
        peaks, totals = new_peaks, totals * factors + tl.sum(weights, 1)
    slot = tl.load(item + 4)
    if slot < 0:
        _finish(sums, peaks, totals, out, out_strides, statistics, batch, head, rows, queries, form)
    else:
        place = line * slots + slot
        tl.store(_piece(pieces, place, tiling.own, form.padded_value_size), sums)
        tl.store(_piece(piece_statistics, place, tiling.own, 2), tl.join(peaks, totals))


@triton.jit(do_not_specialize=["count", "lead", "merges_per_line", "slots"])
def merge_kernel(
    out: tl.tensor,
    strides: tl.tuple,
    statistics: tl.tensor,
    pieces: tl.tensor,
    piece_statistics: tl.tensor,
    count: tl.tensor,
    lead: tl.tensor,
    merges: tl.tensor,
    merges_per_line: tl.tensor,
    slots: tl.tensor,
    form: tl.constexpr,
    own: tl.constexpr,
) -> None:
    """Join the pieces of split rows: as parts of a softmax, or without statistics, as a plain sum."""
    line, batch, head, merge = _item(merges, merges_per_line, 4, form)
    rows = tl.load(merge + 1) * own - lead + tl.arange(0, own)
    sums = _zeros(own, form.padded_value_size)
    peaks, totals = _no_scores(own)
    for slot in range(tl.load(merge + 2), tl.load(merge + 3)):
        piece = tl.load(_piece(pieces, line * slots + slot, own, form.padded_value_size))
        if statistics is None:
            sums += piece
        else:
            its_peaks, its_totals = tl.split(tl.load(_piece(piece_statistics, line * slots + slot, own, 2)))
            new_peaks = tl.maximum(peaks, its_peaks)
            old, new = _exponential(peaks - new_peaks, form), _exponential(its_peaks - new_peaks, form)
            sums, peaks, totals = sums * old[:, None] + piece * new[:, None], new_peaks, totals * old + its_totals * new
    if statistics is None:
        addresses, inside = _tile(out, strides, batch, head, rows, count, form.value_size, form.padded_value_size)
        tl.store(addresses, sums.to(out.dtype.element_ty), mask=inside)
    else:
        _finish(sums, peaks, totals, out, strides, statistics, batch, head, rows, count, form)


@triton.jit
def _store_sums(
    sums: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    slot: tl.tensor,
    first_slot: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    size: tl.constexpr,
) -> None:
    """`out` is contiguous, and `head` counts on through the batch."""
    if slot < 0:
        addresses, inside = _tile(out, (0, size, size), 0, head * count, tokens, count, size, sums.shape[1])
        tl.store(addresses, sums.to(out.dtype.element_ty), mask=inside)
    else:
        tl.store(_piece(pieces, first_slot + slot, sums.shape[0], sums.shape[1]), sums)


@triton.jit(do_not_specialize=_VARYING)
def attention_gradient_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    padding: tl.tensor,
    bias: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    padding_batch: tl.tensor,
    padding_head: tl.tensor,
    bias_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    lead: tl.tensor,
    tiles: tl.tensor,
    items: tl.tensor,
    items_per_line: tl.tensor,
    slots: tl.tensor,
    gradient: tl.tensor,
    gradient_strides: tl.tuple,
    statistics: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    value_out: tl.tensor,
    value_pieces: tl.tensor,
    form: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """A program owns queries, or with `value_out`, keys and values. The two are the same sums, transposed."""
    by_key: tl.constexpr = value_out is not None
    line, batch, head, item = _item(items, items_per_line, 5, form)
    tokens, end = tl.load(item + 1) * tiling.own + tl.arange(0, tiling.own), tl.load(item + 3)
    if padding is not None:
        padding += batch * padding_batch + head * padding_head
    if bias is not None:
        bias += batch * bias_strides[0] + head * bias_strides[1]
    key_head, bounds, flat_head = head // form.group, (queries, keys, lowest, highest), batch * form.heads + head
    if by_key:
        own = _load(key, key_strides, batch, key_head, tokens, keys, form.size, form.padded_size)
        paired = _load(value, value_strides, batch, key_head, tokens, keys, form.value_size, form.padded_value_size)
    else:
        tokens -= lead
        own = _load(query, query_strides, batch, head, tokens, queries, form.size, form.padded_size)
        paired = _load(
            gradient, gradient_strides, batch, head, tokens, queries, form.value_size, form.padded_value_size
        )
        rows = tokens[:, None]
        peaks, inverses, mean = _of_queries(statistics, means, flat_head, rows, queries)
    sums = _zeros(tiling.own, form.padded_size)
    value_sums = _zeros(tiling.own, form.padded_value_size)
    for first in range(tl.load(item + 2), end, tiling.step // tiling.other):
        others = _gathered(tiles, first, end, tiling)
        if by_key:
            others -= lead
            met = _load(query, query_strides, batch, head, others, queries, form.size, form.padded_size)
            its_pair = _load(
                gradient, gradient_strides, batch, head, others, queries, form.value_size, form.padded_value_size
            )
            rows, columns = others[None, :], tokens[:, None]
            peaks, inverses, mean = _of_queries(statistics, means, flat_head, rows, queries)
        else:
            met = _load(key, key_strides, batch, key_head, others, keys, form.size, form.padded_size)
            its_pair = _load(
                value, value_strides, batch, key_head, others, keys, form.value_size, form.padded_value_size
            )
            columns = others[None, :]
        scores = _masked(_product(own, met.T), rows, columns, padding, bias, bias_strides, bounds, scale, form)
        # Queries past the end have a peak and an inverse of 0. The minimum keeps their weights from overflowing.
        weights = _exponential(tl.minimum(scores - peaks, 0.0, tl.PropagateNan.ALL), form) * inverses
        sums = _product(weights * (_product(paired, its_pair.T) - mean), met, sums)
        if by_key:
            value_sums = _product(weights, its_pair, value_sums)
    slot = tl.load(item + 4)
    _store_sums(
        sums * scale, out, pieces, slot, line * slots, flat_head, tokens, keys if by_key else queries, form.size
    )
    if by_key:
        _store_sums(value_sums, value_out, value_pieces, slot, line * slots, flat_head, tokens, keys, form.value_size)


@triton.jit
def _of_queries(
    statistics: tl.tensor, means: tl.tensor, head: tl.tensor, rows: tl.tensor, queries: tl.tensor
) -> tuple[tl.tensor, ...]:
    own, is_query = statistics + head * 2 * queries + rows, (rows >= 0) & (rows < queries)
    mean = tl.load(means + head * queries + rows, mask=is_query, other=0.0)
    return tl.load(own, mask=is_query, other=0.0), tl.load(own + queries, mask=is_query, other=0.0), mean
