"""The shape and type that a replacement will have, and questions about symbolic sizes."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy.functions import FloorDiv

from fxcompress.graph.nodes import fake
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.tracing import size_oblivious

Size = int | torch.SymInt

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_SIZE_FUNCTIONS: dict[str, Any] = {
    **{"Add": operator.add, "Mul": operator.mul, "Min": torch.sym_min, "Max": torch.sym_max},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
}


def predict(mode: FakeTensorMode, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Shape functions branch on sizes to work out strides. That must not narrow the sizes that the graph takes.
    no_guards = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    # The Python dispatcher is the one that export uses. Some C++ forms of ops take no symbolic sizes.
    with mode, enable_python_dispatcher(), size_oblivious(), no_guards:
        return op(*args, **kwargs)


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, torch.Tensor):
        return value.dtype, *map(_described, (value.shape, value.stride(), value.storage_offset()))
    return type(value), value.node.expr if isinstance(value, _SYMBOLS) else value


class Predictions:
    """`predict` with a memory, since layers repeat. Results may be one object, so they say nothing of aliasing."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    def __call__(self, mode: FakeTensorMode, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        key = op, _described(args), _described([*kwargs.items()])
        if key in self._known:
            return self._known[key]
        value = predict(mode, op, args, kwargs)
        if not free_unbacked_symbols(value):  # a size that depends on data is new at each call
            self._known[key] = value
        return value


def fake_of(part: Any) -> Any:
    """Like `fake`, also for a call over nodes that is not in the graph yet."""
    if isinstance(part, list | tuple):
        return [fake_of(item) for item in part]
    if not isinstance(part, OpCall):
        return fake(part) if isinstance(part, Node) else part
    args, kwargs = fake_of(part.args), {name: fake_of(value) for name, value in part.kwargs.items()}
    return predict(detect_fake_mode(args) or FakeTensorMode(), part.op, args, kwargs)


def static_size(size: Size) -> int | None:
    """Export leaves some fixed sizes as symbols."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else None


def example_size(size: Size) -> int:
    """0 where the size depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def same_size(first: Size, second: Size) -> bool:
    """For every input that the graph takes. The -1 of a view leaves sizes such as (n * n) // n."""
    difference = first - second
    if isinstance(difference, int):
        return difference == 0
    if statically_known_true(difference == 0):
        return True
    exact = difference.node.expr.replace(FloorDiv, _exact_quotient)
    return bool(sympy.expand(exact) == 0)


def _exact_quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    quotient = sympy.cancel(dividend / divisor)
    return quotient if quotient.is_integer else FloorDiv(dividend, divisor)


def same_sizes(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def is_one(size: Size) -> bool:
    return same_size(size, 1)


def long_axes(part: Any) -> list[int]:
    """Those that may be longer than 1, counted back from -1."""
    shape = getattr(fake_of(part), "shape", ())
    return [axis - len(shape) for axis, size in enumerate(shape) if not is_one(size)]


def size_as_call(size: sympy.Expr, graph: Graph) -> Any:
    """Arithmetic on the sizes of the graph's inputs; failing that, a size of the first tensor that has it."""
    if size.is_Integer:
        return int(size)
    inputs = graph.find_nodes(op="placeholder")
    if (read := _size_read(size, inputs)) is not None:
        return read
    if function := _SIZE_FUNCTIONS.get(type(size).__name__):
        parts = [size_as_call(each, graph) for each in size.args]
        if not any(part is None for part in parts):
            return functools.reduce(functools.partial(call, function), parts)
    return _size_read(size, graph.nodes)


def _size_read(size: sympy.Expr, nodes: Iterable[Node]) -> OpCall | None:
    axes = ((node, axis) for node in nodes for axis in enumerate(getattr(node.meta.get("val"), "shape", ())))
    found = ((node, at) for node, (at, each) in axes if isinstance(each, torch.SymInt) and each.node.expr == size)
    return next((call(torch.ops.aten.sym_size.int, *place) for place in found), None)
