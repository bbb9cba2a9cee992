"""torch's FlexAttention on one of our layouts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from fxcompress import Layout


def flex_on(layout: Layout, device: torch.device | str, **options: Any) -> Callable[..., Tensor]:
    """At its fastest: every live block is marked full, so that no mask function runs, and shapes are fixed."""
    blocks = layout.blocks()[None, : 1 if layout.pattern.is_uniform else None].int()
    counts = blocks.sum(3, dtype=torch.int32).to(device)
    columns = blocks.argsort(dim=3, descending=True, stable=True).int().to(device)
    mask = BlockMask.from_kv_blocks(counts * 0, columns, counts, columns.clone(), BLOCK_SIZE=layout.block)
    torch.compiler.reset()  # each layout is another graph, and past eight of them it would run uncompiled
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(attend, block_mask=mask, kernel_options=options)  # type: ignore[arg-type]
