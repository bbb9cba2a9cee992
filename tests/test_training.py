"""`prepare` and `convert`."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    HAS_GPU,
    NO_PLAN,
    Function,
    TinyLanguageModel,
    TinyResNet,
    mlp,
    op_names,
    relative_error,
    shared_file,
    slow,
    tokens,
)
from tiny_models import prompts, tiny
from torch import nn

import fxcompress
from fxcompress import CaptureError, KeepLayers, Plan, PlanError, Prune, Quantize, SparseAttention
from fxcompress.training import convert, prepare

INT8 = Quantize(activations="int8")
TERNARY = Quantize(type="ternary", activations="float")


def logits(result):
    return result if isinstance(result, torch.Tensor) else result["logits"]


def call(module, batch):
    return logits(module(**batch) if isinstance(batch, dict) else module(batch))


def train(module, batch, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(module.parameters(), 3e-3)
    for _ in range(steps):
        (call(module.train(), batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def assert_converts(trainable, batch, bound=2e-3):
    """An input that falls on a tie may be rounded either way."""
    small = convert(trainable)
    assert relative_error(call(small, batch), call(trainable.eval(), batch).detach()) < bound
    return small


@pytest.mark.parametrize(
    "plan",
    [
        "int4",
        "fp8",
        Quantize(bits=2, symmetric=False, group=32, activations="int4"),
        Quantize(type="binary", group=96, ranges="static"),
        Quantize(bits=6, groups=5, method="deepspeed"),
        Plan(Prune(unit="neurons", keep=0.5), TERNARY),
        Plan(Prune(unit="neurons", keep=0.5, method="topk"), Quantize(bits=3, group=32, activations="float")),
        Plan(Prune(unit="neurons", keep=0.5, start=2), Prune(unit="2:4", storage="compressed")),
        Plan(Prune(unit="blocks", keep=0.25, method="topk", storage="compressed"), INT8),
        Plan(Prune(unit="weights", keep=0.25, start=1), Quantize(bits=4, group=32)),
        Prune(unit="1:4", method="snip_momentum", start=1, end=3),
    ],
)
def test_the_converted_module_is_the_trained_one(plan):
    model, x = mlp(), torch.randn(6, 64)
    before = copy.deepcopy(model.state_dict())
    trainable = prepare(model, plan, example_inputs=x)
    untrained = trainable(x).detach()
    train(trainable, x)
    assert relative_error(trainable(x).detach(), untrained) > 0.05
    small = assert_converts(trainable, torch.randn(9, 64))
    assert small.report.ratio > 1.7
    expected = small(x)
    train(trainable, x)
    assert torch.equal(small(x), expected)
    assert all(torch.equal(before[name], each) for name, each in model.state_dict().items())


def test_without_a_plan_it_trains_as_the_model_does():
    model, x = nn.Sequential(TinyResNet(), nn.Dropout(0.5)), torch.randn(4, 3, 5, 5)
    model[0].layer1[1].bn2.requires_grad_(False)
    trainable = prepare(model, NO_PLAN, example_inputs=x)
    for each in (model, trainable):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        train(each, x, 1, optimizer)
        getattr(each, "model", each)[0].layer1[0].bn1.eval()
        each(x[:3]).sum().backward()
        optimizer.step()
    torch.testing.assert_close(trainable.model.state_dict(), model.state_dict())
    torch.testing.assert_close(trainable.eval()(x), model.eval()(x))


@pytest.mark.parametrize("prune", [{}, {"method": "topk"}])
def test_a_cnn_is_trained_with_its_norms_folded(prune):
    model, x = TinyResNet(blocks=3), torch.randn(4, 3, 6, 6)
    quantize = Quantize(bits=4, activations="int8", convolutions="always")
    plan = Plan(Prune(unit="channels", keep=0.5, **prune), KeepLayers(layers=[0, 2]), quantize)
    trainable = prepare(model, plan, calibration=[x])
    train(trainable, x)
    assert not any(".1." in name for name, _ in trainable.model.named_parameters())
    assert trainable.model.layer1[0].conv1.weight.shape[0] == (16 if prune else 8)
    small = assert_converts(trainable, x, 5e-3)
    assert "aten.batch_norm" not in op_names(small)
    assert [len(each.kept) for each in small.report.pruned] == [2, 8, 8, 8]


@pytest.mark.slow
def test_a_language_model_generates_and_saves_after_training(tmp_path):
    model, batch = tiny("llama", 2, tie_word_embeddings=True), prompts(6, 4)
    plan = Plan(Prune(unit="heads", keep=0.5, method="topk"), KeepLayers(layers=[1]), Quantize(bits=4, group=32))
    trainable = prepare(model, plan, example_inputs=batch)
    train(trainable, batch)
    small = assert_converts(trainable, batch)
    assert [(each.unit, each.method) for each in small.report.pruned] == [("layers", "index"), ("heads", "topk")]
    ids = batch["input_ids"][:1]
    generated = small.generate(ids, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert torch.equal(generated[0, 6:], trainable(generated[:, :-1]).logits[0, 5:, 3:].argmax(1) + 3)
    fxcompress.save(small, tmp_path, generation=False)
    assert torch.equal(call(fxcompress.load(tmp_path), batch), call(small, batch))


@pytest.mark.parametrize("implementation", ["sdpa", slow("eager")])
def test_sparse_attention_is_trained(implementation):
    model, batch = tiny("gpt2", _attn_implementation=implementation), prompts(40, 50, side="right")
    trainable = prepare(model, SparseAttention(mode="local_sliding_window", block=16), example_inputs=batch)
    with torch.profiler.profile() as profile, torch.autocast("cpu", torch.bfloat16):
        train(trainable, batch, 1)
    assert "fxcompress::sparse_attention_backward" in {each.key for each in profile.key_averages()}
    assert "fxcompress.sparse_attention" in op_names(assert_converts(trainable, batch))


def test_a_model_with_layer_drop_at_zero_trains():
    class Dropping(nn.Linear):
        layerdrop = 0.0

        def forward(self, x):
            return x if self.training and torch.rand([]) < self.layerdrop else super().forward(x)

    model, x = Dropping(64, 64), torch.randn(3, 64)
    model.layerdrop = 0.0
    assert relative_error(prepare(model, INT8, example_inputs=x)(x).detach(), model(x)) < 0.03
    model.layerdrop = 0.5
    with pytest.raises(CaptureError, match="layerdrop"):
        prepare(model, INT8, example_inputs=x)(x)


def test_the_gradient_stops_where_the_model_stops_it():
    def forward(self, x):
        with torch.no_grad():
            frozen = self.first(x)
        return self.second(frozen + x)

    x = torch.randn(3, 64)
    trainable = prepare(Function(forward, first=mlp(), second=mlp()), TERNARY, example_inputs=x)
    trainable(x).sum().backward()
    assert {name.split(".")[1] for name, each in trainable.named_parameters() if each.grad is not None} == {"second"}
    assert_converts(trainable, x)


def test_autocast_leaves_out_what_the_model_shields():
    def forward(self, x, positions):
        angles = positions[:, None].float() @ torch.ones(1, 64)
        with torch.autocast("cpu", enabled=False):
            exact = x.float() @ x.float().T
        return self.body(x), angles, exact

    inputs = torch.randn(3, 64), torch.tensor([1001, 1002, 1003])
    trainable = prepare(Function(forward, body=mlp()), INT8, example_inputs=inputs)
    expected = trainable(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        found = trainable(*inputs)
    found[0].sum().backward()
    assert (found[0].dtype, trainable.model.body[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(found[0].detach(), expected[0]) < 0.03
    assert all(map(torch.equal, found[1:], expected[1:]))


SCHEDULED = Plan(
    Quantize(bits=4, start_bits=8, start=1, period=1, blend=0.4, rounding="stochastic", ranges="static"),
    Prune(unit="weights", keep=0.3, method="snip_momentum", budget="global", start=1, end=5, stride=2),
    Prune(unit="neurons", keep=0.5, start=4),
)


@pytest.mark.parametrize("has_example", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(has_example):
    model, x = nn.Sequential(mlp(), nn.Dropout(0.1)), torch.randn(6, 64)
    unbroken, resumed = (prepare(model, SCHEDULED, example_inputs=x if has_example else None) for _ in range(2))
    optimizer, file = train(unbroken, x, 2), io.BytesIO()
    torch.save([unbroken.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file)
    train(unbroken, x, 4, optimizer)

    file.seek(0)
    state, optimizer_state, random_state = torch.load(file)
    resumed.load_state_dict(state)
    assert resumed.state_dict().keys() == state.keys()
    optimizer = torch.optim.Adam(resumed.parameters())
    optimizer.load_state_dict(optimizer_state)
    torch.set_rng_state(random_state)
    train(resumed, x, 4, optimizer)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert torch.equal(copy.deepcopy(resumed).eval()(x), unbroken.eval()(x))
    assert "stopped at step 6, and its schedules end at 11" in str(convert(resumed).report)


def effective_weight(trainable):
    with torch.no_grad():
        return trainable.eval()(torch.eye(trainable.model.in_features)).T


def test_bits_fall_at_doubling_intervals_and_blend():
    model = nn.Linear(512, 64, bias=False)
    step = Quantize(bits=2, type="ternary", start_bits=5, start=2, period=2, activations="float")
    trainable, levels = prepare(model, step, example_inputs=torch.eye(512)), []
    for _ in range(11):
        levels.append(len(effective_weight(trainable)[0].unique()))
        trainable.advance()
    assert levels == [512, 512, 32, 16, 16, 8, 8, 8, 8, 3, 3]
    assert trainable.final_step == 9

    blended = prepare(model, TERNARY.model_copy(update={"blend": 0.25}), example_inputs=torch.eye(512))
    expected = torch.lerp(effective_weight(trainable), model.weight.detach(), 0.75)
    torch.testing.assert_close(effective_weight(blended), expected)


def test_stochastic_rounding_keeps_the_mean_and_is_only_for_training():
    model, x = nn.Linear(64, 64, bias=False), torch.eye(64)
    trainable = prepare(model, Quantize(bits=4, rounding="stochastic", activations="float"), example_inputs=x)
    nearest, draws = effective_weight(trainable), []
    for _ in range(100):
        draws.append(trainable.train()(x).detach().T)
        trainable.advance()
    assert torch.equal(effective_weight(trainable), nearest)
    inner = model.weight.detach() < 0.1  # the largest are clipped
    assert (
        relative_error(torch.stack(draws).mean(0)[inner], model.weight[inner])
        < 0.015
        < relative_error(nearest[inner], model.weight[inner]) / 3
    )


def test_a_static_range_runs_in_training_only():
    x = torch.linspace(-1, 2, 64)[None]
    trainable = prepare(nn.Linear(64, 64), Quantize(ranges="static", activation_start=9), example_inputs=x)
    for scale in (1, 3, torch.inf):
        trainable.train()(scale * x)
    trainable.eval()(100 * x)
    assert convert(trainable).report.layers[0].activations.startswith("int8 static 2.2")


def test_gradual_pruning_keeps_what_the_loss_needs():
    model, x = nn.Linear(64, 32, bias=False), torch.randn(40, 64) * (torch.arange(64) < 16)
    step = Prune(unit="weights", keep=0.25, method="snip_momentum", start=1, end=5, stride=2)
    trainable, densities = prepare(model, step, example_inputs=x), []
    for _ in range(6):
        train(trainable, x, 1)
        densities.append(float((effective_weight(trainable) != 0).float().mean()))
    assert densities == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert effective_weight(trainable)[:, :16].all()


def test_learned_scores_find_the_neurons_that_matter():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(256, 8)
    with torch.no_grad():
        model[0].weight[:8] /= 2  # so that magnitudes mislead
        wanted = F.linear(model[:2](x)[:, :8], model[2].weight[:, :8], model[2].bias)
    trainable = prepare(model.requires_grad_(False), Prune(unit="neurons", keep=0.25, method="topk"), example_inputs=x)
    optimizer, before = torch.optim.Adam(trainable.techniques.parameters(), 1e-3), F.mse_loss(trainable(x), wanted)
    for _ in range(150):
        F.mse_loss(trainable(x), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert F.mse_loss(convert(trainable)(x), wanted) < before / 4


@pytest.mark.parametrize("fused", [False, True])
def test_only_real_updates_count(fused):
    x = torch.randn(3, 64)
    trainable, scaler = prepare(mlp(), INT8, example_inputs=x), torch.amp.GradScaler("cpu")
    halves = [torch.optim.Adam(each.parameters(), fused=fused) for each in trainable.model[::2]]
    for factor in (1, torch.inf, 1):
        for _ in range(2):
            scaler.scale(trainable(x).sum() * factor).backward()
        torch.optim.SGD([nn.Parameter(x)]).step()
        for optimizer in halves:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    assert trainable.step_count == 2


def test_the_hugging_face_trainer_trains_and_resumes(tmp_path):
    batch = prompts(*[8] * 8)
    rows = [{"input_ids": ids, "labels": int(ids[0] % 2), "text": "unused"} for ids in batch["input_ids"]]
    settings = {"per_device_train_batch_size": 4, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(tmp_path, **settings, use_cpu=True, disable_tqdm=True)
    states = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        trainable = prepare(tiny("bert"), Quantize(bits=4, start_bits=5, period=3))
        trainer = transformers.Trainer(trainable, arguments, train_dataset=rows)
        trainer.train(checkpoint)
        states.append(trainable.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert trainable.step_count == 4
    predicted = trainer.predict(rows)
    assert predicted.label_ids.tolist() == [row["labels"] for row in rows]
    small = convert(trainable, example_inputs=batch["input_ids"])
    assert relative_error(small(batch["input_ids"]).logits, torch.from_numpy(predicted.predictions)) < 2e-3


def test_it_trains_and_converts_on_a_gpu(gpu):
    ids = tokens(2, 3).to(gpu)
    plan = Plan(Prune(unit="neurons", keep=0.5, method="topk"), Quantize(bits=4, group=32))
    trainable = prepare(TinyLanguageModel(vocabulary=200, width=32), plan, example_inputs=ids.cpu()).to(gpu)
    if HAS_GPU:  # the simulated GPU has no autograd
        train(trainable, ids)
    with torch.no_grad():
        assert assert_converts(trainable, ids, 0.01).device == gpu


@pytest.mark.parametrize(
    ("plan", "example", "message"),
    [
        (Quantize(bits=4, method="gptq"), True, "takes no method gptq"),
        (Quantize(rotate=True), True, "takes no rotate"),
        (Prune(unit="2:4", method="wanda"), True, "needs data"),
        (Prune(unit="neurons", keep=0.5, method="topk"), False, "Pass `example_inputs`"),
        (Plan(Prune(unit="2:4"), Quantize(bits=1)), True, "Make them ternary"),
        (Prune(unit="neurons", keep=0.5, start=5, include="0"), True, "No mask can stand"),
    ],
)
def test_mistakes_are_named(plan, example, message):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    with pytest.raises(PlanError, match=message):
        prepare(model, plan, example_inputs=torch.randn(2, 64) if example else None)


def test_misuse_is_named():
    x, trainable = torch.randn(2, 64), prepare(mlp(), INT8)
    with pytest.raises(CaptureError, match="Nothing is captured yet"):
        convert(trainable)
    for misuse in (
        lambda: prepare(trainable, INT8),
        lambda: convert(mlp()),
        trainable.half,
        lambda: trainable.model(x),
    ):
        with pytest.raises(TypeError, match=r"prepared already|result of|use autocast|only holds"):
            misuse()
    with pytest.raises(TypeError, match="Use DistributedDataParallel"):
        trainable._replicate_for_data_parallel()
    with pytest.raises(TypeError, match="convert"):
        fxcompress.compile(trainable, INT8)
    trainable.model[0].bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"0\.bias holds NaN"):
        convert(trainable, example_inputs=x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune_digits.py", "--epochs", "1"], "cut, refitted and trained"),
        (["distill_sst2.py", "layers", "--steps", "2"], "5.8x smaller"),
        (["recover_onebit.py", "--steps=4"], "recovered"),
    ],
)
def test_the_examples_run(arguments, message):
    pytest.importorskip("sklearn")
    data = [shared_file("data/sst2")] if "digits" not in arguments[0] else []
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"] if "onebit" in arguments[0] else []
    command = [
        sys.executable,
        *torchrun,
        Path(__file__).parents[1] / "examples" / arguments[0],
        *arguments[1:2],
        *data,
        *arguments[2:],
    ]
    assert message in subprocess.run(command, capture_output=True, text=True, check=True).stdout
