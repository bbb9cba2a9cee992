"""`export_onnx`: write the file, run it, and keep it only if it agrees with the module."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress import kernels
from fxcompress.errors import ExportError
from fxcompress.export.files import publish, staging
from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Batch
from fxcompress.graph.constants import free_name
from fxcompress.graph.devices import edited_copy, map_arguments, plain_inference
from fxcompress.graph.nodes import attributes, is_written, set_argument
from fxcompress.graph.program import Program
from fxcompress.graph.signature import Signature
from fxcompress.graph.tracing import TRACING, copies
from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.module import CompiledModule
from fxcompress.passes.packed import ROUNDING_INPUTS
from fxcompress.placement import placed
from fxcompress.report import human_bytes

_FLOAT_TOLERANCE = 1e-3
_ROUNDING_TOLERANCE = 0.02
_NOISE_MARGIN = 3
_CHECKED_BLOCKS = 6, 3


@dataclass(frozen=True)
class Comparison:
    """ONNX Runtime's results against the module's. Errors are relative, in the Euclidean norm, by output name."""

    path: Path
    bytes: int
    errors: dict[str, float]
    tolerance: float

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    def __str__(self) -> str:
        agreement = f"ONNX Runtime agrees to {self.error:.2%} (allowed: {self.tolerance:.2%})"
        return f"{self.path}: {human_bytes(self.bytes)}; {agreement}"


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().float() if value.dtype == torch.bfloat16 else value
    return torch.float32 if value is torch.bfloat16 else value


def _without_bfloat16(program: Program) -> Program:
    """ONNX Runtime has almost no bfloat16 kernels for the CPU, so such a model is exported in float32."""
    specs = tuple(dataclasses.replace(spec, dtype=_widen(spec.dtype)) for spec in program.signature.tensors)
    signature = dataclasses.replace(program.signature, tensors=specs)
    tensors = {key: _widen(tensor) for key, tensor in attributes(program.module).items()}
    module = edited_copy(program.module, lambda node: map_arguments(node, _widen), tensors)
    return Program(module, signature, program.outputs)


def _with_float_activations(module: GraphModule) -> GraphModule:
    def edit(node: Node) -> None:
        if node.target in ROUNDING_INPUTS:
            set_argument(node, "activations", "float")

    return edited_copy(module, edit, attributes(module))


def _checks(signature: Signature) -> Iterator[list[Tensor]]:
    """Made-up inputs at the traced sizes, and at other sizes to show that the axes are dynamic."""
    yield signature.sample()
    traced = sorted(set(signature.sizes.values()))
    for changed in (traced, *([size] for size in traced)):
        # Smaller where possible: a model's position table limits its length without any guard saying so.
        sizes = {name: size + (-1 if size > 2 else 1) * (size in changed) for name, size in signature.sizes.items()}
        if traced and signature.admits(sizes):
            yield signature.sample(sizes)
            return


def _long_check(program: Program) -> Iterator[list[Tensor]]:
    """A short input fills every block of a layout, so it would show nothing of sparse attention."""
    ops = program.module.graph.find_nodes(op="call_function", target=kernels.sparse_attention)
    signature, blocks = program.signature, [AttentionCall(*node.args).block for node in ops]
    of_tokens = {
        signature.sizes.get(str(spec.shape[-1])) for spec in signature.tensors if spec.vocabulary and spec.shape
    }
    likeliest_lengths = sorted(set(signature.sizes.values()), key=lambda size: (size in of_tokens, size), reverse=True)
    for count, length in itertools.product(_CHECKED_BLOCKS, likeliest_lengths if blocks else ()):
        longer = max(length, count * max(blocks) - 3)
        sizes = {
            name: longer if size == length else min(size, 2) if of_tokens else size
            for name, size in signature.sizes.items()
        }
        if signature.admits(sizes):
            tensors = signature.sample(sizes)
            with contextlib.suppress(IndexError, RuntimeError, ValueError):  # too long for a position table or a mask
                program.run_flat(copies(tensors))
                yield tensors
                return


def _errors(results: Sequence[Sequence[Any]], expected: Sequence[Sequence[Any]]) -> list[float]:
    """For each output, over all runs."""
    errors = []
    for found, wanted in zip(zip(*results, strict=True), zip(*expected, strict=True), strict=True):
        found, wanted = (tuple(map(torch.as_tensor, runs)) for runs in (found, wanted))
        if [run.shape for run in found] != [run.shape for run in wanted]:
            errors.append(math.inf)
            continue
        ours, theirs = (torch.cat([run.flatten() for run in runs]).double() for runs in (wanted, found))
        difference = torch.where((ours == theirs) | (ours.isnan() & theirs.isnan()), 0, ours - theirs).norm()
        error = difference / ours.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
        errors.append(float(error.nan_to_num(math.inf, math.inf)))
    return errors


def _tolerance(expected: Sequence[Sequence[Any]], unrounded: Sequence[Sequence[Any]], is_half: bool) -> float:
    """One last-bit difference flips a rounded activation, and flips spread until they are as large as the rounding."""
    noise = max((error for error in _errors(unrounded, expected) if math.isfinite(error)), default=0)
    return max(_NOISE_MARGIN * noise, _ROUNDING_TOLERANCE if noise or is_half else _FLOAT_TOLERANCE)


def _value_names(program: Program) -> tuple[list[str], list[str]]:
    result, changed = program.outputs.children
    outputs = [name if name and not name[0].isdigit() else f"output.{name}".rstrip(".") for name in result.leaf_names()]
    inputs = program.signature.structure.leaf_names()
    names: list[str] = []
    for name in [*inputs, *outputs, *(f"updated.{name}" for name in changed.leaf_names())]:
        names.append(free_name(name, names) if name in names else name)
    return names[: len(inputs)], names[len(inputs) :]


@plain_inference()
def export_onnx(
    module: CompiledModule,
    path: str | os.PathLike[str],
    *,
    example_inputs: Batch | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Export one graph of a module, and check the file in ONNX Runtime. Raises ExportError if they disagree.

    Args:
        example_inputs: Chooses the graph, which is otherwise the first, and is checked beside made-up inputs.
        tolerance: The relative error allowed in each output. The default follows the module's own rounding noise.
    """
    if not isinstance(module, CompiledModule):
        raise TypeError(f"export_onnx takes the result of fxcompress.compile, not a {type(module).__name__}.")
    try:
        from fxcompress.export import onnx_file
    except ModuleNotFoundError as error:
        raise ExportError(f"ONNX export needs {error.name}. Install fxcompress with its 'onnx' extra.") from error
    path = Path(path)
    if path.is_dir():
        raise ExportError(f"{path} is a folder. Give the path of a file, such as {path / 'model.onnx'}.")
    if path.exists() and not path.is_file():
        raise ExportError(f"{path} is a device or a pipe. Give the path of a file.")
    call = None if example_inputs is None else module.call_parameters.bind_batch(example_inputs)
    [program] = map(_without_bfloat16, placed([module.program_for(call) if call else module.programs[0]], CPU))
    tensors_read = attributes(program.module)
    for node in program.module.graph.find_nodes(op="get_attr"):
        if node.target in tensors_read and is_written(node):
            raise ExportError(f"The model changes {node.target} as it runs, and an ONNX file keeps no state.")
    checks = [
        *_checks(program.signature),
        *_long_check(program),
        *([[*map(_widen, copies(call.leaves))]] if call else []),
    ]
    inputs, outputs = _value_names(program)
    with staging(path.parent) as stage:
        try:
            expected = [program.run_flat(copies(tensors)) for tensors in checks]
            with TRACING:
                onnx_file.write(program, inputs, outputs, stage / path.name)
            results = list(map(onnx_file.runner(stage / path.name), checks))
        except Exception as error:
            raise ExportError(f"ONNX export failed: {_root_cause(error)}") from error
        if tolerance is None:
            unrounded = _with_float_activations(program.module)
            is_half = any(getattr(result, "dtype", None) == torch.float16 for result in expected[0])
            tolerance = _tolerance(expected, [unrounded(*copies(tensors)) for tensors in checks], is_half)
        files = sorted(stage.iterdir(), key=lambda file: file.name == path.name)
        errors = dict(zip(outputs, _errors(results, expected), strict=True))
        comparison = Comparison(path, sum(file.stat().st_size for file in files), errors, tolerance)
        if comparison.error > tolerance:
            worst = max(errors, key=errors.__getitem__)
            raise ExportError(
                f"ONNX Runtime disagrees with the module: '{worst}' differs by {comparison.error:.3g}, "
                f"and {tolerance:.3g} is allowed. {path} was not written."
            )
        for file in files:
            publish(file, path.parent / file.name)
    return comparison


def _root_cause(error: BaseException) -> BaseException:
    """The exporter wraps each failure in pages of general advice."""
    return _root_cause(error.__cause__) if error.__cause__ else error
