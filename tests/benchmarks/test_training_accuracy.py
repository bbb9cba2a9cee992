"""DeepSpeed's example configs on the real models, and what layer-wise distillation wins back."""

import time

import pytest
from evaluation import FLOAT_SST2, percent_equal, perplexity, predictions, sst2, wikitext
from helpers import relative_error, shared_file
from real_models import BERT, DISTILBERT, FLOAT_PERPLEXITY, GPT2, load_model, load_tokenizer
from transformers import AutoModelForSequenceClassification

import fxcompress
from fxcompress.training import convert, distill, prepare


@pytest.mark.parametrize("name", ["W8A8_Qgroup64_fp32", "W4or8A8_Qgroup64_fp16"])
def test_gpt2_config(record, name):
    config, batches = (
        shared_file(f"reference/deepspeed-configs/gpt2/ds_config_{name}.json"),
        wikitext(load_tokenizer(GPT2), 8),
    )
    small = fxcompress.compile(load_model(GPT2), config, example_inputs=batches[0])
    record(
        f"perplexity {FLOAT_PERPLEXITY[GPT2]} -> {perplexity(small, batches):.2f}, {small.report.ratio:.2f}x smaller"
    )


@pytest.mark.parametrize(
    "name",
    ["ZeroQuant/ds_config_W8A8_Qgroup48_fp32", "XTC/ds_config_W1A8_Qgroup1_fp32", "XTC/ds_config_layer_reduction_fp16"],
)
def test_bert_config(record, name):
    model, [batch], _ = AutoModelForSequenceClassification.from_pretrained(BERT), *sst2(load_tokenizer(BERT), "dev", 32)
    trainable = prepare(model, shared_file(f"reference/deepspeed-configs/bert/{name}.json"), example_inputs=batch)
    small = convert(trainable)
    difference = relative_error(small(**batch).logits, trainable(**batch).logits)
    record(f"{small.report.ratio:.1f}x smaller, {difference:.2%} from the trainable module")


def test_layerwise(record):
    model, tokenizer = load_model(DISTILBERT), load_tokenizer(DISTILBERT)
    (batches, labels), (data, _) = sst2(tokenizer, "dev"), sst2(tokenizer, "train", 1600, is_sorted=False)
    plan, start = fxcompress.Quantize(bits=2, group=32, symmetric=False, include="transformer"), time.perf_counter()
    small = distill(model, plan, data, steps=300, method="layerwise", learning_rate=1e-4, progress=False)
    seconds, plain = time.perf_counter() - start, convert(prepare(model, plan, example_inputs=data[0]))
    before, after = (percent_equal(predictions(each, batches), labels) for each in (plain, small))
    record(
        f"float {FLOAT_SST2}, untrained {before:.2f}, distilled {after:.2f} in {seconds:.0f} s",
        "a gain",
        after > before,
    )
