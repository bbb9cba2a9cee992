"""Literals and structures as JSON."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, JsonValue
from torch.fx import Node

from fxcompress.errors import SaveError
from fxcompress.export.classes import class_name, find_class
from fxcompress.graph.structure import Kind, Structure

_TORCH_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.layout, torch.memory_format)
}


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


def encode(value: Any) -> JsonValue:
    """What JSON lacks becomes an object with one key, which names its kind."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, Node):
        return {"node": value.name}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value)}
    if isinstance(value, type):
        return {"class": class_name(value)}
    raise SaveError(f"{value!r} cannot be saved: a {type(value).__name__} is not plain data.")


def decode(data: JsonValue, nodes: Mapping[str, Node] | None = None) -> Any:
    match data:
        case list():
            return [decode(item, nodes) for item in data]
        case {"tuple": list(items)}:
            return tuple(decode(items, nodes))
        case {"node": str(name)} if nodes and name in nodes:
            return nodes[name]
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case {"device": str(text)}:
            return torch.device(text)
        case {"torch": str(text)} if text in _TORCH_CONSTANTS:
            return _TORCH_CONSTANTS[text]
        case {"class": str(name)} if nodes is None:  # never in a graph, whose arguments become code
            return find_class(name, "object")
        case dict():
            raise ValueError(f"{data} refers to nothing known")
    return data


class SavedStructure(Record):
    kind: Kind
    type: str | None = None
    value: JsonValue = None
    keys: list[JsonValue] = []
    children: list["SavedStructure"] = []

    @classmethod
    def of(cls, structure: Structure) -> "SavedStructure":
        kind, container, value, keys, children = structure
        name = class_name(container) if container and kind != "literal" else None
        return cls(
            kind=kind, type=name, value=encode(value), keys=[*map(encode, keys)], children=[*map(cls.of, children)]
        )

    def restore(self) -> Structure:
        value, keys = decode(self.value), tuple(map(decode, self.keys))
        if self.kind == "literal":
            return Structure("literal", type(value), value)
        container = find_class(self.type, self.kind, keys) if self.type else None
        return Structure(self.kind, container, value, keys, tuple(child.restore() for child in self.children))
