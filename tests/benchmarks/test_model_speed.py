"""Whole models, as users call them."""

import functools

import evaluation
import peers
import pytest
import real_models as zoo
import torch

import fxcompress

SIZES = {"small": (1, 32), "large": (8, 128)}


@pytest.fixture(scope="module")
def subject(request, tmp_path_factory):
    model = zoo.load_model(request.param)
    model.config.use_cache = False
    example = zoo.inputs_for(model, 2, 16)
    return model, peers.dynamic_int8(model, example, tmp_path_factory.mktemp("onnx")), example


def runners(sessions, inputs):
    return {f"ORT {name}": peers.runner(session, inputs) for name, session in sessions.items()}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("plan", "target"), [("int8", 1.25), ("int4", 1.6)])
@pytest.mark.parametrize("subject", [zoo.DISTILBERT], indirect=True, ids=["distilbert"])
def test_classifier(race, subject, plan, target, size):
    model, sessions, example = subject
    small, inputs = fxcompress.compile(model, plan, example_inputs=example), zoo.inputs_for(model, *SIZES[size])
    others = runners(sessions, inputs) | {"float32": torch.no_grad()(functools.partial(model, **inputs))}
    race(functools.partial(small, **inputs), others, target, seconds=0.1, rounds=7)


@pytest.mark.parametrize("subject", [zoo.DISTILBERT], indirect=True, ids=["distilbert"])
def test_padded_batches(race, subject):
    model, sessions, example = subject
    batches, _ = evaluation.sst2(zoo.load_tokenizer(zoo.DISTILBERT), "dev", is_sorted=False)
    small, runs = (
        fxcompress.compile(model, "int8", example_inputs=example),
        [runners(sessions, each) for each in batches],
    )
    others = {name: lambda name=name: [each[name]() for each in runs] for name in runs[0]}
    race(lambda: [small(**batch) for batch in batches], others, 2, rounds=1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "subject",
    [zoo.BERT, zoo.MINILM, zoo.VIT, zoo.GPT2, zoo.T5, zoo.WHISPER],
    indirect=True,
    ids=["bert", "minilm", "vit", "gpt2", "t5", "whisper"],
)
def test_never_slower(race, subject, size):
    model, sessions, example = subject
    small, inputs = fxcompress.compile(model, "int8", example_inputs=example), zoo.inputs_for(model, *SIZES[size])
    torch.compiler.reset()
    compiled = torch.compile(model, dynamic=False, options={"freezing": True})
    others = runners(sessions, inputs) | {"torch.compile": torch.no_grad()(functools.partial(compiled, **inputs))}
    race(functools.partial(small, **inputs), others, 1, seconds=0.1, rounds=3)
