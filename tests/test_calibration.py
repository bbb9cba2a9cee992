"""Quantization with data: what is folded and rotated, how the data streams, and what a budget buys."""

import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    Function,
    TinyLanguageModel,
    assert_saves_loads_and_exports,
    mlp,
    op_names,
    relative_error,
    slow,
    tokens,
)
from torch import nn

import fxcompress
from fxcompress import Plan, PlanError, Prune, Quantize, SparseAttention
from fxcompress.algorithms.moments import Moments
from fxcompress.graph import stages

INT4 = {"bits": 4, "group": 32, "symmetric": False}
EXACT = {"bits": 8, "group": 16, "activations": "float"}


def uneven(count, width=64, seed=1):
    """Related channels with an offset, a few of them loud."""
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=generator) * torch.logspace(0, -1.5, width)[:, None]
    return (torch.randn(count, width) @ mixing + 1) * (1 + 15 * (torch.arange(width) % 16 == 3))


def decoder(kind):
    sizes = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    else:
        config = transformers.LlamaConfig(
            **sizes, intermediate_size=96, num_key_value_heads=2, tie_word_embeddings=True
        )
        model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += (
                torch.randn_like(parameter) * 0.2 if "bias" in name else torch.rand_like(parameter) ** 4 * 5
            )
        elif "emb" not in name and "wte" not in name:
            parameter.data *= 2 * torch.rand(len(parameter), 1).add(0.5) ** 3
    return model.eval().requires_grad_(False)


def texts(count=6, **options):
    return [{"input_ids": tokens(2, 20 + number), "use_cache": False, **options} for number in range(count)]


@pytest.mark.parametrize(
    ("setting", "gain"),
    [
        ({"method": "gptq"}, 0.6),
        ({"scaling": "awq"}, 0.8),
        ({"scaling": "smoothquant"}, 0.8),
        ({"bias_correction": True}, 0.97),
        ({"clip": True}, 0.7),
    ],
)
def test_each_method_lowers_the_error_on_other_data(setting, gain):
    model, x = nn.Linear(64, 96, bias=False), uneven(500)
    plain = {"bits": 3, "method": "nearest", "scaling": "none", "activations": "float"}
    errors = [
        relative_error(fxcompress.compile(model, Quantize(**each), calibration=[uneven(600)])(x), model(x))
        for each in (plain, plain | setting)
    ]
    assert errors[1] < gain * errors[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 3, "group": 32, "symmetric": False, "method": "hqq"},
        {"bits": 2, "group": 64},
        {"type": "ternary"},
        {"bits": 1, "group": 32},
        {"ranges": "static", "activations": "int8"},
        {"ranges": "static", "activations": "int4", **INT4},
        {"activations": "int4/32", "bias_correction": True},
    ],
    ids=str,
)
def test_every_format_saves_loads_exports_and_moves(settings, tmp_path, gpu):
    model, ids = TinyLanguageModel(width=256), tokens(3, 9)
    small = fxcompress.compile(model, Quantize(**settings), calibration=[tokens(4, 50)])
    assert all(layer.format for layer in small.report.layers)
    assert all(("static" in layer.activations) == ("ranges" in settings) for layer in small.report.layers)
    assert small.report.ratio > 0.6 * 32 / small.plan.steps[0].bits or settings.get("bits") == 1
    assert_saves_loads_and_exports(small, {"ids": ids}, tmp_path, graph_bytes=10_000)
    expected = small(ids)["logits"]
    assert relative_error(small.to(gpu)(ids)["logits"].cpu(), expected) < 0.02


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_scales_fold_into_norms_linear_layers_and_values(kind):
    model, [batch] = decoder(kind), texts(1)
    small = fxcompress.compile(model, Quantize(**EXACT, scaling="awq"), calibration=texts())
    folded = {layer.name.split(".", 3)[-1] for layer in small.report.layers if "folded scales" in layer.methods}
    wanted = {"self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"}
    assert folded >= (wanted if kind == "llama" else {"attn.c_attn", "attn.c_proj", "mlp.c_fc"})
    assert "mlp.c_proj" not in folded
    plain = fxcompress.compile(model, Quantize(**EXACT), example_inputs=batch)
    assert op_names(small) == op_names(plain)
    noise = relative_error(plain(**batch).logits, model(**batch).logits)
    assert relative_error(small(**batch).logits, model(**batch).logits) < noise
    # A later graph shows the values in its cache, and they must be the model's own.
    found, expected = (each(batch["input_ids"], use_cache=True) for each in (small, model))
    assert relative_error(found.logits, small(**batch).logits) < 1e-4
    assert relative_error(*(each.past_key_values.layers[0].values for each in (found, expected))) < 0.015


