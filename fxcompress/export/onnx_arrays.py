"""ONNX values that behave like NumPy arrays, so that code written for NumPy also writes a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnxscript import opset21

from fxcompress.formats.block_spans import Array

_UFUNCS: dict[Any, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.true_divide: "Div", np.remainder: "Mod"},
    **{np.minimum: "Min", np.maximum: "Max", np.matmul: "MatMul", np.bitwise_xor: "BitwiseXor"},
    **{np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater", np.greater_equal: "GreaterOrEqual"},
    **{np.equal: "Equal", np.bitwise_and: "And", np.bitwise_or: "Or", np.negative: "Neg"},
}


class Writer:
    """Adds nodes to the graph that is being exported, or to the body of a loop in it."""

    def __init__(self) -> None:
        self._body: ir.tape.Tape | None = None

    def __call__(self, name: str, *inputs: Any, **attributes: Any) -> Array:
        values = [None if each is None else self.array(each).value for each in inputs]
        if self._body is None:
            return Symbolic(self, getattr(opset21, name)(*values, **attributes))
        return Symbolic(self, self._body.op(name, values, attributes))

    def array(self, data: Any) -> "Symbolic":
        """Numbers become int64 or float32. A list may hold symbolic scalars."""
        if isinstance(data, Symbolic | ir.Value):
            return data if isinstance(data, Symbolic) else Symbolic(self, data)
        if isinstance(data, list | tuple) and any(isinstance(each, Symbolic) for each in data):
            return self("Concat", *(self("Reshape", each, [1]) for each in data), axis=0)
        numbers = np.asarray(data)
        return self("Constant", value=ir.tensor(numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int64)))

    def largest(self, values: "Symbolic", count: "Symbolic") -> Array:
        """Their places along the last axis. Only for the body of a loop."""
        assert self._body is not None
        return Symbolic(
            self, self._body.op_multi_out("TopK", [values.value, self.array([count]).value], num_outputs=2)[1]
        )

    def stacked(self, count: "Symbolic", body: Callable[["Symbolic"], "Symbolic"]) -> "Symbolic":
        """The float results of `body` for each number below `count`, along a new first axis."""
        number, goes_on = (
            ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([])) for dtype in (ir.DataType.INT64, ir.DataType.BOOL)
        )
        self._body = tape = ir.tape.Tape()
        results = self("Identity", goes_on).value, body(Symbolic(self, number)).value
        results[0].dtype, results[1].dtype = ir.DataType.BOOL, ir.DataType.FLOAT
        self._body = None
        graph = ir.Graph([number, goes_on], results, nodes=tape.nodes, name="body")
        stack = self("Loop", count, count >= 0, count, body=graph)
        stack.value.producer().resize_inputs(2)  # onnxscript insists on a carried value
        return stack


class Symbolic(NDArrayOperatorsMixin):
    """`&` and `|` are for booleans, and `^` is for integers."""

    def __init__(self, write: Writer, value: ir.Value) -> None:
        self.write, self.value = write, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Symbolic":
        if ufunc is np.floor_divide:  # ONNX rounds towards zero
            return self.write("Div", inputs[0] - inputs[0] % inputs[1], inputs[1])
        return self.write(_UFUNCS[ufunc], *inputs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        write = self.write
        functions: dict[Any, Callable[..., Any]] = {
            np.where: functools.partial(write, "Where"),
            np.arange: functools.partial(write, "Range"),
            np.asarray: write.array,
            np.take: functools.partial(write, "Gather"),
            np.concatenate: lambda parts, axis: write("Concat", *parts, axis=axis),
            np.any: lambda flags, axis, keepdims: write(
                "ReduceMax", flags.to("INT32"), [axis], keepdims=int(keepdims)
            ).to("BOOL"),
        }
        return functions[function](*args, **kwargs)

    def to(self, dtype: str) -> "Symbolic":
        return self.write("Cast", self, to=ir.DataType[dtype])

    def reshape(self, *shape: Any) -> "Symbolic":
        return self.write("Reshape", self, shape)

    def transpose(self, *order: int) -> "Symbolic":
        return self.write("Transpose", self, perm=order)

    def sizes(self, axes: int) -> list["Symbolic"]:
        shape = self.write("Shape", self)
        return [np.take(shape, axis) for axis in range(axes)]
