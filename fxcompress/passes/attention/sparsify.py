"""Rewrite each attention that the plan selects. A fitted layout is decided once, for all graphs of the model."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxcompress import kernels
from fxcompress.algorithms.layout_fitting import AttentionMass, Fitted
from fxcompress.errors import PlanError
from fxcompress.formats.block_index import parsed
from fxcompress.formats.block_patterns import BlockPattern
from fxcompress.formats.block_spans import Role, Sparsity
from fxcompress.graph.constants import Constants
from fxcompress.graph.nodes import module_of, op_of, operands, subgraphs
from fxcompress.graph.observe import Taps
from fxcompress.graph.patterns import OpCall, any_of, call
from fxcompress.graph.prediction import fake_of, same_size
from fxcompress.graph.rewrite import Skip, rewrite, rule
from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.passes.attention.lowering import lowered
from fxcompress.passes.attention.roles import Standing, standing_of
from fxcompress.passes.attention.sites import PRODUCTS, SOFTMAXES, Unsupported, is_attention, site_of
from fxcompress.passes.attention.spellings import SPELLINGS, allow_other_strides
from fxcompress.report import Attention
from fxcompress.selection import require_matches
from fxcompress.steps import SparseAttention

aten = torch.ops.aten

_ROOTS = any_of(call(op, ...) for op in (aten.scaled_dot_product_attention, *PRODUCTS))
_LAYOUT = AttentionCall._fields.index("layout")


def _sparse_ops(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=kernels.sparse_attention)


def _nests_attention(node: Node) -> bool:
    inner = [each for body in subgraphs(node) for each in body.graph.nodes]
    return any(
        op_of(each) in (aten.scaled_dot_product_attention, *SOFTMAXES) or _nests_attention(each) for each in inner
    )


class _Walk:
    """What is known of the attentions so far in one graph."""

    def __init__(self, module: GraphModule) -> None:
        self.names: dict[Node, str] = {}
        seen: Counter[str] = Counter()
        for node in module.graph.nodes:
            if is_attention(node) or _nests_attention(node):
                owner = module_of(node)
                self.names[node] = f"{owner}[{seen[owner]}]" if seen[owner] or not owner else owner
                seen[owner] += 1
        self.already_sparse = set(_sparse_ops(module.graph))
        self.selves: list[tuple[Any, Standing]] = []
        """The number of queries of each self-attention, and where they stand."""


class Sparsifier:
    """The order of calls is `rewrite`, run the taps, `decide`, `apply_fitted`."""

    def __init__(self, steps: Sequence[SparseAttention], constants: Constants) -> None:
        self._steps, self._constants = steps, constants
        self.is_calibrating = False
        self._entries: dict[tuple[str, str | None], Attention] = {}
        self._masses: dict[str, tuple[SparseAttention, AttentionMass]] = {}
        self.fitted: dict[str, Fitted] = {}
        self._waiting: dict[Node, str] = {}

    def rewrite(self, module: GraphModule) -> Taps:
        if not self._steps:
            return {}
        rewrite(module, SPELLINGS, self._constants)
        module.graph.eliminate_dead_code()
        walk = _Walk(module)
        if not self._entries:
            self._check_selection(list(map(module_of, walk.names)))
        pending, order = dict(walk.names), []
        for name in walk.names.values():
            self._entries.setdefault((name, None), Attention(name=name))  # holds its place in the report

        @rule(_ROOTS.where(pending.__contains__))
        def sparsify(node: Node) -> OpCall | Skip:
            name = pending.pop(node)
            try:
                replacement = self._replacement(node, name, walk)
            except Unsupported as reason:
                return self._decline(name, str(reason))
            order.append(name)
            return replacement

        rewrite(module, [sparsify], self._constants)
        for name in pending.values():
            self._decline(name, "it is inside a branch, a loop or an autocast region")
        rewrite(module, [allow_other_strides], self._constants)
        rewritten = [node for node in _sparse_ops(module.graph) if node not in walk.already_sparse]
        waiting = {node: name for node, name in zip(rewritten, order, strict=True) if name in self._masses}
        self._waiting |= waiting
        return {node: functools.partial(self._measure, name) for node, name in waiting.items()}

    def _check_selection(self, modules: list[str]) -> None:
        if not modules:
            raise PlanError(
                "The plan has a sparse_attention step, but this call of the model has no attention: no "
                "scaled_dot_product_attention, and no softmax between two matrix products."
            )
        for step in self._steps:
            require_matches(step.include, modules, "include")

    def _decline(self, name: str, reason: str) -> Skip:
        self._entries[name, reason] = Attention(name=name, reason=reason)
        return Skip(reason)

    def _replacement(self, root: Node, name: str, walk: _Walk) -> OpCall:
        steps = [step for step in self._steps if step.selects([module_of(root)])]
        if len(steps) > 1:
            raise PlanError(f"More than one sparse_attention step selects {name!r}. Exclude it from all but one.")
        if not steps:
            raise Unsupported("the plan does not select it")
        site = site_of(root, self._constants)
        earlier = {*walk.names, *_sparse_ops(root.graph)}
        standing, queries = standing_of(site, earlier), fake_of(site.query).shape[-2]
        if not standing.is_cross:
            walk.selves.append((queries, standing))
        elif not steps[0].cross:
            raise Unsupported("it is cross-attention, which needs cross=True")
        else:  # in a decoder with a cache, these queries stand where those of its self-attention do
            offsets = (each.offset for count, each in reversed(walk.selves) if same_size(count, queries))
            standing = standing._replace(offset=next(offsets, 0))
        lowering, pattern = lowered(root, site, standing), self._pattern(steps[0], name)
        try:
            pattern.period(1 if pattern.is_uniform else int(lowering.heads))
        except ValueError as error:
            raise PlanError(f"{name}: {error}.") from None
        role: Role = (
            "cross" if standing.is_cross else "causal" if standing.is_causal or pattern.unidirectional else "plain"
        )
        entry = Attention(name=name, layout=pattern.config, masks=lowering.masks(standing.is_causal))
        if self._entries[name, None].layout is None:
            self._entries[name, None] = entry
        return lowering.replacement(str(Sparsity(pattern, role)))

    def _pattern(self, step: SparseAttention, name: str) -> BlockPattern:
        if name in self.fitted:
            return self.fitted[name].pattern
        if step.is_fitted and not self.is_calibrating:
            raise Unsupported("no calibration batch reached it")
        if step.is_fitted:
            self._masses.setdefault(name, (step, AttentionMass(step.block)))
        return step.pattern

    def _measure(self, name: str, *arguments: Any) -> None:
        seen = AttentionCall(*arguments)
        self._masses[name][1].add(seen, padded_queries=parsed(seen.layout).role != "cross")

    def decide(self) -> None:
        while self._masses:
            name, (step, mass) = self._masses.popitem()
            if not mass.is_empty:
                self.fitted[name] = fitted = mass.fit(step)
                update = {"layout": fitted.pattern.config, "mass": fitted.mass}
                self._entries[name, None] = self._entries[name, None].model_copy(update=update)

    def apply_fitted(self, module: GraphModule) -> None:
        waiting = [node for node in self._waiting if node.graph is module.graph]
        for node in waiting:
            if fitted := self.fitted.get(self._waiting.pop(node)):
                node.update_arg(_LAYOUT, str(parsed(operands(node)[_LAYOUT])._replace(pattern=fitted.pattern)))
        if waiting:
            module.recompile()

    def entries(self) -> Iterator[Attention]:
        return (entry for entry in self._entries.values() if entry.layout or entry.reason)
