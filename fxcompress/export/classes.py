"""Name the classes of arguments and results in a file, and find them again without running the file's choice of code.

Only transformers' output and cache modules are imported. Otherwise a class is used if it is loaded already and is
plain data. Where it is not, a stand-in offers the same fields.
"""

import collections
import collections.abc
import contextlib
import dataclasses
import functools
import importlib
import re
import sys
import types
from typing import Any

import torch

from fxcompress.graph.structure import Kind

_PLAIN = (tuple, list, dict, collections.OrderedDict, types.SimpleNamespace, torch.Size)
_TRANSFORMERS_MODULE = re.compile(r"transformers\.(modeling_outputs|cache_utils|models\.\w+\.modeling_\w+)")


class Fields(dict[Any, Any]):
    """Stands in for a mapping class. As in a Hugging Face output, fields are found by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)


def class_name(cls: type) -> str:
    return vars(cls).get("_stands_in_for") or f"{cls.__module__}:{cls.__qualname__}"


def _is_plain_data(cls: type) -> bool:
    if cls in _PLAIN or cls.__module__ == "torch.return_types":
        return True
    is_record = dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    if issubclass(cls, collections.abc.Mapping):  # these are rebuilt through their constructor
        is_record = any(class_name(base) == "transformers.utils.generic:ModelOutput" for base in cls.__mro__)
    return (is_record or cls.__module__ == "transformers.cache_utils") and not hasattr(cls, "__del__")


def _loaded(name: str) -> type | None:
    module, _, path = name.partition(":")
    if _TRANSFORMERS_MODULE.fullmatch(module):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # not getattr(found, part), which may import
    return found if isinstance(found, type) and _is_plain_data(found) else None


@functools.cache
def _stand_in(name: str, kind: Kind, keys: tuple[Any, ...]) -> type:
    bases: dict[str, type] = {"sequence": tuple, "mapping": Fields, "object": types.SimpleNamespace}
    base = collections.namedtuple("Fields", keys, rename=True) if kind == "namedtuple" else bases[kind]
    return type(re.split(r"[:.]", name)[-1], (base,), {"_stands_in_for": name})


def find_class(name: str, kind: Kind, keys: tuple[Any, ...] = ()) -> type:
    return _loaded(name) or _stand_in(name, kind, keys)
