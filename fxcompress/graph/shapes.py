"""Give the nodes of a loaded graph their shapes and types again."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, map_arg
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxcompress.graph import sizes
from fxcompress.graph.nodes import fake
from fxcompress.graph.prediction import Predictions
from fxcompress.graph.signature import Signature
from fxcompress.graph.tracing import size_oblivious


def _symbol(environment: ShapeEnv, name: str, hint: int) -> Any:
    from torch._dynamo.source import ConstantSource  # it takes a second to import

    symbol = environment.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    return environment.create_symintnode(symbol, hint=hint)


def predict_shapes(module: GraphModule, signature: Signature) -> None:
    inputs = module.graph.find_nodes(op="placeholder")
    mode, specs = (
        FakeTensorMode(shape_env=(environment := ShapeEnv())),
        dict(zip(inputs, signature.tensors, strict=True)),
    )
    predict = Predictions()
    with size_oblivious():
        symbols = {name: _symbol(environment, name, hint) for name, hint in signature.sizes.items()}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            shape = [sizes.evaluate(size, symbols) for size in specs[node].shape]
            node.meta["val"] = predict(mode, torch.empty, [shape], {"dtype": specs[node].dtype})
        elif node.op == "get_attr":
            value = getattr(module, node.target)
            if isinstance(value, Tensor):
                value = predict(mode, torch.empty_strided, [value.shape, value.stride()], {"dtype": value.dtype})
            node.meta["val"] = value
        elif node.op == "call_function":
            node.meta["val"] = predict(mode, node.target, *map_arg((node.args, node.kwargs), fake))
