"""Read one attention out of the graph, whether it is a single op or written out by hand."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxcompress.graph.constants import Constants
from fxcompress.graph.nodes import arguments, changes_after, fake, op_name, op_of, operands
from fxcompress.graph.patterns import call
from fxcompress.graph.prediction import fake_of, is_one, same_size, same_sizes
from fxcompress.graph.views import CASTS, COPIES, RESHAPES, swaps_last_axes
from fxcompress.passes.attention.masks import MaskReader
from fxcompress.passes.attention.ramps import Limit
from fxcompress.passes.attention.terms import Part, Term, full_shape, move_of, with_leading

aten = torch.ops.aten

SOFTMAXES = (aten.softmax, aten._softmax, aten.special_softmax, aten._safe_softmax)
PRODUCTS = (aten.matmul, aten.bmm, aten.mm)
_FLOORS = (aten.max, aten.maximum, aten.clamp_min, aten.clamp)
_LONGEST_CHAIN = 24


class Unsupported(Exception):
    """Why an attention stays dense."""


@dataclass(frozen=True)
class Site:
    """softmax(scale * query @ key.mT + terms) @ value. The leading axes of all of them broadcast together."""

    query: Part
    key: Part
    value: Any
    sources: tuple[Node, ...]
    """The nodes behind query, key and value."""
    scale: float | None = 1.0
    terms: tuple[Term, ...] = ()


def _leads_to(node: Any, ops: tuple[Any, ...]) -> bool:
    """Whether one of these ops made a tensor with the same rows from which this one is computed."""
    level = {node} if isinstance(fake_of(node), torch.Tensor) else set()
    for _ in range(_LONGEST_CHAIN):
        if any(op_of(each) in ops for each in level):
            return True
        level = {
            source
            for each in level
            if op_of(each) not in (aten.linear, *PRODUCTS)
            for source in each.all_input_nodes
            if isinstance(fake(source), torch.Tensor) and fake(source).ndim >= 2
            if _same_matrix(source, each) or op_of(each) in (aten.cat, aten.slice)
        }
    return False


def _same_matrix(first: Node, second: Node) -> bool:
    return same_sizes(fake(first).shape[-2:], fake(second).shape[-2:])


def holds_scores(node: Any) -> bool:
    return _leads_to(node, (*PRODUCTS, aten.baddbmm))


def holds_weights(node: Any) -> bool:
    return _leads_to(node, SOFTMAXES) and holds_scores(node)


def is_attention(node: Node) -> bool:
    if op_of(node) not in PRODUCTS:
        return op_of(node) == aten.scaled_dot_product_attention
    return holds_weights(operands(node)[0])


def site_of(root: Node, constants: Constants) -> Site:
    masks = MaskReader(constants)
    if op_of(root) in PRODUCTS:
        site = _Chain(masks).weights(operands(root)[0], root)
        return _with_shared_heads(
            dataclasses.replace(site, value=operands(root)[1], sources=(*site.sources, operands(root)[1]))
        )
    settings = arguments(root)
    if settings["dropout_p"]:
        raise Unsupported("it has dropout, even in eval mode")
    terms = [] if settings["attn_mask"] is None else masks.terms(settings["attn_mask"])
    tensors = settings["query"], settings["key"], settings["value"]
    limits = [Limit(1, 0)] if settings["is_causal"] else []
    return _with_shared_heads(Site(*tensors, tensors, settings["scale"], (*terms, *limits)))


def _before_copies(part: Any) -> Any:
    while op_of(part) in COPIES:
        part = part.args[0]
    return part


def before_repeating(part: Any) -> Part | None:
    """The key or value heads that were each copied for a group of query heads."""
    part = _before_copies(part)
    if op_of(part) == aten.repeat_interleave and fake(part).ndim == 4:
        is_even = not isinstance(fake_of(part.args[1]), torch.Tensor) and arguments(part)["dim"] in (1, -3)
        return part.args[0] if is_even else None
    if op_of(part) not in RESHAPES or fake(part).ndim != 4:
        return None
    copied = _before_copies(part.args[0])
    if op_of(copied) != aten.expand or fake(copied).ndim != 5 or not _same_matrix(copied, part):
        return None
    single = copied.args[0]
    shapes = fake(single).shape, [*fake(copied).shape[:2], 1, *fake(part).shape[2:]]
    return (
        call(aten.squeeze, single, 2) if same_sizes(*shapes) and same_size(shapes[0][0], fake(part).shape[0]) else None
    )


def _with_shared_heads(site: Site) -> Site:
    key, value = before_repeating(site.key), before_repeating(site.value)
    if key is None or value is None or not same_size(fake_of(key).shape[1], fake_of(value).shape[1]):
        return site
    return dataclasses.replace(site, key=key, value=value)


class _Chain:
    """Walks back from the weights that multiply the values, through the softmax, to the product of queries and keys."""

    def __init__(self, masks: MaskReader) -> None:
        self._masks = masks

    def weights(self, node: Node, reader: Node) -> Site:
        self._check_private(node, reader, "the model uses its weights for something else, or returns them")
        if op_of(node) not in SOFTMAXES:
            return self._through_view(node, self.weights, "between its softmax and the values")
        if operands(node)[1] not in (-1, fake(node).ndim - 1):
            raise Unsupported("its softmax is not over the keys")
        return self._scores(operands(node)[0], node)

    def _check_private(self, node: Node, reader: Node, reason: str, *harmless: Any) -> None:
        if any(user is not reader and op_of(user) not in (aten.sym_size, *harmless) for user in node.users):
            raise Unsupported(reason)
        if any(changes_after(each, node) for each in node.all_input_nodes):
            raise Unsupported("the model writes to one of its operands in place")

    def _through_view(self, node: Node, walk: Callable[[Node, Node], Site], place: str) -> Site:
        op, source = op_of(node), node.all_input_nodes[0]
        if op in COPIES or (op in CASTS and fake(node).is_floating_point()):
            return walk(source, node)
        if op not in RESHAPES or not (move := move_of(node)):
            raise Unsupported(f"it has {op_name(node.target)} {place}")
        site, leading = walk(source, node), (fake(source).shape[:-2], fake(node).shape[:-2])
        query, key = (with_leading(each, *leading) for each in (site.query, site.key))
        return dataclasses.replace(site, query=query, key=key, terms=tuple(map(move, site.terms)))

    def _scores(self, node: Node, reader: Node) -> Site:
        self._check_private(node, reader, "the model uses its scores for something else", aten.amax, aten.max)
        op, settings = op_of(node), arguments(node)
        if op in PRODUCTS or op == aten.baddbmm:
            return self._product(node)
        if (kept := self._masks.kept_by(node)) and holds_scores(kept[0]):
            return _with_terms(self._scores(kept[0], node), kept[1])
        if (
            op in (aten.add, aten.sub, aten.mul, aten.div)
            and settings.get("alpha", 1) == 1
            and "rounding_mode" not in settings
        ):
            orders = (operands(node), operands(node)[::-1]) if op in (aten.add, aten.mul) else (operands(node),)
            for scores, other in orders:
                if holds_scores(scores) and (site := self._combined(node, scores, other)):
                    return site
        if (
            op in _FLOORS
            and self._masks.hides(settings.get("min", settings.get("other")))
            and settings.get("max") is None
        ):
            return self._scores(operands(node)[0], node)
        return self._through_view(node, self._scores, "between its scores and the softmax")

    def _product(self, node: Node) -> Site:
        left, right = operands(node)[-2:]
        if min(fake(left).ndim, fake(right).ndim) < 2:
            raise Unsupported("its queries or keys are a single vector")
        key = right.all_input_nodes[0] if swaps_last_axes(right) else call(aten.mT, right)
        site = Site(left, key, None, (left, right))
        if op_of(node) != aten.baddbmm:
            return site
        settings = arguments(node)
        site = self._scaled(site, settings["alpha"], divides=False)
        addends = self._masks.terms(settings["self"]) if settings["beta"] != 0 else []
        return _with_terms(site, [_times(term, settings["beta"]) for term in addends])

    def _combined(self, node: Node, scores: Node, other: Any) -> Site | None:
        op, value = op_of(node), fake_of(other)
        is_per_row = not isinstance(value, torch.Tensor) or is_one(full_shape(other, 1)[-1])
        if op == aten.add:
            return _with_terms(self._scores(scores, node), self._masks.added(other))
        if op == aten.sub:
            # Softmax ignores what is taken from a whole row, which is usually its peak.
            return _with_terms(self._scores(scores, node), [] if is_per_row else self._masks.added(other, sign=-1))
        return self._scaled(self._scores(scores, node), other, op == aten.div) if is_per_row else None

    def _scaled(self, site: Site, factor: Any, divides: bool) -> Site:
        number = self._masks.number(factor)
        if number is not None and number > 0:
            number = 1 / number if divides else number
            terms = tuple(_times(term, number) for term in site.terms)
            return dataclasses.replace(site, scale=(site.scale or 1) * number, terms=terms)
        if site.terms:
            raise Unsupported("it scales its scores after masking them, by a factor that is not known to be positive")
        return dataclasses.replace(site, query=call(aten.div if divides else aten.mul, site.query, factor))


def _times(term: Term, factor: Any) -> Term:
    is_addend = not isinstance(term, Limit) and fake_of(term).dtype != torch.bool
    return call(aten.mul, term, factor) if is_addend and factor != 1 else term


def _with_terms(site: Site, terms: list[Term]) -> Site:
    return dataclasses.replace(site, terms=(*site.terms, *terms))
