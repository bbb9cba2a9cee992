"""What pruning costs without training, beside Torch-Pruning at its best. Both get the same calibration data."""

import functools
from typing import NamedTuple

import evaluation
import pytest
import real_models as zoo
import torch
import torch.nn.functional as F
from photographs import crops
from pruning_peer import pruned_models

import fxcompress
from fxcompress import Prune


class Task(NamedTuple):
    model: torch.nn.Module
    calibration: list
    loss: object
    """For the peer's gradients, from a model, a batch and its number."""
    badness: object


def sentiment():
    model, tokenizer = zoo.load_model(zoo.DISTILBERT), zoo.load_tokenizer(zoo.DISTILBERT)
    (data, answers), (batches, labels) = evaluation.sst2(tokenizer, "train", 512), evaluation.sst2(tokenizer, "dev")
    return Task(
        model,
        data,
        lambda module, batch, number: F.cross_entropy(module(**batch).logits, answers.split(32)[number]),
        lambda module: 100 - evaluation.percent_equal(evaluation.predictions(module, batches), labels),
    )


def language(name):
    tokenizer = zoo.load_tokenizer(name)
    return Task(
        zoo.load_model(name),
        evaluation.wikitext(tokenizer, 32, start=200_000),
        lambda module, batch, _: module(**batch, labels=batch["input_ids"]).loss,
        functools.partial(evaluation.perplexity, batches=evaluation.wikitext(tokenizer, 8)),
    )


def vision(name):
    model, data, batches = zoo.load_model(name), crops(name, 0, 80), crops(name, 1, 100)
    answers, expected = (evaluation.predictions(model, each) for each in (data, batches))
    return Task(
        model,
        data,
        lambda module, batch, number: F.cross_entropy(module(**batch).logits, answers.split(4)[number]),
        lambda module: 100 - evaluation.percent_equal(evaluation.predictions(module, batches), expected),
    )


def parameters(module):
    return sum(each.numel() for each in module.parameters())


@pytest.mark.parametrize(
    ("task", "unit", "include", "keep"),
    [
        (sentiment, "neurons", "lin1", 0.5),
        (sentiment, "neurons", "lin1", 0.25),
        (functools.partial(language, zoo.GPT2), "neurons", "c_fc", 0.75),
        (functools.partial(vision, zoo.VIT), "neurons", "fc1", 0.75),
        (functools.partial(vision, zoo.RESNET), "channels", "layer.[01].convolution", 0.75),
    ],
    ids=["distilbert-half", "distilbert-quarter", "gpt2", "vit", "resnet"],
)
def test_against_torch_pruning(record, task, unit, include, keep):
    model, data, loss, badness = task()
    base, ours = badness(model), {}
    for budget in ("layer", "global"):
        small = fxcompress.compile(model, Prune(unit=unit, keep=keep, include=include, budget=budget), calibration=data)
        ours[budget] = badness(small) - base
    names = [group.name for group in small.report.pruned]
    theirs = {
        label: (badness(peer) - base, parameters(peer) / parameters(model))
        for label, peer in pruned_models(model, names, keep, data, loss)
    }
    print(base, ours, 1 / small.report.ratio, theirs)
    # Its global budget counts units, not parameters, and can leave a larger model.
    best = min((label for label in theirs if theirs[label][1] < 1.02 / small.report.ratio), key=theirs.get)
    figure = f"{base:.2f} {ours['layer']:+.2f} (global {ours['global']:+.2f}); theirs {theirs[best][0]:+.2f} ({best})"
    record(figure, "half its loss", ours["layer"] <= theirs[best][0] / 2)


@pytest.mark.parametrize(("unit", "keep"), [("weights", 0.5), ("2:4", None), ("blocks", 0.75)])
def test_sparse_methods(record, unit, keep):
    model, data, _, perplexity = language(zoo.GPT2)
    steps = {method: Prune(unit=unit, keep=keep, method=method) for method in ("magnitude", "wanda", "sparsegpt")}
    found = {method: perplexity(fxcompress.compile(model, step, calibration=data)) for method, step in steps.items()}
    record(", ".join(f"{method} {value:.2f}" for method, value in found.items()))
