"""Sparse attention on unedited Hugging Face models, and with quantization, saving, ONNX and CUDA."""

import copy

import pytest
import real_models as zoo
import torch
import torch.nn.functional as F
import transformers
from helpers import Function, WithLayout, relative_error, slow

import fxcompress
from fxcompress import Layout, Plan, Quantize, SparseAttention
from fxcompress.export import onnx_file

BIGBIRD = {"mode": "bigbird", "num_random_blocks": 1, "different_layout_per_head": True}


def tiny(kind, implementation="sdpa", **settings):
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "vocab_size": 100,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=64, pad_token_id=1, **settings)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


def text(batch, length):
    mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(2, 100, (batch, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        (zoo.DISTILBERT, {("padding",)}),
        slow(zoo.SMOLLM2, {("causal", "padding")}),
        slow(zoo.T5, {("padding", "bias"), ("causal", "bias"), ()}),
        slow(zoo.VIT, {()}),
    ],
)
@torch.no_grad()
def test_pretrained_models_equal_their_masked_selves(name, masks):
    model = zoo.load_model(name)
    small = fxcompress.compile(model, SparseAttention(**BIGBIRD), example_inputs=zoo.inputs_for(model, 2, 12))
    assert {entry.masks for entry in small.report.attention} == masks
    assert all(entry.layout or "cross" in entry.reason for entry in small.report.attention)
    inputs = zoo.inputs_for(model, 2, 150)
    inputs.get("attention_mask", torch.ones(2, 150))[1, 120:] = 0
    with WithLayout(BIGBIRD | ({"attention": "unidirectional"} if name == zoo.SMOLLM2 else {})):
        expected = model(**inputs).logits
    assert relative_error(small(**inputs).logits, expected) < 1e-5 < relative_error(model(**inputs).logits, expected)
    assert len(small.graphs) == 1


