"""A compiled module that also offers its model's settings, and the methods that only call the model."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Batch, Call, Parameters
from fxcompress.graph.devices import plain_inference
from fxcompress.graph.tracing import TRACING
from fxcompress.huggingface.origins import Described, Origin, is_pretrained
from fxcompress.huggingface.stand_in import SentenceStandIn, redirect
from fxcompress.module import Builder, CompiledModule
from fxcompress.plan import Plan

_METHODS = frozenset(
    {
        *("can_generate", "compute_transition_scores", "detect_language", "_supports_logits_to_keep"),
        *("encode", "encode_query", "encode_document", "predict", "rank", "evaluate", "preprocess", "tokenize"),
        *("similarity", "similarity_pairwise"),
        *("get_embedding_dimension", "get_sentence_embedding_dimension", "get_max_seq_length"),
    }
)
"""Other methods may read, change or write out the weights, which a stand-in lacks."""


class HuggingFaceModule(CompiledModule):
    def __init__(
        self,
        origin: Origin,
        parameters: Parameters,
        plan: Plan,
        device: torch.device = CPU,
        builder: Builder | None = None,
    ) -> None:
        super().__init__(parameters, plan, device, builder)
        self._own_names = frozenset(vars(self))
        self._origin = origin
        self.__class__ = _named_after(origin.architecture)

    def stand_in(self) -> Any:
        """The model without its weights. It is made when it is first needed."""
        if "_stand_in" not in vars(self):
            with TRACING, plain_inference():
                if "_stand_in" not in vars(self):
                    vars(self)["_stand_in"] = self._redirected(self._origin.weightless_model())
        return vars(self)["_stand_in"]

    def _redirected(self, model: nn.Module) -> nn.Module:
        if is_pretrained(model):
            from fxcompress.huggingface.generation import redirect_pretrained

            redirect_pretrained(model, self)
        else:
            redirect(model, SentenceStandIn, self)
        return model

    def described(self) -> Described | None:
        is_untouched = isinstance(self._origin, Described) and "_stand_in" not in vars(self)
        return self._origin if is_untouched else Described.of(self.stand_in())  # type: ignore[return-value]

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`, on the compiled graphs."""
        model = self.stand_in()
        generate = model.generate if is_pretrained(model) and model.can_generate() else super().generate
        return generate(*args, **kwargs)

    def bind_batch(self, batch: Batch) -> Call:
        """A sentence-transformers model also takes texts, and its features as they come from `preprocess`."""
        is_text = isinstance(batch, list) and not any(isinstance(each, Mapping | Tensor) for each in batch)
        is_features = isinstance(batch, Mapping) and not batch.keys() & self.call_parameters.positional
        if (is_text or is_features) and isinstance(self.stand_in(), SentenceStandIn):
            features: Any = self.preprocess(batch) if is_text else batch
            batch = (dict(features),)
        return super().bind_batch(batch)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") and name not in _METHODS:
                raise
        value = getattr(self.stand_in(), name)
        if isinstance(value, nn.Module | Tensor) or (inspect.ismethod(value) and name not in _METHODS):
            raise AttributeError(f"A compiled module has no {name!r}: its weights are in graphs. Use the original.")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or "_origin" not in vars(self) or name in self._own_names
        if is_own or isinstance(value, nn.Module | Tensor) or hasattr(type(self), name) or not hasattr(self, name):
            super().__setattr__(name, value)
        else:
            setattr(self.stand_in(), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__name__,), self.__getstate__()


@functools.cache
def _named_after(architecture: str) -> type[HuggingFaceModule]:
    """A pipeline goes by the name of a model's class."""
    return type(architecture, (HuggingFaceModule,), {})


def _blank(architecture: str) -> HuggingFaceModule:
    return object.__new__(_named_after(architecture))
