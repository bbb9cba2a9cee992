"""The 1-bit optimizers in a single process: their warm-up, options, checks and configs."""

import copy
import io
import json

import numpy as np
import pytest
import torch
from helpers import shared_file
from hypothesis import given
from hypothesis import strategies as st
from onebit_models import Given, all_equal, drawn, take_step, weights
from torch import nn

from fxcompress import LoadError, PlanError, SkippedStepWarning
from fxcompress.optim import OnebitAdam, OnebitLamb, ZeroOneAdam, from_config
from fxcompress.optim.layout import SMALL, Layout, shared_buckets
from fxcompress.optim.zero_one import local_interval, variance_interval

SHAPES = [(5, 7), (3,), (), (0, 4)]
KINDS = {
    OnebitAdam: {"freeze_step": 4},
    OnebitLamb: {"freeze_step": 4},
    ZeroOneAdam: {"var_freeze_step": 5, "var_update_scaler": 2, "local_step_scaler": 2},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def built(kind, values=None, **options):
    model = Given(values or drawn(SHAPES, 0))
    return model, kind(model.parameters(), 0.01, **KINDS[kind] | options).attach(model)


def train(model, optimizer, steps):
    for step in steps:
        take_step(model, optimizer, drawn([each.shape for each in model.parameters()], step + 1))
    return weights(model)


@pytest.mark.parametrize("largest_norm", [0, 0.5])
def test_the_warm_up_is_adamw_with_groups_schedules_clipping_and_missing_gradients(largest_norm):
    results = []
    for kind, options in ((torch.optim.AdamW, {}), (OnebitAdam, {"max_grad_norm": largest_norm})):
        model = Given(drawn(SHAPES, 0))
        first, *others = model.parameters()
        groups = [{"params": [first], "eps": 0.1, "weight_decay": 0}, {"params": others, "betas": (0.5, 0.9)}]
        optimizer = kind(groups, weight_decay=0.3, **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], 12)
        for step in range(12):
            gradients = drawn(SHAPES, step + 1)
            model([None if (step + at) % 3 == 0 else each for at, each in enumerate(gradients)]).backward()
            if largest_norm and not options:
                nn.utils.clip_grad_norm_(model.parameters(), largest_norm)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        results.append(weights(model))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)


def test_the_first_step_loses_no_batch_and_epsilon_can_go_inside_the_root():
    model, optimizer = built(OnebitAdam, [torch.zeros(1)], eps=16, eps_inside_sqrt=True)
    loss = optimizer.step(lambda: model([torch.tensor([3.0])]).backward() or "loss")
    assert (loss, model.values[0].item()) == ("loss", pytest.approx(-0.01 * 3 / 5))


def test_zero_one_adam_alone_uses_every_gradient():
    results = []
    for sign in (1, -1):
        model, optimizer = built(ZeroOneAdam, [torch.zeros(1)], var_update_scaler=1)
        for gradient in (1.0, sign):  # the second step leaves the variance as it is
            take_step(model, optimizer, [torch.tensor([gradient])])
        results.append(model.values[0].item())
    assert results == pytest.approx([-0.02, -0.01 + 0.01 * 0.01 / 0.19])


@given(st.integers(1, 5), st.integers(1, 20))
def test_the_intervals_double_as_a_counter_would_have_them(scaler, clipper):
    interval, updates, local = 1, 0, 1
    for step in range(2, 200):
        assert (variance_interval(step, scaler), local_interval(step - 2, scaler, clipper)) == (interval, local)
        if step % interval == 0 and (updates := updates + 1) == scaler:
            interval, updates = 2 * interval, 0
        local = min(2 * local, clipper) if (step - 1) % scaler == 0 else local


