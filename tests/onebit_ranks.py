"""Tests that every rank runs, and a model and optimizer for them."""

import functools

import pytest
import torch
import torch.distributed as dist
from onebit_models import Given, drawn, take_step, weights
from processes import in_processes
from torch.nn.parallel import DistributedDataParallel

from fxcompress.optim import OnebitAdam, OnebitLamb, ZeroOneAdam
from fxcompress.optim.workers import Workers

SHAPES = [(9, 7), (130, 130), (5,), ()]
KINDS = {
    OnebitAdam: {"freeze_step": 5},
    OnebitLamb: {"freeze_step": 5},
    ZeroOneAdam: {"var_freeze_step": 6, "var_update_scaler": 2, "local_step_scaler": 2, "local_step_clipper": 4},
}
STEPS = 16
"""0/1 Adam's ranks are then apart."""


def on_ranks(count=2, each_kind=False):
    """Makes a test of a function that every rank runs. Its assertions count on all of them."""

    def decorate(work):
        work.__globals__[f"_{work.__name__}"], work.__qualname__ = work, f"_{work.__name__}"  # so that pickle finds it

        def test(tmp_path, kind):
            in_processes(functools.partial(work, kind=kind) if each_kind else work, count, tmp_path, seconds=60)

        return pytest.mark.parametrize("kind", KINDS if each_kind else [None])(test)

    return decorate


def built(kind, values=None, groups=None, ddp=None, **options):
    model = DistributedDataParallel(Given(values or drawn(SHAPES, 0)), **ddp or {})
    parameters = groups(*model.parameters()) if groups else model.parameters()
    return model, kind(parameters, **{"lr": 0.01, "weight_decay": 0.1} | KINDS[kind] | options).attach(model)


def local(step, shapes=SHAPES, rank=None):
    return drawn(shapes, 1000 * (dist.get_rank() if rank is None else rank) + step + 1)


def train(model, optimizer, steps, gradients=local):
    for step in steps:
        take_step(model, optimizer, gradients(step))
    return weights(model)


def assert_the_ranks_agree(model, optimizer):
    optimizer.synchronize()
    flat = torch.cat([each.flatten() for each in weights(model)])
    everyones = Workers(dist.group.WORLD).gathered(flat)
    assert flat.isfinite().all()
    assert (everyones == flat).all()


def first_ranks(count):
    """A group, or None on the other ranks."""
    group = dist.new_group(range(count))
    return group if dist.get_rank() < count else None
