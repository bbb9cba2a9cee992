"""The steps that a plan is made of."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, model_validator

from fxcompress.algorithms.direct import DirectGrid
from fxcompress.algorithms.layout_fitting import FitTarget
from fxcompress.algorithms.precision import Recipe
from fxcompress.algorithms.rounding import GridSearch
from fxcompress.algorithms.scaling import Scaling
from fxcompress.attention.layout import Layout
from fxcompress.errors import suggestion
from fxcompress.formats.block_patterns import BlockPattern, Mode
from fxcompress.formats.pruned import LARGEST_WINDOW
from fxcompress.formats.quantized import BITS_OF_TYPE, GROUP_MULTIPLE, LARGEST_GROUP, ActivationFormat, WeightFormat
from fxcompress.formats.tiles import PANEL
from fxcompress.kernels.attention_call import check_block
from fxcompress.selection import matches
from fxcompress.settings import Settings

MOST_POSITIONS = 1 << 20
LARGEST_BLOCK = 256
STRUCTURED_UNITS = ("neurons", "heads", "channels", "width")
SPARSE_UNITS = ("weights", "blocks")
LEARNED_SCORES = ("topk", "snip_momentum")

Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
StepCount = Annotated[int, Field(ge=0)]
"""Of optimizer steps. Only training has a schedule: `compile` gives what it ends with."""


class Step(Settings):
    """One technique, for the layers that `include` matches and `exclude` does not."""

    include: Annotated[Patterns, Field(min_length=1)] = ("*",)
    exclude: Patterns = ()

    def selects(self, names: Iterable[str]) -> bool:
        """A tied weight has several names. Excluding one excludes the weight, so that it stays one copy."""
        names = list(names)
        return any(matches(pattern, name) for pattern in self.include for name in names) and not self.excludes(names)

    def excludes(self, names: Iterable[str]) -> bool:
        return any(matches(pattern, name) for name in names for pattern in self.exclude)

    @property
    def data_needed_by(self) -> str | None:
        """The setting that cannot do without calibration data, if there is one."""
        return None


class Quantize(Step):
    """Store the weights of linear layers, embeddings and convolutions as integers or 8-bit floats."""

    type: Literal["int", "fp8", "ternary", "binary"] = "int"
    bits: Literal[1, 2, 3, 4, 5, 6, 7, 8] = 8
    group: Annotated[int, Field(gt=0, le=LARGEST_GROUP, multiple_of=GROUP_MULTIPLE)] | None = None
    """Input columns that share a scale. None is one scale per output channel."""
    groups: Annotated[int, Field(gt=0)] | None = None
    """In place of `group`: the number of scales in the whole weight."""
    symmetric: bool = True
    activations: str = "auto"
    """"float", "int8", "int4/64", "fp8" and so on, or "auto": the fastest that `tolerance` allows, per layer."""
    tolerance: Annotated[float, Field(ge=0)] = 0.02
    """The relative error that "auto" lets rounded activations add to a layer's output."""
    ranges: Literal["dynamic", "static"] = "dynamic"
    method: Literal["auto", "nearest", "hqq", "gptq", "deepspeed"] = "auto"
    clip: bool | None = None
    scaling: Scaling = "auto"
    bias_correction: bool | None = None
    rotate: bool = False
    budget: Annotated[ByteSize, Field(gt=0)] | None = None
    """The size of the whole module. What is left of it goes to wider formats for this step's layers."""
    convolutions: Literal["auto", "always", "never"] = "auto"
    """"auto" gives 8 bits to those that it makes faster. "always" gives the step's own format to all."""
    start: StepCount = 0
    activation_start: StepCount | None = None
    start_bits: Annotated[int, Field(ge=1, le=16)] | None = None
    period: StepCount = 1
    """The steps from `start` to the first lost bit. It doubles with each."""
    blend: Annotated[float, Field(gt=0)] | None = None
    """How much of the float weight fades out at each step, after `start` and after each lost bit."""
    rounding: Literal["nearest", "stochastic"] = "nearest"

    @model_validator(mode="before")
    @classmethod
    def _bits_of_type(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"bits": BITS_OF_TYPE.get(str(settings.get("type")), 8)} | settings

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        weights, activations = self.format_for(1, 1), self._activations
        if self.type == "binary" and not weights.binary:
            raise ValueError("binary weights have 1 bit")
        if activations:
            activations.check_fits(weights)
            if self.ranges == "static" and (activations.group or activations.peak or not activations.quantized):
                raise ValueError(
                    "static ranges come from the data: give `ranges: static`, with int8, int4 or fp8 activations"
                )
        if self.method == "hqq" and (self.clip or self.type != "int" or weights.binary):
            raise ValueError("hqq is for integers of 2 bits or more, and chooses its own ranges, so it takes no clip")
        if self.budget and self.bits == 8:
            raise ValueError("a budget widens some layers, so it starts from fewer bits than 8")
        return self

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if self.method == "deepspeed" and self.one_shot_settings:
            raise ValueError(f"the method deepspeed only rounds, so it takes no {self.one_shot_settings[0]}")
        if self.method != "deepspeed" and (self.groups or 4 < self.bits < 8):
            raise ValueError("bits is 1, 2, 3, 4 or 8. Other widths, and `groups`, need `method: deepspeed`")
        if self.group and self.groups:
            raise ValueError("give either group, the columns to a scale, or groups, the scales to a weight")
        if self.start_bits and (self.start_bits < self.bits or self.type == "fp8"):
            raise ValueError("start_bits is the width of integers from which they fall to bits")
        if self.rounding == "stochastic" and (self.type != "int" or self.bits == 1):
            raise ValueError("stochastic rounding is for integers of 2 bits or more")
        return self

    @property
    def one_shot_settings(self) -> list[str]:
        """Those that fit a grid to weights that no longer change."""
        given = {
            f"method {self.method}": self.method in ("hqq", "gptq"),
            "scaling": self.scaling not in ("auto", "none"),
            **{name: getattr(self, name) for name in ("clip", "bias_correction", "rotate", "budget")},
        }
        return [name for name, is_given in given.items() if is_given]

    @property
    def _activations(self) -> ActivationFormat | None:
        return None if self.activations == "auto" else ActivationFormat.parse(self.activations)

    @property
    def data_needed_by(self) -> str | None:
        needs = {
            "The method gptq": self.method == "gptq",
            f"The scaling {self.scaling}": self.scaling in ("awq", "smoothquant"),
            "Bias correction": self.bias_correction,
            "A static range": self.ranges == "static",
            "A budget": self.budget,
        }
        return next((name for name, does in needs.items() if does), None)

    def format_for(self, rows: int, columns: int, is_convolution: bool = False) -> WeightFormat:
        if is_convolution and self.convolutions == "auto" and self.bits < 8:
            return WeightFormat(rows, columns, 8)
        flags = {"fp8": self.type == "fp8", "ternary": self.type == "ternary"}
        group = self.group or DirectGrid(self.bits, self.groups).column_group(rows, columns)
        return WeightFormat(rows, columns, 8 if self.bits > 4 else self.bits, group, self.symmetric, **flags)

    def grid_for(self, format: WeightFormat) -> DirectGrid:
        return DirectGrid(self.bits if self.bits > 4 else format.bits, self.groups)

    def recipe(self, format: WeightFormat, has_data: bool) -> Recipe:
        """At 8 bits, rounding to the nearest leaves too little error to be worth more."""
        is_static = self.ranges == "static"
        if self.method == "deepspeed":
            inputs = self._activations, self.tolerance, is_static
            return Recipe("span", False, "none", False, *inputs, direct=self.grid_for(format))
        is_narrow = self.method == "auto" and format.bits < 8
        uses_gptq = has_data and (is_narrow or self.method == "gptq")
        clips = (format.bits < 8 and (uses_gptq or is_narrow)) if self.clip is None else self.clip
        search: GridSearch = "hqq" if self.method == "hqq" else "clip" if clips else "span"
        scaling = "none" if self._activations and not has_data else self.scaling
        corrects_bias = self.bias_correction if has_data else False
        blind = "span" if search == "clip" and not self.clip and format.bits > 2 else search
        return Recipe(search, uses_gptq, scaling, corrects_bias, self._activations, self.tolerance, is_static, blind)