@given(st.lists(st.integers(1, 3 * SMALL), min_size=1, max_size=8), st.integers(1, 9), st.booleans())
def test_a_layout_gives_each_entry_and_scale_a_place_of_its_own(sizes, workers, is_deepspeeds):
    sizes.sort(key=lambda size: size < SMALL)
    buckets = shared_buckets(sizes)
    layout = Layout(sizes, buckets, workers, is_deepspeeds)
    segments, used = layout.segments, np.zeros((workers, layout.line), dtype=int)
    for server, scale, signs, length in zip(
        segments.server, layout.scale_at, layout.signs_at, segments.length, strict=True
    ):
        assert signs + length // 8 <= layout.line
        used[server, scale : scale + 4] += 1
        used[server, signs : signs + length // 8] += 1
    assert used.max() == 1
    assert not (segments.length % 8).any()
    for member, size in enumerate(sizes):
        own = segments.where(segments.member == member)
        assert np.array_equal(own.start, own.offset)
        assert own.length.sum() >= size
    assert (
        len(buckets) <= sum(size >= SMALL for size in sizes) + sum(size for size in sizes if size < SMALL) // SMALL + 1
    )


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_lose_no_small_update(kind, dtype):
    results = []
    for each in (dtype, torch.float32):
        model, optimizer = built(kind, [value.to(dtype).to(each) for value in drawn(SHAPES, 0)], weight_decay=0.1)
        optimizer.param_groups[0]["lr"] = 2e-4
        for step in range(30):
            take_step(model, optimizer, [(value + 2).to(dtype).to(each) for value in drawn(SHAPES, step)])
        results.append([value.to(dtype) for value in weights(model)])
    assert all_equal(*results)


@each_kind
def test_the_memory_format_makes_no_difference(kind):
    start = drawn([(4, 3, 2, 5), (6, 1, 1, 1)], 0)
    results = []
    for format in (torch.contiguous_format, torch.channels_last):
        model, optimizer = built(kind, [each.to(memory_format=format) for each in start])
        for step in range(9):
            for each, gradient in zip(model.parameters(), drawn([each.shape for each in start], step), strict=True):
                each.grad = gradient
            optimizer.step()
        results.append(weights(model))
    torch.testing.assert_close(*results)


@each_kind
def test_a_saved_or_copied_optimizer_goes_on_alike(kind):
    expected = train(*built(kind), range(12))
    for stop in (0, 2, 5, 10):
        model, optimizer = built(kind)
        train(model, optimizer, range(stop))
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        other, resumed = built(kind, weights(model))
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for pair in (copy.deepcopy((model, optimizer)), (other, resumed), (model, optimizer)):
            assert all_equal(train(*pair, range(stop, 12)), expected)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    model, optimizer = built(OnebitAdam)
    train(model, optimizer, range(2))
    newer = copy.deepcopy(optimizer.state_dict())
    newer["state"][0]["version"] += 1
    plain = torch.optim.AdamW((other := Given(drawn(SHAPES, 0))).parameters())
    train(other, plain, range(1))
    states = {"newer fxcompress": newer, "another optimizer, not OnebitAdam": plain.state_dict()}
    for message, kind, shapes in (
        ("saved by OnebitLamb", OnebitLamb, SHAPES),
        ("for 1 parameters", OnebitAdam, SHAPES[:1]),
        (r"parameter 1 of group 0 has the shape \[4\]", OnebitAdam, [(5, 7), (4,), (), (0, 4)]),
    ):
        train(*(pair := built(kind, drawn(shapes, 0))), range(1))
        states[message] = pair[1].state_dict()
    for message, state in states.items():
        with pytest.raises(LoadError, match=message):
            optimizer.load_state_dict(state)
    assert all_equal(train(model, optimizer, range(2, 6)), train(*built(OnebitAdam), range(6)))


@each_kind
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e20])
def test_a_step_with_a_bad_gradient_is_skipped_and_says_so(kind, bad):
    model, optimizer = built(kind)
    for step in range(9):
        with pytest.warns(SkippedStepWarning) as warnings:
            take_step(model, optimizer, [1.0, torch.tensor([0, bad, 0]), 1.0, 1.0])
        train(model, optimizer, [step])
    assert (optimizer.skipped_steps, warnings[0].filename.rpartition("/")[2]) == (9, "onebit_models.py")
    assert all_equal(weights(model), train(*built(kind), range(9)))


