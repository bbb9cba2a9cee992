"""What the passes that replace float weights share: the model's tensors, and the record of what they did."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.algorithms.layout_fitting import Fitted
from fxcompress.algorithms.moments import Moments
from fxcompress.algorithms.removal import Ranking
from fxcompress.errors import PlanError
from fxcompress.graph.constants import Constants, View, as_constant
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import arguments, fake, set_argument
from fxcompress.graph.patterns import call
from fxcompress.report import Pruned
from fxcompress.steps import Step

AnyStep = TypeVar("AnyStep", bound=Step)


class Thinning(NamedTuple):
    """What quantization needs to know of how a weight was pruned."""

    must_stay_compressed: bool = False
    error: float = 0


class Settled(NamedTuple):
    """What training has decided, and the passes only carry out. A sparse weight keeps what is not zero."""

    pruned: Sequence[Pruned]
    layouts: Mapping[str, Fitted]
    on_grid: Collection[str]
    """The names of the weights that were trained on a grid, and are right only there."""

    def entry_like(self, like: Pruned) -> Pruned | None:
        fields = operator.attrgetter("names", "unit", "count")
        return next((each for each in self.pruned if fields(each) == fields(like)), None)


class Measured(NamedTuple):
    """What the data showed of the whole model's units. With it, a compile of that model need not measure them again."""

    inputs: Mapping[View, tuple[Moments | None, Tensor | None]]
    """The moments and the sensitivity of each layer that reads some."""
    rankings: Mapping[Pruned, Ranking]


class Ledger:
    def __init__(self, constants: Constants, settled: Settled | None = None, measured: Measured | None = None) -> None:
        self.constants, self.settled, self.measured = constants, settled, measured or Measured({}, {})
        self.shifts_biases = True
        """Whether a refit may add to a bias, or make one."""
        self.restorers: dict[str, Callable[[], Tensor]] = {}
        """How to bring back each tensor that another has replaced, with zeros for what was pruned."""
        self.entries: list[Pruned] = []
        self.notes: dict[str, dict[str, Any]] = {}
        """For each weight that took another's place, what the report says of it: fields of a `Layer`."""
        self.thinnings: dict[str, Thinning] = {}

    def note(self, key: str, replaced: str, part: Sequence[int], pruning: str, **fields: Any) -> None:
        """`part` is the shape of what it replaced."""
        old, earlier = self.constants.tensors[replaced], self.notes.get(replaced, {})
        size = earlier.get("original_bytes", old.nbytes) * math.prod(part) // old.numel()
        self.notes[key] = {
            "original_bytes": size,
            "pruning": "; ".join(filter(None, [earlier.get("pruning"), pruning])),
            **fields,
        }

    def substitute(self, replaced: str, values: Tensor, method: str) -> str:
        """Add a weight that does another's work exactly, together with changes to the graph."""
        key = self.constants.derive(replaced, values, method)
        note = self.notes.get(replaced, {"original_bytes": self.constants.tensors[replaced].nbytes})
        self.notes[key] = {**note, "methods": (*note.get("methods", ()), method)}
        return key

    def set_aside(self, key: str) -> None:
        """For a vector that others have replaced. It leaves the module, and later graphs can still have its values."""
        if key not in self.restorers:
            self.restorers[key] = self.constants.value(key).detach().clone().clone

    def release(self, still_read: Collection[str]) -> None:
        for key, restore in self.restorers.items():
            if key not in still_read:
                self.constants.release(key, restore)

    def shift_bias(self, editor: Editor, layer: Node, shift: Tensor) -> None:
        """Add to a layer's bias, or give it one."""
        old = arguments(layer)["bias"]
        if bias := as_constant(old, self.constants):
            shift = shift + bias.value
            self.set_aside(bias.view.key)
        shift = shift.to(fake(layer).dtype)
        new = shift if bias or old is None else call(torch.ops.aten.add, old, shift)
        set_argument(layer, "bias", editor.build(layer, new, "refitted_bias"))
        if isinstance(old, Node) and not old.users:
            editor.erase(old)


def only_step(steps: Sequence[AnyStep], name: str, kind: str) -> AnyStep | None:
    if len(steps) > 1:
        raise PlanError(f"More than one {kind} step selects {name!r}. Exclude it from all but one.")
    return steps[0] if steps else None
