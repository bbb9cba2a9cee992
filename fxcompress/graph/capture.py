"""Capture one way of calling a model as a graph that takes as many sizes as the model allows."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress.errors import CaptureError
from fxcompress.graph import sizes
from fxcompress.graph.calls import Call
from fxcompress.graph.devices import require_dense
from fxcompress.graph.diagnosis import model_failure, trace_failure
from fxcompress.graph.examples import resized
from fxcompress.graph.nodes import aliases, fake, is_written
from fxcompress.graph.signature import Signature, TensorSpec, exact_signature
from fxcompress.graph.source import Source
from fxcompress.graph.structure import Structure
from fxcompress.graph.tracing import FlatModel, copies, trace
from fxcompress.graph.widening import widened

_SHORT = 32
"""Checks cut a long example to about this, because the original may need the square of its length."""


def _vocabulary(placeholder: Node) -> int | None:
    tables = [
        fake(user.all_input_nodes[0]).shape[0]
        for alias in aliases(placeholder)
        for user in alias.users
        if user.target == torch.ops.aten.embedding.default and user.args[1] is alias
    ]
    return min((rows for rows in tables if isinstance(rows, int)), default=None)


def _fill(tensor: Tensor) -> int:
    """The first element's truth: all that a made-up mask needs, and it gives away no data."""
    return int(bool(tensor.flatten()[0])) if tensor.numel() else 0


class Captured:
    """A graph that passes may still edit."""

    def __init__(self, source: Source, call: Call, tensors: Sequence[Tensor]) -> None:
        self.module: GraphModule
        self.module, self.outputs = trace(source, call, tensors)
        self.example = tensors
        self.arguments = call.structure
        self._inputs = self.module.graph.find_nodes(op="placeholder")
        self._vocabularies = [_vocabulary(node) for node in self._inputs]
        self._right_at_one: dict[int, bool] = {}
        """By a size's value in the example. Its name changes if a rule finds it equal to another."""
        self._check_size_one(source, call)

    def accepts(self, call: Call) -> bool:
        return self.signature().accepts(call.structure, call.leaves)

    def signature(self) -> Signature:
        """The tracer's guards so far. A rule that branches on a size adds to them."""
        shapes = [fake(node).shape for node in self._inputs]
        symbolic = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
        hints = {size.expr: size.hint for size in symbolic if size.expr.is_Symbol}
        names = {symbol: f"n{number}" for number, symbol in enumerate(hints)}
        environment = symbolic[0].shape_env if symbolic else None
        guards = [environment.replace(guard.expr) for guard in environment.guards] if environment else []
        try:
            conditions = [sizes.from_sympy(guard, names) for guard in guards]
            named_shapes = [
                tuple(size if isinstance(size, int) else sizes.from_sympy(size.node.expr, names) for size in shape)
                for shape in shapes
            ]
        except CaptureError:  # what cannot be checked is not assumed
            return exact_signature(self.arguments, self.example)
        tried = {names[each]: self._right_at_one[hint] for each, hint in hints.items() if hint in self._right_at_one}
        conditions += [("Unequality", name, 1) for name, is_right in tried.items() if not is_right]
        conditions = [_relaxed(condition, tried) for condition in conditions]
        specs = zip(self.example, named_shapes, self._vocabularies, strict=True)
        return Signature(
            self.arguments,
            tuple(TensorSpec(tensor.dtype, shape, vocabulary, _fill(tensor)) for tensor, shape, vocabulary in specs),
            tuple(condition for condition in dict.fromkeys(conditions) if condition != 1),
            {names[symbol]: int(hint) for symbol, hint in hints.items()},
        )

    def _check_size_one(self, source: Source, call: Call) -> None:
        """Run the graph and the model with each size at 1, where guards mislead in both directions.

        Models branch there to take short cuts that change nothing, and `squeeze()` changes a rank with no guard.
        """
        has_state = any(is_written(node) for node in self.module.graph.find_nodes(op="get_attr"))
        signature = self.signature()
        shorter = signature.resized(lambda size, rank: min(size, _SHORT + rank))
        for hint in set(signature.sizes.values()):
            trial = {name: 1 if size == hint else shorter[name] for name, size in signature.sizes.items()}
            shapes = [[sizes.evaluate(size, trial) for size in spec.shape] for spec in signature.tensors]
            self._right_at_one[hint] = not has_state and self._agrees(source, call, shapes)

    def _agrees(self, source: Source, call: Call, shapes: list[list[int]]) -> bool:
        outputs: list[Structure] = []
        try:
            tensors = [resized(tensor, shape) for tensor, shape in zip(self.example, shapes, strict=True)]
            with torch.random.fork_rng(devices=[]):  # so that both drop out the same values
                expected = FlatModel(source, call, outputs.append)(*copies(tensors))
            with torch.random.fork_rng(devices=[]):
                results = self.module.forward(*copies(tensors))
        except Exception:  # a call of that size then gets its own capture or error
            return False
        return outputs == [self.outputs] and all(map(_same_to_rounding, results, expected))


def _relaxed(condition: sizes.Expression, right_at_one: Mapping[str, bool]) -> sizes.Expression:
    names = sizes.names_in(condition)
    was_tried = len(names) == 1 and all(map(right_at_one.get, names))
    if was_tried and not sizes.holds(condition, dict.fromkeys(names, 1)):
        simple: dict[sizes.Expression, sizes.Expression] = {
            ("Unequality", *names, 1): 1,
            ("StrictGreaterThan", *names, 1): ("GreaterThan", *names, 1),
        }
        return simple.get(condition, ("Or", ("Equality", *names, 1), condition))
    return condition


def _same_to_rounding(result: object, expected: object) -> bool:
    if not isinstance(result, Tensor) or not isinstance(expected, Tensor):
        return result == expected
    if result.shape != expected.shape or result.dtype != expected.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(result, expected)
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return bool((result.double() - expected.double()).norm() <= tolerance * expected.double().norm())


def capture(source: Source, call: Call) -> Iterator[Captured]:
    """A graph traced on a widened example, if the model takes one; then, if asked for more, on the call itself."""
    for name, tensor in zip(call.structure.leaf_names(), call.leaves, strict=True):
        require_dense(name, tensor)
    for tensors in widened(call):
        try:
            graph = Captured(source, call, tensors)
        except Exception:  # that axis was no batch or length; a real fault shows again below
            continue
        yield graph
        break
    try:
        graph = Captured(source, call, copies(call.leaves))
    except CaptureError:
        raise
    except Exception as error:
        try:
            FlatModel(source, call, lambda _: None)(*copies(call.leaves))
        except Exception as own_error:
            raise model_failure(own_error, source.device) from own_error
        raise trace_failure(error) from error
    yield graph
