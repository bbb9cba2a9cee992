"""Parameters that got their first gradient at the same step, and go through the phases together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.optim.exchange import Exchange
from fxcompress.optim.layout import SMALL, Layout, shared_buckets
from fxcompress.optim.workers import Workers

State = dict[str, Any]

FIRST_STEP = 2
"""DeepSpeed counts a call that only sets up buffers."""


class Member(NamedTuple):
    parameter: Tensor
    group: dict[str, Any]
    state: State
    name: str

    def has_strides(self, strides: Sequence[int]) -> bool:
        """The stride of an axis of size 1 means nothing."""
        own, shape = self.parameter.stride(), self.parameter.shape
        return own == strides or all(size == 1 or a == b for size, a, b in zip(shape, own, strides, strict=True))


def check_parameter(member: Member) -> None:
    parameter, name = member.parameter, member.name
    if parameter.dtype not in FLOAT_TYPES or parameter.device.type not in ("cpu", "cuda"):
        found = f"{name} is {parameter.dtype} on {parameter.device}"
        raise TypeError(f"Parameters must be float32, bfloat16 or float16, on a CPU or CUDA, but {found}.")
    if hasattr(parameter, "placements"):
        raise TypeError(f"Every rank needs whole gradients, as under DistributedDataParallel, but {name} is a DTensor.")
    if not member.has_strides(torch.empty_like(parameter, device="meta").stride()):
        raise ValueError(f"{name} has gaps or overlaps in memory. Make it contiguous.")


def check_gradient(member: Member) -> None:
    if member.parameter.grad is not None and member.parameter.grad.layout != torch.strided:
        raise RuntimeError(f"{member.name} has a sparse gradient, which signs cannot hold. Use sparse=False.")


def zeros_for(parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """In the same order in memory."""
    return torch.zeros_like(parameter, dtype=dtype, requires_grad=False)


def new_state(parameter: Tensor, cohort: int) -> State:
    """`step` counts the updates of m, and `variance_step` those of v."""
    state: State = {"cohort": cohort, "cohort_step": FIRST_STEP - 1, "step": 0, "variance_step": 0}
    return state | {"exp_avg": zeros_for(parameter), "exp_avg_sq": zeros_for(parameter)}


@dataclass
class Gains:
    """1 / d for each member, which spares each step a root and a division. It is 0 where v is."""

    dtype: torch.dtype
    arrays: Sequence[Tensor] = ()
    has_zeros: Sequence[bool] = ()
    source: bytes = b""
    """What they were worked out from, other than v itself."""


class Cohort:
    """It holds nothing that lasts: that is all in the members' states, and the exchange's in the first one's."""

    def __init__(self, members: Sequence[Member], workers: Workers, shares_one_scale: bool) -> None:
        """`shares_one_scale` says how DeepSpeed buckets for this optimizer."""
        self.options, self.workers = members[0].group, workers
        self.is_deepspeeds = self.options["bucketing"] == "deepspeed"
        if self.is_deepspeeds:
            buckets = [len(members)] if shares_one_scale else [1] * len(members)
        else:
            members = sorted(members, key=lambda each: each.parameter.numel() < SMALL)
            buckets = shared_buckets([each.parameter.numel() for each in members])
        # Beside the rounding to one bit, 8 are plenty, and halve the reading.
        self.gains = Gains(torch.float32 if self.is_deepspeeds or workers.count == 1 else torch.bfloat16)
        self.members, self.states = members, [each.state for each in members]
        self.parameters = [each.parameter for each in members]
        self.strides = [each["exp_avg_sq"].stride() for each in self.states]
        sizes, device = [each["exp_avg_sq"].numel() for each in self.states], self.parameters[0].device
        self.exchange = Exchange(Layout(sizes, buckets, workers.count, self.is_deepspeeds), sizes, device, workers)

    @property
    def next_step(self) -> int:
        return int(self.states[0]["cohort_step"]) + 1
