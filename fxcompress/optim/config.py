"""DeepSpeed's `optimizer` section."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import nn
from torch.optim.optimizer import ParamsT

from fxcompress.errors import PlanError, suggestion
from fxcompress.optim.adam import OnebitAdam
from fxcompress.optim.lamb import OnebitLamb
from fxcompress.optim.optimizer import CompressedOptimizer
from fxcompress.optim.zero_one import ZeroOneAdam
from fxcompress.settings import explain
from fxcompress.settings_file import read_settings

_COMPRESSED = {"onebitadam": OnebitAdam, "onebitlamb": OnebitLamb, "zerooneadam": ZeroOneAdam}
_PLAIN = {"adam": OnebitAdam, "adamw": OnebitAdam, "lamb": OnebitLamb}
"""These never leave the warm-up."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: str
    params: dict[str, Any] = {}
    legacy_fusion: bool = False


class _Zero(BaseModel):
    stage: int = 0


class _Config(BaseModel):
    optimizer: _Section
    gradient_clipping: Annotated[float, Field(ge=0)] = 0
    zero_optimization: _Zero | bool = False


def _parsed(data: object) -> _Config:
    try:
        return _Config.model_validate({"optimizer": data} if isinstance(data, Mapping) and "type" in data else data)
    except ValidationError as error:
        raise PlanError(f"The DeepSpeed config: {explain(error, _Section)}") from None


def from_config(
    config: Mapping[str, Any] | str | os.PathLike[str], model: nn.Module, params: ParamsT | None = None
) -> CompressedOptimizer:
    """The optimizer of a DeepSpeed config, or of its `optimizer` section, attached to the model.

    `params` are the parameters or their groups, by default all of the model's.
    """
    parsed = read_settings(Path(config), _parsed) if isinstance(config, str | os.PathLike) else _parsed(config)
    name, options, zero = parsed.optimizer.type.lower(), dict(parsed.optimizer.params), parsed.zero_optimization
    kinds = _COMPRESSED | _PLAIN
    if name not in kinds:
        raise PlanError(f"The optimizer type {parsed.optimizer.type!r} is unknown.{suggestion(name, kinds)}")
    if zero.stage if isinstance(zero, _Zero) else zero:
        raise PlanError("These optimizers need whole gradients on every rank. Set zero_optimization.stage to 0.")
    if "max_grad_norm" in options:
        raise PlanError("In a config, write gradient_clipping at the top level in place of max_grad_norm.")
    if name in _PLAIN:
        options.pop("torch_adam", None)
        if not options.pop("adam_w_mode", True) and options.get("weight_decay") and name == "adam":
            raise PlanError("Weight decay is always decoupled here. For adam_w_mode false, use torch.optim.Adam.")
        options["non_freeze"] = True
    params = model.named_parameters() if params is None else params
    return kinds[name](params, **options, max_grad_norm=parsed.gradient_clipping).attach(model)
