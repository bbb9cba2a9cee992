"""The `compression_training` section, with DeepSpeed's keys and defaults."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fxcompress.errors import suggestion
from fxcompress.steps import Share

TRAINER_KEYS = frozenset(
    {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "steps_per_print"}
    | {"optimizer", "scheduler", "fp16", "bf16", "amp", "zero_optimization", "gradient_clipping"}
)
"""Enough of them to know a DeepSpeed config that compresses nothing."""

_Count = Annotated[int, Field(ge=0)]
_Grid = Literal["symmetric", "asymmetric"]


def _listed(patterns: object) -> object:
    """DeepSpeed documents "*" for every layer, although that is no regular expression."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return ["" if each == "*" else each for each in patterns] if isinstance(patterns, list | tuple) else patterns


Expressions = Annotated[tuple[re.Pattern[str], ...], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    def unknown_keys(self, path: str) -> Iterator[str]:
        for key in self.model_extra or ():
            yield f"The key {path}.{key} is unknown, and has no effect.{suggestion(key, type(self).model_fields)}"
        for key, value in self:
            children = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {}
            for name, child in (children or {key: value}).items():
                yield from child.unknown_keys(f"{path}.{name}") if isinstance(child, Section) else ()


class Shared(Section):
    enabled: bool
    schedule_offset: _Count = 1000


class Blend(Section):
    enabled: bool = False
    quantize_change_ratio: Annotated[float, Field(gt=0)] = 0.001


class WeightSettings(Shared):
    schedule_offset: _Count = 0
    quantize_weight_in_forward: bool = False
    quantize_groups: Annotated[int, Field(gt=0)] = 1
    quantization_type: _Grid = "symmetric"
    rounding: Literal["nearest", "stochastic"] = "nearest"
    quantizer_kernel: bool = False
    quantize_verbose: bool = False
    fp16_mixed_quantize: Blend = Blend()


class WeightBits(Section):
    start_bits: Annotated[int, Field(ge=1, le=16)]
    target_bits: Annotated[int, Field(ge=1, le=8)]
    quantization_period: _Count = 1

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.start_bits < self.target_bits:
            raise ValueError("start_bits is below target_bits")
        return self


class ActivationSettings(Shared):
    quantization_type: _Grid = "symmetric"
    range_calibration: Literal["dynamic", "static"] = "dynamic"


class ActivationBits(Section):
    bits: Annotated[int, Field(ge=4, le=8, multiple_of=4)]


class SparseSettings(Shared):
    method: Literal["l1", "topk", "snip_momentum"] = "l1"
    dense_ratio: Share = 0.1
    block_pattern: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,2}[x:][1-9][0-9]{0,2}$")] = "4x1"
    schedule_offset_end: _Count | None = None
    schedule_offset_stride: Annotated[int, Field(gt=0)] = 1
    excluded_modules: Expressions = ()


class UnitSettings(Shared):
    method: Literal["l1", "topk"] = "l1"


class HeadSettings(UnitSettings):
    method: Literal["l1", "topk"] = "topk"
    num_heads: int | None = None


class Density(Section):
    dense_ratio: Share


Settings = TypeVar("Settings", bound=Shared)
Params = TypeVar("Params", bound=Section)


class LayerGroup(Section, Generic[Params]):
    params: Params
    modules: Expressions = (re.compile(""),)
    related_modules: tuple[Expressions, ...] | None = None


class Technique(Section, Generic[Settings, Params]):
    shared_parameters: Settings
    different_groups: dict[str, LayerGroup[Params]] = {}


class LayerReduction(Section):
    enabled: bool
    module_name_prefix: str
    teacher_layer: Annotated[tuple[_Count, ...], Field(min_length=1)]
    keep_number_layer: int | None = None
    other_module_name: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_depth(self) -> Self:
        if self.keep_number_layer not in (None, len(self.teacher_layer)):
            raise ValueError(f"keep_number_layer is {self.keep_number_layer}, unlike the length of teacher_layer")
        return self


def _is_off(section: object) -> bool:
    settings = section.get("shared_parameters", section) if isinstance(section, Mapping) else None
    return isinstance(settings, Mapping) and settings.get("enabled", False) in (False, None, "false")


class Compression(Section):
    layer_reduction: LayerReduction | None = None
    weight_quantization: Technique[WeightSettings, WeightBits] | None = None
    activation_quantization: Technique[ActivationSettings, ActivationBits] | None = None
    sparse_pruning: Technique[SparseSettings, Density] | None = None
    row_pruning: Technique[UnitSettings, Density] | None = None
    head_pruning: Technique[HeadSettings, Density] | None = None
    channel_pruning: Technique[UnitSettings, Density] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_disabled(cls, sections: Any) -> Any:
        """Whatever a section holds, it is no fault while it is off."""
        if not isinstance(sections, Mapping):
            return sections
        return {key: each for key, each in sections.items() if key not in cls.model_fields or not _is_off(each)}
