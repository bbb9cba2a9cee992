"""Run a left-padded batch without its padding, since sparse attention counts blocks from the first key."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fxcompress.errors import GenerationError
from fxcompress.graph.caches import cache_tensors
from fxcompress.graph.structure import Flattened, contents, rebuild, set_contents

_MASK = "attention_mask"
_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


def run_unpadded(run: Callable[..., Any], arguments: dict[str, Any], cache: Any) -> Any:
    """Rows with equal padding run together. The result and the cache come out padded, as one call would leave them."""
    mask = arguments.get(_MASK)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask[:, 0].all():
        return run(**arguments)
    batch, length = mask.shape
    past = 0 if cache is None else cache.get_seq_length()
    paddings = (mask.cumsum(1) == 0).sum(1)
    grows_by_token = all(each.ndim == 4 and each.shape[2] == past for each in Flattened(cache).leaves)
    if not grows_by_token or int(paddings.max()) >= (past or length):
        raise GenerationError(
            "With sparse attention, a left-padded batch needs the default cache and a token of each sequence in the "
            "first call. Leave out `cache_implementation` and `prefill_chunk_size`, or pass one sequence at a time."
        )
    groups = {padding: (paddings == padding).nonzero()[:, 0] for padding in paddings.unique().tolist()}
    outputs = [Flattened(run(**_part(arguments, cache, rows, padding, past))) for padding, rows in groups.items()]
    longest, cached = outputs[0], cache_tensors(outputs[0].structure)
    queries, joined = length - max(past, min(groups)), []
    for position, first in enumerate(longest.leaves):
        shape = [batch, *first.shape[1:]]
        if position in cached:
            shape[2] = length
        elif first.ndim == 4:  # attention weights
            shape[2:] = length - past, length
        elif shape[1] == queries:
            shape[1] = length - past
        joined.append(whole := first.new_zeros(shape))
        for rows, output in zip(groups.values(), outputs, strict=True):
            part = output.leaves[position]
            whole[(rows, *(slice(-size, None) for size in part.shape[1:]))] = part
    result = rebuild(longest.structure, iter(joined), device=longest.leaves[0].device)
    for name in [name for name, value in result.items() if type(value) is type(cache)]:
        set_contents(cache, contents(result[name]))
        result[name] = cache
    return result


def _part(arguments: Mapping[str, Any], cache: Any, rows: Tensor, padding: int, past: int) -> dict[str, Any]:
    part, mask = dict(arguments), arguments[_MASK][rows, padding:]
    part[_MASK] = None if mask.all() else mask
    for name, value in arguments.items():
        if name in _BY_TOKEN and value is not None:
            part[name] = value.expand(len(arguments[_MASK]), *value.shape[1:])[rows, 0 if past else padding :]
        elif value is cache is not None:
            flat = Flattened(cache)
            leaves = [torch.index_select(each[:, :, padding:], 0, rows.to(each.device)) for each in flat.leaves]
            part[name] = rebuild(flat.structure, iter(leaves), device=leaves[0].device if leaves else mask.device)
    return part