class SparseAttention(BlockPattern, FitTarget, Step):
    """Let each block of queries see only some blocks of keys. `layout=` stands for the keys of a `Layout`."""

    mode: Literal[Mode, "fitted"] = "fixed"  # type: ignore[assignment]
    cross: bool = False
    """Whether cross-attention is made sparse too."""
    positions: Annotated[int, Field(gt=0, le=MOST_POSITIONS)] | None = None
    """Repeat the model's learned position table until it holds this many tokens."""

    @model_validator(mode="before")
    @classmethod
    def _unpack_layout(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if "layout" not in settings:
            return settings
        others = {key: value for key, value in settings.items() if key != "layout"}
        if not isinstance(settings["layout"], Layout) or others.keys() & BlockPattern.model_fields.keys():
            raise ValueError(
                "layout takes a fxcompress.Layout, in place of mode, block and the other keys of a pattern"
            )
        return settings["layout"].config | others

    @model_validator(mode="after")
    def _check_block(self) -> Self:
        check_block(self.block)
        return self

    @property
    def is_fitted(self) -> bool:
        return self.mode == "fitted"

    @property
    def data_needed_by(self) -> str | None:
        return "A fitted layout" if self.is_fitted else None

    @property
    def pattern(self) -> BlockPattern:
        """Until a fitted one is known, attention stays dense."""
        return BlockPattern(mode="dense", block=self.block) if self.is_fitted else BlockPattern(**self.config)


Share = Annotated[float, Field(gt=0, le=1)]
Budget = Literal["layer", "global"]
_BlockSide = Annotated[int, Field(gt=0, le=LARGEST_BLOCK)]


class Prune(Step):
    """Cut out neurons, heads, channels or width, or leave weights out singly, in blocks, or as in "2:4"."""

    unit: str
    keep: Share | None = None
    budget: Budget = "layer"
    """Whether each layer keeps that share, or all of them together."""
    method: Literal["auto", "magnitude", "l1", "second_order", "wanda", "sparsegpt", "topk", "snip_momentum"] = "auto"
    refit: bool = True
    """Whether, with data, the layers that lose inputs are refitted to their old outputs."""
    multiple: Annotated[int, Field(gt=0)] | None = None
    """What widths are rounded to. None is what the kernels like."""
    block: tuple[_BlockSide, _BlockSide] = (PANEL, PANEL)
    """Rows and columns."""
    storage: Literal["auto", "compressed"] = "auto"
    """"auto" keeps sparse weights dense where that runs faster."""
    related: Patterns = ()
    """Layers that are expected to shrink along. It is an error if one does not."""
    start: StepCount = 0
    end: StepCount | None = None
    stride: Annotated[int, Field(gt=0)] = 1

    @model_validator(mode="after")
    def _check_unit(self) -> Self:
        if self.window is None and self.unit not in (*STRUCTURED_UNITS, *SPARSE_UNITS):
            units = [*STRUCTURED_UNITS, *SPARSE_UNITS]
            known = f"unit is one of {', '.join(units)}, or N:M as in '2:4'"
            raise ValueError(f"{known}, not {self.unit!r}.{suggestion(self.unit, units)}")
        if self.window and not 0 < self.window[0] < self.window[1] <= LARGEST_WINDOW:
            raise ValueError(f"N:M keeps N of every M weights, so it needs 0 < N < M <= {LARGEST_WINDOW}")
        if self.keep is None and not self.window:
            raise ValueError(f"keep is missing: the share of the {self.unit} that stays, such as 0.5")
        own = ("wanda", "sparsegpt", "snip_momentum") if self.is_sparse else ("second_order",)
        methods = "magnitude", "l1", "topk", *own
        if self.method not in ("auto", *methods):
            raise ValueError(f"the methods for {self.unit} are {', '.join(methods[:-1])} and {methods[-1]}")
        if self.method != "snip_momentum" and (self.end is not None or self.stride != 1):
            raise ValueError("end and stride are for the gradual method, snip_momentum")
        if self.end is not None and self.end < self.start:
            raise ValueError("end comes before start")
        if self.method == "sparsegpt" and not self.refit:
            raise ValueError("sparsegpt always refits. Without a refit, the method is wanda")
        applies = {
            **dict.fromkeys(("keep", "budget"), not self.window),
            **dict.fromkeys(("multiple", "related"), not self.is_sparse),
            **{"block": self.unit == "blocks", "storage": self.is_sparse},
        }
        for name in (name for name, does in applies.items() if not does):
            if getattr(self, name) != Prune.model_fields[name].default:
                raise ValueError(f"{name} does not apply to {self.unit}")
        return self

    @property
    def window(self) -> tuple[int, int] | None:
        """N and M."""
        found = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", self.unit)
        return (int(found[1]), int(found[2])) if found else None

    @property
    def share(self) -> float:
        return self.window[0] / self.window[1] if self.window else self.keep or 1

    @property
    def is_sparse(self) -> bool:
        return self.unit not in STRUCTURED_UNITS

    @property
    def unit_shape(self) -> tuple[int, int]:
        """The rows and columns of sparse weights that go together."""
        return self.block if self.unit == "blocks" else (1, 1)

    @property
    def is_tiled(self) -> bool:
        """Whether its blocks are whole tiles of the kernels."""
        return not any(side % PANEL for side in self.unit_shape)

    @property
    def score(self) -> str:
        """The kind of method that chooses without training."""
        return "auto" if self.method in LEARNED_SCORES else "magnitude" if self.is_by_size else self.method

    @property
    def is_by_size(self) -> bool:
        return self.method in ("magnitude", "l1")

    @property
    def weighs_layers(self) -> bool:
        return self.budget == "global" and not self.is_by_size

    @property
    def uses_data(self) -> bool:
        return not self.is_by_size or (self.refit and not self.is_sparse)

    @property
    def data_needed_by(self) -> str | None:
        return None if self.score in ("auto", "magnitude") else f"The method {self.method}"


class KeepLayers(Step):
    """Leave out whole repeated blocks: all but `layers`, or all but the share `keep` that changes its input most."""

    layers: Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    keep: Share | None = None
    budget: Budget = "layer"
    """Whether each stack of blocks keeps that share, or all of them together."""

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if (self.layers is None) == (self.keep is None):
            raise ValueError("give either layers, as in [0, 2, 4], or keep, as in 0.5")
        if self.layers and self.budget != "layer":
            raise ValueError("budget goes with keep, not with layers")
        if self.layers and list(self.layers) != sorted(set(self.layers), key=lambda index: (index < 0, index)):
            raise ValueError("layers stay in their order, once each: list them from first to last")
        return self

    @property
    def data_needed_by(self) -> str | None:
        return "Choosing layers by importance" if self.keep else None
