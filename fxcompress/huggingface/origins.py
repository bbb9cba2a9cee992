"""Where a module's stand-in comes from: the compiler's copy of the model, or a description in a saved folder."""

import json
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import torch
from pydantic import BaseModel, ConfigDict, Field, JsonValue
from torch import nn

from fxcompress.errors import LoadError
from fxcompress.graph.signature import dtype_name
from fxcompress.graph.source import Source
from fxcompress.huggingface.stand_in import weightless_copy

_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|_?(attn|experts)_implementation\w*")
"""Settings by which a config can make transformers fetch code."""


def is_pretrained(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def is_sentence_model(model: object) -> bool:
    bases = type(model).__mro__
    is_theirs = any(base.__module__.startswith("sentence_transformers.") for base in bases)
    return is_theirs and any(hasattr(type(model), method) for method in ("encode", "predict"))


class Origin(Protocol):
    @property
    def architecture(self) -> str: ...

    def weightless_model(self) -> nn.Module: ...


@dataclass(frozen=True)
class Copied:
    source: Source

    @property
    def architecture(self) -> str:
        return type(self.source.model).__name__

    def weightless_model(self) -> nn.Module:
        return weightless_copy(self.source)


def _own_class(name: str) -> Any:
    import transformers

    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and getattr(found, "config_class", None) else None


def _without_code(settings: Any) -> Any:
    if isinstance(settings, list):
        return [*map(_without_code, settings)]
    if isinstance(settings, dict):
        return {key: _without_code(value) for key, value in settings.items() if not _NAMES_CODE.fullmatch(key)}
    return settings


class Described(BaseModel):
    """One of transformers' own models."""

    model_config = ConfigDict(extra="forbid")

    architecture: Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")]
    dtype: Annotated[str, Field(pattern=r"^b?float\d+$")]
    config: dict[str, JsonValue]
    generation_config: dict[str, JsonValue] | None = None

    @classmethod
    def of(cls, model: Any) -> "Described | None":
        """A subclass is described as the class of transformers that it derives from, if there is one."""
        bases = (base for base in type(model).__mro__ if is_pretrained(model) and _own_class(base.__name__) is base)
        if (base := next(bases, None)) is None:
            return None
        try:
            config = json.loads(model.config.to_json_string(use_diff=False))
            generation = json.loads(model.generation_config.to_json_string()) if base.can_generate() else None
        except TypeError as error:
            warnings.warn(f"The model's config is not saved, so the loaded module has none: {error}", stacklevel=4)
            return None
        return cls(
            architecture=base.__name__, dtype=dtype_name(model.dtype), config=config, generation_config=generation
        )

    def weightless_model(self) -> nn.Module:
        import transformers

        if (architecture := _own_class(self.architecture)) is None:
            raise LoadError(f"transformers {transformers.__version__} has no model named {self.architecture}.")
        try:
            model = self._built(architecture)
            if self.generation_config is not None:
                model.generation_config = transformers.GenerationConfig.from_dict(dict(self.generation_config))
        except Exception as error:
            raise LoadError(f"transformers cannot set up {self.architecture} from the saved config: {error}") from error
        return model.eval()

    def _built(self, architecture: Any) -> Any:
        settings = _without_code(self.config)
        decode = getattr(architecture.config_class, "_decode_special_floats", dict)
        config = architecture.config_class.from_dict(decode(settings), attn_implementation="eager")
        with torch.device("meta"):
            return architecture(config).to(getattr(torch, self.dtype))
