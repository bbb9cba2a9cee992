"""All that compression adds to a model's state."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn

from fxcompress.graph.constants import View
from fxcompress.report import Pruned
from fxcompress.steps import Prune
from fxcompress.training.layers import CompressedLayer, Fetch
from fxcompress.training.masks import Gate, GradualMask, thinned
from fxcompress.training.rounding import Rounding
from fxcompress.training.schedules import END, density_at, last_change


class Techniques(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.roundings, self.masks, self.gates = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.rounded: dict[str, Rounding] = {}
        self.layers: dict[View, CompressedLayer] = defaultdict(CompressedLayer)
        self.gated: list[tuple[Pruned, Gate]] = []

    def add_rounding(self, key: str, rounding: Rounding) -> Rounding:
        """The first one for a tensor serves all its parts."""
        if key not in self.rounded:
            self.rounded[key] = rounding
            self.roundings.append(rounding)
        return self.rounded[key]

    def _gradual(self) -> dict[Prune, dict[View, GradualMask]]:
        found: dict[Prune, dict[View, GradualMask]] = defaultdict(dict)
        for view, layer in self.layers.items():
            if isinstance(layer.mask, GradualMask):
                found[layer.mask.step][view] = layer.mask
        return found

    def _thinned(self, step: Prune, density: float, fetch: Fetch) -> Iterator[tuple[View, Tensor]]:
        masks = self._gradual()[step]
        scores = [mask.ranked(view.of(fetch(view.key).detach())) for view, mask in masks.items()]
        return zip(masks, thinned(step, scores, density), strict=True)

    def _thin(self, step: Prune, density: float, fetch: Fetch) -> None:
        masks = self._gradual()[step]
        for view, kept in self._thinned(step, density, fetch):
            masks[view].kept.copy_(kept)

    def after_step(self, count: int, fetch: Fetch) -> None:
        for step, masks in self._gradual().items():
            for view, mask in masks.items() if count <= last_change(step) else ():
                if (weight := fetch(view.key)).grad is not None:
                    mask.note(view.of(weight.detach()), view.of(weight.grad))
            if (density := density_at(step, count)) is not None:
                self._thin(step, density, fetch)

    def finish(self, fetch: Fetch) -> None:
        for step in self._gradual():
            self._thin(step, step.share, fetch)

    def final_masks(self, count: int, fetch: Fetch) -> dict[View, Tensor]:
        """Gradual pruning that is not through yet goes the rest of the way at once."""
        masks = {view: layer.mask(END).detach() for view, layer in self.layers.items() if layer.mask}
        for step in (step for step in self._gradual() if count < last_change(step)):
            masks.update(self._thinned(step, step.share, fetch))
        return masks

    def final_cuts(self) -> Iterator[Pruned]:
        for entry, gate in self.gated:
            update = {"removed": tuple((~gate.kept(END).cpu()).nonzero()[:, 0].tolist())}
            yield entry.model_copy(update=update | ({"method": "topk"} if gate.step.method == "topk" else {}))
