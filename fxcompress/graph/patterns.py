"""The pattern language. Matching only reads the graph."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxcompress.graph.constants import Constant, Constants, as_constant
from fxcompress.graph.nodes import arguments, by_name, defaults


@dataclass(frozen=True)
class Match:
    constants: Constants
    captures: Mapping[str, Any] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    """The calls that the pattern covers, root first."""


def _identity(value: Any) -> Any:
    return value.view if isinstance(value, Constant) else value


class Pattern:
    def matches(self, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
        """Each way of extending `match` over a node or a literal, with the value as a rule should see it."""
        raise NotImplementedError

    def roots(self) -> list[Any]:
        """The ops at which a match can start."""
        return []

    def __or__(self, other: Any) -> "Pattern":
        return _Either(self, other)

    def __ror__(self, other: Any) -> "Pattern":
        return _Either(other, self)

    def where(self, condition: Callable[[Any], Any]) -> "Pattern":
        """Match only if the condition holds for the matched value."""
        return _Refined(self, condition=condition)

    def named(self, name: str) -> "Pattern":
        """Capture the matched value. Every use of a name must match the same value."""
        return _Refined(self, name=name)


def _matches(pattern: Any, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
    """Also for the literals and lists that stand in a pattern."""
    if isinstance(pattern, Pattern):
        yield from pattern.matches(value, match)
    elif isinstance(pattern, list | tuple):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            yield from ((value, each) for each in _all(list(zip(pattern, value, strict=True)), match))
    elif pattern == value:
        yield value, match


def _all(pairs: Sequence[tuple[Any, Any]], match: Match) -> Iterator[Match]:
    if not pairs:
        yield match
        return
    for _, extended in _matches(*pairs[0], match):
        yield from _all(pairs[1:], extended)


class _Anything(Pattern):
    def matches(self, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
        yield value, match


class _AnyConstant(Pattern):
    def matches(self, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
        if found := as_constant(value, match.constants):
            yield found, match


@dataclass(frozen=True)
class _Either(Pattern):
    first: Any
    second: Any

    def matches(self, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
        yield from _matches(self.first, value, match)
        yield from _matches(self.second, value, match)

    def roots(self) -> list[Any]:
        return [op for each in (self.first, self.second) if isinstance(each, Pattern) for op in each.roots()]


@dataclass(frozen=True)
class _Refined(Pattern):
    inner: Pattern
    name: str | None = None
    condition: Callable[[Any], Any] | None = None

    def matches(self, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
        for seen, found in self.inner.matches(value, match):
            if self.condition is not None and not self.condition(seen):
                continue
            if self.name is None:
                yield seen, found
            elif _identity(found.captures.get(self.name, seen)) == _identity(seen):
                yield seen, dataclasses.replace(found, captures={**found.captures, self.name: seen})

    def roots(self) -> list[Any]:
        return self.inner.roots()


def ops_of(node: Node) -> tuple[Any, ...]:
    """What a pattern may call this node's op: its overload, all overloads together, or the class of an object."""
    if node.op != "call_function":
        return ()
    return node.target, getattr(node.target, "overloadpacket", type(node.target))


@dataclass(frozen=True)
class OpCall(Pattern):
    op: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def matches(self, value: Any, match: Match) -> Iterator[tuple[Any, Match]]:
        if not isinstance(value, Node) or self.op not in ops_of(value):
            return
        is_open = bool(self.args) and self.args[-1] is ...
        wanted = by_name(value.target, self.args[:-1] if is_open else self.args, self.kwargs)
        given, usual = arguments(value), defaults(value.target)
        unnamed = () if is_open else given.keys() - wanted.keys()
        if wanted.keys() <= given.keys() and all(name in usual and given[name] == usual[name] for name in unnamed):
            pairs = [(pattern, given[name]) for name, pattern in wanted.items()]
            covering = dataclasses.replace(match, nodes=(*match.nodes, value))
            yield from ((value, each) for each in _all(pairs, covering))

    def roots(self) -> list[Any]:
        return [self.op]


def captured_names(part: Any) -> set[str]:
    if isinstance(part, Pattern):
        own = {part.name} if isinstance(part, _Refined) and part.name else set()
        return own | captured_names(vars(part))
    inner = part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else ()
    return set().union(*map(captured_names, inner))


def any_of(patterns: Iterable[Pattern]) -> Pattern:
    return functools.reduce(_Either, patterns)


def var(name: str | None = None) -> Pattern:
    """Any argument. A rule receives a `torch.fx.Node`, or the literal."""
    return _Anything().named(name) if name else _Anything()


def constant(name: str | None = None) -> Pattern:
    """A tensor known at compile time. A rule receives a `Constant`."""
    return _AnyConstant().named(name) if name else _AnyConstant()


def call(op: Any, /, *args: Any, **kwargs: Any) -> OpCall:
    """A call of `op`, as a pattern or as a replacement.

    In a pattern, an argument that is left out must have its default value, unless `args` ends with `...`.
    """
    return OpCall(op, args, kwargs)
