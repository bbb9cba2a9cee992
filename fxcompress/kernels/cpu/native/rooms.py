"""Grow the tensors of a key-value cache without copying them at every token.

Tensors of one shape are the leading tokens of one block that has room for more. A call may write into that room only
if its tensors reach just as far as anything that was ever handed out, so no earlier result changes. Otherwise, as when
two calls continue one cache or beams were reordered, they move to a new block.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST_ROOM = 32
_ROOM_SHARE = 4


@dataclass
class _Block:
    shape: torch.Size
    strides: tuple[int, ...]
    addresses: list[int]
    used: int


_blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Block] = weakref.WeakKeyDictionary()
_claiming = threading.Lock()


def _claimed(block: _Block, pasts: Sequence[Tensor], added: int) -> bool:
    (batch, heads, length, size), capacity = pasts[0].shape, block.shape[3]
    if block.shape != (len(pasts), batch, heads, capacity, size) or block.addresses != [*map(Tensor.data_ptr, pasts)]:
        return False
    with _claiming:
        is_free = block.used == length <= capacity - added and {*map(Tensor.stride, pasts)} == {block.strides[1:]}
        block.used += added * is_free
        return is_free


def grown(pasts: Sequence[Tensor], added: int) -> tuple[Sequence[Tensor], list[int]]:
    """Tensors of one shape and type, each followed by `added` unwritten tokens; and their addresses."""
    first = pasts[0]
    (batch, heads, length, size), block = first.shape, _blocks.get(first.untyped_storage())
    total = length + added
    if block is None or not _claimed(block, pasts, added):
        first = first.new_empty((len(pasts), batch, heads, total + max(_LEAST_ROOM, total // _ROOM_SHARE), size))
        first[:, :, :, length:].zero_()  # torch.save writes the whole block
        torch._foreach_copy_(first[:, :, :, :length].unbind(), [*pasts])
        block = _blocks[first.untyped_storage()] = _Block(
            first.shape, first.stride(), [*map(Tensor.data_ptr, first.unbind())], total
        )
    return first.as_strided((len(pasts), batch, heads, total, size), block.strides, 0).unbind(), block.addresses
