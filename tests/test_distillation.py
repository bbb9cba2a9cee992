"""`distill`."""

import itertools

import pytest
import torch
from helpers import HAS_GPU, TinyResNet, mlp, relative_error, slow
from tiny_models import prompts, tiny
from torch import nn

import fxcompress
from fxcompress import KeepLayers, Plan, PlanError, Prune, Quantize
from fxcompress.training import Losses, distill, distillation, prepare
from fxcompress.training.marks import Mark, pairs

TERNARY = Quantize(type="ternary", activations="float")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(32)

    def forward(self, x):
        return x + self.body(x)


def blocks(count=3):
    return nn.Sequential(nn.Tanh(), nn.Sequential(*(Block() for _ in range(count))), nn.LeakyReLU(0.5, inplace=True))


def endless():
    mixing = torch.randn(4, 32)
    return (torch.randn(64, 4) @ mixing for _ in itertools.count())


@pytest.mark.parametrize("method", ["end_to_end", "layerwise"])
def test_it_recovers_what_compression_lost(method):
    model, batches = blocks(), endless()
    plan, x = Plan(KeepLayers(layers=[0, 1]), TERNARY), next(batches)
    small = distill(model, plan, batches, steps=100, method=method, learning_rate=3e-3, progress=False)
    assert relative_error(small(x), model(x)) < 0.6 * relative_error(prepare(model, plan)(x).detach(), model(x))
    assert small.report.ratio > 10
    assert all(each.grad is None for each in model.parameters())


def test_one_block_at_a_time_has_gradients(monkeypatch):
    sizes, step = [], torch.optim.AdamW.step

    def counting(self):
        sizes.append(sum(each.grad is not None for group in self.param_groups for each in group["params"]))
        step(self)

    monkeypatch.setattr(torch.optim.AdamW, "step", counting)
    distill(blocks(), TERNARY, [torch.randn(4, 32)], steps=6, method="layerwise", progress=False)
    assert sizes == [4] * 6


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), slow("bert", {"_attn_implementation": "eager"}), slow("gpt2", {})],
)
def test_attention_and_states_are_matched_without_padding_and_cut_heads(kind, settings, monkeypatch):
    model, batch = tiny(kind, 2, **settings), prompts(5, 9, side="right")
    other = {**batch, "input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 7)}
    loss, seen = distillation._loss, []

    def recording(student, teacher, call, weights):
        if not seen:
            bind, states = student.planner.source.parameters.bind_batch, Losses(attention=0)
            seen.append([loss(student, teacher, bind(each), states).item() for each in (batch, other)])
        seen.append(loss(student, teacher, call, Losses(output=0, hidden=0)).item())
        return loss(student, teacher, call, weights)

    monkeypatch.setattr(distillation, "_loss", recording)
    plan = Plan(Prune(unit="heads", keep=0.5, method="magnitude"), Quantize(bits=4))
    distill(model, plan, [batch], steps=15, learning_rate=3e-3, progress=False)
    assert seen[0][0] == pytest.approx(seen[0][1])
    assert 0 < seen[-1] < seen[1] / 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["end_to_end", "layerwise"])
def test_what_a_dropped_block_leaves_behind_is_no_state(method):
    model, batch = tiny("t5", 2), {**prompts(5, 7), "decoder_input_ids": prompts(3, 3)["input_ids"]}
    small = distill(model, KeepLayers(layers=[1]), [batch], steps=2, method=method, progress=False)
    assert [each.kept for each in small.report.pruned] == [[1], [1]]


def test_cut_channels_are_left_out_of_the_comparison():
    model, x = TinyResNet().eval(), torch.randn(16, 3, 4, 4)
    plan = Prune(unit="channels", keep=0.5, method="magnitude", refit=False)
    small = distill(model, plan, [x], steps=60, learning_rate=1e-2, train_mode=True, progress=False)
    assert relative_error(small(x), model(x)) < relative_error(fxcompress.compile(model, plan)(x), model(x)) / 2


def test_the_last_kept_block_learns_the_teachers_last():
    teacher = [Mark("entry", "h"), *(Mark(kind, f"h.{at}") for at in range(4) for kind in ("attention", "block"))]
    found = pairs([each for each in teacher if each.name in ("h", "h.0", "h.2")], teacher)
    assert [each.name for each in found.values()] == ["h", "h.0", "h.0", "h.2", "h.3"]


def test_a_time_budget_ends_it_and_shows_progress(capsys):
    small = distill(blocks(2), TERNARY, endless(), seconds=0.2)
    assert small.report.ratio > 10
    assert "Distilling" in capsys.readouterr().err


@pytest.mark.skipif(not HAS_GPU, reason="the simulated GPU has no autograd")
@pytest.mark.parametrize("method", ["end_to_end", "layerwise"])
def test_the_work_can_be_done_on_a_gpu(gpu, method):
    model, x = blocks(2), torch.randn(4, 32)
    small = distill(model, TERNARY, [x], steps=2, method=method, device=gpu, progress=False)
    assert small.device == gpu
    assert relative_error(small(x).cpu(), model(x)) < 0.4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batches": torch.ones(2, 64)}, TypeError, r"pass \[batch\]"),
        ({"batches": []}, ValueError, "is empty"),
        ({"batches": iter([])}, ValueError, "`steps` or `seconds`"),
        ({"steps": 0}, ValueError, "above 0"),
        ({"method": "lkd"}, ValueError, "'layerwise', not 'lkd'"),
        ({"method": "layerwise"}, PlanError, "needs repeated blocks"),
        ({"losses": Losses(output=0)}, PlanError, "nothing to distil"),
        ({"steps": 9, "learning_rate": 1e30}, FloatingPointError, "lower `learning_rate`"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        distill(mlp(), TERNARY, **{"batches": [torch.randn(2, 64)], "progress": False} | arguments)
