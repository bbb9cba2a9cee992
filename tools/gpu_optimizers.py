"""The steps of gpu_check.py for the 1-bit optimizers. One GPU plays the first of two ranks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import triton.testing
from gpu_steps import BF16, F32, GPU, Result, require
from torch import Tensor, nn

from fxcompress.optim import OnebitAdam, OnebitLamb, ZeroOneAdam
from fxcompress.optim.workers import Workers


class Echo(Workers):
    """Stands in for the link and the other rank, which sends what this one does, and serves it back unchanged."""

    def __init__(self) -> None:
        self.rank, self.count, self.workers = 0, 2, self
        self.check_arrival = self.take = lambda *_: False

    def scattered(self, lines: Tensor) -> Tensor:
        self._other = lines[1]
        return torch.stack([lines[0], lines[0]])

    def gathered(self, line: Tensor) -> Tensor:
        return torch.stack([line, self._other if line.dtype == torch.uint8 else line])


def trained(kind: Any, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: Any, steps: int) -> Any:
    """The optimizer after some steps, of which the first is exact."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    parameters = [nn.Parameter(draw(shape).to(device, dtype), requires_grad=False) for shape in shapes]
    schedule = {"var_freeze_step": 1, "local_step_scaler": 1000} if kind is ZeroOneAdam else {"freeze_step": 2}
    optimizer = kind(parameters, 0.01, weight_decay=0.1, **schedule)
    optimizer._link = Echo()
    for _ in range(steps):
        for each in parameters:
            each.grad = draw(each.shape).to(device, dtype)
        optimizer.step()
    return optimizer


def agreement(kind: Any, dtype: torch.dtype, shapes: Sequence[tuple[int, ...]]) -> Result:
    """Sums round otherwise on each device, which may flip a few signs."""
    ours, theirs = (trained(kind, shapes, dtype, device, 3).param_groups[0]["params"] for device in (GPU, "cpu"))
    for found, expected in zip(ours, theirs, strict=True):
        require(float(torch.isclose(found.cpu(), expected, atol=1e-5).float().mean()) > 0.999, "wrong")
    return "right", "", True


def speed(kind: Any) -> Result:
    optimizer = trained(kind, [(3072, 768), (768,)] * 26, F32, GPU, 3)
    peer = torch.optim.AdamW(optimizer.param_groups[0]["params"], fused=True)
    ours, theirs = (triton.testing.do_bench(each.step, return_mode="median") for each in (optimizer, peer))
    return f"{ours:.2f} ms, {ours / theirs:.2f}x the time of fused AdamW", "", True


def nccl() -> Result:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        workers, lines = Workers(dist.group.WORLD), torch.randint(256, (1, 48), dtype=torch.uint8, device=GPU)
        require(torch.equal(workers.gathered(workers.scattered(lines)[0]), lines), "wrong")
    finally:
        dist.destroy_process_group()
    return "right", "", True


def steps(small: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    shapes = [(3, 7)] if small else [(300, 701), (5,), (64, 3, 3, 3)]
    for kind, dtype in ((OnebitAdam, F32), (OnebitLamb, BF16), (ZeroOneAdam, F32))[: 1 if small else None]:
        yield f"{kind.__name__}, {dtype}", functools.partial(agreement, kind, dtype, shapes)
        if not small:
            yield f"{kind.__name__}, 60M parameters", functools.partial(speed, kind)
    if not small:
        yield "the optimizers' messages through NCCL", nccl
