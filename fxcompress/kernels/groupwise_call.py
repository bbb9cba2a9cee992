"""What `quantize`, `dequantize` and `fake_quantize` ask of their arguments, and what their kernels share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.kernels.checks import check_float, check_same_device

TERNARY_THRESHOLD = 0.7
"""Magnitudes up to this share of their mean become zero."""

MIXERS = 0x1E3779B1, 0x7FEB352D, 0x446CA68B
"""Odd numbers that scramble an element's index into the noise of stochastic rounding."""

PIECE = 1 << 14
"""Elements of one group that a kernel takes at a time, when their statistics are known."""


_SLAB = {"cpu": 1 << 18, "cuda": 1 << 23}
"""Elements whose temporaries stay in the cache."""


class Scheme(NamedTuple):
    bits: int
    symmetric: bool

    @property
    def half(self) -> int:
        """Half of the codes."""
        return 1 << (self.bits - 1)

    @property
    def is_signs(self) -> bool:
        """Whether it is binary or ternary."""
        return self.symmetric and self.bits <= 2

    def statistics(self, groups: Tensor) -> Tensor:
        """float32 [groups, 2]: the extremes; or for signs, the threshold and the mean magnitude above it."""
        if not self.is_signs:
            extremes = groups.aminmax() if len(groups) == 1 else (groups.amin(1), groups.amax(1))
            return torch.stack(list(extremes), dim=-1).view(-1, 2).float()
        slabs = groups.split(max(1, _SLAB[groups.device.type] // len(groups)), dim=1)
        mean = sum(slab.abs().sum(1, dtype=torch.float32) for slab in slabs) / torch.tensor(groups.shape[1])
        if self.bits == 1:
            return torch.stack([mean * 0, mean], dim=1)
        threshold, total, count = TERNARY_THRESHOLD * mean, torch.zeros_like(mean), torch.zeros_like(mean)
        for sizes in (slab.abs().float() for slab in slabs):
            is_large = (sizes - threshold[:, None]).sign_().clamp_(min=0)
            total, count = total + torch.linalg.vecdot(sizes, is_large), count + is_large.sum(1)
        return torch.stack([threshold, total / count.clamp(min=1)], dim=1)


def _check_groups(count: int, groups: int) -> None:
    if groups < 1 or count % groups != 0 or count == 0:
        raise ValueError(f"{count} elements do not divide into {groups} equal groups")


def _check_code_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"codes have 4 or 8 bits, not {bits}")


def quantize_results(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    check_float(x.dtype)
    _check_code_bits(bits)
    _check_groups(x.numel(), groups)
    if bits == 4 and (not x.ndim or x.shape[-1] % 2 != 0):
        raise ValueError(
            f"4-bit codes go two to a byte, so the last axis must be even, and the shape is {list(x.shape)}"
        )
    shape = x.shape if bits == 8 else (*x.shape[:-1], x.shape[-1] // 2)
    return x.new_empty(shape, dtype=torch.int8), x.new_empty((groups, 1 if symmetric else 2), dtype=torch.float32)


def dequantize_result(codes: Tensor, parameters: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    check_float(dtype)
    _check_code_bits(bits)
    check_same_device(codes, parameters)
    if codes.dtype != torch.int8 or (bits == 4 and not codes.ndim):
        raise TypeError(f"codes are int8, with an axis at 4 bits, not {codes.dtype} {list(codes.shape)}")
    if parameters.dtype != torch.float32 or parameters.ndim != 2 or parameters.shape[1] not in (1, 2):
        raise ValueError(f"parameters are float32 [groups, 1 or 2], not {parameters.dtype} {list(parameters.shape)}")
    _check_groups(codes.numel() * 8 // bits, parameters.shape[0])
    return codes.new_empty(codes.shape if bits == 8 else (*codes.shape[:-1], 2 * codes.shape[-1]), dtype=dtype)


def fake_result(
    x: Tensor, groups: int, bits: int, symmetric: bool, bounds: Tensor | None, seed: Tensor | None
) -> Tensor:
    check_float(x.dtype)
    _check_groups(x.numel(), groups)
    check_same_device(x, bounds, seed)
    if not 1 <= bits <= 16 or (bits == 1 and not symmetric):
        raise ValueError(f"fake quantization takes 1 to 16 bits, and is symmetric at 1, but got {bits}")
    if Scheme(bits, symmetric).is_signs and (bounds is not None or seed is not None):
        raise ValueError("binary and ternary quantization take no bounds, and round to the nearest")
    if bounds is not None and (bounds.dtype != torch.float32 or bounds.shape != (groups, 2)):
        raise ValueError(f"bounds are float32 [{groups}, 2], not {bounds.dtype} {list(bounds.shape)}")
    if seed is not None and (seed.dtype != torch.int32 or seed.ndim):
        raise ValueError(f"a seed is an int32 tensor without axes, not {seed.dtype} {list(seed.shape)}")
    return x.new_empty(x.shape)


def nibbles_joined(codes: Tensor) -> Tensor:
    """The first of each pair goes high."""
    return (codes[..., 0::2] << 4) | (codes[..., 1::2] & 0xF)


def nibbles_parted(codes: Tensor) -> Tensor:
    return torch.stack([codes >> 4, codes << 4 >> 4], dim=-1).flatten(-2)


class Job(NamedTuple):
    """What is compiled into a kernel."""

    op: str
    scheme: Scheme
    dtype: torch.dtype
    is_packed: bool = False
    is_given: bool = False
    """Whether the groups' statistics are known."""
    is_stochastic: bool = False


class Tensors(NamedTuple):
    """All contiguous."""

    source: Tensor
    out: Tensor
    parameters: Tensor | None = None
    statistics: Tensor | None = None
    seed: Tensor | None = None


class Backend(NamedTuple):
    """The three ops, on a device's kernel. That takes a job, its tensors, and the number and size of the groups."""

    run: Callable[[Job, Tensors, int, int], None]
    workers: Callable[[Tensor], int]
    """How many groups keep the device busy."""
    allocated: Callable[[Tensor], Tensor] = lambda fresh: fresh

    def _statistics(self, x: Tensor, groups: int, scheme: Scheme) -> Tensor | None:
        """Of groups so few and so large that they must be cut into pieces."""
        is_cut = groups < self.workers(x) and x.numel() > groups * PIECE
        return scheme.statistics(x.view(groups, -1)) if is_cut else None

    def quantize(self, x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
        codes, parameters = quantize_results(x, groups, bits, symmetric)
        x, scheme, size = x.contiguous(), Scheme(bits, symmetric), x.numel() // groups
        straddles, statistics = bits == 4 and size % 2 == 1, self._statistics(x, groups, scheme)
        codes = torch.empty_like(x, dtype=torch.int8) if straddles else self.allocated(codes)
        job = Job("quantize", scheme, x.dtype, bits == 4 and not straddles, statistics is not None)
        self.run(job, Tensors(x, codes, parameters, statistics), groups, size)
        return nibbles_joined(codes) if straddles else codes, parameters

    def dequantize(self, codes: Tensor, parameters: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
        out, groups = self.allocated(dequantize_result(codes, parameters, bits, dtype)), len(parameters)
        size = out.numel() // groups
        straddles = bits == 4 and size % 2 == 1
        job = Job("dequantize", Scheme(bits, parameters.shape[1] == 1), dtype, bits == 4 and not straddles, True)
        codes = nibbles_parted(codes) if straddles else codes
        self.run(job, Tensors(codes.contiguous(), out, parameters.contiguous()), groups, size)
        return out

    def fake_quantize(
        self, x: Tensor, groups: int, bits: int, symmetric: bool, bounds: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        out = self.allocated(fake_result(x, groups, bits, symmetric, bounds, seed))
        scheme, x = Scheme(bits, symmetric), x.contiguous()
        statistics = self._statistics(x, groups, scheme) if bounds is None else bounds.contiguous()
        job = Job("fake_quantize", scheme, x.dtype, False, statistics is not None, seed is not None)
        self.run(job, Tensors(x, out, None, statistics, seed), groups, x.numel() // groups)
        return out
