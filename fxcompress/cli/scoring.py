"""Make the batches and the score of a search from a file's samples."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxcompress.cli.samples import DataError, Sample
from fxcompress.cli.subjects import ModelError, Subject, tokens_of
from fxcompress.graph.calls import Batch
from fxcompress.measuring import runner
from fxcompress.module import CompiledModule
from fxcompress.searching.entry import MOST_BATCHES

MOST_SCORED = 1024
MOST_SCORED_TOKENS = 1 << 13


class Task(NamedTuple):
    calibration: list[Batch]
    evaluate: Callable[[CompiledModule], float] | None


def _classes(config: Any, samples: Sequence[Sample]) -> list[int]:
    known = {
        str(key).casefold(): int(number) for number, name in config.id2label.items() for key in (number, float(number))
    }
    known |= {name.casefold(): int(number) for number, name in config.id2label.items()}
    for sample in (each for each in samples if str(each.label).casefold() not in known):
        names = ", ".join(map(repr, config.id2label.values()))
        raise DataError(f"Line {sample.line}: the label {sample.label!r} is not one of {names:.200}, or their numbers.")
    return [known[str(each.label).casefold()] for each in samples]


def _logits(module: CompiledModule, batch: Batch) -> torch.Tensor:
    return runner(module, batch, module.device)().logits.float().cpu()


def _accuracy(batches: Sequence[Batch], classes: Sequence[int]) -> Callable[[CompiledModule], float]:
    def accuracy(module: CompiledModule) -> float:
        found = torch.cat([_logits(module, each).argmax(-1) for each in batches])
        return float((found == torch.tensor(classes)).double().mean())

    return accuracy


def _likelihood(batches: Sequence[Any]) -> Callable[[CompiledModule], float]:
    """The mean over tokens of its logarithm, so a drop of 0.01 is 1% more perplexity."""

    def likelihood(module: CompiledModule) -> float:
        losses = []
        for batch in batches:
            is_real = batch["attention_mask"][:, 1:].bool()
            logits, following = _logits(module, batch)[:, :-1][is_real], batch["input_ids"][:, 1:][is_real]
            losses.append(F.cross_entropy(logits, following, reduction="none"))
            if sum(map(len, losses)) >= MOST_SCORED_TOKENS:
                break
        return -float(torch.cat(losses).mean())

    return likelihood


def task_of(subject: Subject, samples: Sequence[Sample], size: int, length: int, seed: int) -> Task:
    """Samples that are scored are not used for anything else."""
    model: Any = subject.model
    if subject.tokenizer is None:
        raise ModelError("This command is for Hugging Face models that take text. For others, call fxcompress.search.")

    def batched(part: Sequence[Sample]) -> list[Batch]:
        texts = [each.text for each in part]
        return [tokens_of(model, subject.tokenizer, texts[at : at + size], length) for at in range(0, len(texts), size)]

    has_labels, is_causal = samples[0].label is not None, model.can_generate() and not model.config.is_encoder_decoder
    if has_labels and not type(model).__name__.endswith("ForSequenceClassification"):
        raise ModelError(f"--label is for classifiers of whole texts, and this is a {type(model).__name__}.")
    samples = random.Random(seed).sample(samples, len(samples))
    count = min(len(samples) // 2, MOST_SCORED) if has_labels or is_causal else 0
    if len(samples) - count <= size:
        raise DataError(f"{len(samples)} samples are too few for batches of {size}. Give some hundreds.")
    scored, calibration = samples[:count], batched(samples[count:][: size * MOST_BATCHES])
    if has_labels:
        return Task(calibration, _accuracy(batched(scored), _classes(model.config, samples)[:count]))
    return Task(calibration, _likelihood(batched(scored)) if is_causal else None)
