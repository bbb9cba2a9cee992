"""Take nested arguments and results apart into tensors, and put them together again.

torch's pytrees need every class registered. Models take and return classes that are not, such as key-value caches.
"""

import dataclasses
import enum
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from fxcompress.errors import CaptureError
from fxcompress.formats.packing import CPU

DEEPEST = 32

Kind = Literal["leaf", "literal", "sequence", "namedtuple", "mapping", "object", "argument"]

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device, type, enum.Enum, types.FunctionType)


class Structure(NamedTuple):
    """Everything about a value but its tensors."""

    kind: Kind
    type: Any = None
    value: Any = None
    """A literal, or the position of an argument among the call's containers. Any device is kept as the CPU."""
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()

    def paths(self, prefix: str = "") -> Iterator[tuple[str, "Structure"]]:
        """The dotted name of each leaf and literal."""
        if self.kind in ("leaf", "literal"):
            yield prefix, self
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield from child.paths(f"{prefix}.{key}" if prefix else str(key))

    def leaf_names(self) -> list[str]:
        return [path for path, part in self.paths() if part.kind == "leaf"]


_LEAF = Structure("leaf")


def contents(container: Any) -> list[Any] | dict[Any, Any]:
    """A shallow copy of what a mutable container holds."""
    if isinstance(container, list):
        return list(container)
    if isinstance(container, Mapping):
        return dict(container.items())
    if hasattr(container, "__dict__"):
        return dict(vars(container))
    if dataclasses.is_dataclass(container):
        return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}
    raise CaptureError(f"A {type(container).__name__} cannot pass into or out of a graph. Use a tensor instead.")


def set_contents(container: Any, new: Any) -> None:
    if isinstance(container, list):
        container[:] = new
    elif isinstance(container, Mapping):
        container.clear()  # type: ignore[attr-defined]
        container.update(new)  # type: ignore[attr-defined]
    elif hasattr(container, "__dict__"):
        vars(container).clear()
        vars(container).update(new)
    else:
        for name, value in new.items():
            object.__setattr__(container, name, value)


class Flattened:
    """A value's structure, its tensors, and its mutable containers in the order that they were met.

    The containers in `arguments` are not opened but referred to, so a result can hold the caller's own objects.
    """

    def __init__(self, value: Any, arguments: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.containers: list[Any] = []
        self._arguments = {id(argument): position for position, argument in enumerate(arguments)}
        self.structure = self._visit(value, 0)

    def _visit(self, value: Any, depth: int) -> Structure:
        if isinstance(value, _LEAVES):
            self.leaves.append(value)
            return _LEAF
        kind = type(value)
        if isinstance(value, _LITERALS):
            return Structure("literal", kind, CPU if kind is torch.device else value)
        if id(value) in self._arguments:
            return Structure("argument", value=self._arguments[id(value)])
        if depth > DEEPEST:
            raise CaptureError(f"An argument or result is nested more than {DEEPEST} deep, or contains itself.")
        if not isinstance(value, tuple):
            self.containers.append(value)
        if isinstance(value, tuple | list):
            keys = getattr(value, "_fields", ())
            children = tuple([self._visit(item, depth + 1) for item in value])
            return Structure("namedtuple" if keys else "sequence", kind, None, keys, children)
        items: Any = contents(value)
        children = tuple([self._visit(item, depth + 1) for item in items.values()])
        return Structure("mapping" if isinstance(value, Mapping) else "object", kind, None, tuple(items), children)


def rebuild(
    structure: Structure, leaves: Iterator[Any], arguments: Sequence[Any] = (), device: torch.device = CPU
) -> Any:
    kind, cls, value, keys, children = structure
    if kind == "leaf":
        return next(leaves)
    if kind == "literal":
        return device if cls is torch.device else value
    if kind == "argument":
        return arguments[value]
    items = [rebuild(child, leaves, arguments, device) for child in children]
    if kind == "sequence":
        return cls(items)
    if kind == "namedtuple":
        return tuple.__new__(cls, items)
    named = dict(zip(keys, items, strict=True))
    if kind == "mapping":
        if cls is dict:
            return named
        if dataclasses.is_dataclass(cls):
            return cls(**named)  # type: ignore[operator]
        instance = cls()
        instance.update(named)
        return instance
    instance = cls.__new__(cls)
    set_contents(instance, named)
    return instance
