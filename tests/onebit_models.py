"""Models whose gradients are given, and the 1-bit optimizers written out in plain torch for all ranks at once."""

import math

import torch
from torch import nn


class Given(nn.Module):
    """Its gradients are its inputs. None leaves a parameter unused."""

    def __init__(self, values):
        super().__init__()
        self.values = nn.ParameterList(torch.as_tensor(each).clone() for each in values)

    def forward(self, gradients):
        pairs = zip(self.values, gradients, strict=True)
        return sum((value * torch.as_tensor(each)).sum() for value, each in pairs if each is not None)


def drawn(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def take_step(model, optimizer, gradients):
    model(gradients).backward()
    optimizer.step()
    optimizer.zero_grad()


def weights(model):
    return [each.detach().clone() for each in model.parameters()]


def all_equal(found, expected):
    return all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


def rounded(x):
    return torch.where(x < 0, -1.0, 1.0) * x.square().mean(-1, keepdim=True).sqrt()


class AllReduce:
    """Of [ranks, entries]."""

    def __init__(self, is_deepspeeds=True):
        self.worker = self.server = 0
        self._is_deepspeeds = is_deepspeeds

    def __call__(self, x):
        ranks, size = x.shape
        padding = -size % (ranks * (math.lcm(ranks, 8) if self._is_deepspeeds else 8))
        sent = nn.functional.pad(x, (0, padding)) + self.worker
        served = rounded(sent).mean(0).view(ranks, -1) + self.server
        self.worker, self.server = sent - rounded(sent), served - rounded(served)
        return rounded(served).flatten()[:size]


def shared_adam(start, gradients, warm_steps, lr, decay, betas=(0.9, 0.999), eps=1e-8):
    """`OnebitAdam` with its defaults, on one bucket. `gradients` is [steps, ranks, entries]."""
    weight, first, second, reduce = start, 0, 0, AllReduce(is_deepspeeds=False)
    for step, local in enumerate(gradients, 1):
        if step <= warm_steps:
            first = betas[0] * first + (1 - betas[0]) * local.mean(0)
            second = betas[1] * second + (1 - betas[1]) * local.mean(0) ** 2
            root = (second / (1 - betas[1] ** step)).sqrt() + eps
            gain = torch.where(second > 0, 1 / root, 0).bfloat16().float()
            momentum = first / root
        else:
            before = first * gain if step == warm_steps + 1 else momentum
            momentum = reduce((betas[0] * before + (1 - betas[0]) * local * gain).clamp(-2, 2)) * (second > 0)
        weight = weight - lr * (momentum / (1 - betas[0] ** step) + decay * weight)
    return weight
