"""What transformers' generation code calls. This file imports transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from fxcompress.graph.calls import Parameters
from fxcompress.graph.tracing import DECODING
from fxcompress.huggingface.padding import run_unpadded
from fxcompress.huggingface.stand_in import StandIn, SubmoduleStandIn, redirect
from fxcompress.module import CompiledModule


def _cache_among(arguments: dict[str, Any]) -> Any:
    """Its name differs between releases of transformers."""
    for value in arguments.values():
        if isinstance(value, Cache):
            return value
    return None


def _holds_tokens(cache: Any) -> bool:
    return cache is not None and bool(cache.get_seq_length())


class PretrainedStandIn(StandIn):
    tokens_name: str
    shifts_padding: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.shifts_padding and not args:
            return run_unpadded(self._run, kwargs, _cache_among(kwargs))
        return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        tokens = kwargs.get(self.tokens_name)
        if tokens is not None and tokens.shape[-1] == 1 and _holds_tokens(_cache_among(kwargs)):
            kwargs[DECODING] = True
        return self.compiled.forward(*args, **kwargs)

    def get_compiled_call(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """On a GPU, transformers would put a model with a static cache through torch.compile."""
        return self

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """A sliding window's cache counts tokens in a Python number, and each count would need its own graph.

        A full cache gives the same result, because the window is in the mask too.
        """
        result = super()._prepare_cache_for_generation(config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        cache = _cache_among(model_kwargs)
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
        for position, layer in enumerate(layers):
            if type(layer) is DynamicSlidingWindowLayer and not layer.get_seq_length():
                layers[position] = DynamicLayer()
        return result


class EncoderStandIn(SubmoduleStandIn):
    def run(self, named: dict[str, Any]) -> Any:
        if not self.compiled.graphs:  # the first graph decides what is pruned, so it must show the decoder too
            tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
            start = torch.zeros(len(next(iter(tensors.values()))), 1, dtype=torch.long)
            whole = {**tensors, "decoder_input_ids": start, "use_cache": False}
            self.compiled.program_for(self.compiled.call_parameters.bind((), whole))
        return super().run(named)


def redirect_pretrained(model: Any, compiled: CompiledModule) -> None:
    has_encoder = model.config.is_encoder_decoder
    encoder: nn.Module = model.get_encoder() if has_encoder and model.can_generate() else model
    if encoder is not model:
        path = next(name for name, module in model.named_modules() if module is encoder)
        redirect(encoder, EncoderStandIn, compiled, path=path, call_parameters=Parameters.of(encoder.forward))
    redirect(
        model,
        PretrainedStandIn,
        compiled,
        tokens_name="decoder_input_ids" if has_encoder else "input_ids",
        shifts_padding=bool(compiled.plan.attention_steps) and not has_encoder,
    )
