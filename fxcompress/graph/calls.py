"""One form for a call, however its arguments were spelt."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from torch import Tensor

from fxcompress.graph.structure import Flattened, rebuild

Batch: TypeAlias = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]

UNNAMED = "argument_"
"""With its position, the name of an argument that `*args` takes."""


class Call(Flattened):
    """Arguments by name, in sorted order. `positional` names those that the caller gave by position."""

    def __init__(self, named: dict[str, Any], positional: tuple[str, ...]) -> None:
        super().__init__(named)
        self.positional = positional

    def copy(self) -> "Call":
        """On the CPU, and safe from what the model or the caller does to the arguments."""
        leaves = (each.detach().to("cpu", copy=True) for each in self.leaves)
        return Call(rebuild(self.structure, leaves), self.positional)


@dataclass(frozen=True)
class Parameters:
    """What is needed of a `forward` method's signature."""

    positional: tuple[str, ...]
    optional: frozenset[str]
    """Those that default to None, so that passing None is the same call as leaving them out."""

    @classmethod
    def of(cls, forward: Callable[..., Any]) -> Self:
        parameters = inspect.signature(forward).parameters.values()
        positional = tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
        return cls(positional, frozenset(each.name for each in parameters if each.default is None))

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        names = self.positional[: len(args)]
        names += tuple(f"{UNNAMED}{position}" for position in range(len(names), len(args)))
        named = dict(zip(names, args, strict=True), **kwargs)
        if len(named) < len(args) + len(kwargs):
            raise TypeError(f"forward() got multiple values for {', '.join(sorted(kwargs.keys() & set(names)))}")
        given = [name for name in sorted(named) if named[name] is not None or name not in self.optional]
        return Call({name: named[name] for name in given}, names)

    def bind_batch(self, batch: Batch) -> Call:
        return self.bind(*split_batch(batch))


def split_batch(batch: Batch) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """A batch as positional and keyword arguments."""
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, tuple | list):
        return tuple(batch), {}
    if isinstance(batch, Mapping):
        return (), batch
    raise TypeError(f"A batch is a tensor, a tuple of arguments or a mapping of them, not a {type(batch).__name__}.")
