"""Whole models, as users call them."""

import functools

import peers
import pytest
import real_models as zoo
import torch

import fxcompress


@pytest.fixture(scope="module", params=[zoo.DISTILBERT, zoo.MINILM], ids=["distilbert", "minilm"])
def encoder(request, tmp_path_factory):
    model = zoo.load_model(request.param)
    example = zoo.inputs_for(model, 2, 16)
    return model, peers.int8_encoders(model, example, tmp_path_factory.mktemp("onnx")), example


@pytest.mark.parametrize(("batch", "length"), [(1, 32), (8, 128)])
@pytest.mark.parametrize("plan", ["int8", "int4"])
def test_encoder(race, encoder, plan, batch, length):
    model, sessions, example = encoder
    small, inputs = fxcompress.compile(model, plan, example_inputs=example), zoo.inputs_for(model, batch, length)
    others = {f"ORT {name}": peers.runner(session, inputs) for name, session in sessions.items()}
    others["float32"] = torch.no_grad()(functools.partial(model, **inputs))
    target = 0.9 if plan == "int8" and model.name_or_path == zoo.DISTILBERT else None
    race(functools.partial(small, **inputs), others, target, seconds=0.1)
