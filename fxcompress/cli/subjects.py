"""Find the model that a command names, and inputs for it."""

import itertools
import os
import pkgutil
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxcompress.cli.samples import read_samples
from fxcompress.errors import FxcompressError
from fxcompress.graph.calls import Batch
from fxcompress.plan import Plan

SENTENCES = (
    "The film starts slowly, but its last hour is tense, funny and beautifully acted.",
    "I waited forty minutes for a cold meal and nobody apologised.",
    "A compiler turns a program into another that does the same work with less effort.",
    "Rain is expected over the northern hills by evening, clearing before dawn.",
    "This is the best pair of boots I have owned; they still look new after three winters.",
    "The plot makes no sense and the jokes fall flat.",
    "Water boils at a lower temperature on a mountain because the air pressure is lower.",
    "She opened the letter, read it twice, and put it back in the drawer without a word.",
    "The battery died after two days and the shop refused to replace it.",
    "Our train leaves at nine, so we should be at the station by half past eight.",
    "What a warm, generous and surprising little book.",
    "The committee will publish its findings in the spring, after hearing from both sides.",
    "To make the sauce, melt the butter, stir in the flour and add the milk slowly.",
    "The sequel is longer, louder and much duller than the original.",
    "Most of the old town was rebuilt in stone after the fire.",
    "The staff were kind, the room was spotless, and we slept wonderfully.",
)
_LONGEST_TEXT, _LONGEST_FITTED_TEXT = 128, 4096


class ModelError(FxcompressError):
    """A command cannot find its model, or inputs for it."""


@dataclass
class Subject:
    model: nn.Module
    example: Batch
    evaluation: Batch
    """Inputs that the compiler has not seen, where the model's kind allows."""
    evaluation_kind: str
    calibration: list[Batch] | None = None
    tokenizer: Any = None


def find_subject(name: str, dtype: torch.dtype | None, text: Path | None, plan: Plan) -> Subject:
    if re.fullmatch(r"[\w.]+:[\w.]+", name) and not Path(name).exists():
        if text or dtype:
            raise ModelError("--text and --dtype are for Hugging Face models. A factory sets up its own model.")
        return _from_factory(name)
    return _from_transformers(name, dtype or torch.float32, text, plan)


def _from_factory(name: str) -> Subject:
    sys.path.insert(0, os.getcwd())
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"Cannot find the factory {name}: {error}") from error
    match factory():
        case (nn.Module() as model, example):
            return Subject(model.eval(), example, example, "the factory's example")
    raise ModelError(f"{name} must return a pair: the model, and a batch of example inputs.")


def _trained_model(transformers: Any, name: str, dtype: torch.dtype) -> Any:
    """transformers fills missing weights at random. Some configs name a head that the checkpoint does not have."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    named = getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModel)
    model, loading = named.from_pretrained(name, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    if not (missing := sorted(loading["missing_keys"])):
        return model.eval()
    base, lack = model.base_model, f"The checkpoint lacks weights: {textwrap.shorten(', '.join(missing), 100)}"
    if base is model or any(each.startswith(f"{model.base_model_prefix}.") for each in missing):
        raise ValueError(f"{lack}.")
    print(f"{lack}. Its {type(base).__name__} is used, without the head.", file=sys.stderr)
    return base.eval()


def _from_transformers(name: str, dtype: torch.dtype, text: Path | None, plan: Plan) -> Subject:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModelError("Loading by name or folder needs fxcompress's 'transformers' extra.") from error
    transformers.logging.set_verbosity_error()
    lines = [each.text for each in read_samples(text)] if text else None
    try:
        model = _trained_model(transformers, name, dtype)
        takes_text = model.main_input_name == "input_ids"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False) if takes_text else None
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the model {name!r}: {error}") from error
    if tokenizer is None:
        if lines:
            raise ModelError(f"--text does not fit {name}, which takes {model.main_input_name}.")
        return Subject(model, _noise(model, 1, seed=0), _noise(model, 2, seed=1), "random inputs")
    tokenizer.model_max_length = max(tokenizer.model_max_length, plan.positions)
    longest = _LONGEST_FITTED_TEXT if plan.fits_layouts else _LONGEST_TEXT
    calibration: list[Batch] | None = (
        [tokens_of(model, tokenizer, [line], longest) for line in lines] if lines else None
    )
    example, evaluation = (
        tokens_of(model, tokenizer, ["A short example."]),
        tokens_of(model, tokenizer, list(SENTENCES)),
    )
    return Subject(model, example, evaluation, f"{len(SENTENCES)} sample sentences", calibration, tokenizer)


def _with_decoder(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    if model.config.is_encoder_decoder:
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        batch["decoder_input_ids"] = torch.full((len(batch[model.main_input_name]), 1), start)
    return batch


def tokens_of(model: Any, tokenizer: Any, texts: list[str], longest: int = _LONGEST_TEXT) -> dict[str, Any]:
    """What `tokenizer(texts, padding=True)` gives, also where the tokenizer has no padding token."""
    encoded = tokenizer(texts, truncation=True, max_length=min(longest, tokenizer.model_max_length))
    fills = {name: (tokenizer.pad_token_id or 0) if name == "input_ids" else 0 for name in encoded}
    columns = {name: list(itertools.zip_longest(*rows, fillvalue=fills[name])) for name, rows in encoded.items()}
    return _with_decoder(model, {name: torch.tensor(values).T.contiguous() for name, values in columns.items()})


def _noise(model: Any, batch: int, seed: int) -> dict[str, Any]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = [getattr(config, "num_channels", 3), *(side if isinstance(side, list | tuple) else (side, side))]
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif name == "input_values":
        shape = [16_000]
    else:
        raise ModelError(f"No example can be made up for the input {name!r}. Give the model as module:factory.")
    values = torch.randn(batch, *shape, generator=torch.Generator().manual_seed(seed))
    return _with_decoder(model, {name: values.to(model.dtype)})
