"""The steps that a plan is made of."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, model_validator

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

Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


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
    bits: Literal[1, 2, 3, 4, 8] = 8
    group: Annotated[int, Field(gt=0, le=LARGEST_GROUP, multiple_of=GROUP_MULTIPLE)] | None = None
    """Input columns that share a scale. None is one scale per output channel."""
    symmetric: bool = True
    activations: str = "auto"
    """"float", "int8", "int4/64", "fp8" and so on, or "auto": the fastest that `tolerance` allows, per layer."""
    tolerance: Annotated[float, Field(ge=0)] = 0.02
    """The relative error that "auto" lets rounded activations add to a layer's output."""
    ranges: Literal["dynamic", "static"] = "dynamic"
    method: Literal["auto", "nearest", "hqq", "gptq"] = "auto"
    clip: bool | None = None
    scaling: Scaling = "auto"
    bias_correction: bool | None = None
    rotate: bool = False
    budget: Annotated[ByteSize, Field(gt=0)] | None = None
    """The size of the whole module. What is left of it goes to wider formats for this step's layers."""
    convolutions: Literal["auto", "always", "never"] = "auto"
    """"auto" gives 8 bits to those that it makes faster. "always" gives the step's own format to all."""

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
            if activations.peak or (self.ranges == "static" and (activations.group or not activations.quantized)):
                raise ValueError(
                    "static ranges come from the data: give `ranges: static`, with int8, int4 or fp8 activations"
                )
        if self.method == "hqq" and (self.clip or self.type != "int" or weights.binary):
            raise ValueError("hqq is for integers of 2 bits or more, and chooses its own ranges, so it takes no clip")
        if self.budget and self.bits == 8:
            raise ValueError("a budget widens some layers, so it starts from fewer bits than 8")
        return self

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
        return WeightFormat(rows, columns, self.bits, self.group, self.symmetric, **flags)

    def recipe(self, format: WeightFormat, has_data: bool) -> Recipe:
        """At 8 bits, rounding to the nearest leaves too little error to be worth more."""
        is_narrow = self.method == "auto" and format.bits < 8
        uses_gptq = has_data and (is_narrow or self.method == "gptq")
        clips = (format.bits < 8 and (uses_gptq or is_narrow)) if self.clip is None else self.clip
        search: GridSearch = "hqq" if self.method == "hqq" else "clip" if clips else "span"
        scaling = "none" if self._activations and not has_data else self.scaling
        corrects_bias, is_static = self.bias_correction if has_data else False, self.ranges == "static"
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
    method: Literal["auto", "magnitude", "second_order", "wanda", "sparsegpt"] = "auto"
    refit: bool = True
    """Whether, with data, the layers that lose inputs are refitted to their old outputs."""
    multiple: Annotated[int, Field(gt=0)] | None = None
    """What widths are rounded to. None is what the kernels like."""
    block: tuple[_BlockSide, _BlockSide] = (PANEL, PANEL)
    """Rows and columns."""
    storage: Literal["auto", "compressed"] = "auto"
    """"auto" keeps sparse weights dense where that runs faster."""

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
        methods = ("wanda", "sparsegpt") if self.is_sparse else ("second_order",)
        if self.method not in ("auto", "magnitude", *methods):
            raise ValueError(f"the methods for {self.unit} are magnitude and {' and '.join(methods)}")
        if self.method == "sparsegpt" and not self.refit:
            raise ValueError("sparsegpt always refits. Without a refit, the method is wanda")
        applies = {
            **dict.fromkeys(("keep", "budget"), not self.window),
            **{"multiple": not self.is_sparse, "block": self.unit == "blocks", "storage": self.is_sparse},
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
    def weighs_layers(self) -> bool:
        return self.budget == "global" and self.method != "magnitude"

    @property
    def uses_data(self) -> bool:
        return self.method != "magnitude" or (self.refit and not self.is_sparse)

    @property
    def data_needed_by(self) -> str | None:
        return None if self.method in ("auto", "magnitude") else f"The method {self.method}"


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
