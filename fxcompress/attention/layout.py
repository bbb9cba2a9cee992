"""`Layout`: a block pattern for a number of heads, at a length."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from fxcompress.algorithms.layout_fitting import AttentionMass, FitTarget
from fxcompress.attention import pictures
from fxcompress.attention.calls import attention_call
from fxcompress.errors import PlanError
from fxcompress.formats.block_index import BlockIndex, Region, block_index, starts_of
from fxcompress.formats.block_patterns import MOST_BLOCKS, BlockPattern
from fxcompress.formats.block_spans import Sparsity
from fxcompress.formats.quantized import ceil_div

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_HEADS = 4096


@dataclass(frozen=True, repr=False)
class Layout:
    """Which blocks of keys each block of queries sees. It takes any length; `length` is the one that it shows."""

    pattern: BlockPattern
    heads: int
    length: int
    _function: Callable[[int], "Layout"] | None = field(default=None, compare=False)
    _text: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        most_tokens = MOST_BLOCKS * self.block
        if not 0 < operator.index(self.heads) <= _MOST_HEADS or not 0 < operator.index(self.length) <= most_tokens:
            raise PlanError(
                f"A layout has 1 to {_MOST_HEADS} heads and 1 to {most_tokens} tokens, "
                f"not {self.heads} and {self.length}."
            )
        self.pattern.period(self.heads)
        self.pattern.check_reaches(self.count)
        object.__setattr__(self, "_text", str(Sparsity(self.pattern)))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], *, heads: int, length: int) -> Self:
        """From the keys of DeepSpeed's `sparse_attention` section."""
        if not isinstance(config, Mapping):
            raise PlanError(f"A layout's config is a mapping such as {{'mode': 'bigbird'}}, not {config!r:.40}.")
        layout = cls(BlockPattern(**{str(key): value for key, value in config.items()}), heads, length)
        limited = "num_sliding_window_blocks", "num_random_blocks", *["num_global_blocks"] * (layout.mode == "bigbird")
        for key in limited:
            if key in config and layout.pattern.uses(key) and getattr(layout.pattern, key) > layout.count:
                raise PlanError(
                    f"{key} is {config[key]}, but {length} tokens make only {layout.count} blocks. "
                    "Give the greatest length that you need: the layout takes shorter inputs too."
                )
        return layout

    @classmethod
    def from_mask(cls, mask: Any, *, block: int, heads: int | None = None) -> Self:
        """From ones and zeros, [heads, blocks, blocks] or [blocks, blocks]. Shorter inputs use the top left corner."""
        blocks = torch.as_tensor(mask).detach().cpu()
        if blocks.ndim not in (2, 3) or blocks.shape[-1] != blocks.shape[-2] or not blocks.numel():
            raise PlanError(f"A block mask is [heads, blocks, blocks] or [blocks, blocks], not {list(blocks.shape)}.")
        if blocks.dtype != torch.bool and ((blocks != 0) & (blocks != 1)).any():
            raise PlanError("A block mask holds only ones, for the blocks that are seen, and zeros.")
        live = blocks.bool().numpy().reshape(-1, *blocks.shape[-2:])
        distinct = live[:1] if heads in (None, len(live)) and (live == live[0]).all() else live
        pattern = BlockPattern(mode="custom", block=block, spans=tuple(map(_spans_of, distinct)))
        return cls(pattern, heads or len(live), live.shape[1] * block)

    @classmethod
    def from_function(
        cls, function: Callable[[int], Any], *, block: int, length: int, heads: int | None = None
    ) -> Self:
        """`function` makes the block mask for a number of tokens, which is always a multiple of `block`."""

        @functools.lru_cache(maxsize=64)
        def made_for(count: int) -> Any:
            layout = cls.from_mask(function(count * block), block=block, heads=heads)
            if layout.count != count:
                raise PlanError(f"For {count * block} tokens the function gave {layout.count} blocks, not {count}.")
            return layout

        first = cls(BlockPattern(block=block), heads or 1, length)
        return dataclasses.replace(made_for(first.count), length=length, _function=made_for)

    @classmethod
    def fit(
        cls,
        samples: Iterable[Sequence[Tensor]],
        *,
        block: int,
        density: float | None = None,
        mass: float | None = None,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Self:
        """From samples of (query, key) or (query, key, attn_mask), to a `density` or to a share of attention `mass`."""
        target, found, heads, length = FitTarget(density=density, mass=mass), AttentionMass(block), 0, 0
        with torch.no_grad():
            for query, key, *mask in samples:
                call = attention_call(query, key, key, "", *mask, is_causal=is_causal, scale=scale)
                found.add(call, padded_queries=query.shape[-2] == key.shape[-2])
                heads, length = call.query.shape[1], max(length, query.shape[-2], key.shape[-2])
        if found.is_empty:
            raise ValueError("The samples hold no attention to fit a layout to.")
        return cls(found.fit(target).pattern, heads, length)

    def at(self, length: int) -> "Layout":
        """The same pattern, built for another length."""
        pattern = self._function(ceil_div(length, self.block)).pattern if self._function else self.pattern
        return dataclasses.replace(self, pattern=pattern, length=length)

    @property
    def mode(self) -> str:
        return self.pattern.mode

    @property
    def block(self) -> int:
        return self.pattern.block

    @property
    def count(self) -> int:
        """Blocks along each side. The last may be partly filled."""
        return ceil_div(self.length, self.block)

    @property
    def config(self) -> dict[str, object]:
        """Plain data from which `from_config` makes this layout again."""
        return self.pattern.config

    def text_for(self, heads: int, *lengths: int) -> str:
        """The layout as the attention op takes it."""
        if heads != self.heads and not self.pattern.is_uniform:
            raise ValueError(f"the layout has {self.heads} heads, and the attention has {heads}")
        return (self._function(int(ceil_div(max(1, *lengths), self.block))) if self._function else self)._text

    @property
    def index(self) -> BlockIndex:
        return block_index(self._text, self.heads, Region(self.block, self.block, 0, self.count, self.count))

    @property
    def live_blocks(self) -> int:
        """In all heads together."""
        return len(self.index.columns) * self.heads // self.index.heads

    @property
    def density(self) -> float:
        return self.live_blocks / (self.heads * self.count**2)

    def blocks(self) -> Tensor:
        """Bool [heads, query blocks, key blocks]."""
        distinct = np.zeros((self.index.heads, self.count, self.count), dtype=bool)
        distinct[self.index.coordinates()] = True
        return torch.from_numpy(np.tile(distinct, (self.heads // self.index.heads, 1, 1)))

    def draw(self) -> "Image":
        """A picture of the heads that differ, with live blocks dark. Its `save` writes a file."""
        return pictures.image(self.index)

    def _repr_png_(self) -> bytes | None:
        return self.draw()._repr_png_()

    def __repr__(self) -> str:
        shape = f"{self.heads} heads, {self.length} tokens in blocks of {self.block}"
        return f"Layout({self.mode}, {shape}, {self.density:.1%} dense)"

    def __str__(self) -> str:
        return f"{self!r}\n{pictures.text(self.index, self.heads)}"


def _spans_of(live: np.ndarray) -> Any:
    rows, edges = np.diff(live, prepend=False, append=False).nonzero()
    bounds = starts_of(np.bincount(rows, minlength=len(live)))
    return [each.reshape(-1, 2).tolist() for each in np.split(edges, bounds[1:-1])]
