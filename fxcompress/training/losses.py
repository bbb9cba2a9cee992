"""How far a student is from its teacher."""

from collections.abc import Sequence
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.caches import cache_outputs
from fxcompress.graph.nodes import fake
from fxcompress.settings import Settings
from fxcompress.training.graphs import TrainingGraph

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_HIDDEN_BELOW = -5e3
"""Models hide a key by adding -10,000 or less to its score."""


class Losses(Settings):
    """The weights of the terms that end-to-end distillation adds up."""

    output: _Weight = 1
    hidden: _Weight = 1
    attention: _Weight = 1
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1

    @model_validator(mode="after")
    def _check_any(self) -> Self:
        if not (self.output or self.hidden or self.attention):
            raise ValueError("at least one of output, hidden and attention must be above 0")
        return self


def show_masks(graph: TrainingGraph, tensors: Sequence[Tensor], device: torch.device) -> None:
    """After this, the losses leave out that call's padding."""
    for node, [observer] in graph.padding.observers.items():
        observer(tensors[graph.inputs.index(node)].to(device))


def _real(graph: TrainingGraph, node: Node, value: Tensor) -> Tensor:
    return graph.padding.real_rows(node, value.float()) if value.ndim else value.float()


def state_loss(found: Tensor, expected: Tensor, graph: TrainingGraph, node: Node) -> Tensor:
    return _real(graph, node, found - expected).square().mean()


def attention_loss(found: Tensor, expected: Tensor) -> Tensor:
    is_visible = expected > _HIDDEN_BELOW
    return torch.where(is_visible, found - expected, 0).float().square().sum() / is_visible.sum().clamp(min=1)


def compared_outputs(graph: TrainingGraph) -> tuple[list[int], bool]:
    """The positions of the logits, if the result names any, and otherwise of all its floats but a loss or a cache."""
    names, caches = graph.outputs.leaf_names(), cache_outputs(graph.signature.structure, graph.outputs)
    values = {at: fake(node) for at, node in enumerate(graph.results) if at not in caches and isinstance(node, Node)}
    floats = [at for at, each in values.items() if isinstance(each, Tensor) and each.is_floating_point()]
    logits = [at for at in floats if names[at].endswith("logits") and values[at].ndim]
    return logits or [at for at in floats if not names[at].endswith("loss")], bool(logits)


def output_loss(
    found: Sequence[Tensor], expected: Sequence[Tensor], graph: TrainingGraph, temperature: float
) -> Tensor:
    positions, are_logits = compared_outputs(graph)
    total = torch.zeros(())
    for at in positions:
        ours, theirs = (_real(graph, graph.results[at], each[at]) for each in (found, expected))
        if are_logits and ours.shape[-1] > 1:
            ours, theirs = ((each / temperature).log_softmax(-1).clamp(min=-1e4) for each in (ours, theirs))
            total = total + F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2
        else:
            total = total + F.mse_loss(ours, theirs)
    return total
