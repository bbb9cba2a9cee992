"""The settings that describe which blocks of keys each block of queries sees, at any length."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fxcompress.settings import Settings

MOST_BLOCKS = 1 << 20
_LONGEST_LIST = 4096
_MOST_RANDOM_BLOCKS = 256

Count = Annotated[int, Field(ge=1, le=MOST_BLOCKS)]
Index = Annotated[int, Field(ge=0, le=MOST_BLOCKS)]
Indices = Annotated[tuple[Index, ...], Field(max_length=_LONGEST_LIST)]
Distances = Annotated[
    tuple[Annotated[int, Field(ge=-MOST_BLOCKS, le=MOST_BLOCKS)], ...], Field(max_length=_LONGEST_LIST)
]
Mode = Literal[
    "dense", "fixed", "variable", "bigbird", "bslongformer", "local_sliding_window", "lines", "per_head", "custom"
]

_BAND, _RANDOM = ("num_sliding_window_blocks",), ("num_random_blocks", "seed", "different_layout_per_head")
_RANGES = "global_block_indices", "global_block_end_indices"
_FIXED = "num_local_blocks", "num_global_blocks", "num_different_global_patterns", "different_layout_per_head"
_KEYS: dict[str, tuple[str, ...]] = {
    "fixed": ("attention", "horizontal_global_attention", *_FIXED),
    "variable": ("attention", "horizontal_global_attention", "local_window_blocks", *_RANGES, *_RANDOM),
    "bigbird": ("attention", "num_global_blocks", *_BAND, *_RANDOM),
    "bslongformer": ("attention", *_BAND, *_RANGES),
    "local_sliding_window": ("attention", *_BAND),
    "lines": ("attention", "columns", "diagonals"),
    "per_head": ("patterns",),
    "custom": ("spans",),
}
"""What each mode reads. As in DeepSpeed, a config may list the other keys too."""


class BlockPattern(Settings):
    """DeepSpeed's `sparse_attention` section, with a seed and three more modes."""

    mode: Mode = "fixed"
    block: Annotated[int, Field(ge=1, le=4096)] = 16
    attention: Literal["bidirectional", "unidirectional"] | None = None
    different_layout_per_head: bool = False
    horizontal_global_attention: bool = False
    num_local_blocks: Count = 4
    num_global_blocks: Index = 1
    num_different_global_patterns: Count = 1
    num_random_blocks: Annotated[int, Field(ge=0, le=_MOST_RANDOM_BLOCKS)] = 0
    local_window_blocks: Annotated[tuple[Count, ...], Field(min_length=1, max_length=_LONGEST_LIST)] = (4,)
    global_block_indices: Indices = (0,)
    global_block_end_indices: Indices | None = None
    num_sliding_window_blocks: Count = 3
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    columns: tuple[Indices, ...] = ()
    """For each head, the blocks that every query sees."""
    diagonals: tuple[Distances, ...] = ()
    """For each head, the distances from a query's own block at which it sees. Earlier blocks are negative."""
    patterns: tuple["BlockPattern", ...] = ()
    """The patterns that the heads cycle through."""
    spans: tuple[tuple[tuple[tuple[Index, Index], ...], ...], ...] = ()
    """For each head and each row, the half-open ranges of blocks that it sees."""

    def uses(self, key: str) -> bool:
        return key in _KEYS.get(self.mode, ())

    @property
    def unidirectional(self) -> bool:
        if self.mode == "per_head":
            return all(pattern.unidirectional for pattern in self.patterns)
        usual = "unidirectional" if self.mode == "local_sliding_window" else "bidirectional"
        return self.uses("attention") and (self.attention or usual) == "unidirectional"

    @property
    def global_ranges(self) -> list[tuple[int, int]]:
        if self.mode == "bigbird":
            return [(0, self.num_global_blocks)]
        starts, ends = self.global_block_indices, self.global_block_end_indices
        return list(zip(starts, [start + 1 for start in starts] if ends is None else ends, strict=True))

    @property
    def config(self) -> dict[str, Any]:
        """The settings that matter, as plain data."""
        used = self.model_dump(mode="json", include=set(_KEYS.get(self.mode, ())), exclude_defaults=True)
        return {"mode": self.mode, "block": self.block, **used}

    @property
    def _cycle(self) -> int | None:
        """After how many heads the blocks repeat. None if they never do."""
        if self.mode == "per_head":
            return len(self.patterns) if all(pattern.is_uniform for pattern in self.patterns) else None
        if self.uses("seed") and self.num_random_blocks and self.different_layout_per_head:
            return None
        cycles = {"fixed": self.num_different_global_patterns, "custom": len(self.spans), "lines": len(self.diagonals)}
        return cycles.get(self.mode, 1)

    @property
    def is_uniform(self) -> bool:
        """Whether all heads have the same blocks."""
        return self._cycle == 1

    def period(self, heads: int) -> int:
        """Head h has the blocks of head h % period. It divides `heads`."""
        if self.mode in ("custom", "lines") and self._cycle not in (1, heads):
            raise ValueError(f"the layout has {self._cycle} heads, and the attention has {heads}")
        for pattern in self.patterns if self.mode == "per_head" else ():
            pattern.period(heads)
        return self._cycle if self._cycle and heads % self._cycle == 0 else heads

    def check_reaches(self, blocks: int) -> None:
        """Only a mask has a greatest length."""
        if self.mode == "custom" and blocks > len(self.spans[0]):
            tokens = len(self.spans[0]) * self.block
            raise ValueError(f"the input is longer than the {tokens} tokens that the layout's block mask covers")
        for pattern in self.patterns if self.mode == "per_head" else ():
            pattern.check_reaches(blocks)

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.uses("horizontal_global_attention") and self.horizontal_global_attention and self.unidirectional:
            raise ValueError("horizontal_global_attention needs bidirectional attention")
        if self.uses("global_block_end_indices") and (ends := self.global_block_end_indices) is not None:
            starts = self.global_block_indices
            if len(ends) != len(starts) or any(end <= start for start, end in self.global_ranges):
                raise ValueError("global_block_end_indices needs an end above each of global_block_indices")
        if self.mode == "fixed":
            self._check_fixed()
        if self.mode == "lines" and (not self.diagonals or len(self.columns) not in (0, len(self.diagonals))):
            raise ValueError("diagonals needs a list for each head, and columns as many lists or none")
        if self.mode == "custom" and (len({len(rows) for rows in self.spans}) != 1 or not self.spans[0]):
            raise ValueError("spans needs the same number of rows for each head, and at least one")
        if self.mode == "per_head":
            self._check_patterns()
        return self

    def _check_fixed(self) -> None:
        window, width, patterns = self.num_local_blocks, self.num_global_blocks, self.num_different_global_patterns
        if not width or window % width:
            raise ValueError(f"num_global_blocks ({width}) must divide num_local_blocks ({window})")
        if patterns > window // width:
            raise ValueError(f"num_different_global_patterns can be at most {window // width} for these windows")
        if patterns > 1 and not self.different_layout_per_head:
            raise ValueError("num_different_global_patterns above 1 needs different_layout_per_head")

    def _check_patterns(self) -> None:
        if not self.patterns:
            raise ValueError("patterns needs at least one pattern")
        if any(pattern.block != self.block for pattern in self.patterns):
            raise ValueError(f"each of the patterns must have blocks of {self.block} too")

    @model_validator(mode="before")
    @classmethod
    def _pass_block_on(cls, settings: dict[str, object]) -> dict[str, object]:
        patterns = settings.get("patterns")
        if not isinstance(patterns, list | tuple):
            return settings
        if any(each.get("patterns") if isinstance(each, dict) else getattr(each, "patterns", ()) for each in patterns):
            raise ValueError("patterns cannot hold patterns of their own")
        block = {"block": settings["block"]} if "block" in settings else {}
        given = [block | each if isinstance(each, dict) else each for each in patterns]
        return {**settings, "patterns": given}
