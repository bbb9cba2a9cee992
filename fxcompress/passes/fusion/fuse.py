"""The fusion pass. It works on a copy, so the graph that is saved and exported holds only registered ops."""

import torch
from torch.fx import GraphModule

from fxcompress import kernels
from fxcompress.formats.packing import CPU
from fxcompress.graph.constants import Constants
from fxcompress.graph.devices import on_device
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import attributes
from fxcompress.graph.program import Program
from fxcompress.graph.rewrite import rewrite
from fxcompress.graph.shapes import predict_shapes
from fxcompress.kernels.ops import cuda_module
from fxcompress.passes.fusion import rules
from fxcompress.passes.fusion.arithmetic import gather_formulas
from fxcompress.passes.fusion.padding import skip_padding
from fxcompress.passes.fusion.stretches import in_stretches, reads_any_strides
from fxcompress.passes.packed import packed_uses
from fxcompress.passes.simplify import drop_undone_axis, drop_unused, merge_repeats

_HALVES = torch.float16, torch.bfloat16


def fuse(program: Program) -> GraphModule:
    tensors, constants = attributes(program.module), Constants()
    module = on_device(program.module, CPU, tensors)  # where the shapes were traced
    # Convolutions put channels last, so the strides that were traced after them are no longer true.
    is_stale = bool(module.graph.find_nodes(op="call_function", target=kernels.quantized_convolution))
    if is_stale or not all("val" in node.meta for node in module.graph.nodes if node.op != "output"):
        predict_shapes(module, program.signature)
    # Parts round less often than torch does. In 16 bits, that alone would change what a float model generates.
    if any(each.dtype in _HALVES for each in tensors.values()) and not any(packed_uses(module.graph)):
        return module
    rewrite(module, [rules.split_linear, rules.attend, drop_undone_axis, rules.append_to_cache], constants)
    gather_formulas(Editor(module, constants))
    merge_repeats(module, rules.rounding_identity)
    rewrite(module, [rules.finish_product], constants)
    rewrite(module, [rules.start_with_formula], constants)
    drop_unused(module)
    if program.device == CPU:  # a GPU would have to be waited for
        skip_padding(module.graph)
    return module


def runnable(module: GraphModule, program: Program, joins: bool = True) -> Program:
    """`module` is the fused form of the program. Without `joins`, each part is a call of its own, and can be timed."""
    strided = []
    if program.device == CPU:
        module = in_stretches(module, joins)
        inputs = module.graph.find_nodes(op="placeholder")
        strided = [at for at, node in enumerate(inputs) if all(map(reads_any_strides, node.users))]
    else:
        module = on_device(module, program.device, attributes(module))
        for node in filter(rules.part_of, module.graph.nodes):
            node.target = cuda_module("parts").on_cuda(node.target)
        module.recompile()
    return Program(module, program.signature, program.outputs, program.device, strided)
