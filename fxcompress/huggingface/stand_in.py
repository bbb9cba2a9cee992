"""A model without weights, whose forward goes to a compiled module. Its other methods are its own class's."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxcompress.graph.calls import Parameters
from fxcompress.graph.source import Source
from fxcompress.graph.tracing import SUBMODULE
from fxcompress.module import CompiledModule


def weightless_copy(source: Source) -> nn.Module:
    """It shares its configs with the source, so that it sees the limits that a plan raises."""
    configs = (vars(module).get(name) for module in source.model.modules() for name in ("config", "generation_config"))
    memo: dict[int, Any] = {id(config): config for config in configs}
    for tensor in map(source.constants.tensors.__getitem__, source.keys.values()):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        memo[id(tensor)] = nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
    return copy.deepcopy(source.model, memo)


class StandIn:
    """Mixed into a model's class by `redirect`."""

    compiled: CompiledModule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.compiled.forward(*args, **kwargs)  # the model's hooks are in the graphs already

    @property
    def device(self) -> torch.device:
        return self.compiled.device

    def to(self, *args: Any, **kwargs: Any) -> Any:
        self.compiled.to(*args, **kwargs)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, vars(self)


class SubmoduleStandIn(StandIn):
    """A part of the model that is called alone. Its graphs share the weights of the whole."""

    path: str
    call_parameters: Parameters

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.call_parameters.positional[: len(args)], args, strict=True), **kwargs)
        return self.run({name: value for name, value in named.items() if value is not None})

    def run(self, named: dict[str, Any]) -> Any:
        return self.compiled.forward(**named, **{SUBMODULE: self.path})


class SentenceStandIn(StandIn):
    def __call__(self, features: Mapping[str, Any], /, **kwargs: Any) -> Any:
        return self.compiled.forward(dict(features), **kwargs)  # a saved graph cannot name a tokenizer's own mapping


@functools.cache
def _mixed(mixin: Any, original: Any) -> type:
    @functools.wraps(original.forward)  # transformers reads the signature to see what to pass
    def forward(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    return type(original.__name__, (mixin, original), {"forward": forward, "__module__": original.__module__})


def _blank(mixin: Any, original: Any) -> Any:
    return object.__new__(_mixed(mixin, original))


def redirect(model: Any, mixin: Any, compiled: CompiledModule, **attributes: Any) -> None:
    model.__class__ = _mixed(mixin, model.__class__)
    vars(model).pop("forward", None)
    vars(model).update(attributes, compiled=compiled)  # not as a submodule
