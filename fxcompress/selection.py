"""Patterns over module names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from fxcompress.errors import PlanError, suggestion


def anchored(name: str) -> str:
    """The pattern for just this module or tensor, and what it holds."""
    return f"^{name}"


def is_within(name: str, module: str) -> bool:
    """Whether a name is the module's, or that of something in it. The model itself has the empty name."""
    return not module or f"{name}.".startswith(f"{module}.")


def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches a run of whole dotted parts: "layer.1" is in "bert.layer.1.out", not in "layer.10"."""
    if pattern.startswith("^"):
        return is_within(name, pattern[1:])
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def require_matches(patterns: Iterable[str], names: Collection[str], setting: str) -> None:
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            length = pattern.count(".") + 1
            split = [name.split(".") for name in names]
            runs = (".".join(parts[start : start + length]) for parts in split for start in range(len(parts)))
            raise PlanError(f"The {setting} pattern {pattern!r} matches nothing.{suggestion(pattern, runs)}")