@pytest.mark.parametrize(
    ("kind", "settings", "masks"),
    [
        ("bert", {}, {("padding",)}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {("causal", "padding")}),
        (
            "mistral",
            {"sliding_window": 40, "num_key_value_heads": 2, "use_cache": False},
            {("causal", "window", "padding")},
        ),
        ("modernbert", {"local_attention": 40}, {("padding",), ("window", "padding")}),
    ],
)
@torch.no_grad()
def test_eager_attention_gives_what_the_fused_op_gives(kind, settings, masks):
    eager, config = tiny(kind, "eager", **settings), {"mode": "bslongformer"}
    small = fxcompress.compile(eager, SparseAttention(**config), example_inputs=text(2, 9))
    assert {entry.masks for entry in small.report.attention} == masks
    fused, inputs = copy.deepcopy(eager), text(3, 130)
    fused.set_attn_implementation("sdpa")
    with WithLayout(config):
        expected = fused(**inputs).last_hidden_state
    assert relative_error(small(**inputs).last_hidden_state, expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_bare_token_ids_are_seen_to_be_causal(kind, use_cache):
    """Without a mask or a cache, transformers compares positions to look for packed sequences."""
    model, inputs = tiny(kind), {"input_ids": text(2, 40)["input_ids"], "use_cache": use_cache}
    small = fxcompress.compile(model, SparseAttention(mode="dense"), example_inputs=inputs)
    assert {entry.masks for entry in small.report.attention} == {("causal",)}
    assert relative_error(small(**inputs).last_hidden_state, model(**inputs).last_hidden_state) < 1e-5


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("with_mask", [False, True])
def test_decoding_with_a_cache_gives_the_rows_of_one_pass(implementation, with_mask):
    small = fxcompress.compile(tiny("llama", implementation, num_key_value_heads=2), SparseAttention(**BIGBIRD))
    ids = text(2, 135)["input_ids"]

    def run(start, end, **cache):
        mask = {"attention_mask": torch.ones(2, end, dtype=torch.long)} if with_mask else {}
        return small(input_ids=ids[:, start:end], **mask, **cache)

    whole, cache = run(0, 135).last_hidden_state, run(0, 110).past_key_values
    for start, end in ((110, 111), (111, 112), (112, 113), (113, 135)):
        out = run(start, end, cache=cache)
        assert relative_error(out.last_hidden_state, whole[:, start:end]) < 1e-4
    assert all(entry.layout for entry in small.report.attention)
    assert len(small.graphs) <= 4


@pytest.mark.parametrize(("kind", "reserved"), [("bert", 0), ("roberta", 2), ("gpt2", 0), ("opt", 2)])
@torch.no_grad()
def test_position_tables_are_repeated_after_their_reserved_rows(kind, reserved):
    extra = 2 * (kind == "roberta")
    model, longer = (tiny(kind, max_position_embeddings=size + extra) for size in (40, 150))
    weights = model.state_dict()
    [name] = [name for name, tensor in longer.state_dict().items() if tensor.shape != weights[name].shape]
    table = weights[name]
    longer.load_state_dict(weights | {name: torch.cat([table[:reserved], table[reserved:].repeat(4, 1)[:150]])})
    small = fxcompress.compile(model, SparseAttention(mode="dense", positions=150))
    assert model.state_dict()[name].shape == table.shape
    for inputs in (
        text(2, 150) | {"token_type_ids": torch.zeros(2, 150).long()} if "bert" in kind else text(2, 150),
        text(1, 149),
    ):
        assert relative_error(small(**inputs).last_hidden_state, longer(**inputs).last_hidden_state) < 1e-4
    assert small.report.extended == (f"{name} is repeated from 40 to 150 positions",)
    with pytest.raises((IndexError, RuntimeError)):
        small(**text(1, 151))


@pytest.mark.slow
def test_roberta_takes_4096_tokens_in_int8():
    model, tokenizer = zoo.load_model(zoo.ROBERTA).roberta, zoo.load_tokenizer(zoo.ROBERTA)
    plan = Plan(Quantize(), SparseAttention(mode="bigbird", block=64, positions=4096))
    inputs = dict(tokenizer("A warm and funny film. " * 999, truncation=True, max_length=4096, return_tensors="pt"))
    small = fxcompress.compile(model, plan, example_inputs=inputs)
    states = small(**inputs).last_hidden_state
    assert states.shape == (1, 4096, 768)
    assert states.isfinite().all()
    short = {name: tensor[:, :100] for name, tensor in inputs.items()}
    assert relative_error(small(**short).last_hidden_state, model(**short).last_hidden_state) < 0.1
    assert len(small.graphs) == 1


def test_a_fitted_layout_is_made_from_one_pass_and_serves_later_graphs(tmp_path):
    model, batches = tiny("llama", num_key_value_heads=2, use_cache=False), [text(2, 200), text(3, 120)]
    small = fxcompress.compile(
        model, Plan(SparseAttention(mode="fitted", density=0.2), Quantize()), calibration=iter(batches)
    )
    layouts = [Layout.from_config(entry.layout, heads=4, length=200) for entry in small.report.attention]
    assert layouts[0] != layouts[1]
    assert all(0.15 < layout.density <= 0.2 for layout in layouts)
    assert all(0.3 < entry.mass < 1 for entry in small.report.attention)
    assert "fitted to" in str(small.report)
    inputs = text(1, 300)
    expected = small(**inputs).last_hidden_state
    assert relative_error(expected, model(**inputs).last_hidden_state) > 0.1
    assert relative_error(small(input_ids=inputs["input_ids"]).last_hidden_state, expected) < 1e-5
    fxcompress.save(small, tmp_path)
    loaded = fxcompress.load(tmp_path)
    assert torch.equal(loaded(**inputs).last_hidden_state, expected)
    assert (loaded.report, loaded.plan) == (small.report, small.plan)


@pytest.fixture(scope="module")
def quantized():
    plan = Plan(Quantize(activations="float"), SparseAttention(**BIGBIRD, seed=5, positions=200))
    return fxcompress.compile(tiny("bert", max_position_embeddings=32), plan, example_inputs=text(2, 9))


def test_it_moves_to_a_gpu_and_replays(quantized, gpu, tmp_path):
    fxcompress.save(quantized, tmp_path)
    moved, inputs = fxcompress.load(tmp_path).to(gpu).use_cuda_graphs(), text(1, 35)
    for _ in range(2):
        assert relative_error(moved(**inputs).last_hidden_state.cpu(), quantized(**inputs).last_hidden_state) < 2e-2


def test_a_quantized_model_exports_for_any_length(quantized, tmp_path):
    assert fxcompress.export_onnx(quantized, tmp_path / "model.onnx").error < 1e-4
    run = onnx_file.runner(tmp_path / "model.onnx")
    for inputs in (text(1, 1), text(3, 200)):
        found = run([inputs["attention_mask"], inputs["input_ids"]])[0]
        assert relative_error(found, quantized(**inputs).last_hidden_state) < 1e-4


def every_pattern():
    fixed = {"horizontal_global_attention": True, "different_layout_per_head": True, "num_different_global_patterns": 2}
    variable = {
        "mode": "variable",
        "local_window_blocks": [1, 3],
        "num_random_blocks": 2,
        "global_block_indices": [2, 7],
    }
    lines = {"mode": "lines", "columns": [[1]], "diagonals": [[-3, 2]]}
    mask = Layout.from_mask(torch.rand(6, 12, 12) > 0.6, block=16).config
    return {"mode": "per_head", "patterns": [fixed, variable, BIGBIRD, {"mode": "local_sliding_window"}, lines, mask]}


def test_onnx_has_every_pattern_mask_and_reach(tmp_path):
    step = SparseAttention(**every_pattern(), cross=True)

    def forward(self, x, past, keeps, bias):
        query, keys = self.query(x).view(*x.shape[:2], 6, 8).transpose(1, 2), torch.cat([past, self.key(x)], 1)
        distances = torch.arange(x.shape[1])[:, None] + past.shape[1] - torch.arange(keys.shape[1])
        keys, memory = (each.view(*each.shape[:2], 2, 8).transpose(1, 2) for each in (keys, past))
        mask = torch.where(keeps[:, None, None] & (distances >= 0) & (distances < 70), bias, -torch.inf)
        plain = F.scaled_dot_product_attention(query, query, query)
        cached = F.scaled_dot_product_attention(query, keys, keys, mask, enable_gqa=True)
        return plain, cached, F.scaled_dot_product_attention(query, memory, memory, enable_gqa=True)

    def inputs(batch, new, old):
        keeps, bias = torch.rand(batch, old + new) > 0.3, torch.randn(new, old + new)
        return torch.randn(batch, new, 4), torch.randn(batch, old, 16), keeps, bias

    model = Function(forward, query=torch.nn.Linear(4, 48), key=torch.nn.Linear(4, 16))
    small = fxcompress.compile(model, step, example_inputs=inputs(2, 5, 7))
    assert [entry.masks for entry in small.report.attention] == [(), ("causal", "window", "padding", "bias"), ()]
    fxcompress.export_onnx(small, tmp_path / "model.onnx")
    run = onnx_file.runner(tmp_path / "model.onnx")
    for batch in (inputs(1, 150, 37), inputs(3, 1, 100), inputs(2, 33, 3)):
        torch.testing.assert_close(run(batch), list(small(*batch)), atol=1e-5, rtol=1e-5)
