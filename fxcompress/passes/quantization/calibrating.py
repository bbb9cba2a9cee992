"""Decide weights as the data streams past them, and spend a budget on those that need more bits."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from fxcompress.algorithms.mixing import widen
from fxcompress.algorithms.scaling import without_giants
from fxcompress.errors import PlanError
from fxcompress.formats.packing import packed_bytes
from fxcompress.formats.quantized import WeightFormat
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.nodes import arguments
from fxcompress.graph.observe import Taps
from fxcompress.passes.quantization.candidates import Candidate, watch
from fxcompress.passes.quantization.quantizer import Quantizer
from fxcompress.report import human_bytes


def _held_bytes(candidate: Candidate, is_fetched: bool) -> int:
    """While its stage runs."""
    format, inputs = candidate.format, candidate.inputs
    return 4 * format.columns * (format.columns * bool(inputs and inputs.moments) + format.rows * is_fetched)


def calibrate(
    quantizer: Quantizer,
    candidates: Sequence[Candidate],
    data: Calibration,
    taps: Mapping[Graph, Taps],
    folds: bool = True,
) -> None:
    observers, waiting, passed = watch(candidates, data.real_rows, has_data=True), list(candidates), set[Node]()
    is_fetched = data.device.type != "cpu" and not quantizer.constants.on_the_gpu
    held = {node: _held_bytes(each, is_fetched) for each in candidates for node in each.products}

    def decide(ready: list[Candidate], is_last: bool) -> None:
        if folds:
            quantizer.fold(ready)
        for candidate in data.track(ready, "Quantizing") if is_last else ready:
            quantizer.decide(candidate)
        for inputs in {each.inputs for each in ready} - {each.inputs for each in waiting}:
            if inputs:
                inputs.moments = None

    for nodes in data.stream(observers, taps, held):
        passed.update(nodes)
        ready = [each for each in waiting if passed.issuperset(each.products)]
        waiting = [each for each in waiting if not passed.issuperset(each.products)]
        decide(ready, is_last=False)
    ready, waiting = waiting, []
    decide(ready, is_last=True)


def _cost(quantizer: Quantizer, candidate: Candidate, sensitivities: Mapping[Node, Tensor]) -> float:
    """By how much a weight's error is expected to change the model's result."""
    packed, rows = quantizer.decided[candidate.view], candidate.inputs.sample.rows() if candidate.inputs else None
    errors = (
        packed.dequantize(quantizer.constants).cpu().sub_(candidate.matrix(quantizer.constants, torch.device("cpu")))
    )
    of_outputs = torch.zeros(len(errors))
    if rows is not None:
        rows = without_giants(rows)
        is_centred = packed.format.balanced or packed.shift is not None
        of_outputs = F.linear(rows - rows.mean(0) * is_centred, errors).square_().mean(0)
    of_rows, products = errors.square_().mean(0), candidate.products
    return sum(
        float(sensitivities[node] @ (of_outputs if node in products else of_rows))
        for node in candidate.calls
        if node in sensitivities
    )


def weighed_errors(quantizer: Quantizer, candidates: Sequence[Candidate], data: Calibration) -> list[float]:
    axes = {node: each.window.channel_axis if each.window else -1 for each in candidates for node in each.calls}
    try:
        sensitivities = data.sensitivities(axes)
    except RuntimeError as error:
        raise PlanError(f"A budget weighs the layers by their gradients, which failed: {error}") from error
    costs = [_cost(quantizer, each, sensitivities) for each in candidates]
    if candidates and not (sensitivities and torch.tensor(costs).isfinite().all()):
        raise PlanError(
            "A budget weighs the layers by the gradients of the first float result, and they are not finite."
        )
    return costs


def _bytes_to_come(quantizer: Quantizer, candidates: Sequence[Candidate]) -> int:
    """At most, once the float weights are freed, and layers have gained their biases."""
    constants, total = quantizer.constants, quantizer.constants.nbytes
    for candidate in (each for each in candidates if each.view in quantizer.decided):
        freed = math.prod(candidate.view.shape) * constants.tensors[candidate.view.key].itemsize
        lacks_bias = any(arguments(node)["bias"] is None for node in candidate.products)
        gains_bias = lacks_bias and quantizer.decided[candidate.view].shift is not None
        total += 4 * candidate.format.rows * gains_bias - freed
    return total


def spend_budget(quantizer: Quantizer, candidates: Sequence[Candidate], data: Calibration) -> None:
    budgets = {step.budget for step in quantizer.steps if step.budget is not None}
    if not budgets:
        return
    budget, needed = min(budgets), _bytes_to_come(quantizer, candidates)
    if needed > budget:
        sizes = f"The budget is {human_bytes(budget)}, but the plan needs {human_bytes(needed)}"
        raise PlanError(f"{sizes} before any layer is widened. Start from fewer bits or larger groups, or prune.")
    own = [each for each in candidates if each.step.budget and each.view in quantizer.decided and not each.kept]
    own = [each for each in own if each.format.bits < 8]
    costs = weighed_errors(quantizer, own, data)
    formats = [quantizer.decided[each.view].format for each in own]

    def size(format: WeightFormat) -> int:
        """A widened layer may gain a balance and a bias."""
        if format in narrow:
            return packed_bytes(format, data.device)
        return packed_bytes(dataclasses.replace(format, balanced=True), data.device) + 4 * format.rows

    narrow = set(formats)
    for candidate, old, new in zip(own, formats, widen(formats, costs, budget - needed, size), strict=True):
        candidate.wider = None if new == old else dataclasses.replace(new, balanced=False)
    calibrate(quantizer, [each for each in own if each.wider], data, {}, folds=False)
