"""Generate attention without a layout. Lengths are plain arguments, so a growing cache needs no index of its tiles."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxcompress.kernels.cpu.attention_kernels import Forward, OneQuery
from fxcompress.kernels.cpu.attention_operands import STRIDES, Operand
from fxcompress.kernels.cpu.live import Live
from fxcompress.kernels.cpu.vector import I8, Value, Variable

_SCALARS = (
    *("scratch", "items", "claim", "live_queries", "live_keys", "batch", "rows"),
    *("heads", "group", "queries", "keys", "lowest", "highest", "scale"),
)


class Dense(Forward):
    tensors = ("query", "key", "value", "padding", "bias", "out")

    def argument_names(self) -> list[str]:
        return [*_SCALARS, *(name + part for name in self.tensors for part in ("", *(f".{each}" for each in STRIDES)))]

    def operand(self, name: str, mask_type: torch.dtype | None = None) -> Operand:
        """As in torch, a float mask is only added: a query that has its lowest number for every key sees them all."""
        return Operand(self.code, self.lanes, self.given, name, mask_type or self.variant.dtype, is_mask=False)

    @contextmanager
    def items(self, task: Value) -> Iterator[tuple[Value, Value]]:
        code, given = self.code, self.given
        first = task * given["claim"]
        with code.loop(first, given["items"].min(first + given["claim"])) as item:
            sequence = item // given["rows"] // given["heads"]
            for name in ("queries", "keys"):
                given[name] = Live(code, given[f"live_{name}"], given["batch"]).length(sequence, given[name])
            given["first_row"] = given["offset"] = code.index(0)
            with code.when(item % given["rows"] * self.variant.height < given["queries"]):
                yield given["scratch"], item

    @contextmanager
    def key_tiles(self) -> Iterator[tuple[Value, Value]]:
        given, width = self.given, self.variant.width
        end = given["keys"].min(self.first + self.count + given["highest"])
        with self.code.loop(0, end, width) as first, self.code.when(self._is_seen(first)):
            yield first, first + width

    def _is_seen(self, first_key: Value) -> Value:
        """A look at a whole tile of a boolean mask, such as a causal one, costs far less than applying it."""
        code, width = self.code, self.variant.width
        is_unread = (first_key + width > self.given["keys"]) | (self.variant.bias != torch.bool)
        least, most = (Variable(code.constant(number, I8, width)) for number in (1, 0))
        if self.variant.bias == torch.bool:
            mask, flags = self.operand("bias", torch.bool), code.pointer(self.given["bias"], I8)
            with code.loop(0, is_unread.where(code.index(0), self.count)) as row:
                values = (flags + mask.place(self.batch, self.head, self.first + row) + first_key).load(width)
                least.value, most.value = least.value & values, most.value | values
            self.is_biased = is_unread | least.value.reduce("and").equals(0)
        return is_unread | (most.value.reduce("smax") > 0)


class DenseOneQuery(Dense, OneQuery):
    pass
