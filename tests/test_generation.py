"""`generate` on a compiled module, against the model's own."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import real_models
import torch
import transformers
from helpers import NO_PLAN, WEIGHT_ONLY, masked, mlp, slow
from safetensors.torch import load_file
from tiny_models import prompts, tiny

import fxcompress
from fxcompress import GenerationError, KeepLayers, LoadError, Plan, Prune, SparseAttention
from fxcompress.export.saved import MANIFEST, _json_digest

SEARCHES = ({}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "top_k": 20})
WINDOW = SparseAttention(mode="bslongformer", block=16, num_sliding_window_blocks=1)


def generated(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **{"max_new_tokens": 6} | options)


def logits(model, inputs, **options):
    """[batch, new tokens, vocabulary]"""
    options |= {"min_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(generated(model, inputs, **options).logits, dim=1)


def assert_generates_alike(small, model, *batches):
    for inputs in batches:
        for options in SEARCHES:
            assert torch.equal(generated(small, inputs, **options), generated(model, inputs, **options))


def inputs_for(kind, *lengths):
    if kind == "whisper":
        return {"input_features": torch.randn(len(lengths), 8, 40)}
    return prompts(*lengths, side="right" if kind == "t5" else "left")


@pytest.fixture(scope="module")
def llama():
    model = tiny("llama")
    model.generation_config.repetition_penalty = 1.3
    return model, fxcompress.compile(model, NO_PLAN)


@pytest.fixture(scope="module")
def saved_llama(llama, tmp_path_factory):
    fxcompress.save(llama[1], folder := tmp_path_factory.mktemp("llama"))
    return folder


def test_four_graphs_serve_every_search_batch_and_length(llama):
    model, small = llama
    assert_generates_alike(small, model, prompts(1), prompts(9), prompts(5, 5), prompts(1, 2), prompts(3, 7, 4))
    assert len(small.report.calls) == 4


def test_tokens_are_streamed_one_at_a_time(llama):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    tokens = generated(llama[1], prompts(4), streamer=(streamer := Streamer()), min_new_tokens=6)
    assert [part if part is None else part.flatten().tolist() for part in streamer] == [
        tokens[0, :4].tolist(),
        *tokens[0, 4:, None].tolist(),
        None,
    ]


def test_settings_belong_to_the_module_and_weights_are_out_of_reach(llama):
    model, small = llama[0], copy.deepcopy(llama[1])
    small.generation_config = transformers.GenerationConfig(max_new_tokens=2, pad_token_id=0)
    small.config.label = "changed"
    assert small.generate(**prompts(4)).shape == (1, 6)
    assert all(each.generation_config.max_new_tokens is None and not hasattr(each.config, "label") for each in llama)
    assert (small.dtype, small.can_generate(), type(model)) == (torch.float32, True, transformers.LlamaForCausalLM)
    for name in ("lm_head", "save_pretrained"):
        with pytest.raises(AttributeError, match="Use the original"):
            getattr(small, name)


def test_a_loaded_module_generates_with_the_saved_settings(llama, saved_llama):
    loaded = fxcompress.load(saved_llama)
    assert_generates_alike(loaded, llama[0], prompts(1), prompts(12), prompts(3, 7, 4))
    assert_generates_alike(pickle.loads(pickle.dumps(loaded)), llama[0], prompts(3))


def edited(folder, destination, edit):
    fxcompress.save(fxcompress.load(folder), destination)
    manifest = json.loads((destination / MANIFEST).read_text())
    edit(manifest["module"]["transformers"])
    (destination / MANIFEST).write_text(json.dumps(manifest | {"module_sha256": _json_digest(manifest["module"])}))
    return fxcompress.load(destination)


def test_a_saved_config_cannot_choose_code(saved_llama, tmp_path):
    for name in ("pipeline", "Trainer", "NoSuchModel"):
        with pytest.raises(LoadError, match=f"no model named {name}"):
            generated(edited(saved_llama, tmp_path, lambda saved, name=name: saved.update(architecture=name)), {})
    settings = {"_attn_implementation_internal": "made_up", "auto_map": {"AutoModel": "local.Model"}}
    loaded = edited(saved_llama, tmp_path, lambda saved: saved["config"].update(settings))
    assert (loaded.config._attn_implementation, hasattr(loaded.config, "auto_map")) == ("eager", False)


@pytest.mark.parametrize("kind", [slow("t5"), slow("whisper"), slow("gpt2")])
def test_save_captures_what_generation_needs(kind, tmp_path):
    model, inputs = tiny(kind), inputs_for(kind, 3, 6)
    example = inputs | ({} if kind == "gpt2" else {"decoder_input_ids": torch.ones(2, 1, dtype=torch.long)})
    small = fxcompress.compile(model, NO_PLAN, example_inputs=None if kind == "gpt2" else example)
    state = torch.get_rng_state()
    fxcompress.save(small, tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    unmasked = {model.main_input_name: inputs_for(kind, 9)[model.main_input_name]}
    assert_generates_alike(fxcompress.load(tmp_path), model, inputs, inputs_for(kind, 1), unmasked)


def test_a_failed_trial_or_an_odd_config_does_not_stop_a_save(tmp_path):
    model = tiny("gpt2", n_positions=4)
    small = fxcompress.compile(model, NO_PLAN, example_inputs=prompts(3))
    fxcompress.save(small, tmp_path, generation=False)
    assert len(fxcompress.load(tmp_path).report.calls) == 1
    with pytest.warns(UserWarning, match="may not generate"):
        fxcompress.save(small, tmp_path)
    small.config.callback = print
    with pytest.warns(UserWarning, match="config is not saved"):
        fxcompress.save(small, tmp_path)
    assert torch.equal(fxcompress.load(tmp_path)(**prompts(3)).logits, small(**prompts(3)).logits)


@pytest.mark.parametrize("kind", ["whisper", slow("t5"), slow("llama")])
def test_pruning_is_decided_on_the_whole_model_when_generate_is_the_first_call(kind):
    model, inputs = tiny(kind), inputs_for(kind, 5, 8)
    small = fxcompress.compile(model, Prune(unit="heads", keep=0.5))
    found = logits(small, inputs)
    assert sum(bool(group.removed) for group in small.report.pruned) == (1 if kind == "llama" else 3)
    with masked(model, small.report):
        assert torch.allclose(found, logits(model, inputs), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_the_cache_works_without_the_first_layer(kind):
    plan = Plan(KeepLayers(layers=[1]), Prune(unit="heads", keep=0.5), WEIGHT_ONLY)
    small, inputs = fxcompress.compile(tiny(kind, layers=2), plan), inputs_for(kind, 5, 8)
    assert torch.allclose(logits(small, inputs), logits(small, inputs, use_cache=False), atol=1e-3)


def test_with_sparse_attention_each_padded_sequence_gets_what_it_would_alone():
    model, lengths = tiny("llama"), (40, 70, 40, 55)
    small, inputs = fxcompress.compile(model, WINDOW), prompts(*lengths)
    together, beams = logits(small, inputs), generated(small, inputs, num_beams=2, min_new_tokens=6)
    assert not torch.allclose(together, logits(model, inputs), atol=0.1)
    for row, length in enumerate(lengths):
        alone = {"input_ids": inputs["input_ids"][row, None, -length:]}
        assert torch.allclose(together[row], logits(small, alone)[0], atol=1e-4)
        assert torch.equal(beams[row, -6:], generated(small, alone, num_beams=2, min_new_tokens=6)[0, -6:])
    padded_further = {name: torch.nn.functional.pad(tensor, (20, 0)) for name, tensor in inputs.items()}
    assert torch.allclose(together, logits(small, padded_further), atol=1e-4)
    assert len(small.report.calls) == 2
    with pytest.raises(GenerationError, match="prefill_chunk_size"):
        generated(small, inputs, prefill_chunk_size=8)


@pytest.mark.slow
def test_sparse_attention_in_an_encoder_and_a_decoder():
    small, inputs = fxcompress.compile(tiny("t5"), WINDOW), inputs_for("t5", 50, 60)
    found, expected = (logits(small, inputs, max_new_tokens=50, use_cache=each) for each in (True, False))
    assert torch.allclose(found, expected, atol=1e-3)
    assert [bool(entry.layout) for entry in small.report.attention] == [True, True, False]


def test_threads_share_two_graphs_of_a_model_with_a_sliding_window():
    model, batches = tiny("mistral", sliding_window=4), [prompts(length) for length in (2, 3, 6, 9) * 2]
    small = fxcompress.compile(model, NO_PLAN)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: generated(small, inputs), batches))
    assert all(torch.equal(tokens, generated(model, inputs)) for tokens, inputs in zip(found, batches, strict=True))
    assert len(small.report.calls) == 2


@pytest.mark.slow
def test_other_caches_and_assistants():
    model, inputs = tiny("gpt2"), prompts(5)
    small, expected = fxcompress.compile(model, NO_PLAN), generated(model, inputs)
    for options in ({"cache_implementation": "static"}, {"prefill_chunk_size": 2}, {"assistant_model": model}):
        assert torch.equal(generated(small, inputs, **options), expected)
    assert torch.equal(generated(model, inputs, assistant_model=small), expected)


@pytest.mark.slow
def test_generation_on_a_gpu(gpu):
    model, inputs = tiny("llama"), prompts(3, 6)
    small = fxcompress.compile(model, NO_PLAN).to(gpu)
    found = generated(small, {name: tensor.to(gpu) for name, tensor in inputs.items()})
    assert torch.equal(found.cpu(), generated(model, inputs))


@pytest.mark.parametrize("make", [mlp, lambda: tiny("bert")])
def test_other_models_say_that_they_cannot_generate(make):
    with pytest.raises(GenerationError, match="cannot generate"):
        fxcompress.compile(make(), "int8").generate(**prompts(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", [real_models.GPT2, real_models.SMOLLM2, real_models.T5, real_models.WHISPER])
def test_pretrained_models_give_their_own_tokens_after_load(name, tmp_path):
    model = real_models.load_model(name)
    if name == real_models.WHISPER:
        inputs = {"input_features": real_models.inputs_for(model, 2, 4)["input_features"]}
    else:
        texts = ["translate English to German: The house is small.", "The capital of France is"]
        side = "right" if model.config.is_encoder_decoder else "left"
        inputs = dict(real_models.load_tokenizer(name)(texts, padding=True, padding_side=side, return_tensors="pt"))
    small = fxcompress.compile(model, NO_PLAN)
    assert torch.equal(generated(small, inputs, max_new_tokens=16), generated(model, inputs, max_new_tokens=16))
    fxcompress.save(small, tmp_path)
    first = {key: tensor[:1] for key, tensor in inputs.items()}
    assert_generates_alike(fxcompress.load(tmp_path), model, inputs, first)


def test_a_module_saved_for_generation_keeps_its_tokens():
    folder = Path(__file__).parent / "saved/version-1-generation"
    recorded = load_file(folder / "calls.safetensors")
    expected = recorded.pop("tokens")
    assert torch.equal(fxcompress.load(folder).generate(**recorded, max_new_tokens=6, do_sample=False), expected)
