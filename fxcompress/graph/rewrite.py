"""Rules, and the driver that makes every edit to a graph."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._ops import OpOverloadPacket
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node, map_arg

from fxcompress.errors import RuleError
from fxcompress.graph.constants import Constant, Constants
from fxcompress.graph.nodes import fake, is_written, module_of, op_name, share_memory, writes
from fxcompress.graph.patterns import Match, OpCall, Pattern, captured_names, ops_of
from fxcompress.graph.prediction import predict, same_sizes, size_as_call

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
    editor, most_nodes = _Editor(module, constants), _MOST_GROWTH * len(module.graph.nodes)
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


class _Editor:
    def __init__(self, module: GraphModule, constants: Constants) -> None:
        self._module, self._graph, self._constants = module, module.graph, constants
        self._fake_mode = detect_fake_mode([node.meta.get("val") for node in self._graph.nodes]) or FakeTensorMode()

    def attempt(self, rule: Rule, node: Node) -> Skip | bool:
        """Whether the rule was applied, or why not."""
        outcome: Skip | bool = False
        for _, match in rule.pattern.matches(node, Match(self._constants)):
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
        with self._graph.inserting_before(old):
            new = self._build(replacement, rule, old)
        if not same_shape_and_type(fake(old), fake(new)):
            raise RuleError(f"{rule.name} replaced {old.name}, {_describe(fake(old))}, by {_describe(fake(new))}.")
        old.replace_all_uses_with(new, lambda user: user is not new)
        self._erase(old)
        return True

    def _build(self, part: Any, rule: Rule, old: Node) -> Any:
        if isinstance(part, Constant):
            return part.node
        if isinstance(part, list | tuple):
            return [self._build(item, rule, old) for item in part]
        if isinstance(part, torch.SymInt):
            return self._build(size_as_call(part.node.expr, self._graph), rule, old)
        if isinstance(part, Tensor):
            key = self._constants.intern(part, f"{module_of(old)}.{rule.name}".lstrip("."))
            tensor = self._constants.tensors[key]
            if not hasattr(self._module, key):
                self._module.register_buffer(key, tensor)
            node = self._graph.get_attr(key)
            with self._fake_mode:
                node.meta["val"] = torch.empty(tensor.shape, dtype=tensor.dtype)
            return node
        if not isinstance(part, OpCall):
            return part
        args = tuple(self._build(part.args, rule, old))
        kwargs = {name: self._build(value, rule, old) for name, value in part.kwargs.items()}
        fake_args, fake_kwargs = map_arg((args, kwargs), fake)
        op = part.op
        try:
            if isinstance(op, OpOverloadPacket):
                op = getattr(op, torch._C._jit_resolve_packet(op._qualified_op_name, *fake_args, **fake_kwargs))
            value = predict(self._fake_mode, op, fake_args, fake_kwargs)
        except Exception as error:
            raise RuleError(f"{rule.name} made an invalid call of {op_name(op)} for {old.name}: {error}") from error
        node = self._graph.call_function(op, args, kwargs, name=op_name(op).rpartition(".")[2])
        node.meta.update(val=value, module=module_of(old))
        return node

    def _erase(self, root: Node) -> None:
        """Remove a node, and whatever only it needed."""
        pending = [root]
        while pending:
            node = pending.pop()
            inputs = node.all_input_nodes
            self._graph.erase_node(node)
            pending += [each for each in inputs if not each.users and not each.is_impure()]

    def finish(self) -> None:
        used = {node.target for node in self._graph.find_nodes(op="get_attr")}
        for key in [*self._module._parameters, *self._module._buffers]:
            if key not in used:
                delattr(self._module, key)
        self._module.recompile()


def _would_share_a_write(old: Node, replacement: Node | Constant | Tensor) -> bool:
    """Whether a result that was a fresh tensor would become one that exists already, while either is written."""
    if isinstance(replacement, Node):
        was_alias = isinstance(fake(old), Tensor) and share_memory(fake(old), fake(replacement))
        return not was_alias and (is_written(old) or is_written(replacement))
    return is_written(old)
