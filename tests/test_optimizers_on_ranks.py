"""The 1-bit optimizers in several processes, under DistributedDataParallel."""

import copy
import datetime
import functools
import gc
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import mlp
from onebit_models import Given, all_equal, drawn, shared_adam, take_step, weights
from onebit_ranks import SHAPES, STEPS, assert_the_ranks_agree, built, first_ranks, local, on_ranks, train
from processes import started
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcompress
from fxcompress import SkippedStepWarning
from fxcompress.optim import OnebitAdam, OnebitLamb, ZeroOneAdam

TIME_OUT = datetime.timedelta(seconds=3)


@on_ranks(3)
def test_shared_buckets_send_the_momentum_in_units_of_its_deviation(rank):
    start, gradients = drawn([(101,), (12, 3, 101)], 0)
    gradients *= torch.logspace(-6, 2, 101)
    gradients[:4, :, 5], gradients[:4, :, 6] = 0, 1e-12
    model, optimizer = built(OnebitAdam, start.split([64, 32, 5]))
    found = train(model, optimizer, range(12), lambda step: gradients[step, rank].split([64, 32, 5]))
    torch.testing.assert_close(torch.cat(found), shared_adam(start, gradients, 4, 0.01, 0.1), atol=1e-5, rtol=0)


@on_ranks(each_kind=True)
def test_it_learns_and_after_the_warm_up_sends_a_bit_for_each_weight(rank, kind):
    torch.manual_seed(0)
    model, teacher = DistributedDataParallel(mlp()), nn.Linear(64, 64).requires_grad_(False)
    options = {"var_freeze_step": 30, "local_step_scaler": 60} if kind is ZeroOneAdam else {"freeze_step": 30}
    optimizer, losses = kind(model.parameters(), 0.03 if kind is OnebitLamb else 0.003, **options).attach(model), []
    torch.manual_seed(rank)
    for step in range(150):
        x = torch.randn(32, 64)
        losses.append(nn.functional.mse_loss(model(x), teacher(x)))
        if step == 40:
            names = "all_reduce", "all_to_all_single", "all_gather"
            spies = [mock.patch.object(dist, name, wraps=getattr(dist, name)).start() for name in names]
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 40:
            mock.patch.stopall()
    sent = [call.args[-1].nbytes for spy in spies for call in spy.call_args_list]
    assert len(sent) == 4
    assert 1 < sum(sent) / (1.5 * sum(each.numel() for each in model.parameters()) / 8) < 1.05
    assert losses[-1] < losses[30] / 3
    assert_the_ranks_agree(model, optimizer)


@on_ranks(each_kind=True)
def test_a_bad_gradient_on_one_rank_changes_nothing_on_any(rank, kind):
    model, optimizer = built(kind)
    for step in range(STEPS):
        model([1.0, 1.0, torch.inf if rank and step % 2 else 1.0, 1.0]).backward()
        assert nn.utils.get_total_norm([each.grad for each in model.parameters()]).isfinite() != step % 2
        if rank:
            model.module.values[1].grad[77, 5] = torch.nan
        with pytest.warns(SkippedStepWarning):
            optimizer.step()
        optimizer.zero_grad()
        train(model, optimizer, [step])
    assert all_equal(weights(model), train(*built(kind), range(STEPS)))


