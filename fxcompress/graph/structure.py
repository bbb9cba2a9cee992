"""Take nested arguments and results apart into tensors, and put them together again.

torch's pytrees need every class registered. Models take and return classes that are not, such as key-value caches.
"""

import dataclasses
import enum
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
_KINDS: dict[type, Kind] = {}
_new = tuple.__new__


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
    kind = _KINDS.get(type(container)) or _kind_of(type(container))
    if kind == "sequence":
        container[:] = new
    elif kind == "mapping":
        container.clear()
        container.update(new)
    elif hasattr(container, "__dict__"):
        own = container.__dict__
        own.clear()
        own.update(new)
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
        [self.structure] = self._visit_all([value], 0)

    def _visit_all(self, values: Iterable[Any], depth: int) -> tuple[Structure, ...]:
        """One loop takes the tensors and literals, because a key-value cache brings hundreds at each token."""
        found = []
        for value in values:
            cls = type(value)
            kind = _KINDS.get(cls) or _kind_of(cls)
            if kind == "leaf":
                self.leaves.append(value)
                found.append(_LEAF)
            elif kind == "literal":
                found.append(_new(Structure, (kind, cls, CPU if cls is torch.device else value, (), ())))
            elif id(value) in self._arguments:
                found.append(Structure("argument", value=self._arguments[id(value)]))
            else:
                found.append(self._open(value, kind, depth))
        return tuple(found)

    def _open(self, value: Any, kind: Kind, depth: int) -> Structure:
        if depth > DEEPEST:
            raise CaptureError(f"An argument or result is nested more than {DEEPEST} deep, or contains itself.")
        if kind == "object" or not isinstance(value, tuple):
            self.containers.append(value)
        if kind in ("sequence", "namedtuple"):
            keys, items = getattr(value, "_fields", ()), value
        else:
            named: Any = vars(value) if kind == "object" and hasattr(value, "__dict__") else contents(value)
            keys, items = tuple(named), named.values()
        return _new(Structure, (kind, type(value), None, keys, self._visit_all(items, depth + 1)))


def _kind_of(cls: type) -> Kind:
    sequence: Kind = "namedtuple" if getattr(cls, "_fields", ()) else "sequence"
    kinds: dict[Any, Kind] = {_LEAVES: "leaf", _LITERALS: "literal", (tuple, list): sequence, Mapping: "mapping"}
    return _KINDS.setdefault(cls, next((kind for bases, kind in kinds.items() if issubclass(cls, bases)), "object"))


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
    items = [
        next(leaves)
        if child[0] == "leaf"
        else (device if child[1] is torch.device else child[2])
        if child[0] == "literal"
        else rebuild(child, leaves, arguments, device)
        for child in children
    ]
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


class Update:
    """Gives a container new contents. Tensors and literals take a short way, as in each layer of a key-value cache."""

    def __init__(self, new: Structure, device: torch.device) -> None:
        self._new, self._device = new, device
        is_flat = new.kind == "mapping" and all(child.kind in ("leaf", "literal") for child in new.children)
        self._literals = rebuild(new, itertools.repeat(None), (), device) if is_flat else None
        self._names = [key for key, child in zip(new.keys, new.children, strict=False) if child.kind == "leaf"]

    def apply(self, container: Any, leaves: Iterator[Any], arguments: Sequence[Any]) -> None:
        if self._literals is None:
            new = rebuild(self._new, leaves, arguments, self._device)
        else:
            new = self._literals.copy()
            for name in self._names:
                new[name] = next(leaves)
        set_contents(container, new)
