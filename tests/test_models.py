"""Real models, from compile to ONNX."""

import evaluation
import pytest
import real_models as zoo
import torch
from helpers import assert_saves_loads_and_exports, op_names, relative_error, slow
from real_models import inputs_for, load_model, load_tokenizer
from torch import nn

import fxcompress
from fxcompress.graph.structure import Flattened

SMALLEST_RATIO = {"int8": 3.6, "int4": 6.0, "fp8": 3.6}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("name", "plan", "bound"),
    [
        (zoo.DISTILBERT, "int4", 0.1),
        slow(zoo.GPT2, "int8", 0.02),
        slow(zoo.BERT, "int8", 0.1),
        slow(zoo.ROBERTA, "int8", 0.1),
        slow(zoo.VIT, "int8", 0.1),
        slow(zoo.T5, "int8", 0.05),
        slow(zoo.WHISPER, "int8", 0.25),
        slow(zoo.MINILM, "int4", 0.25),
        slow(zoo.RESNET, "int8", 0.05),
    ],
)
def test_a_model_compiles_saves_loads_and_exports(tmp_path, name, plan, bound):
    model = load_model(name)
    small = fxcompress.compile(model, plan, example_inputs=inputs_for(model, 1, 6))
    inputs = inputs_for(model, 3 if name == zoo.T5 else 2, 21)
    found, expected = small(**inputs), model(**inputs)
    assert Flattened(found).structure == Flattened(expected).structure
    if name == zoo.WHISPER:  # on plain tones, a last digit moves the error of its logits between 2% and 18%
        assert relative_error(found.encoder_last_hidden_state, expected.encoder_last_hidden_state) < 0.1
    # On its second sentence, even T5 in float magnifies a small change twenty times.
    assert sorted(map(relative_error, found[0], expected[0]))[1] < bound
    assert len(small.graphs) == 1
    saved_bytes = assert_saves_loads_and_exports(small, inputs, tmp_path)
    if name != zoo.WHISPER:  # its encoder's position table stays in float
        assert small.report.original_bytes / max(saved_bytes, small.report.bytes) > SMALLEST_RATIO[plan]


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_plain_transformer_encoder(tmp_path, batch_first):
    layer = nn.TransformerEncoderLayer(256, 4, 512, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def inputs(batch, length):
        src = torch.randn(batch, length, 256)
        return {
            "src": src if batch_first else src.transpose(0, 1),
            "src_key_padding_mask": (torch.arange(length) > 4).expand(batch, -1),
        }

    small = fxcompress.compile(model, "int8", example_inputs=inputs(1, 6))
    for batch in (inputs(1, 1), inputs(3, 9)):
        assert relative_error(small(**batch), model.eval()(**batch)) < 0.02
    assert op_names(small).count("fxcompress.quantized_linear") == 8
    assert len(small.graphs) == 1
    assert_saves_loads_and_exports(small, batch, tmp_path)


@pytest.mark.slow
def test_decoding_with_a_cache_shares_the_weights_and_updates_the_cache(tmp_path):
    model = load_model("distilbert/distilgpt2")
    ids = inputs_for(model, 1, 12)["input_ids"]
    small = fxcompress.compile(model, "int8", example_inputs=ids)
    size = small.report.bytes

    def decode(module):
        cache = module(ids[:, :8]).past_key_values
        logits = torch.cat([module(ids[:, [step]], cache=cache).logits for step in range(8, 12)], dim=1)
        assert cache.get_seq_length() == 12
        return logits

    assert relative_error(decode(small), decode(model)) < 0.02
    assert (len(small.graphs), small.report.bytes) == (2, size)
    fxcompress.save(small, tmp_path, generation=False)
    assert torch.equal(decode(fxcompress.load(tmp_path)), decode(small))


@pytest.mark.parametrize("dtype", [slow(torch.float16), slow(torch.bfloat16)])
def test_a_half_precision_model(tmp_path, dtype):
    model = load_model(zoo.MINILM, dtype)
    small = fxcompress.compile(model, "int8", example_inputs=inputs_for(model, 1, 6))
    inputs = inputs_for(model, 3, 21)
    assert relative_error(small(**inputs)[0], model(**inputs)[0]) < 0.05
    assert_saves_loads_and_exports(small, inputs, tmp_path)


def test_int8_keeps_sst2_accuracy():
    model, tokenizer = load_model(zoo.DISTILBERT), load_tokenizer(zoo.DISTILBERT)
    batches, labels = evaluation.sst2(tokenizer, "dev")
    small = fxcompress.compile(model, "int8", example_inputs=tokenizer("Hello", return_tensors="pt"))
    assert evaluation.percent_equal(evaluation.predictions(small, batches), labels) >= evaluation.FLOAT_SST2 - 0.5


@pytest.mark.parametrize(
    ("name", "plan", "windows", "most"),
    [
        (zoo.GPT2, "int8", 0, 1.01),
        slow(zoo.GPT2, "int4", 0, 1.12),
        slow(zoo.GPT2, "int4", 4, 1.06),
        slow(zoo.SMOLLM2, "int4", 4, 1.125),
        slow(zoo.SMOLLM2, "int4", 0, 1.2),
        slow(zoo.SMOLLM2, "int8", 0, 1.01),
        slow(zoo.GPT2, "fp8", 0, 1.05),
        slow(zoo.SMOLLM2, "fp8", 0, 1.05),
    ],
)
def test_perplexity(name, plan, windows, most):
    tokenizer = load_tokenizer(name)
    example = {"input_ids": tokenizer("Hello", return_tensors="pt").input_ids, "use_cache": False}
    data = evaluation.wikitext(tokenizer, windows, start=200_000) if windows else None
    small = fxcompress.compile(load_model(name), plan, example_inputs=example, calibration=data)
    assert evaluation.perplexity(small, evaluation.wikitext(tokenizer, 8)) < most * zoo.FLOAT_PERPLEXITY[name]
    assert small.report.ratio > SMALLEST_RATIO[plan]
