"""What a compressed step computes, and how long a whole training step takes on slow links."""

import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from onebit_models import Given, drawn
from processes import in_processes
from torch.nn.parallel import DistributedDataParallel

from fxcompress.optim import OnebitAdam, OnebitLamb, ZeroOneAdam

LAYER = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), *[(768,)] * 5]
SHAPES = [(22_750, 768), *LAYER * 6]
"""60M parameters."""
CASES = {
    "OnebitAdam": (OnebitAdam, {"freeze_step": 3}),
    "OnebitAdam, warm-up": (OnebitAdam, {}),
    "OnebitLamb": (OnebitLamb, {"freeze_step": 3}),
    "ZeroOneAdam, first phase": (ZeroOneAdam, {"var_update_scaler": 1}),
    "ZeroOneAdam, second phase": (ZeroOneAdam, {"var_freeze_step": 2}),
}
ROUNDS = 21


def _seconds_of(step):
    """Without the time in collectives, which is the link's."""
    waits = []

    def timed(collective):
        def call(*args, **kwargs):
            start = time.perf_counter()
            collective(*args, **kwargs)
            waits.append(time.perf_counter() - start)

        return call

    with mock.patch.multiple(
        dist, **{name: timed(getattr(dist, name)) for name in ("all_gather", "all_to_all_single")}
    ):
        dist.barrier()
        start = time.perf_counter()
        step()
        return time.perf_counter() - start - sum(waits)


def _compute(rank, case):
    kind, options = CASES[case]
    model = DistributedDataParallel(Given(drawn(SHAPES, 0)))
    ours, gradients = kind(model.parameters(), weight_decay=0.01, **options).attach(model), drawn(SHAPES, 1 + rank)
    theirs, rounds = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True), []
    for _ in range(4 + ROUNDS):
        model.zero_grad()
        model(gradients).backward()
        is_wanted = ours.wants_local_gradients() or "warm-up" in case
        times = [_seconds_of(each.step) for each in (ours, theirs)]
        rounds += [times] * is_wanted
    return [statistics.median(each) for each in zip(*((a, b, a / b) for a, b in rounds[2:]), strict=True)]


@pytest.mark.parametrize("case", CASES)
def test_a_steps_compute(case, tmp_path, record):
    ours, theirs, ratio = in_processes(functools.partial(_compute, case=case), 2, tmp_path)[0]
    record(f"{1e3 * ours:.0f} ms, {ratio:.2f}x fused AdamW's {1e3 * theirs:.0f} ms", "at most 1.5x", ratio <= 1.5)


@pytest.mark.parametrize("megabits", [0, 10_000, 1000, 100])
def test_a_training_step_on_a_link(megabits, record):
    """The ranks get a network namespace of their own, so nothing else is slowed. 0 leaves its loopback as it is."""
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        Path(__file__).with_name("slow_link.py"),
        str(megabits),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    seconds = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    record("; ".join(f"{method} {1e3 * each:.0f} ms" for method, each in seconds.items()))