@on_ranks(each_kind=True)
def test_gradient_scalers_stay_together_and_accumulation_adds_up(rank, kind):
    (model, optimizer), scaler = built(kind), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for step in range(STEPS):
        for overflows in (True, False)[step % 5 > 0 :]:
            halves = [each / 2 for each in local(step)]
            with model.no_sync():
                scaler.scale(model(halves)).backward()
            scaler.scale(model(halves) * (1e38 if overflows and rank else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (scaler.get_scale(), optimizer.skipped_steps) == (2.0**16, 0)
    assert all_equal(weights(model), train(*built(kind), range(STEPS)))


@on_ranks(each_kind=True)
def test_clipping_and_schedules_keep_all_parameters_together_whoever_holds_them(rank, kind):
    def groups(first, second, third, _):
        return [
            {"params": [first], "non_freeze": True},
            {"params": [second], "max_grad_norm": 0.5},
            {"params": [third]},
        ]

    model, optimizer = built(kind, groups=groups, ddp={"gradient_as_bucket_view": True})
    plain = torch.optim.SGD([model.module.values[3]], 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step % 8 < 3))
    for step in range(2 * STEPS):
        model([each * (1 + rank) for each in local(step)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
        schedule.step()
    assert_the_ranks_agree(model, optimizer)
    assert not any(map(torch.equal, weights(model), drawn(SHAPES, 0)))


@on_ranks(3)
def test_a_group_that_never_freezes_is_adamw_over_its_own_ranks(rank):
    if group := first_ranks(2):
        model, optimizer = built(
            OnebitAdam,
            groups=lambda first, *others: [{"params": [first], "non_freeze": True}, {"params": others}],
            ddp={"process_group": group},
        )
        alone = Given(drawn(SHAPES, 0))
        means = lambda step: [(a + b) / 2 for a, b in zip(local(step, rank=0), local(step, rank=1), strict=True)]  # noqa: E731
        expected = train(alone, torch.optim.AdamW(alone.parameters(), 0.01, weight_decay=0.1), range(9), means)
        torch.testing.assert_close(train(model, optimizer, range(9))[0], expected[0])


@on_ranks(each_kind=True)
def test_parameters_without_gradients_stay_and_latecomers_warm_up(rank, kind):
    for bucketing in ("shared", "deepspeed"):
        shapes = [(20,)] * 6
        model, optimizer = built(
            kind, drawn(shapes, 0), ddp={"find_unused_parameters": True}, bucketing=bucketing, weight_decay=0
        )
        for step in range(3 * STEPS):
            always, rarely, late, zero_at_first, on_one_rank, _ = (each + 3 for each in local(step, shapes))
            gradients = [always, rarely if step % 3 == 0 else None, late if step >= 9 else None]
            gradients += [zero_at_first * (step >= 11), on_one_rank if rank else None, None]
            before = weights(model)
            take_step(model, optimizer, gradients)
            if step % 3 and kind is not ZeroOneAdam:
                assert torch.equal(model.module.values[1], before[1])
        assert_the_ranks_agree(model, optimizer)
        *moves, never = (old - new for old, new in zip(drawn(shapes, 0), weights(model), strict=True))
        assert [0.01 < float(each.mean()) < 3 for each in moves] == [True] * 5, moves
        assert not never.any()


@on_ranks(each_kind=True)
def test_entries_without_variance_or_under_a_mask_stay_and_others_do_not_leap(rank, kind):
    def gradients(step):
        [values] = local(step, [(64,)])
        values[:8] = 0
        values[8:16] *= 1 if step > 8 else 1e-10
        return [values]

    mask = torch.arange(64) < 56
    for bucketing in ("shared", "deepspeed"):
        options = {
            "bucketing": bucketing,
            "weight_decay": 0,
            "eps": 0,
            "groups": lambda each: [{"params": each, "exp_avg_mask": mask}],
        }
        model, optimizer = built(kind, [torch.ones(64)], **options)
        [frozen] = train(model, optimizer, range(6), gradients)
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        [moves] = train(model, optimizer, range(6, 26), gradients)
        assert "exp_avg_mask" not in saved["param_groups"][0]
        assert torch.equal(moves[:8], torch.ones(8))
        assert torch.equal(moves[56:], frozen[56:])
        assert bucketing == "deepspeed" or 0 < (moves - frozen).abs().max() < 20 * 0.01 * 5


@on_ranks()
def test_a_wrong_set_up_is_an_error(rank):
    inner = Given(drawn(SHAPES, 0))
    model, optimizer = DistributedDataParallel(inner), OnebitAdam(inner.named_parameters())
    with pytest.raises(RuntimeError, match=r"2 ranks.*optimizer\.attach\(ddp_model\)"):
        train(model, optimizer, [0])
    with pytest.raises(TypeError, match="not a Given"):
        optimizer.attach(inner)
    assert all_equal(weights(model), drawn(SHAPES, 0))
    train(model, optimizer.attach(model).attach(torch.compile(model)), [0])
    assert all_equal(weights(copy.deepcopy(model)), weights(model))
    with pytest.raises(RuntimeError, match=r"values\.0 did not pass through"):
        train(inner, optimizer, [0])
    with model.no_sync(), pytest.raises(RuntimeError, match="outside no_sync"):
        train(model, optimizer, [0])
    optimizer.zero_grad()

    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, [1])
    if rank:
        optimizer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="ranks differ in their step count"):
        train(model, optimizer, [2])


@on_ranks(each_kind=True)
def test_detaching_or_changing_the_optimizer_averages_gradients_again(rank, kind):
    model, optimizer = built(kind)
    train(model, optimizer, range(STEPS))
    optimizer.synchronize()
    train(model, plain := torch.optim.AdamW(model.parameters()), range(2))
    plain.step(lambda: model(local(0)).backward())
    plain.step(closure=lambda: model(local(1)).backward())
    plain.zero_grad()
    assert_the_ranks_agree(model, optimizer)
    train(model, optimizer, range(2))
    optimizer.detach()
    for step in range(3):
        model(local(step)).backward()
        torch.testing.assert_close(model.module.values[0].grad, (local(step, rank=0)[0] + local(step, rank=1)[0]) / 2)
        optimizer.step()
        optimizer.zero_grad()
    train(model, optimizer.attach(model), range(3))
    assert_the_ranks_agree(model, optimizer)


@on_ranks()
def test_a_dropped_optimizer_counts_on_all_ranks_until_another_takes_its_place(rank):
    model, optimizer = built(OnebitAdam)
    train(model, optimizer, range(6))
    if rank:
        del optimizer
        gc.collect()
    train(model, torch.optim.SGD(model.parameters()), [0])
    fresh = OnebitAdam(model.parameters()).attach(model)
    model(local(0)).backward()
    torch.testing.assert_close(model.module.values[0].grad, (local(0, rank=0)[0] + local(0, rank=1)[0]) / 2)
    assert_the_ranks_agree(model, fresh)


@on_ranks()
def test_a_compressed_model_recovers_under_autocast(rank):
    torch.manual_seed(0)
    teacher, x = mlp().requires_grad_(False), torch.randn(256, 64)
    student = fxcompress.training.prepare(
        copy.deepcopy(teacher).requires_grad_(), fxcompress.Quantize(type="ternary"), example_inputs=x
    )
    before, model = (
        (fxcompress.training.convert(student)(x) - teacher(x)).norm(),
        DistributedDataParallel(student.train()),
    )
    optimizer = OnebitAdam(model.parameters(), 1e-3, freeze_step=20).attach(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 100)
    torch.manual_seed(rank)
    for _ in range(100):
        batch = torch.randn(64, 64)
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.mse_loss(model(batch).float(), teacher(batch).float())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert student.step_count == 100
    assert (fxcompress.training.convert(student)(x) - teacher(x)).norm() < 0.9 * before
    assert_the_ranks_agree(model, optimizer)


def _lose_a_rank(rank, folder, hangs):
    model, optimizer = built(OnebitAdam, ddp={"process_group": dist.new_group(timeout=TIME_OUT)})
    train(model, optimizer, range(6))
    model(local(6)).backward()
    if rank == 1:
        time.sleep(100 * hangs)
        os._exit(0)
    with pytest.raises(RuntimeError) as error:
        optimizer.step()
    (folder / f"{rank}.txt").write_text(str(error.value))
    os._exit(0)


@pytest.mark.parametrize("hangs", [False, True])
def test_when_a_rank_dies_or_hangs_the_others_get_an_error(tmp_path, hangs):
    ranks = started(functools.partial(_lose_a_rank, folder=tmp_path, hangs=hangs), 3, tmp_path).processes
    for each in (ranks[0], ranks[2]):
        each.join(90)
    for each in ranks:
        each.kill()
    assert all("gloo" in (tmp_path / f"{rank}.txt").read_text() for rank in (0, 2))