@pytest.mark.parametrize(
    ("between", "is_folded"),
    [
        (lambda y: y.relu(), True),
        (lambda y: y.chunk(2, -1)[0].sigmoid().repeat(1, 2) * y.chunk(2, -1)[1].repeat(1, 2), True),
        (lambda y: y.unflatten(1, (8, 8)).mT.flatten(1) / 3, True),
        (lambda y: y * y, False),
        (lambda y: y * y.sigmoid(), False),
        (lambda y: y * y.clone(), False),
        (lambda y: F.gelu(y), False),
        (lambda y: y + 1, False),
        (lambda y: y.relu().mul_(y.sum()), False),
        (lambda y: 1 / (y.relu() + 1), False),
    ],
)
def test_a_fold_happens_only_where_it_is_exact(between, is_folded):
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    first.weight.data *= 1 + 20 * (torch.arange(64) % 16 == 5)[:, None]
    model, x = (
        Function(lambda self, x: self.second(between(self.first(x))), first=first, second=second),
        torch.randn(50, 64),
    )
    small = fxcompress.compile(model, Quantize(**EXACT, scaling="awq"), calibration=[torch.randn(300, 64)])
    assert ("folded scales" in small.report["second"].methods) == is_folded
    assert relative_error(small(x), model(x)) < 0.03


def test_a_later_graph_may_show_a_folded_norm():
    def forward(self, x, shows=False):
        normed = self.norm(x)
        return self.layer(normed), normed if shows else x

    model, x = Function(forward, norm=nn.LayerNorm(64), layer=nn.Linear(64, 64)), uneven(40)
    model.norm.bias.data.normal_()
    small = fxcompress.compile(model, Quantize(**EXACT, scaling="smoothquant"), calibration=[uneven(300)])
    assert "folded scales" in small.report["layer"].methods
    for shows in (False, True):
        assert all(relative_error(*pair) < 0.01 for pair in zip(small(x, shows), model(x, shows), strict=True))


