"""Find the inner values at which a student is compared with its teacher: blocks' outputs and attention scores."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxcompress.errors import PlanError
from fxcompress.graph.blocks import Run, reads_a_layer, runs
from fxcompress.graph.capture import Captured
from fxcompress.graph.nodes import ancestors, arguments, changes_after, fake, module_of, op_of, operands
from fxcompress.graph.padding import common_start
from fxcompress.passes.attention.sites import PRODUCTS, SOFTMAXES, is_attention
from fxcompress.report import Pruned
from fxcompress.selection import is_within

aten = torch.ops.aten


class Mark(NamedTuple):
    kind: Literal["entry", "block", "attention"]
    name: str
    """Of a stack, one of its blocks, or the module that attends."""
    call: int = 0


def attention_scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    """What `scaled_dot_product_attention` takes the softmax of."""
    key = key if key.ndim < 3 else key.repeat_interleave(max(1, query.shape[-3] // key.shape[-3]), -3)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return (
        scores if mask is None else scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    )


def _scores(attention: Node) -> Node:
    if op_of(attention) in PRODUCTS:
        around = ancestors(operands(attention)[0], stop=lambda node: op_of(node) in SOFTMAXES)
        return operands(max(node for node in around if op_of(node) in SOFTMAXES))[0]
    settings = arguments(attention)
    with attention.graph.inserting_before(attention):
        names = "query", "key", "attn_mask", "is_causal", "scale"
        return attention.graph.call_function(attention_scores, tuple(settings[name] for name in names))


def _exit(run: Run) -> Node | None:
    """None for what is left of a dropped block, such as the position bias that it makes for the others."""
    inside = set(run.nodes)
    leaving = (node for node in reversed(run.nodes) if isinstance(fake(node), Tensor) and not {*node.users} <= inside)
    return run.exit or next((node for node in leaving if reads_a_layer(node, inside)), None)


def _unchanging(node: Node) -> Node:
    if not changes_after(node, node):
        return node
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta = dict(node.meta)
    return copy


@dataclass(frozen=True)
class Marker:
    stacks: Mapping[str, list[str]]
    marks_attention: bool = False
    copies: bool = False
    """Whether the values are read after the whole graph has run, and may have written to them."""

    def _blocks(self, graph: Graph) -> Iterator[tuple[Mark, Node]]:
        outer: list[str] = []
        for stack, blocks in self.stacks.items():
            found = {} if any(is_within(stack, each) for each in outer) else runs(graph, blocks)
            outer += [stack] * bool(found)
            found = {block: calls for block, calls in found.items() if any(map(_exit, calls))}
            for number, run in enumerate(next(iter(found.values()), ())):
                yield from [(Mark("entry", stack, number), run.entry)] if run.entry else ()
            for block, calls in found.items():
                yield from ((Mark("block", block, at), node) for at, run in enumerate(calls) if (node := _exit(run)))

    def __call__(self, graph: Captured) -> dict[Mark, Node]:
        marks, seen = dict(self._blocks(graph.module.graph)), Counter[str]()
        for node in [node for node in graph.module.graph.nodes if self.marks_attention and is_attention(node)]:
            marks[Mark("attention", module_of(node), seen[module_of(node)])] = _scores(node)
            seen[module_of(node)] += 1
        return {mark: _unchanging(node) if self.copies else node for mark, node in marks.items()}


def pairs(student: Sequence[Mark], teacher: Sequence[Mark]) -> dict[Mark, Mark]:
    """Each goes with its namesake. But the last block goes with the teacher's last, which later layers expect."""

    def last_ones(marks: Sequence[Mark]) -> dict[tuple[str, int], Mark]:
        return {(each.name.rpartition(".")[0], each.call): each for each in marks if each.kind == "block"}

    ends = last_ones(teacher)
    found = {each: each for each in student if each in teacher}
    return found | {mark: ends[stack] for stack, mark in last_ones(student).items() if stack in ends}


def aligned(value: Tensor, shape: torch.Size, mark: Mark, pruned: Sequence[Pruned]) -> Tensor:
    """A teacher's value without the heads or channels that the student has lost."""
    for axis, (whole, size) in enumerate(zip(value.shape, shape, strict=True)):
        if whole != size:
            fitting = [each for each in pruned if each.unit != "layers" and whole * len(each.kept) == each.count * size]
            if not fitting:
                raise PlanError(
                    f"The student's {mark.name!r} cannot be compared with the teacher's. Use only `output`."
                )
            nearest = max(fitting, key=lambda each: max(common_start(name, f"{mark.name}.") for name in each.names))
            kept = torch.tensor(nearest.kept, device=value.device)
            # Heads may share their axis with the batch.
            value = value.unflatten(axis, (-1, nearest.count)).index_select(axis + 1, kept).flatten(axis, axis + 1)
    return value
