"""Turn activations by a Hadamard matrix, which spreads outliers over their neighbours, and fold that into the weights.

Each block of channels is turned alike, by a matrix that is its own inverse and keeps sums and lengths. So the turn
passes through residual adds, layer norm, RMS norm and attention's values. Where a value meets any other op, it is
turned back first, so the result is the same in every graph.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import networkx
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress.graph.channels import ATTENTIONS, PRODUCTS, READ_NO_VALUES
from fxcompress.graph.constants import Constants, View, as_constant, readers
from fxcompress.graph.editing import Editor
from fxcompress.graph.layers import FUSED_NORMS, Affine, affine_of, weight_of, width_of
from fxcompress.graph.nodes import arguments, fake, is_written, op_of, operands
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.prediction import long_axes
from fxcompress.graph.views import CASTS, COPIES, RESHAPES, swapped_axes
from fxcompress.passes.ledger import Ledger

aten = torch.ops.aten

_BLOCKS = 64, 16
_SIDES_PER_TURN = 4
"""Weights' sides that a turn must serve for each place at which it has to be done as the model runs."""


def hadamard(size: int) -> Tensor:
    """For a power of 4. Every row adds up to 1."""
    return functools.reduce(torch.kron, [0.5 - torch.eye(4)] * (size.bit_length() // 2))


def turned(values: Tensor, block: int | None) -> Tensor:
    return values if block is None else (values.unflatten(-1, (-1, block)) @ hadamard(block).to(values)).flatten(-2)


def _is_last(node: Node, axes: Any) -> bool:
    count = fake(operands(node)[0]).ndim
    return [axis % count for axis in ([axes] if isinstance(axes, int) else axes or ())] == [count - 1]


def _carried(node: Node) -> list[Node]:
    """The inputs that, all turned, give the turned result."""
    op, inputs, settings, width = op_of(node), operands(node), arguments(node), width_of(node)
    if not width or width % _BLOCKS[-1] or not fake(node).is_floating_point() or is_written(node):
        return []
    if op in (aten.add, aten.sub):
        return list(inputs) if all(width_of(each) == width for each in inputs) else []
    if op in (aten.mul, aten.div) and not settings.get("rounding_mode"):
        wide = [each for each in inputs if isinstance(each, Node) and long_axes(each)[-1:] == [-1]]
        return wide if len(wide) == 1 and (op == aten.mul or wide[0] is inputs[0]) else []
    if op in ATTENTIONS or op in PRODUCTS:
        value = settings["value"] if op in ATTENTIONS else inputs[1]
        return [value] if inputs.count(value) == 1 and fake(value).ndim > 1 else []
    keeps_blocks = (
        op in (*COPIES, *CASTS, *RESHAPES, aten.neg)
        or (op == aten.expand and width_of(inputs[0]) == width)
        or (op in (aten.slice, aten.select) and not _is_last(node, settings["dim"]))
        or (op in FUSED_NORMS and len(inputs[1]) == 1 and not settings["weight"] and not settings.get("bias"))
        or (swapped_axes(node) or [0])[-1] == fake(node).ndim - 1 > 0
    )
    is_whole = keeps_blocks and node.target != aten.view.dtype and (width_of(inputs[0]) or 1) % _BLOCKS[-1] == 0
    return [inputs[0]] if is_whole and fake(inputs[0]).is_floating_point() else []


def _ignores_turn(node: Node) -> bool:
    """Of its first input."""
    if op_of(node) == aten.pow and operands(node)[1] == 2:
        return all(
            op_of(user) in (aten.mean, aten.sum) and _is_last(user, arguments(user).get("dim")) for user in node.users
        )
    return op_of(node) in READ_NO_VALUES


class _Turn(NamedTuple):
    """A weight's replacement. A block of None leaves that side as it is."""

    key: str
    rows: int | None
    columns: int | None
    norm: tuple[object, ...] | None
    """The `identity` of the norm whose constants it has taken in."""
    gain: Tensor
    shift: Tensor


def _unturned(constants: Constants, turn: _Turn, view: View, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    whole, matrix = torch.empty(shape, dtype=dtype), constants.value(turn.key).detach().float()
    view.of(whole).copy_(turned(turned(matrix.T, turn.rows).T, turn.columns) / turn.gain)
    return whole


class Rotator:
    """The order of calls is `decide` once, then `apply` for each graph."""

    def __init__(self, ledger: Ledger, is_selected: Callable[[str], bool]) -> None:
        self._ledger, self._constants, self._is_selected = ledger, ledger.constants, is_selected
        self.turns: dict[View, _Turn] = {}

    def _weight_of(self, node: Node) -> View | None:
        return weight_of(node, self._constants, aten.linear.default, aten.embedding.default)

    def _layers(self, modules: Sequence[GraphModule]) -> dict[View, list[Node]]:
        """The calls of each selected weight that is read whole, in one way, and by nothing else."""
        uses: dict[str, list[tuple[Node, Node]]] = defaultdict(list)
        for source in (node for module in modules for node in module.graph.find_nodes(op="get_attr")):
            uses[source.target] += readers(source)
        layers = {}
        for key, pairs in uses.items():
            calls = [reader for reader, _ in pairs]
            view, *others = {self._weight_of(reader) for reader in calls} or {None}
            if view and not others and view.key == key and len(view.shape) == 2 and self._is_selected(key):
                biases = [arguments(node).get("bias") for node in calls]
                are_plain = all(
                    bias is None or (as_constant(bias, self._constants) and fake(bias).shape == view.shape[:1])
                    for bias in biases
                )
                if are_plain and math.prod(view.shape) == self._constants.tensors[key].numel():
                    layers[view] = calls
        return layers

    def _norms(self, layers: dict[View, list[Node]]) -> dict[View, list[Affine]]:
        """For each weight that can take in the constants of the norm before it, that norm at each of its calls."""
        norms = {}
        for view, calls in layers.items():
            found = [
                affine_of(operands(node)[0], self._constants) if op_of(node) == aten.linear else None for node in calls
            ]
            affines = [each for each in found if each and not is_written(each.node)]
            if (
                len(affines) == len(calls)
                and len({each.identity for each in affines}) == 1
                and affines[0].weight.value.all()
            ):
                norms[view] = affines
        return norms

    def decide(self, modules: Sequence[GraphModule]) -> None:
        layers = self._layers(modules)
        norms, joined = self._norms(layers), networkx.utils.UnionFind()
        served: set[tuple[Node, Node]] = set()
        made: set[Node] = set()
        for view, calls in layers.items():
            for number, node in enumerate(calls):
                made.add(node)
                joined.union(node, (view, "rows" if op_of(node) == aten.linear else "columns"))
                if op_of(node) == aten.linear:
                    norm = norms[view][number] if view in norms else None
                    joined.union(norm.source if norm else operands(node)[0], (view, "columns"))
                    if norm is None or all(self._weight_of(user) in norms for user in norm.node.users):
                        served.add((norm.source, norm.node) if norm else (operands(node)[0], node))
        for node in (node for module in modules for node in module.graph.nodes):
            for source in _carried(node):
                joined.union(node, source)
                served.add((source, node))
                made.add(node)
        blocks: dict[object, int] = {}
        for members in joined.to_sets():
            nodes, sides = (
                [each for each in members if isinstance(each, Node)],
                [each for each in members if isinstance(each, tuple)],
            )
            width = math.gcd(*(width_of(node) or 1 for node in nodes))
            leaks = [
                node
                for node in nodes
                if node not in made
                or is_written(node)
                or any((node, user) not in served and not _ignores_turn(user) for user in node.users)
            ]
            most = max(sum(node.graph is module.graph for node in leaks) for module in modules)
            if width % _BLOCKS[-1] == 0 and _SIDES_PER_TURN * most <= len(sides):
                blocks |= dict.fromkeys(sides, next(block for block in _BLOCKS if width % block == 0))
        for view in layers:
            rows, columns = blocks.get((view, "rows")), blocks.get((view, "columns"))
            if rows or columns:
                self._turn(view, rows, columns, norms[view][0] if columns and view in norms else None)

    def _turn(self, view: View, rows: int | None, columns: int | None, norm: Affine | None) -> None:
        old = self._constants.value(view.key).detach()
        matrix, gain = view.of(old).float(), norm.weight.value.float().clone() if norm else torch.ones(view.shape[1])
        addend = norm.bias.value.float() if norm and norm.bias else torch.zeros(view.shape[1])
        key = self._ledger.substitute(
            view.key, turned(turned(matrix * gain, columns).T, rows).T.to(old.dtype), "rotated"
        )
        turn = self.turns[view] = _Turn(key, rows, columns, norm and norm.identity, gain, matrix @ addend)
        self._ledger.restorers[view.key] = functools.partial(
            _unturned, self._constants, turn, view, old.shape, old.dtype
        )

    def apply(self, module: GraphModule) -> None:
        if not self.turns:
            return
        turning = _Turning(module, self._constants)
        for node in list(module.graph.nodes):
            view = self._weight_of(node)
            if view and view in self.turns:
                turning.layer(node, self.turns[view])
            else:
                turning.carry(node)
        module.graph.eliminate_dead_code()
        turning.finish()


class _Turning(Editor):
    def __init__(self, module: GraphModule, constants: Constants) -> None:
        super().__init__(module, constants)
        self._twins: dict[tuple[Node, int], Node] = {}
        """Each value's turned form, by block."""
        self._bare_norms: dict[Node, Node] = {}

    def _turned(self, before: Node, node: Node, block: int) -> Node:
        if (node, block) in self._twins:
            return self._twins[node, block]
        blocks = call(aten.unflatten.int, node, -1, [(width_of(node) or 0) // block, block])
        product = call(aten.matmul.default, blocks, hadamard(block).to(fake(node).dtype))
        twin = self.build(before, call(aten.flatten.using_ints, product, -2), "hadamard")
        self._twins |= {} if is_written(node) else {(node, block): twin}
        return twin

    def _replace(self, old: Node, new: OpCall, block: int | None) -> None:
        """Whoever cannot use the turned value gets it turned back. The rest of that work is dead code."""
        plain = twin = self.build(old, new, "rotated")
        if block:
            plain = self._turned(old, twin, block)
            self._twins |= {} if is_written(old) else {(plain, block): twin}
        old.replace_all_uses_with(plain)
        self.graph.erase_node(old)

    def carry(self, node: Node) -> Node:
        """Returns what stands for the node now."""
        sources, following = _carried(node), node.next
        for block in _BLOCKS:
            if _ignores_turn(node) and (operands(node)[0], block) in self._twins:
                node.update_arg(0, self._twins[operands(node)[0], block])
            fits = all((width_of(each) or 1) % block == 0 for each in (node, *sources))
            if fits and any((each, block) in self._twins for each in sources):
                settings = (self._turned(node, each, block) if each in sources else each for each in operands(node))
                self._replace(node, call(node.target, *settings, **node.kwargs), block)
                return following.prev
        return node

    def layer(self, node: Node, turn: _Turn) -> None:
        """A call that is unlike those on which the turn was decided keeps the weight as it was."""
        weight, dtype = self.constants.tensors[turn.key], fake(node).dtype
        if op_of(node) == aten.embedding:
            if not turn.rows and not turn.norm:
                self._replace(node, call(node.target, weight, operands(node)[1]), turn.columns)
            return
        x, old_bias = operands(node)[0], arguments(node)["bias"]
        bias = as_constant(old_bias, self.constants)
        if old_bias is not None and (not bias or bias.shape != turn.shift.shape):
            return
        if turn.norm:
            norm = affine_of(x, self.constants)
            if not norm or norm.identity != turn.norm or is_written(x):
                return
            x = self._bare(norm)
        x = self._turned(node, x, turn.columns) if turn.columns else x
        shift = turned(turn.shift + (bias.value if bias else 0), turn.rows).to(dtype)
        self._replace(node, call(aten.linear.default, x, weight, shift if bias or shift.any() else None), turn.rows)

    def _bare(self, norm: Affine) -> Node:
        if norm.node not in self._bare_norms:
            bare = norm.with_constants(None, None)
            self._bare_norms[norm.node] = bare if isinstance(bare, Node) else self.carry(self.build(norm.node, bare))
        return self._bare_norms[norm.node]
