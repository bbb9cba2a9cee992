"""Move programs between devices."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxcompress.formats.packing import repack
from fxcompress.formats.quantized import WeightFormat
from fxcompress.graph.devices import on_device, plain_inference
from fxcompress.graph.nodes import attributes
from fxcompress.graph.program import Program
from fxcompress.passes.packed import packed_uses


def tensors_of(programs: Sequence[Program]) -> dict[str, Tensor]:
    return {key: tensor for program in programs for key, tensor in attributes(program.module).items()}


def packed_formats(programs: Sequence[Program]) -> dict[str, WeightFormat]:
    return {use.key: use.format for program in programs for use in packed_uses(program.module.graph)}


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    moved = tensor.to(device)
    is_new_parameter = moved is not tensor and isinstance(tensor, nn.Parameter)
    return nn.Parameter(moved, requires_grad=False) if is_new_parameter else moved


def placed(programs: Sequence[Program], device: torch.device, beside: Sequence[Program] = ()) -> list[Program]:
    """The programs on a device. They share their tensors with each other, and with those that are there `beside`."""
    formats, tensors = packed_formats(programs), tensors_of(beside)
    with plain_inference():
        for key, tensor in tensors_of(programs).items():
            if key not in tensors:
                tensors[key] = repack(tensor, formats[key], device) if key in formats else _moved(tensor, device)

    def place(program: Program) -> Program:
        if program.device == device and all(each is tensors[key] for key, each in attributes(program.module).items()):
            return program
        return Program(on_device(program.module, device, tensors), program.signature, program.outputs, device)

    return list(map(place, programs))