def test_a_step_tells_autograd_that_the_weights_changed():
    model, optimizer = built(OnebitAdam)
    loss = model.values[0].square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lamb_lists_its_coefficients_and_trains_what_starts_at_zero_or_meets_its_bound():
    model, optimizer = built(OnebitLamb, [torch.full((4,), 30.0), torch.zeros(4)], max_coeff=1)
    take_step(model, optimizer, [1.0, 1.0])
    assert optimizer.get_lamb_coeffs() == [1, 1]
    for _ in range(5):
        before = weights(model)
        take_step(model, optimizer, [1.0, 1.0])
    moves = [float((old - new).mean()) / 0.01 for old, new in zip(before, weights(model), strict=True)]
    assert moves == pytest.approx(optimizer.get_lamb_coeffs(), rel=2e-3)
    assert moves[0] == pytest.approx(1 - 0.9**3, rel=2e-3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (OnebitAdam, {"amsgrad": True}, "OnebitAdam: amsgrad"),
        (OnebitAdam, {"freeze_steps": 5}, "Did you mean 'freeze_step'"),
        (OnebitAdam, {"freeze_step": 1}, "freeze_step: Input should be greater than or equal to 2"),
        (OnebitAdam, {"lr": float("nan")}, "lr: "),
        (OnebitAdam, {"comm_backend_name": "smoke"}, "comm_backend_name: Input should be 'nccl'"),
        (OnebitLamb, {"min_coeff": 11}, "min_coeff is above max_coeff"),
        (ZeroOneAdam, {"betas": (0.9, 1)}, "betas.1"),
        (ZeroOneAdam, {"local_step_clipper": 0}, "local_step_clipper"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(PlanError, match=message):
        kind([nn.Parameter(torch.ones(2))], **options)


def test_bad_groups_parameters_and_gradients_are_named():
    model, optimizer = built(OnebitAdam)
    extra = nn.Parameter(torch.ones(3))
    with pytest.raises(PlanError, match="eps"):
        optimizer.add_param_group({"params": [extra], "eps": -1})
    with pytest.raises(ValueError, match="exp_avg_mask must fit"):
        optimizer.add_param_group({"params": [extra], "exp_avg_mask": torch.ones(2)})
    assert len(optimizer.param_groups) == 1
    train(model, optimizer, range(1))
    model.values[0].data = torch.ones(7, 5).T
    with pytest.raises(ValueError, match="parameter 0 of group 0 changed after its first step"):
        train(model, optimizer, range(1))

    table = nn.Embedding(3, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="weight has a sparse gradient"):
        OnebitAdam(table.named_parameters()).step()
    for value, message in ((torch.ones(2).double(), r"is torch\.float64 on cpu"), (torch.ones(4)[::2], "gaps")):
        (parameter := nn.Parameter(value)).sum().backward()
        with pytest.raises((TypeError, ValueError), match=message):
            OnebitAdam([parameter]).step()


def test_a_deepspeed_config_builds_each_optimizer(tmp_path):
    model = Given(drawn(SHAPES, 0))
    for (name, kind), spelling in zip(
        zip(("OneBitAdam", "onebitlamb", "ZEROONEADAM"), KINDS, strict=True),
        ("utf-8", "utf-8-sig", "utf-16"),
        strict=True,
    ):
        section = {
            "type": name,
            "params": {"lr": "1e-4", "cuda_aware": False, "comm_backend_name": "nccl"} | KINDS[kind],
        }
        config = {"optimizer": section, "gradient_clipping": 2, "zero_optimization": {"stage": 0}, "fp16": {}}
        (file := tmp_path / "config.json").write_text(json.dumps(config), spelling)
        for source, norm in ((file, 2), (config, 2), (section, 0)):
            optimizer = from_config(source, model)
            assert type(optimizer) is kind
            assert optimizer.defaults.items() >= (KINDS[kind] | {"lr": 1e-4, "max_grad_norm": norm}).items()


def test_the_plain_adam_of_the_example_configs_never_freezes():
    file = shared_file("reference/deepspeed-configs/cifar/ds_config.json")
    config = json.loads(file.read_text())
    config["optimizer"]["params"] |= {"freeze_step": 2}
    ours, theirs = Given(drawn(SHAPES, 0)), Given(drawn(SHAPES, 0))
    peer = torch.optim.AdamW(theirs.parameters(), betas=(0.8, 0.999), weight_decay=3e-7)
    config.pop("gradient_clipping", None)
    torch.testing.assert_close(train(ours, from_config(config, ours), range(5)), train(theirs, peer, range(5)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train_batch_size": 8}, "optimizer: Field required"),
        ({"type": "OneBitAdm"}, "Did you mean 'onebitadam'"),
        ({"type": "OneBitAdam", "param": {}}, "unknown key 'optimizer.param'"),
        ({"type": "OneBitAdam", "params": {"lr": "auto"}}, "lr: Input should be a valid number"),
        ({"type": "OneBitAdam", "params": {"max_grad_norm": 1}}, "gradient_clipping"),
        ({"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 1}}, "decoupled"),
        ({"optimizer": {"type": "OneBitAdam"}, "zero_optimization": {"stage": 1}}, "stage to 0"),
        ("nowhere.json", "is not a file"),
    ],
)
def test_bad_configs_are_named(config, message):
    with pytest.raises(PlanError, match=message):
        from_config(config, nn.Linear(2, 2))
