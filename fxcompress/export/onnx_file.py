"""Write a program as an ONNX file, and run such a file. This needs the "onnx" extra."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes import common as ir_passes
from torch import Tensor, nn
from torch.fx import GraphModule

from fxcompress import kernels
from fxcompress.export.onnx_attention import sparse_attention
from fxcompress.export.onnx_forms import OPSET, translations
from fxcompress.graph.program import Program
from fxcompress.graph.sizes import describe
from fxcompress.graph.tracing import export_dynamic
from fxcompress.passes.packed import packed_uses

_LARGEST_SINGLE_FILE = 2**31 - 2**26
"""Protocol buffers stop at 2 GiB."""


class _Results(nn.Module):
    def __init__(self, graph: GraphModule) -> None:
        super().__init__()
        self.model = graph

    def forward(self, *tensors: Tensor) -> Any:
        return self.model.forward(*tensors)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own deprecations, and of torchvision being absent. Failures are raised."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def write(program: Program, input_names: Sequence[str], output_names: Sequence[str], path: Path) -> None:
    with torch.no_grad(), _quiet_exporter():
        exported = export_dynamic(_Results(program.module), program.signature.sample())
        inputs = {
            target.removeprefix("model."): name for name, target in exported.graph_signature.inputs_to_buffers.items()
        }
        uses = list(packed_uses(program.module.graph))
        packed = {inputs[use.key]: getattr(program.module, use.key) for use in uses}
        tables = {inputs[use.key] for use in uses if use.node.target != kernels.quantized_linear}
        # The exporter's optimizer would fold small weights back to floats, and a runtime optimizes anyway.
        converted = torch.onnx.export(
            exported,
            input_names=input_names,
            output_names=output_names,
            opset_version=OPSET,
            custom_translation_table=translations(packed, tables) | {kernels.sparse_attention: sparse_attention},
            optimize=False,
            verbose=False,
        )
    assert converted is not None
    model = converted.model
    ir.passes.Sequential(
        ir_passes.NameFixPass(),  # the body of a loop numbers its values afresh
        ir_passes.RemoveUnusedNodesPass(),
        ir_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        ir_passes.DeduplicateInitializersPass(),
        ir_passes.ClearMetadataAndDocStringPass(),  # stack traces, with the paths of this machine
        ir_passes.RemoveUnusedOpsetsPass(),
    )(model)
    _name_axes(model.graph, program)
    nbytes = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(
        model, path, format="protobuf", external_data=f"{path.name}.data" if nbytes > _LARGEST_SINGLE_FILE else None
    )


def _name_axes(graph: ir.Graph, program: Program) -> None:
    """Call the axes of the inputs and outputs what the report calls them."""
    names: dict[str | None, str] = {}
    for value, spec in zip(graph.inputs, program.signature.tensors, strict=True):
        pairs = zip(value.shape or (), spec.shape, strict=True)
        names |= {axis.value: describe(size) for axis, size in pairs if isinstance(axis, ir.SymbolicDim)}
    for value in [*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape([axis if isinstance(axis, int) else names.get(axis.value) for axis in value.shape])


def runner(path: Path) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    # By default the runtime rounds activations once more where it fuses DequantizeLinear into MatMul.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.as_tensor(result) for result in session.run(None, feed)]

    return run