@pytest.mark.parametrize("kind", [slow("llama"), "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["alone", "quantized"])
def test_a_rotation_keeps_the_result_in_every_graph(kind, dtype, tmp_path):
    model, [batch], noise = decoder(kind).to(dtype), texts(1), 1e-5 if dtype == torch.float64 else 0.06
    small = fxcompress.compile(model, Quantize(**EXACT, rotate=True), example_inputs=batch)
    assert all("rotated" in layer.methods for layer in small.report.layers)
    assert op_names(small).count("aten.unflatten") == 2  # around the norm before the tied head
    assert relative_error(small(**batch).logits, model(**batch).logits) < noise
    call = {"inputs_embeds": torch.randn(2, 7, 64).to(dtype), "output_hidden_states": True, "use_cache": True}
    found, expected = small(**call), model(**call)
    pairs = [*zip(found.hidden_states, expected.hidden_states, strict=True), (found.logits, expected.logits)]
    pairs.append([each.past_key_values.layers[0].values for each in (found, expected)])
    assert all(relative_error(*pair) < noise for pair in pairs)
    if dtype == torch.float32:
        fxcompress.save(small, tmp_path, generation=False)
        assert fxcompress.export_onnx(fxcompress.load(tmp_path), tmp_path / "model.onnx").error < 1e-3


def test_a_rotation_spreads_outliers_for_4_bit_activations():
    model, [batch] = decoder("llama"), texts(1)
    model.model.embed_tokens.weight[:, 7] += 0.6
    plans = (Quantize(activations="int4", rotate=rotate, exclude="lm_head") for rotate in (False, True))
    plans = [Plan(each, Quantize(include="lm_head", activations="float", rotate=each.rotate)) for each in plans]
    errors = [relative_error(fxcompress.compile(model, plan)(**batch).logits, model(**batch).logits) for plan in plans]
    assert errors[1] < 0.8 * errors[0]


def test_a_rotation_that_is_not_exact_is_reported():
    small = fxcompress.compile(mlp(), Quantize(rotate=True), example_inputs=torch.randn(3, 64))
    assert "rotate changed nothing" in str(small.report)


def test_padding_does_not_count():
    def forward(self, x, attention_mask):
        return self.body(x) * attention_mask[..., None]

    model, x, mask = Function(forward, body=mlp()), uneven(800).view(8, 100, 64), torch.arange(100).expand(8, 100) < 60
    first, second = (
        fxcompress.compile(
            model,
            Quantize(**INT4, ranges="static"),
            calibration=[{"x": x.where(mask[..., None], filler), "attention_mask": mask}],
        )
        for filler in (0, 1e3)
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.report == second.report


@pytest.mark.slow
def test_stages_hold_few_moments_and_change_nothing(monkeypatch):
    model, batches = decoder("llama"), [*texts(3), *texts(2, use_cache=True)]
    batches[1]["attention_mask"] = torch.arange(21).expand(2, 21) < 15
    whole = fxcompress.compile(model, "int4", calibration=batches)
    filling, most, add = weakref.WeakSet(), [], Moments.add
    monkeypatch.setattr(
        Moments, "add", lambda self, rows: (filling.add(self), most.append(len(filling)), add(self, rows))
    )
    monkeypatch.setattr(stages, "STAGE_BYTES", 1)
    staged = fxcompress.compile(model, "int4", calibration=iter(batches))
    assert len(staged.graphs) == 3
    assert max(most) <= 4
    assert ["folded scales" in layer.methods for layer in staged.report.layers] == [
        "folded scales" in layer.methods for layer in whole.report.layers
    ]
    errors = [relative_error(each(**batches[0]).logits, model(**batches[0]).logits) for each in (staged, whole)]
    assert errors[0] == pytest.approx(errors[1], rel=0.15)


def test_a_model_on_the_cpu_is_calibrated_on_the_gpu_a_stage_at_a_time(gpu, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_BYTES", 1)
    model, held, end_stage = nn.Sequential(*(mlp(32) for _ in range(4))), [], stages.Staged.end_stage
    monkeypatch.setattr(
        stages.Staged,
        "end_stage",
        lambda self, stage: (held.append([*self._weights.values()]), end_stage(self, stage))[1],
    )
    small, x = fxcompress.compile(model, "int4", calibration=[uneven(200, 32)] * 2, device=gpu), uneven(9, 32)
    assert [[each.is_cuda for each in weights] for weights in held] == [[True] * 4] * 3 + [[True] * 2]
    assert all("gptq" in layer.methods for layer in small.report.layers)
    assert not any(parameter.is_cuda for parameter in model.parameters())
    assert small(x).is_cuda
    assert relative_error(small(x).cpu(), model(x)) < 0.05


def test_a_budget_is_kept_and_goes_to_the_layer_that_matters():
    layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(4))
    model = Function(
        lambda self, x: sum(size * layer(x) for size, layer in zip((1, 30, 1, 1), self.layers, strict=True)),
        layers=layers,
    )
    data, x, settings = [torch.randn(400, 128)], torch.randn(50, 128), {"bits": 2, "group": 64}
    narrow, mixed = (
        fxcompress.compile(model, Quantize(**settings, budget=each), calibration=data) for each in (None, "35 kB")
    )
    assert narrow.report.bytes < 30_000 < mixed.report.bytes <= 35_000
    assert mixed.report["layers.1"].format.startswith(("int4", "int8"))
    assert relative_error(mixed(x), model(x)) < 0.4 * relative_error(narrow(x), model(x))
    with pytest.raises(PlanError, match=r"budget is 10.0 kB, but the plan needs 2\d.\d kB"):
        fxcompress.compile(model, Quantize(**settings, budget=10_000), calibration=data)


def test_everything_composes(tmp_path):
    model, [batch] = decoder("llama"), texts(1)
    steps = [
        Prune(unit="neurons", keep=0.67),
        Prune(unit="2:4", include="layers.1.mlp.down_proj"),
        SparseAttention(mode="dense", block=16),
    ]
    small = fxcompress.compile(model, Plan(*steps, Quantize(**INT4, rotate=True, budget="76 kB")), calibration=texts())
    assert 66_000 < small.report.bytes <= 76_000
    assert small.report["model.layers.0.self_attn.o_proj"].methods[0] == "rotated"
    expected = fxcompress.compile(model, Plan(*steps), calibration=texts())(**batch).logits
    assert relative_error(small(**batch).logits, expected) < 0.5
    assert relative_error(small(batch["input_ids"]).logits, small(**batch).logits) < 0.05
    fxcompress.save(small, tmp_path, generation=False)
    assert fxcompress.load(tmp_path).report == small.report


def test_auto_gives_up_a_static_range_that_costs_too_much():
    x = torch.randn(400, 64)
    steady, varying = (
        fxcompress.compile(nn.Linear(64, 64), Quantize(ranges="static"), calibration=[each]).report.layers[0]
        for each in (x, x * torch.logspace(-2, 2, 400)[:, None])
    )
    assert (steady.activations, varying.activations) == (f"int8 static {float(x.abs().max())!r}", "int8")


@pytest.mark.parametrize("settings", [INT4, {"ranges": "static"}])
def test_data_that_is_not_finite_is_an_error(settings):
    with pytest.raises(PlanError, match="NaN or infinity in the input of '0'"):
        fxcompress.compile(mlp(), Quantize(**settings), calibration=[torch.full((3, 64), torch.inf)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gptq"}, "gptq needs data"),
        ({"scaling": "awq"}, "awq needs data"),
        ({"ranges": "static"}, "static range needs data"),
        ({"bits": 4, "budget": "1MB"}, "budget needs data"),
        ({"bits": 4, "budget": "much"}, "budget: could not parse"),
        ({"budget": "1MB"}, "fewer bits than 8"),
        ({"bits": 2, "group": 48}, "multiple of 32"),
        ({"bits": 3, "activations": "int8/16"}, "multiple of 32"),
        ({"type": "ternary", "bits": 4}, "have 2 bits"),
        ({"type": "binary", "bits": 2}, "have 1 bit"),
        ({"bits": 1, "symmetric": False}, "are symmetric"),
        ({"method": "hqq", "clip": True}, "takes no clip"),
        ({"ranges": "static", "activations": "int8/64"}, "static ranges come from the data"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(PlanError, match=message):
        fxcompress.compile(mlp(), {"steps": [{"quantize": settings}]})


def test_sparse_weights_cannot_be_binary():
    with pytest.raises(PlanError, match="binary ones have no zero"):
        fxcompress.compile(mlp(), Plan(Prune(unit="2:4"), Quantize(bits=1)), example_inputs=torch.ones(2, 64))
