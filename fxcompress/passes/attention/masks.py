"""Take apart the graph that builds a mask.

Nearly every step of one has two values: one where some conditions all hold, and one elsewhere. To learn what an
elementwise op makes of such tensors, it is run on their values, so no spelling needs a rule of its own.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fxcompress.graph.constants import Constants, as_constant
from fxcompress.graph.nodes import arguments, fake, op_of, operands, writes
from fxcompress.graph.patterns import call
from fxcompress.graph.prediction import fake_of, is_one, long_axes
from fxcompress.graph.views import CASTS, reads_stable_values
from fxcompress.kernels.attention_call import HIDING
from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.passes.attention.ramps import Limit, limits_of, ramp_of
from fxcompress.passes.attention.terms import Part, Term, move_of

aten = torch.ops.aten

FILLS = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full), "fill_value"),
    **{aten.fill: "value", aten.scalar_tensor: "s"},
}
_UNTAGGED_ELEMENTWISE = {*CASTS, aten.where, aten.masked_fill, aten.__and__, aten.__or__, aten.rsub}


class Choice(NamedTuple):
    """A tensor that is `inside` where all of the terms hold, and `outside` elsewhere."""

    terms: tuple[Term, ...]
    inside: Any
    outside: Any


def fill_value(node: Node) -> Any:
    value = FILLS[op_of(node)]
    return arguments(node)[value] if isinstance(value, str) else value


def _is_elementwise(node: Node) -> bool:
    is_binary_extreme = node.target in (aten.max.other, aten.min.other)
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    has_one_result = isinstance(fake(node), Tensor) and not writes(node)
    return has_one_result and (is_tagged or is_binary_extreme or op_of(node) in _UNTAGGED_ELEMENTWISE)


def _tensor_operands(node: Node) -> list[Node]:
    return node.all_input_nodes[:1] if op_of(node) in CASTS else node.all_input_nodes


def as_band(values: Tensor) -> Choice | None:
    """A stored mask whose only two values fill a band of diagonals, and the rest."""
    if values.ndim < 2 or values.numel() != values.shape[-1] * values.shape[-2] or min(values.shape[-2:]) < 2:
        return None
    matrix = values.reshape(values.shape[-2:])
    diagonals = torch.cat([matrix[:, 0].flip(0), matrix[0, 1:]])
    runs, counts = diagonals.unique_consecutive(return_counts=True)
    if len(runs) > 3 or (len(runs) == 3 and runs[0] != runs[2]) or not torch.equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    ends = (counts.cumsum(0) - len(matrix)).tolist()
    limits = [(), (Limit(1, ends[0]),), (Limit(1, ends[0]).negated(), Limit(1, ends[-2:][0]))][len(runs) - 1]
    return Choice(limits, runs[len(runs) // 3].item(), runs[-1].item())


class MaskReader:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._choices: dict[Node, Choice | None] = {}
        self._narrow: dict[Node, Part] = {}

    def terms(self, mask: Node) -> list[Term]:
        """Those of a mask as `scaled_dot_product_attention` reads it."""
        return self.where(mask, True) if fake(mask).dtype == torch.bool else self.added(mask)

    def number(self, value: Any) -> float | None:
        """The value of a literal, or of a tensor that has only one."""
        if not isinstance(value, Node):
            return value if isinstance(value, int | float) else None
        choice = self._choice(value)
        return choice.inside if choice and not choice.terms else None

    def hides(self, value: Any) -> bool:
        return (number := self.number(value)) is not None and number <= HIDING

    def kept_by(self, node: Node) -> tuple[Any, list[Term]] | None:
        """For a `where` or `masked_fill` that hides scores: what it otherwise gives, and where."""
        if op_of(node) == aten.masked_fill:
            otherwise, flags, chosen = operands(node)
        elif op_of(node) == aten.where and len(operands(node)) == 3:
            flags, chosen, otherwise = operands(node)
        else:
            return None
        if self.hides(chosen):
            return otherwise, self.where(flags, False)
        return (chosen, self.where(flags, True)) if self.hides(otherwise) else None

    def where(self, node: Node, value: Any) -> list[Term]:
        """Terms that all hold just where a tensor of two values has this one."""
        choice = self._choice(node)
        assert choice is not None
        if choice.inside == value:
            return list(choice.terms)
        if len(choice.terms) != 1 or choice.outside != value:
            return [call(aten.eq, self._narrowed(node), value)]
        [term] = choice.terms
        return [term.negated() if isinstance(term, Limit) else call(aten.logical_not, term)]

    def added(self, node: Any, sign: int = 1) -> list[Term]:
        """Those of a tensor that is added to the scores, or with a `sign` of -1, taken from them."""
        if not isinstance(fake_of(node), Tensor):  # softmax ignores what is added to a whole row
            return []
        if choice := self._choice(node):
            low, high = sorted((sign * choice.inside, sign * choice.outside))
            if HIDING < high < math.inf and (low <= HIDING or low == high):
                return self.where(node, sign * high)
        if op_of(node) and sign == 1 and reads_stable_values(node):
            if op_of(node) == aten.add and arguments(node)["alpha"] == 1:
                return [term for each in operands(node)[:2] for term in self.added(each)]
            if kept := self.kept_by(node):
                return [*self.added(kept[0]), *kept[1]]
            if (
                op_of(node) in CASTS
                and fake(node).is_floating_point()
                and fake_of(operands(node)[0]).is_floating_point()
            ):
                return self.added(operands(node)[0])
            if move := move_of(node):
                return list(map(move, self.added(operands(node)[0])))
        narrow = self._narrowed(node)
        addend = narrow if fake(node).dtype in FLOAT_TYPES else call(aten.to, narrow, torch.float32)
        return [addend if sign == 1 else call(aten.neg, addend)]

    def _narrowed(self, node: Node) -> Part:
        """The same values, without the broadcasts that went into them."""
        if node not in self._narrow:
            self._narrow[node] = node
            if op_of(node) and reads_stable_values(node):
                if move := move_of(node):
                    narrow = move(self._narrowed(operands(node)[0]))
                elif _is_elementwise(node):
                    args, kwargs = map_arg((node.args, node.kwargs), self._narrowed)  # type: ignore[arg-type]
                    narrow = call(node.target, *args, **kwargs)
                else:
                    return node
                if len(long_axes(narrow)) < len(long_axes(node)):
                    self._narrow[node] = narrow
        return self._narrow[node]

    def _choice(self, node: Node) -> Choice | None:
        if node not in self._choices:
            is_tensor = isinstance(fake(node), Tensor)
            found = self._derived(node) if is_tensor and reads_stable_values(node) else None
            is_flag = is_tensor and fake(node).dtype == torch.bool
            self._choices[node] = found or (Choice((self._narrowed(node),), True, False) if is_flag else None)
        return self._choices[node]

    def _derived(self, node: Node) -> Choice | None:
        op = op_of(node)
        if constant := as_constant(node, self._constants):
            values = constant.value
            return Choice((), values.item(), values.item()) if values.numel() == 1 else as_band(values)
        if op in FILLS:
            number = self.number(fill_value(node))
            filled = None if number is None else torch.tensor(number, dtype=torch.float64).to(fake(node).dtype).item()
            return None if filled is None else Choice((), filled, filled)
        if op in (aten.tril, aten.triu):
            return self._triangle(node)
        if (ramp := ramp_of(node, self._constants)) and ramp.number is not None:
            return Choice((), ramp.number, ramp.number)
        if compared := limits_of(node, self._constants):
            return Choice(tuple(compared[0]), compared[1], compared[1] ^ bool(compared[0]))
        if move := move_of(node):
            source = self._choice(operands(node)[0])
            return source and source._replace(terms=tuple(map(move, source.terms)))
        return (self._tabulated(node) or self._tested_for_zero(node)) if op and _is_elementwise(node) else None

    def _triangle(self, node: Node) -> Choice | None:
        source, sign = self._choice(operands(node)[0]), 1 if op_of(node) == aten.tril else -1
        if not source or any(map(is_one, fake(node).shape[-2:])) or (source.terms and source.inside and source.outside):
            return None
        value, limit = source.inside or source.outside, Limit(sign, sign * fake_of(arguments(node)["diagonal"]))
        return Choice((*self.where(operands(node)[0], value), limit), value, type(value)(0))

    def _tabulated(self, node: Node) -> Choice | None:
        """Run an op on each combination of its operands' values, and see whether just one stands out."""
        choices: dict[Node, Any] = {each: self._choice(each) for each in _tensor_operands(node)}
        if not all(choices.values()):
            return None
        groups = list({id(choice.terms): each for each, choice in choices.items() if choice.terms}.items())
        cases = list(itertools.product((True, False), repeat=len(groups)))
        columns = {group: [case[at] for case in cases] for at, (group, _) in enumerate(groups)}

        def values(operand: Node) -> Tensor:
            choice = choices.get(operand, Choice((), 0, 0))
            numbers = [choice.inside if holds else choice.outside for holds in columns.get(id(choice.terms), [True])]
            return torch.tensor(numbers, dtype=fake(operand).dtype).squeeze(0)

        args, kwargs = map_arg((operands(node), node.kwargs), values)
        results = node.target(*args, **kwargs).to(fake(node).dtype).expand(len(cases)).tolist()  # type: ignore[operator]
        distinct = list(dict.fromkeys(results))
        if len(distinct) > 2 or any(map(math.isnan, distinct)):
            return None
        if len(distinct) == 1:
            return Choice((), *distinct * 2)
        if len(groups) == 1:
            return Choice(choices[groups[0][1]].terms, *results)
        alone = next((value for value in distinct if results.count(value) == 1), None)
        if alone is None:
            return None
        needed = zip((operand for _, operand in groups), cases[results.index(alone)], strict=True)
        terms = [self.where(each, choices[each].inside if holds else choices[each].outside) for each, holds in needed]
        return Choice(tuple(itertools.chain(*terms)), alone, distinct[distinct[0] == alone])

    def _tested_for_zero(self, node: Node) -> Choice | None:
        """A mask of ones and zeros that comes from an input is not known to have two values."""
        op = op_of(node)
        is_test = op in (aten.eq, aten.ne) and self.number(operands(node)[1]) == 0
        if fake(node).dtype != torch.bool or not (is_test or op in CASTS or op == aten.logical_not):
            return None
        inside = op not in (aten.eq, aten.logical_not)
        return Choice(tuple(self._nonzero(operands(node)[0])), inside, not inside)

    def _nonzero(self, node: Node) -> list[Term]:
        choice = self._choice(node)
        if choice and not (choice.terms and choice.inside and choice.outside) and (choice.inside or choice.outside):
            return self.where(node, choice.inside or choice.outside)
        if op_of(node) and reads_stable_values(node):
            if op_of(node) == aten.mul and all(isinstance(fake_of(each), Tensor) for each in operands(node)):
                return [term for each in operands(node) for term in self._nonzero(each)]
            if move := move_of(node):
                return list(map(move, self._nonzero(operands(node)[0])))
        return [call(aten.ne, self._narrowed(node), 0)]
