"""Find the weights that can be quantized, say why the others cannot, and watch their inputs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress import kernels
from fxcompress.algorithms.moments import Moments
from fxcompress.algorithms.patches import some_patches
from fxcompress.algorithms.samples import LayerInputs
from fxcompress.formats.pruned import FLOAT
from fxcompress.formats.quantized import WeightFormat
from fxcompress.formats.windows import Window
from fxcompress.graph.constants import Constants, View, as_constant
from fxcompress.graph.nodes import arguments, fake, is_written, op_name, operands
from fxcompress.graph.observe import Observers
from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.passes.quantization.convolutions import convolution_obstacle, window_of
from fxcompress.passes.quantization.kept import Kept
from fxcompress.steps import Quantize

aten = torch.ops.aten

PRUNED = "pruned_linear"
_OPS = {aten.linear.default: "linear", aten.embedding.default: "embedding", kernels.pruned_linear: PRUNED}
_PATCHES_FOR_A_SAMPLE = 256

RealRows = Callable[[Node, Tensor], Tensor]


def op_for(reader: Node) -> str | None:
    """The kind of quantized op that can take a call's place."""
    return "convolution" if window_of(reader) else _OPS.get(reader.target)


@dataclass(eq=False)
class Candidate:
    """A weight that only ops with a quantized form read."""

    view: View
    step: Quantize
    calls: list[Node] = field(default_factory=list)
    kept: Kept | None = None
    inputs: LayerInputs | None = None
    """Layers with the same inputs, such as queries, keys and values, share this."""
    wider: WeightFormat | None = None
    """What a budget gave it in place of the step's format."""

    @property
    def ops(self) -> set[str]:
        return {str(op_for(node)) for node in self.calls}

    @property
    def products(self) -> list[Node]:
        return [node for node in self.calls if node.target != aten.embedding.default]

    @property
    def window(self) -> Window | None:
        return window_of(self.calls[0])

    @property
    def format(self) -> WeightFormat:
        """Of the dense matrix."""
        rows, *others = (self.kept.format.rows, self.kept.format.columns) if self.kept else self.view.shape
        return self.wider or self.step.format_for(rows, torch.Size(others).numel(), bool(self.window))

    @property
    def has_one_input(self) -> bool:
        """Each group of a convolution has its own, so their statistics say little of any one row."""
        return all(window.groups == 1 for window in map(window_of, self.calls) if window)

    def matrix(self, constants: Constants, device: torch.device) -> Tensor:
        weight = self.view.of(constants.value(self.view.key, device).detach())
        return self.window.as_matrix(weight) if self.window else weight


def obstacle(
    source: Node, uses: list[tuple[Node, Node]], step: Quantize, constants: Constants, device: torch.device
) -> str | None:
    """Why a constant must stay in float. Packing it for some readers and not for others would keep two copies."""
    dtype = fake(source).dtype
    if dtype not in FLOAT_TYPES:
        return f"{dtype} has no quantized kernels"
    if is_written(source):
        return "the model writes to it"
    for reader, view in uses:
        settings, window = arguments(reader), window_of(reader)
        if not op_for(reader) or [name for name, value in settings.items() if value is view] != ["weight"]:
            return f"it is read by {op_name(reader.target)}, which has no quantized form for it"
        weight = as_constant(view, constants)
        if reader.target == kernels.pruned_linear:
            if weight is None or settings["format"] != FLOAT or not as_constant(settings["indices"], constants):
                return "it is not the float values of a constant pruned weight"
            continue
        if weight is None or (len(weight.shape) != 2 and not window) or 0 in weight.shape:
            return "it is not used as a plain matrix"
        if settings.get("bias") is not None and fake(settings["bias"]).shape != weight.shape[:1]:
            return "its bias is not one value for each output"
        if window and (reason := convolution_obstacle(weight.shape, window, step, device)):
            return reason
    return None


def _add_patches(inputs: LayerInputs, window: Window, generator: torch.Generator, x: Tensor) -> None:
    few = () if inputs.moments else (_PATCHES_FOR_A_SAMPLE,)
    inputs.add(window.as_rows(some_patches(window, x, generator, *few)).flatten(0, 1))
    if inputs.wants_extremes and x.numel():
        channels = x.movedim(window.channel_axis, 0).flatten(1)
        extremes = torch.stack([channels.amin(1), channels.amax(1), channels.new_zeros(len(channels))])
        inputs.widen(extremes.view(-1, len(channels) // window.groups).repeat(1, window.taps))


def watch(candidates: Iterable[Candidate], real_rows: RealRows, has_data: bool) -> Observers:
    """Give the candidates their `inputs`, which the observers fill."""
    observers: dict[Node, list[Callable[[Tensor], None]]] = defaultdict(list)
    shared: dict[frozenset[object], LayerInputs] = {}
    generator = torch.Generator().manual_seed(0)

    def add_rows(inputs: LayerInputs, node: Node, x: Tensor) -> None:
        inputs.add(real_rows(node, x))

    for candidate in (each for each in candidates if each.products):
        sources: Sequence[tuple[Node, Window | None]] = [
            *dict.fromkeys((operands(node)[0], window_of(node)) for node in candidate.products)
        ]
        if (inputs := shared.get(frozenset(sources))) is None:
            inputs = shared[frozenset(sources)] = LayerInputs(candidate.format.columns)
            for node, window in sources:
                add = functools.partial(_add_patches, inputs, window, generator) if window else None
                observers[node].append(add or functools.partial(add_rows, inputs, node))
        candidate.inputs, recipe = inputs, candidate.step.recipe(candidate.format, has_data)
        inputs.wants_extremes |= recipe.is_static
        if has_data and candidate.has_one_input and (recipe.uses_gptq or recipe.search == "clip"):
            inputs.moments = inputs.moments or Moments()
    return observers
