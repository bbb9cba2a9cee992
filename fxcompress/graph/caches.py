"""Find the tensors of key-value caches among a call's arguments and results.

A cache only goes back into the module that made it, so its shape is not part of what the model promises.
"""

from collections.abc import Iterator

from fxcompress.graph.structure import Structure

Paths = list[str | None]
"""For each tensor, its place in its cache, which is the same going in and coming out. None outside a cache."""


def _parts(structure: Structure, path: str | None = None) -> Iterator[tuple[Structure, str | None]]:
    if path is None and structure.kind == "object" and structure.type.__name__.endswith("Cache"):
        path = ""
    yield structure, path
    for key, child in zip(structure.keys or range(len(structure.children)), structure.children, strict=True):
        yield from _parts(child, None if path is None else f"{path}.{key}")


def cache_inputs(arguments: Structure, path: str | None = None) -> Paths:
    return [each for part, each in _parts(arguments, path) if part.kind == "leaf"]


def cache_outputs(arguments: Structure, outputs: Structure) -> Paths:
    result, changed = outputs.children
    containers = [
        path
        for part, path in _parts(arguments)
        if part.kind in ("mapping", "object") or (part.kind == "sequence" and issubclass(part.type, list))
    ]
    updates = (cache_inputs(new, containers[at]) for at, new in zip(changed.keys, changed.children, strict=True))
    return [*cache_inputs(result), *(path for paths in updates for path in paths)]
