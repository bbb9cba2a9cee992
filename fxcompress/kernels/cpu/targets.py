"""The instruction sets that kernels are generated for, and which of them this machine runs."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm

from fxcompress.kernels.cpu import dot
from fxcompress.kernels.cpu.dot import Operands


class Tile(NamedTuple):
    """The block of outputs that a kernel keeps in registers."""

    tokens: int
    vectors: int


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str | None
    """None runs anywhere."""
    features: tuple[str, ...]
    lanes: int
    """32-bit lanes in a vector register."""
    dot: Callable[[Operands], dot.Dot]
    integer_tile: Tile
    float_tile: Tile
    matrix_tile: Tile
    """For float operands that need no decoding, so that nearly all registers hold sums."""

    @property
    def converts_halves(self) -> bool:
        return self.architecture is not None

    def gains_from_headroom(self, operands: Operands) -> bool:
        return type(self.dot(operands)) is not type(self.dot(operands._replace(has_headroom=True)))

    def gains_from_small_pairs(self, operands: Operands) -> bool:
        return type(self.dot(operands)) is not type(self.dot(operands._replace(has_small_pairs=True)))


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

TARGETS = {
    target.name: target
    for target in (  # fastest first
        Target("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, dot.VnniDot, Tile(8, 2), Tile(8, 2), Tile(6, 4)),
        Target("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, dot.VnniDot, Tile(5, 2), Tile(5, 2), Tile(6, 2)),
        Target("avx2", "x86_64", _AVX2, 8, dot.avx2_dot, Tile(5, 2), Tile(5, 2), Tile(6, 2)),
        Target("arm-dot", "aarch64", ("neon", "dotprod"), 4, dot.ArmDot, Tile(5, 4), Tile(4, 4), Tile(4, 4)),
        Target("portable", None, (), 4, dot.PortableDot, Tile(2, 4), Tile(2, 4), Tile(2, 4)),
    )
}


def runnable_targets() -> list[Target]:
    architecture = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    features = llvm.get_host_cpu_features()
    return [
        target
        for target in TARGETS.values()
        if target.architecture in (None, architecture) and all(features.get(name) for name in target.features)
    ]


@functools.cache
def host_target() -> Target:
    """The fastest target that this machine runs, or the one that FXCOMPRESS_CPU names."""
    runnable = {target.name: target for target in runnable_targets()}
    name = os.environ.get("FXCOMPRESS_CPU") or next(iter(runnable))
    if name not in runnable:
        raise ValueError(f"FXCOMPRESS_CPU is {name!r}, but this machine runs only: {', '.join(runnable)}")
    return runnable[name]


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether this machine has instructions with which torch multiplies bfloat16 faster than float32."""
    return any(map(llvm.get_host_cpu_features().get, ("avx512bf16", "amx-bf16", "bf16")))
