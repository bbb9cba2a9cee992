"""Capture the graphs that generation commonly needs, because a loaded module cannot."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxcompress.huggingface.module import HuggingFaceModule

_BATCH, _LENGTH, _NEW_TOKENS = 2, 7, 3


def _made_up_input(module: HuggingFaceModule, name: str) -> Tensor:
    if name == "input_ids":
        vocabulary = module.stand_in().config.get_text_config().vocab_size
        return torch.full((_BATCH, _LENGTH), vocabulary // 2)
    for signature in (program.signature for program in module.programs):
        if name in (names := signature.structure.leaf_names()):
            return signature.sample()[names.index(name)]
    raise LookupError(f"no call so far has shown what {name} is like")


def _prompts(module: HuggingFaceModule) -> Iterator[dict[str, Tensor]]:
    """Without padding and with it."""
    model = module.stand_in()
    inputs = {model.main_input_name: (main := _made_up_input(module, model.main_input_name).to(module.device))}
    mask = torch.ones(len(main), main.shape[-1], dtype=torch.long, device=module.device)
    yield inputs if model.config.is_encoder_decoder else {**inputs, "attention_mask": mask}
    if "attention_mask" in module.call_parameters.positional and main.ndim < 4:  # images have no padding
        padded = mask.clone()
        padded[0, -1 if model.config.is_encoder_decoder else 0] = 0
        yield {**inputs, "attention_mask": padded}


def rehearse(module: HuggingFaceModule) -> None:
    """A model that cannot generate like this can still be saved for the calls that it has made."""
    config = module.stand_in().generation_config
    settings: dict[str, Any] = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    settings |= {"min_length": None, "max_length": None, "pad_token_id": config.pad_token_id or 0}
    try:
        with torch.random.fork_rng([module.device] if module.device.type == "cuda" else []):
            for prompt in _prompts(module):
                module.generate(**prompt, **settings)
    except Exception as error:
        warnings.warn(
            f"The saved module may not generate, because a trial failed: {error}\n"
            "Call `generate` as you will use it, and then save with `generation=False`.",
            stacklevel=3,
        )
