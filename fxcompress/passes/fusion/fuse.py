"""The fusion pass. It works on a copy, so the graph that is saved and exported holds only registered ops."""

import torch
from torch.fx import GraphModule

from fxcompress.graph.constants import Constants
from fxcompress.graph.devices import on_device
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import attributes
from fxcompress.graph.program import Program
from fxcompress.graph.rewrite import rewrite
from fxcompress.graph.shapes import predict_shapes
from fxcompress.passes.fusion import rules
from fxcompress.passes.fusion.arithmetic import gather_formulas
from fxcompress.passes.fusion.padding import skip_padding
from fxcompress.passes.packed import packed_uses
from fxcompress.passes.simplify import drop_undone_axis, drop_unused, merge_repeats

_HALVES = torch.float16, torch.bfloat16


def fuse(program: Program) -> GraphModule:
    tensors, constants = attributes(program.module), Constants()
    module = on_device(program.module, program.device, tensors)
    # Parts round less often than torch does. In 16 bits, that alone would change what a float model generates.
    if any(each.dtype in _HALVES for each in tensors.values()) and not any(packed_uses(module.graph)):
        return module
    predict_shapes(module, program.signature)
    rewrite(module, [rules.split_linear, rules.attend, drop_undone_axis, rules.append_to_cache], constants)
    gather_formulas(Editor(module, constants))
    merge_repeats(module, rules.rounding_identity)
    rewrite(module, [rules.finish_product], constants)
    rewrite(module, [rules.start_with_formula], constants)
    drop_unused(module)
    skip_padding(module.graph)
    return module
