"""Find the tensors of key-value caches among a call's arguments and results.

A cache only goes back into the module that made it, so its shape is not part of what the model promises.
"""

from collections.abc import Iterable, Iterator, Sequence

from fxcompress.errors import CaptureError
from fxcompress.graph.calls import Call
from fxcompress.graph.examples import resized
from fxcompress.graph.structure import Structure, rebuild

Paths = dict[int, str]
"""By a tensor's position, its place in its cache, which is the same going in and coming out."""


def _parts(structure: Structure, path: str | None = None) -> Iterator[tuple[Structure, str | None]]:
    if path is None and structure.kind == "object" and structure.type.__name__.endswith("Cache"):
        path = ""
    yield structure, path
    for key, child in zip(structure.keys or range(len(structure.children)), structure.children, strict=True):
        yield from _parts(child, None if path is None else f"{path}.{key}")


def _paths(parts: Iterable[tuple[Structure, str | None]]) -> Paths:
    leaves = (path for part, path in parts if part.kind == "leaf")
    return {position: path for position, path in enumerate(leaves) if path is not None}


def cache_tensors(structure: Structure) -> Paths:
    return _paths(_parts(structure))


def cache_outputs(arguments: Structure, outputs: Structure) -> Paths:
    result, changed = outputs.children
    containers = [
        path
        for part, path in _parts(arguments)
        if part.kind in ("mapping", "object") or (part.kind == "sequence" and issubclass(part.type, list))
    ]
    updates = (_parts(new, containers[at]) for at, new in zip(changed.keys, changed.children, strict=True))
    return _paths([*_parts(result), *(part for parts in updates for part in parts)])


class CacheSizes:
    """The tensors of caches that a cut model returns smaller than the original."""

    def __init__(self) -> None:
        self._shrunk: dict[str, dict[int, tuple[int, int]]] = {}

    def note(self, path: str, sizes: Sequence[tuple[int, int]]) -> None:
        """The size of each dimension, before and after."""
        if shrunk := {at: (before, after) for at, (before, after) in enumerate(sizes) if before != after}:
            self._shrunk[path] = shrunk

    def shrunk_inputs(self, arguments: Structure) -> Paths:
        return {position: path for position, path in cache_tensors(arguments).items() if path in self._shrunk}

    def widened(self, call: Call) -> Call:
        """The call as the uncut model takes it, so that it can be traced."""
        tensors, paths = list(call.leaves), self.shrunk_inputs(call.structure)
        for position, path in paths.items():
            shape = list(tensors[position].shape)
            for at, (before, after) in self._shrunk[path].items():
                if shape[at : at + 1] == [before]:
                    raise CaptureError(
                        f"'{call.structure.leaf_names()[position]}' has all {before} heads of the original model, and "
                        f"the pruned one has {after}. Start from an empty cache, or from one that this module returned."
                    )
                if shape[at : at + 1] == [after]:
                    shape[at] = before
                    tensors[position] = resized(tensors[position].cpu(), shape)
        return Call(rebuild(call.structure, iter(tensors)), call.positional) if paths else call
