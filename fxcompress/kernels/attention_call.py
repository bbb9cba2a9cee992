"""The arguments of the attention op, what it asks of them, and the tensors that it returns."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fxcompress.formats.block_index import Reach, Region, parsed
from fxcompress.kernels.checks import FLOAT_TYPES, check_float, check_same_device

SMALLEST_TILE = 16
LARGEST_HEAD = 256
MASK_TYPES = (torch.bool, *FLOAT_TYPES)
_FARTHEST = 1 << 30

HIDING = -1e4
"""Models add this or less to the scores that they hide."""

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? padding, Tensor? bias, str layout, "
    "SymInt offset, SymInt? before, SymInt? after, float? scale"
)


def check_block(block: int) -> None:
    if block % SMALLEST_TILE:
        raise ValueError(f"the attention kernels need blocks that are a multiple of {SMALLEST_TILE}, not {block}")


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


class AttentionCall(NamedTuple):
    """Tensors are [batch, heads, tokens, size]. Keys and values may have fewer heads, which groups of queries share.

    A mask is boolean, where true keeps a key, or it is added to the scores, where its type's lowest number hides one.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    padding: Tensor | None
    """A mask that broadcasts to [batch, heads, 1, keys]."""
    bias: Tensor | None
    """A mask that broadcasts to [batch, heads, queries, keys]."""
    layout: str
    offset: int
    before: int | None
    after: int | None
    scale: float | None

    @property
    def reach(self) -> Reach:
        return Reach(self.offset, self.before, self.after)

    @property
    def factor(self) -> float:
        return self.query.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def block(self) -> int:
        return parsed(self.layout).pattern.block

    @property
    def diagonals(self) -> tuple[int, int]:
        """The least and the greatest of key index minus query index that is in reach."""
        queries, keys = self.query.shape[2], self.key.shape[2]
        lowest = -queries if self.before is None else self.offset - self.before
        highest = keys if self.after is None else self.offset + self.after
        return max(-queries, min(lowest, keys)), max(-queries, min(highest, keys))

    def region(self, height: int, width: int) -> Region:
        return Region.of(height, width, self.query.shape[2], self.key.shape[2], self.reach)

    def check(self) -> None:
        query, key, value = self[:3]
        check_float(query.dtype)
        check_block(self.block)
        check_same_device(*self[:5])
        if key.dtype != query.dtype or value.dtype != query.dtype:
            raise TypeError(f"query, key and value need one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
        if not query.ndim == key.ndim == value.ndim == 4 or not self._shapes_agree():
            raise ValueError(
                "query, key and value must be [batch, heads, queries, size], [batch, key heads, keys, size] and "
                f"[batch, key heads, keys, value size], not {', '.join(str(list(each.shape)) for each in self[:3])}"
            )
        if not (0 < query.shape[3] <= LARGEST_HEAD and 0 < value.shape[3] <= LARGEST_HEAD):
            raise ValueError(f"heads can have sizes of 1 to {LARGEST_HEAD}, not {query.shape[3]} and {value.shape[3]}")
        for mask, rows in ((self.padding, 1), (self.bias, query.shape[2])):
            if mask is not None:
                check_mask(mask, (*query.shape[:2], rows, key.shape[2]))

    def _shapes_agree(self) -> bool:
        (batch, heads, _, size), key, value = (each.shape for each in self[:3])
        return key[:3] == value[:3] and key[0] == batch and key[3] == size and key[1] > 0 and heads % key[1] == 0

    def for_kernel(self) -> Self:
        """Checked, with masks at their full shape, and with vectors that can be loaded whole."""
        self.check()
        query, key, value, padding, bias = self[:5]
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        if (
            not 0 <= self.offset < _FARTHEST
            or max(queries, keys, abs(self.before or 0), abs(self.after or 0)) >= _FARTHEST
        ):
            raise ValueError(f"the offset cannot be negative, and positions must be below {_FARTHEST}")
        if padding is not None:
            padding = _with_unit_stride(padding.expand(batch, heads, 1, keys))
        if bias is not None:
            bias = bias.expand(batch, heads, queries, keys)
        query, key, value = map(_with_unit_stride, (query, key, value))
        return type(self)(query, key, value, padding, bias, *self[5:])

    def results(self) -> tuple[Tensor, Tensor]:
        """Room for the output, and for each query's peak score and the inverse of its sum: [batch, heads, 2, queries].

        The output has the query's order in memory, so that merging its heads takes no copy.
        """
        query, size = self.query, self.value.shape[3]
        out = torch.empty_like(query) if size == query.shape[3] else None
        out = out if out is not None and out.stride(3) == 1 else query.new_empty((*query.shape[:3], size))
        return out, query.new_empty((*query.shape[:2], 2, query.shape[2]), dtype=torch.float32)

    def checked_results(self, gradient: Tensor, out: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the backward op is given beside the call."""
        batch, heads, queries, _ = self.query.shape
        result = (batch, heads, queries, self.value.shape[3]), self.query.dtype
        wanted = [result, result, ((batch, heads, 2, queries), torch.float32)]
        check_same_device(self.query, gradient, out, statistics)
        if [(each.shape, each.dtype) for each in (gradient, out, statistics)] != wanted:
            raise ValueError("the gradient, output and statistics are not those of this call")
        return _with_unit_stride(gradient), _with_unit_stride(out), statistics.contiguous()


def check_mask(mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.dtype not in MASK_TYPES:
        raise TypeError(f"a mask is bool, float32, float16 or bfloat16, not {mask.dtype}")
    if mask.ndim > 4 or not all(own == full or own == 1 for own, full in zip(mask.shape[::-1], shape[::-1])):  # noqa: B905
        raise ValueError(f"a mask of shape {list(mask.shape)} does not broadcast to {list(shape)}")
