"""Saving and resuming the 1-bit optimizers on several ranks."""

import functools
import io
import itertools
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from onebit_models import all_equal, drawn, weights
from onebit_ranks import SHAPES, STEPS, assert_the_ranks_agree, built, first_ranks, local, on_ranks, train
from processes import in_processes
from test_docs import ROOT, blocks
from tiny_models import prompts, tiny

from fxcompress import LoadError
from fxcompress.optim import OnebitAdam


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@on_ranks(each_kind=True)
def test_a_resumed_run_equals_an_unbroken_one(rank, kind):
    """The gradients depend on the weights, which differ between the ranks of 0/1 Adam."""

    def train(model, optimizer, steps):
        for step in steps:
            model(local(step)).sin().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    for bucketing, dtype in (("shared", torch.float32), ("deepspeed", torch.bfloat16)):
        make = functools.partial(built, kind, [each.to(dtype) for each in drawn(SHAPES, 0)], bucketing=bucketing)
        expected, (model, optimizer) = train(*make(), range(STEPS + 3)), make()
        for step, following in itertools.pairwise([0, 3, 4, 5, 8, 9, 13, 14, STEPS]):
            if step % 2:
                optimizer.consolidate_state_dict()
            saved = [through_a_file((model.state_dict(), optimizer.state_dict()))]
            own = saved[0][1]
            dist.broadcast_object_list(saved, 0)
            other, resumed = make()
            resumed = kind(other.parameters()) if step % 3 else resumed
            resumed.load_state_dict(saved[0][1] if step % 2 else own)
            resumed.attach(other)
            other.load_state_dict(saved[0][0])
            assert all_equal(train(other, resumed, range(step, STEPS + 3)), expected), step
            train(model, optimizer, range(step, following))
        assert all_equal(train(model, optimizer, range(STEPS, STEPS + 3)), expected)


@on_ranks(3, each_kind=True)
def test_a_state_without_this_ranks_errors_loads_only_on_request(rank, kind):
    train(*(pair := built(kind)), range(STEPS))
    saved = [pair[1].state_dict()]
    dist.broadcast_object_list(saved, 0)
    model, optimizer = built(kind, weights(pair[0]))
    if rank:
        with pytest.raises(LoadError, match=f"lacks the errors of rank {rank}.*consolidate_state_dict"):
            optimizer.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[0], exact=False)
    train(model, optimizer, range(3))
    assert_the_ranks_agree(model, optimizer)
    if group := first_ranks(2):
        model, optimizer = built(kind, ddp={"process_group": group})
        with pytest.raises(LoadError, match="saved by 3 ranks, and there are 2"):
            optimizer.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[0], exact=False)
        assert torch.equal(optimizer.state_dict()["state"][1]["exp_avg_sq"], saved[0]["state"][1]["exp_avg_sq"])
        assert all(each.isfinite().all() for each in train(model, optimizer, range(3)))


@on_ranks(each_kind=True)
def test_states_of_the_first_version_resume(rank, kind):
    start, state, expected = torch.load(Path(__file__).parent / "saved/optimizers-1.pt")[kind.__name__]
    model, optimizer = built(kind, start)
    optimizer.load_state_dict(state)
    shapes = [each.shape for each in start]
    train(model, optimizer, range(3), lambda step: local(step, shapes))
    optimizer.synchronize()
    torch.testing.assert_close(weights(model), expected)


def _resume_in_a_trainer(rank, folder):
    [callback] = [text for text in blocks(ROOT / "docs/optimizers.md", "python") if "TrainerCallback" in text]
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    results = []
    rows = [{"input_ids": ids, "labels": int(ids[0] % 2)} for ids in prompts(*[8] * 16)["input_ids"]]
    settings = {"per_device_train_batch_size": 2, "max_steps": 8, "save_steps": 5, "use_cpu": True}
    for checkpoint in (None, str(folder / "checkpoint-5")):
        model = tiny("bert")
        names = {"optimizer": OnebitAdam(model.parameters(), freeze_step=3)}
        arguments = transformers.TrainingArguments(folder, **settings, disable_tqdm=True, ddp_backend="gloo")
        exec(callback, names)
        names["trainer"] = transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(names["optimizer"], None), callbacks=[names["Onebit"]]
        )
        names["trainer"].train(checkpoint)
        assert_the_ranks_agree(model, names["optimizer"])
        assert names["optimizer"].wants_local_gradients()
        results.append(weights(model))
    return all_equal(*results)


@pytest.mark.slow
def test_the_documented_callback_lets_the_hugging_face_trainer_resume(tmp_path):
    assert all(in_processes(functools.partial(_resume_in_a_trainer, folder=tmp_path), 2, tmp_path))
