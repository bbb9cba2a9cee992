"""The calls for which a captured graph is right."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxcompress.graph.sizes import Expression, describe, evaluate, holds
from fxcompress.graph.structure import Structure


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def flat_sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [*itertools.chain.from_iterable(map(operator.attrgetter("shape"), tensors))]


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[Expression, ...]
    vocabulary: int | None = None
    """The rows of the table that this input indexes, if it does."""
    fill: int = 0
    """A value that makes sense for an integer or boolean input, such as a mask."""

    def sample(self, sizes: Mapping[str, int], generator: torch.Generator) -> Tensor:
        shape = [int(evaluate(size, sizes)) for size in self.shape]
        if self.vocabulary:
            return torch.randint(self.vocabulary, shape, dtype=self.dtype, generator=generator)
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return torch.randn(shape, dtype=self.dtype, generator=generator)
        return torch.full(shape, self.fill, dtype=self.dtype)


@dataclass(frozen=True)
class Signature:
    structure: Structure
    tensors: tuple[TensorSpec, ...]
    conditions: tuple[Expression, ...]
    sizes: Mapping[str, int]
    """The value of each named size during capture."""

    def admits(self, sizes: Mapping[str, int]) -> bool:
        return all(holds(condition, sizes) for condition in self.conditions)

    def resized(self, change: Callable[[int, int], int]) -> Mapping[str, int]:
        """Other sizes, from each traced one and its rank among them; or the traced ones, if those are not admitted."""
        ranks = sorted(set(self.sizes.values()))
        sizes = {name: change(size, ranks.index(size)) for name, size in self.sizes.items()}
        return sizes if self.admits(sizes) else self.sizes

    def accepts(self, structure: Structure, tensors: Sequence[Tensor]) -> bool:
        return self.takes_kinds(structure, tensors) and self.takes_sizes(flat_sizes(tensors))

    def takes_kinds(self, structure: Structure, tensors: Sequence[Tensor]) -> bool:
        """The part of `accepts` that does not change with the sizes."""
        return structure == self.structure and all(
            (tensor.dtype, tensor.ndim) == (spec.dtype, len(spec.shape))
            for spec, tensor in zip(self.tensors, tensors, strict=True)
        )

    def takes_sizes(self, found: Sequence[int]) -> bool:
        """For the `flat_sizes` of tensors of the right kinds."""
        positions, others, expected = self._lookups
        sizes = dict(zip(positions, map(found.__getitem__, positions.values()), strict=True))
        if not self.admits(sizes):
            return False
        known = sizes | {size: evaluate(size, sizes) for size in others}
        return [*map(known.__getitem__, expected)] == found

    @functools.cached_property
    def _lookups(self) -> tuple[dict[Any, int], set[Expression], list[Expression]]:
        """Where each named size is, the other sizes, and all of them in order."""
        flat = [size for spec in self.tensors for size in spec.shape]
        positions = {size: at for at, size in enumerate(flat) if isinstance(size, str)}
        return positions, {*flat} - {*positions}, flat

    def sample(self, sizes: Mapping[str, int] | None = None) -> list[Tensor]:
        """Made-up inputs, the same at every call. Nothing of the user's example is in them."""
        generator = torch.Generator().manual_seed(0)
        return [spec.sample(sizes or self.sizes, generator) for spec in self.tensors]

    def __str__(self) -> str:
        specs = iter(self.tensors)
        arguments = []
        for path, part in self.structure.paths():
            if part.kind == "leaf":
                spec = next(specs)
                arguments.append(f"{path}: {dtype_name(spec.dtype)}[{', '.join(map(describe, spec.shape))}]")
            else:
                arguments.append(f"{path}={part.value!r}")
        conditions = " and ".join(describe(condition, len(self.conditions) > 1) for condition in self.conditions)
        return f"({', '.join(arguments)})" + (f" where {conditions}" if conditions else "")


def exact_signature(structure: Structure, tensors: Sequence[Tensor]) -> Signature:
    """The signature of just this call."""
    return Signature(structure, tuple(TensorSpec(tensor.dtype, tuple(tensor.shape)) for tensor in tensors), (), {})
