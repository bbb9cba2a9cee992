"""Rules, and the driver that makes every edit to a graph."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress.errors import RuleError
from fxcompress.graph.constants import Constant, Constants
from fxcompress.graph.editing import Editor, InvalidCall
from fxcompress.graph.nodes import fake, is_written, module_of, share_memory, writes
from fxcompress.graph.patterns import Match, OpCall, Pattern, captured_names, ops_of
from fxcompress.graph.prediction import same_sizes

_MOST_SWEEPS = 16
_MOST_GROWTH = 128


@dataclass(frozen=True)
class Skip:
    """A rule's answer when it matches but should not apply."""

    reason: str


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    function: Callable[..., Any]
    parameters: tuple[str, ...]


def rule(pattern: Pattern) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function that returns a replacement or a `Skip`.

    The function's parameters are capture names, and `node` for the matched call. A capture of an alternative that
    did not match is None. A replacement is a capture, a new tensor, or a `call` over those and literals.

        @rule(call(aten.mul, var("x"), 1))
        def drop_times_one(x):
            return x
    """
    if not isinstance(pattern, Pattern) or not pattern.roots():
        raise RuleError("A rule's pattern must start with call(...).")

    def decorate(function: Callable[..., Any]) -> Rule:
        parameters = tuple(inspect.signature(function).parameters)
        for name in set(parameters) - captured_names(pattern) - {"node"}:
            raise RuleError(f"{function.__name__} takes {name!r}, which its pattern does not capture.")
        return Rule(function.__name__, pattern, function, parameters)

    return decorate


@dataclass(frozen=True)
class Declined:
    rule: str
    node: Node
    reason: str

    def __str__(self) -> str:
        return f"{self.rule} skipped {self.node.name} in '{module_of(self.node)}': {self.reason}"


def rewrite(module: GraphModule, rules: Sequence[Rule], constants: Constants) -> list[Declined]:
    """Apply rules until none applies, earlier rules first. Returns the matches that were left alone."""
    by_op = defaultdict(list)
    for position, each in enumerate(rules):
        for op in each.pattern.roots():
            by_op[op].append(position)
    editor, most_nodes = _Rewriter(module, constants), _MOST_GROWTH * len(module.graph.nodes)
    for _ in range(_MOST_SWEEPS):
        declined, applied = [], set()
        for node in list(module.graph.nodes):
            for position in sorted({position for op in ops_of(node) for position in by_op[op]}):
                outcome = editor.attempt(rules[position], node)
                if isinstance(outcome, Skip):
                    declined.append(Declined(rules[position].name, node, outcome.reason))
                elif outcome:
                    applied.add(rules[position].name)
                    break
        if not applied:
            editor.finish()
            return declined
        if len(module.graph.nodes) > most_nodes:
            break
    raise RuleError(f"These rules keep matching their own results: {', '.join(sorted(applied))}.")


def _hazard(match: Match) -> Skip | None:
    """Why a match of several nodes cannot become one replacement at its root."""
    root, *inner = match.nodes
    for node in inner:
        if any(user not in match.nodes for user in node.users):
            return Skip(f"{node.name} is also used outside the match")
    pending, current = set(inner), root
    while pending:
        current = current.prev
        pending.discard(current)
        if writes(current) and current not in inner:
            return Skip(f"{current.name} writes to a tensor in the middle of the match")
    return None


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def same_shape_and_type(old: Any, new: Any) -> bool:
    if not isinstance(old, Tensor) or not isinstance(new, Tensor):
        return isinstance(old, Tensor) == isinstance(new, Tensor)
    return old.dtype == new.dtype and same_sizes(old.shape, new.shape)


class _Rewriter(Editor):
    def attempt(self, rule: Rule, node: Node) -> Skip | bool:
        """Whether the rule was applied, or why not."""
        outcome: Skip | bool = False
        for _, match in rule.pattern.matches(node, Match(self.constants)):
            captures = {"node": node, **match.captures}
            replacement = _hazard(match) or rule.function(**{name: captures.get(name) for name in rule.parameters})
            outcome = replacement if isinstance(replacement, Skip) else self._replace(rule, node, replacement)
            if outcome is True:
                break
        return outcome

    def _replace(self, rule: Rule, old: Node, replacement: Any) -> Skip | bool:
        if not isinstance(replacement, OpCall | Node | Constant | Tensor):
            raise RuleError(f"{rule.name} must return a replacement or a Skip, not {replacement!r}.")
        if not isinstance(replacement, OpCall) and _would_share_a_write(old, replacement):
            return Skip("the graph writes to one of two tensors that would become one")
        try:
            new = self.build(old, replacement, rule.name)
        except InvalidCall as error:
            raise RuleError(f"{rule.name} made {error}") from error.__cause__
        if not same_shape_and_type(fake(old), fake(new)):
            raise RuleError(f"{rule.name} replaced {old.name}, {_describe(fake(old))}, by {_describe(fake(new))}.")
        old.replace_all_uses_with(new, lambda user: user is not new)
        self.erase(old)
        return True


def _would_share_a_write(old: Node, replacement: Node | Constant | Tensor) -> bool:
    """Whether a result that was a fresh tensor would become one that exists already, while either is written."""
    if isinstance(replacement, Node):
        was_alias = isinstance(fake(old), Tensor) and share_memory(fake(old), fake(replacement))
        return not was_alias and (is_written(old) or is_written(replacement))
    return is_written(old)
