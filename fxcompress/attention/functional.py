"""The fused attention op and its building blocks, as functions. All are differentiable."""

import math
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from fxcompress import kernels
from fxcompress.attention.calls import as_mask, attention_call, batch_shape
from fxcompress.attention.layout import Layout
from fxcompress.kernels.attention_call import check_mask
from fxcompress.kernels.gathered import LiveBlocks
from fxcompress.kernels.reference import sum_type


def _require_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(
            f"The layout must be a fxcompress.Layout, not a {type(layout).__name__}. See Layout.from_config."
        )


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_mask: Tensor | None = None,
    offset: int = 0,
) -> Tensor:
    """`scaled_dot_product_attention` over the layout's live blocks. A query that sees no key gives zeros.

    Args:
        enable_gqa: Has no effect: keys and values may always have fewer heads.
        key_mask: [batch, keys], read like `attn_mask`. It saves joining a padding mask and a bias into one tensor.
        offset: The position of the first query among the keys, for the layout and for `is_causal`.
    """
    _require_layout(layout)
    if dropout_p:
        raise ValueError("sparse_attention has no dropout. Pass dropout_p=0.")
    call = attention_call(
        query, key, value, "", attn_mask, is_causal=is_causal, scale=scale, key_mask=key_mask, offset=offset
    )
    _, heads, queries, _ = call.query.shape
    text = layout.text_for(heads, call.offset + queries, call.key.shape[2])
    out: Tensor = kernels.sparse_attention(*call._replace(layout=text))[0]
    if query.ndim == key.ndim == value.ndim == 4:
        return out
    axes = max(query.ndim, key.ndim, value.ndim)
    return out.reshape((*batch_shape(query, key, value), *out.shape[1:])[-axes:])


def _live_blocks(layout: Layout, like: Tensor) -> LiveBlocks:
    _require_layout(layout)
    return LiveBlocks.of(layout.index, layout.heads, layout.block, like.device)


def _check_sparse(tensor: Tensor, layout: Layout) -> None:
    if tensor.shape[1:] != (wanted := (layout.live_blocks, layout.block, layout.block)):
        raise ValueError(f"a sparse tensor of this layout is [batch, {str(wanted)[1:-1]}], not {list(tensor.shape)}")


def _by_token(tensor: Tensor, layout: Layout, transposed: bool) -> Tensor:
    """A dense operand as [batch, heads, tokens, size]."""
    if tensor.ndim != 4 or (tensor.shape[1], tensor.shape[2 + transposed]) != (layout.heads, layout.length):
        axes = f"size, {layout.length}" if transposed else f"{layout.length}, size"
        raise ValueError(f"this dense operand must be [batch, {layout.heads}, {axes}], not {list(tensor.shape)}")
    return tensor.mT if transposed else tensor


def sparse_matmul(
    a: Tensor,
    b: Tensor,
    layout: Layout,
    mode: Literal["sdd", "dsd", "dds"],
    *,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """`a @ b`. The letters of `mode` say whether the result, `a` and `b` are sparse or dense.

    A sparse tensor is [batch, live blocks, block, block], ordered by head, row and column.
    """
    live = _live_blocks(layout, a)
    if len(a) != len(b):
        raise ValueError(f"the operands have batches of {len(a)} and {len(b)}")
    if mode == "sdd":
        return live.sample(_by_token(a, layout, trans_a), _by_token(b, layout, not trans_b))
    if mode == "dds":
        return sparse_matmul(b, a, layout, "dsd", trans_a=not trans_b, trans_b=not trans_a).mT
    if mode != "dsd":
        raise ValueError(f"mode is 'sdd', 'dsd' or 'dds', not {mode!r}")
    _check_sparse(a, layout)
    live, a = (live.transposed(), a.mT) if trans_a else (live, a)
    return live.apply(a, _by_token(b, layout, trans_b), layout.length)


def sparse_softmax(
    scores: Tensor, layout: Layout, *masks: Tensor, scale: float = 1.0, is_causal: bool = False
) -> Tensor:
    """Softmax over each row of `scale * scores`. Masks are as in `sparse_attention`, and a hidden row gives zeros."""
    live = _live_blocks(layout, scores)
    _check_sparse(scores, layout)
    rows, columns = live.positions()
    total = scores.to(sum_type(scores))
    total = total if scale == 1 else total * scale
    for mask in map(as_mask, masks):
        check_mask(mask, (len(scores), layout.heads, layout.length, layout.length))
        total = total + live.addends(mask, rows, columns)
    if is_causal or layout.length % layout.block:
        total = total.masked_fill((columns > rows if is_causal else columns >= layout.length), -math.inf)
    return live.softmax(total, layout.heads, layout.count).to(scores.dtype)


def to_sparse(dense: Tensor, layout: Layout) -> Tensor:
    """The live blocks of [batch, heads, tokens, tokens]."""
    live, missing = _live_blocks(layout, dense), -layout.length % layout.block
    dense = _by_token(_by_token(dense, layout, True), layout, True)
    blocks = F.pad(dense, (0, missing, 0, missing)).unflatten(3, (-1, layout.block)).unflatten(2, (-1, layout.block))
    return blocks.transpose(3, 4)[:, live.heads, live.rows, live.columns]


def to_dense(sparse: Tensor, layout: Layout) -> Tensor:
    """[batch, heads, tokens, tokens], with zeros outside the live blocks."""
    live, side = _live_blocks(layout, sparse), layout.count * layout.block
    _check_sparse(sparse, layout)
    blocks = sparse.new_zeros(len(sparse), layout.heads, layout.count, layout.count, layout.block, layout.block)
    blocks[:, live.heads, live.rows, live.columns] = sparse
    return blocks.transpose(3, 4).reshape(len(sparse), layout.heads, side, side)[..., : layout.length, : layout.length]
