"""Launch the attention kernels on CUDA."""

from typing import Any

import torch
from torch import Tensor

from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.kernels.cuda.attention_kernels import Form, attention_gradient_kernel, attention_kernel, merge_kernel
from fxcompress.kernels.cuda.attention_work import Tiling, default_tiling, padded_size, work_for
from fxcompress.kernels.cuda.tilings import gpu_of


class _Launch:
    """One walk over the live tiles, by rows or by columns."""

    def __init__(self, call: AttentionCall, tiling: Tiling, by_key: bool = False) -> None:
        self._call, self._tiling, self._by_key = call, tiling, by_key
        self._work = work_for(call, tiling, by_key)
        batch, heads, _, size = call.query.shape
        self._lines = batch * heads // self._work.period
        self._lead = call.offset % (tiling.other if by_key else tiling.own)
        lowest = [
            0.0 if mask is None or mask.dtype == torch.bool else torch.finfo(mask.dtype).min for mask in call[3:5]
        ]
        sizes = size, padded_size(size), call.value.shape[3], padded_size(call.value.shape[3])
        has_limits = call.before is not None or call.after is not None
        group = heads // call.key.shape[1]
        self._form = Form(heads, group, self._work.period, *sizes, has_limits, lowest[0], lowest[1], not any(lowest))

    def pieces(self, width: int) -> Tensor:
        shape = max(self._lines * self._work.slots, 1), self._tiling.own, width
        return self._call.query.new_empty(shape, dtype=torch.float32)

    def run(self, kernel: Any, *own: Any) -> None:
        call, work, tiling = self._call, self._work, self._tiling
        masks = [
            mask.view(torch.uint8) if mask is not None and mask.dtype == torch.bool else mask for mask in call[3:5]
        ]
        padding_strides = (0, 0) if call.padding is None else call.padding.stride()[:2]
        bias_strides = (0, 0, 0, 0) if call.bias is None else call.bias.stride()
        strides = *(each.stride()[:3] for each in call[:3]), *padding_strides, bias_strides
        bounds = call.query.shape[2], call.key.shape[2], *call.diagonals, float(call.factor), self._lead
        shared = *call[:3], *masks, *strides, *bounds, work.tiles, work.items, len(work.items), work.slots
        grid = (self._lines * len(work.items),)
        kernel[grid](*shared, *own, self._form, tiling, num_warps=tiling.warps, num_stages=tiling.stages)

    def merge(
        self, out: Tensor, pieces: Tensor, statistics: Tensor | None = None, of_pieces: Tensor | None = None
    ) -> None:
        work, form = self._work, self._form._replace(value_size=out.shape[3], padded_value_size=pieces.shape[2])
        if work.slots:
            places = out.shape[2], 0 if self._by_key else self._lead, work.merges, len(work.merges), work.slots
            grid, own = (self._lines * len(work.merges),), self._tiling.own
            merge_kernel[grid](out, out.stride()[:3], statistics, pieces, of_pieces, *places, form, own, num_warps=8)


def run_forward(call: AttentionCall, tiling: Tiling, out: Tensor, statistics: Tensor) -> None:
    launch = _Launch(call, tiling)
    pieces, of_pieces = launch.pieces(padded_size(out.shape[3])), launch.pieces(2)
    launch.run(attention_kernel, out, out.stride()[:3], statistics, pieces, of_pieces)
    launch.merge(out, pieces, statistics, of_pieces)


def run_backward(
    call: AttentionCall, tiling: Tiling, gradient: Tensor, out: Tensor, statistics: Tensor
) -> list[Tensor]:
    means = (gradient.float() * out).sum(3).contiguous()
    heads, (batch, key_heads, keys, _) = call.query.shape[1], call.key.shape
    # Each query head gets sums of its own, because heads that share keys may not share a layout.
    dtype = out.dtype if heads == key_heads else torch.float32
    by_head = [out.new_empty((batch, heads, keys, each.shape[3]), dtype=dtype) for each in call[1:3]]
    query_gradient = out.new_empty(call.query.shape)
    for launch, results in ((_Launch(call, tiling), [query_gradient]), (_Launch(call, tiling, by_key=True), by_head)):
        pairs = [(each, launch.pieces(padded_size(each.shape[3]))) for each in results]
        outputs = [*pairs, (None, None)]
        launch.run(
            attention_gradient_kernel, gradient, gradient.stride()[:3], statistics, means, *outputs[0], *outputs[1]
        )
        for pair in pairs:
            launch.merge(*pair)
    if heads != key_heads:
        by_head = [each.unflatten(1, (key_heads, -1)).sum(2).to(out.dtype) for each in by_head]
    return [query_gradient, *by_head]


def sparse_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = AttentionCall(*arguments)
    call, (out, statistics) = given.for_kernel(), given.results()
    if not call.query.numel() or not call.key.numel():
        return out.zero_(), statistics.zero_()
    with torch.cuda.device(out.device):
        run_forward(call, default_tiling(call, gpu_of(out.device), is_backward=False), out, statistics)
    return out, statistics


def sparse_attention_backward(gradient: Tensor, out: Tensor, statistics: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = AttentionCall(*arguments).for_kernel()
    results = call.checked_results(gradient, out, statistics)
    if not call.query.numel() or not call.key.numel():
        return tuple(each.new_zeros(each.shape) for each in call[:3])
    with torch.cuda.device(out.device):
        return tuple(run_backward(call, default_tiling(call, gpu_of(out.device), is_backward=True), *results))
