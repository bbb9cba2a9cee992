"""The weights of linear layers and convolutions, with all their calls, and the inputs that those see."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.algorithms.moments import Moments
from fxcompress.algorithms.patches import Geometry
from fxcompress.algorithms.removal import output_power
from fxcompress.errors import PlanError
from fxcompress.graph.axes.arithmetic import LAYERS
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants, View, as_constant, readers
from fxcompress.graph.layers import geometry_of
from fxcompress.graph.nodes import arguments, fake, op_name, op_of, operands
from fxcompress.passes.ledger import Ledger


@dataclass(eq=False)
class Site:
    view: View
    geometry: Geometry
    constants: Constants
    may_shift: bool = True
    calls: list[Node] = field(default_factory=list)
    obstacle: str | None = None
    """Why its values must not change."""
    moments: Moments | None = None
    """None if it was not measured, or no data reached it."""
    sensitivity: Tensor | None = None
    """What a squared error in each output costs the model's result."""

    @property
    def names(self) -> list[str]:
        return self.constants.names[self.view.key]

    @property
    def name(self) -> str:
        return self.names[0].removesuffix(".weight")

    @functools.cached_property
    def takes_shift(self) -> bool:
        """Whether a constant can be added to its outputs, which makes the inputs' means free to use."""
        biases = [arguments(node)["bias"] for node in self.calls]
        are_plain = all(bias is None or as_constant(bias, self.constants) for bias in biases)
        return self.may_shift and are_plain and not self.geometry.is_transposed

    def matrices(self, device: torch.device) -> Tensor:
        return self.geometry.matrices(self.view.of(self.constants.value(self.view.key, device).detach())).float()

    def weighed(self, matrices: Tensor) -> Tensor:
        """Scaled so that a squared error in their outputs can be compared with one in any other layer's."""
        assert self.moments is not None
        if self.sensitivity is not None:
            rows = self.sensitivity.sqrt().to(matrices.device).view(len(matrices), -1, 1)
            return matrices * rows.repeat_interleave(matrices.shape[1] // rows.shape[1], dim=1)
        power = sum(output_power(matrix, self.moments.second(group, True)) for group, matrix in enumerate(matrices))
        return matrices / max(power, 1e-30) ** 0.5

    def shift(self, old: Tensor, new: Tensor) -> Tensor:
        """What keeps the mean of the outputs when the matrices change."""
        assert self.moments is not None
        return torch.cat([change @ self.moments.mean(group) for group, change in enumerate(old - new)]).cpu()

    def error(self, old: Tensor, new: Tensor, is_shifted: bool) -> float:
        """Of the outputs, against their spread."""
        assert self.moments is not None
        powers = [
            [output_power(matrix, self.moments.second(group, centred)) for group, matrix in enumerate(matrices)]
            for matrices, centred in ((old - new, is_shifted), (old, True))
        ]
        return (max(0, sum(powers[0])) / max(1e-30, sum(powers[1]))) ** 0.5


def find_sites(graphs: Sequence[Captured], ledger: Ledger) -> dict[Node, Site]:
    """By call. A weight that the model computes as it runs has no site."""
    sites: dict[View, Site] = {}
    obstacles, constants = dict[str, str](), ledger.constants
    for source in (node for graph in graphs for node in graph.module.graph.find_nodes(op="get_attr")):
        for reader, node in readers(source):
            roles = [name for name, value in arguments(reader).items() if value is node]
            weight = as_constant(node, constants) if op_of(reader) in LAYERS and roles == ["weight"] else None
            if weight is None or len(weight.shape) < 2 or 0 in weight.shape or not fake(node).is_floating_point():
                obstacles[source.target] = f"it is also read by {op_name(reader.target)}"
            else:
                site = Site(weight.view, geometry_of(reader), constants, ledger.shifts_biases)
                sites.setdefault(weight.view, site).calls.append(reader)
    by_key = defaultdict(list)
    for view in sites:
        by_key[view.key].append(view)
    for key, views in by_key.items():
        if len(views) > 1 and _overlap(views, constants.tensors[key].shape):
            obstacles[key] = "layers read it in more than one way"
        for view in views:
            sites[view].obstacle = obstacles.get(key)
    return {node: site for site in sites.values() for node in site.calls}


def _overlap(views: Sequence[View], shape: torch.Size) -> bool:
    covered = torch.zeros(shape, dtype=torch.bool)
    for view in views:
        if view.of(covered).any():
            return True
        view.of(covered).fill_(True)
    return False


def measure(sites: Iterable[Site], data: Calibration) -> None:
    """Give the sites their moments. Those with the same inputs, such as queries, keys and values, share them."""
    observers: dict[Node, list[Callable[[Tensor], None]]] = defaultdict(list)
    shared: dict[object, Moments] = {}
    generator, sites = torch.Generator().manual_seed(0), list(sites)

    def add(moments: Moments, layer: Node, site: Site, x: Tensor) -> None:
        if site.geometry.kernel:
            moments.add(geometry_of(layer).patches(x, generator))
        else:
            moments.add(data.real_rows(operands(layer)[0], x)[None])

    for site in sites:
        inputs = site.geometry, *(operands(layer)[0] for layer in site.calls)
        if inputs not in shared:
            shared[inputs] = Moments()
            for layer in site.calls:
                observers[operands(layer)[0]].append(functools.partial(add, shared[inputs], layer, site))
        site.moments = shared[inputs]
    data.observe(observers, "Measuring layers")
    for site in sites:
        if site.moments and not site.moments.count:
            site.moments = None
        if site.moments and not site.moments.is_finite:
            raise PlanError(f"The calibration data gives NaN or infinity in the input of {site.name!r}.")


def weigh(sites: Iterable[Site], data: Calibration) -> None:
    """Give the sites their sensitivities. A budget for the whole model needs them."""
    layers = {layer: site for site in sites for layer in site.calls}
    try:
        sums = data.sensitivities({layer: -1 - len(site.geometry.kernel) for layer, site in layers.items()})
    except RuntimeError as error:
        raise PlanError(f"A global budget weighs the layers by their gradients, which failed: {error}") from error
    for site in set(layers.values()) if sums else ():
        outputs = fake(site.calls[0]).shape[-1 - len(site.geometry.kernel)]
        site.sensitivity = sum((sums[layer] for layer in site.calls if layer in sums), torch.zeros(int(outputs)))
        if not site.sensitivity.isfinite().all():
            raise PlanError(f"A global budget weighs the layers by their gradients, and {site.name!r} has NaN in its.")
