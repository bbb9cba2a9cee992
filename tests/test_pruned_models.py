"""Pruning on real, unedited models."""

import evaluation
import pytest
import real_models as zoo
import torch
import transformers
from helpers import assert_saves_loads_and_exports, masked, op_names, relative_error, slow
from real_models import inputs_for, load_model, load_tokenizer

import fxcompress
from fxcompress import CaptureError, KeepLayers, Plan, Prune, Quantize, SparseAttention


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def halves(*units):
    return Plan(*(Prune(unit=unit, keep=0.5) for unit in units))


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        slow(zoo.BERT, {"heads": 72, "neurons": 18432}),
        (zoo.GPT2, {"heads": 72, "neurons": 18432}),
        slow(zoo.SMOLLM2, {"heads": 90, "neurons": 23040}),
        slow(zoo.VIT, {"heads": 72, "neurons": 18432}),
        slow(zoo.T5, {"heads": 72, "neurons": 12288}),
        slow(zoo.RESNET, {"channels": 5728}),
    ],
)
def test_the_cut_model_equals_the_masked_one(tmp_path, name, removed):
    model = load_model(name)
    small = fxcompress.compile(model, halves(*removed), example_inputs=inputs_for(model, 1, 6))
    inputs, groups = inputs_for(model, 2, 21), small.report.pruned
    assert {unit: sum(len(group.removed) for group in groups if group.unit == unit) for unit in removed} == removed
    with masked(model, small.report):
        assert relative_error(small(**inputs).logits, model(**inputs).logits) < 5e-5
    if name in (zoo.T5, zoo.RESNET):
        assert_saves_loads_and_exports(small, inputs, tmp_path)
    if name == zoo.T5:  # its layers share one position bias
        assert len({group.removed for group in groups[:12] if group.unit == "heads"}) > 1


def tiny(kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 100}
    others = {
        "gpt2": {},
        "llama": {"num_key_value_heads": 2, "intermediate_size": 128},
        "t5": {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 3},
    }
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes, **others[kind])).eval()


@pytest.mark.parametrize("kind", ["gpt2", "llama", slow("t5")])
def test_decoding_with_a_cache_of_fewer_heads_and_layers(tmp_path, kind):
    model, ids = tiny(kind), torch.randint(100, (2, 9))

    def inputs(positions):
        return (
            {"input_ids": ids, "decoder_input_ids": ids[:, positions]}
            if kind == "t5"
            else {"input_ids": ids[:, positions]}
        )

    def decode(module):
        cache = module(**inputs(slice(6))).past_key_values
        logits = [module(**inputs([step]), cache=cache).logits for step in range(6, 9)]
        assert cache.get_seq_length() == 9
        return torch.cat(logits, dim=1)

    plan = Plan(*halves("heads", "neurons").steps, KeepLayers(layers=[1, 2]))
    small = fxcompress.compile(model, plan, calibration=[inputs(slice(9))])
    assert relative_error(decode(small), small(**inputs(slice(9))).logits[:, 6:]) < 1e-5
    assert len(small.graphs) == 2
    fxcompress.save(small, tmp_path, generation=False)
    assert torch.equal(decode(fxcompress.load(tmp_path)), decode(small))
    if kind != "llama":  # which keeps its key heads
        with pytest.raises(CaptureError, match="has all 4 heads of the original model, and the pruned one has 2"):
            small(**inputs([6]), cache=model(**inputs(slice(6))).past_key_values)


@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
def test_an_empty_cache_from_the_caller(cache):
    model, ids = tiny("gpt2"), torch.randint(100, (2, 9))
    small = fxcompress.compile(model, halves("heads"), example_inputs=ids)
    state = cache(config=model.config, **({"max_cache_len": 12} if cache is transformers.StaticCache else {}))
    logits = torch.cat([small(part, cache=state).logits for part in ids.split([7, 1, 1], dim=1)], dim=1)
    assert relative_error(logits, small(ids).logits) < 1e-5


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_what_padding_holds_does_not_change_the_result(kind):
    model, ids, mask = tiny(kind), torch.randint(100, (4, 30)), (torch.arange(30) < torch.arange(9, 13)[:, None]).long()
    others = {"attention_mask": mask} | ({"decoder_input_ids": ids} if kind == "t5" else {})
    first, second, with_other_decoding = (
        fxcompress.compile(model, halves("neurons"), calibration=[others | changes])(ids, **others).logits
        for changes in (
            {"input_ids": ids},
            {"input_ids": ids * mask},
            dict.fromkeys({"input_ids", *others} - {"attention_mask"}, ids * mask),
        )
    )
    assert relative_error(first, second) < 1e-5
    # The encoder's mask says nothing of the decoder's tokens, even where they are as many.
    assert (relative_error(first, with_other_decoding) > 1e-3) == (kind == "t5")


def test_dropping_layers_equals_the_model_without_them():
    model = load_model(zoo.MINILM)
    inputs = inputs_for(model, 2, 21)
    small = fxcompress.compile(model, KeepLayers(layers=[1, 2, 5]), example_inputs=inputs)
    model.encoder.layer = torch.nn.ModuleList(model.encoder.layer[index] for index in (1, 2, 5))
    assert relative_error(small(**inputs)[0], model(**inputs)[0]) < 1e-5


@pytest.mark.slow
def test_every_step_together(tmp_path):
    model = load_model(zoo.MINILM)
    steps = [
        *(Prune(unit=unit, keep=0.75) for unit in ("heads", "neurons")),
        Prune(unit="blocks", keep=0.5, include="intermediate"),
        KeepLayers(keep=0.8),
        SparseAttention(mode="bigbird", block=16),
        Quantize(),
    ]
    small = fxcompress.compile(model, Plan(*steps), calibration=[inputs_for(model, 16, 128)])
    inputs = inputs_for(model, 2, 100)
    counts = [op_names(small).count(f"fxcompress.{op}") for op in ("pruned_linear", "sparse_attention")]
    assert counts == [5, 5]
    assert torch.cosine_similarity(small(**inputs)[0].mean(1), model(**inputs)[0].mean(1)).min() > 0.8
    assert_saves_loads_and_exports(small, inputs, tmp_path)


@pytest.mark.slow
def test_half_of_the_feed_forward_neurons_keep_sst2_within_a_point():
    model, tokenizer = load_model(zoo.DISTILBERT), load_tokenizer(zoo.DISTILBERT)
    (data, _), (batches, labels) = evaluation.sst2(tokenizer, "train", 512), evaluation.sst2(tokenizer, "dev")
    small = fxcompress.compile(model, Prune(unit="neurons", keep=0.5, include="ffn"), calibration=data)
    assert evaluation.percent_equal(evaluation.predictions(small, batches), labels) >= evaluation.FLOAT_SST2 - 1
