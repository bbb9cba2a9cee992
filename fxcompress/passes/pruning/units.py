"""What kind of unit a group of axes is, and which step it belongs to."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.fx import Node

from fxcompress.errors import PlanError
from fxcompress.graph.axes.flow import Mark, Weighted
from fxcompress.graph.axes.groups import Group
from fxcompress.graph.constants import Constants, as_constant
from fxcompress.graph.nodes import arguments, module_of, op_of
from fxcompress.passes.ledger import only_step
from fxcompress.selection import matches, require_matches
from fxcompress.steps import Prune

aten = torch.ops.aten


def unit_of(group: Group) -> str:
    ops = {op_of(layer.node) for layer in group.producers}
    if Mark.HEAD in group.marks:
        return "heads"
    if aten.embedding in ops or {Mark.NORMALIZED, Mark.RESIDUAL} <= group.marks:
        return "width"
    return "neurons" if ops == {aten.linear} else "channels"


def layer_names(layers: Iterable[Weighted], constants: Constants) -> list[str]:
    def names(node: Node) -> list[str]:
        weight = as_constant(arguments(node)["weight"], constants)
        return weight.names if weight else [module_of(node)]

    return list(dict.fromkeys(name for layer in layers for name in names(layer.node)))


def assign(groups: Sequence[Group], steps: Sequence[Prune], constants: Constants) -> Mapping[Group, Prune]:
    """`include` names the layer whose rows go, or any layer of an attention. `exclude` keeps a layer whole."""
    units = {group: unit_of(group) for group in groups}
    touched = {group: layer_names([*group.producers, *group.consumers], constants) for group in groups}
    makers = {
        group: touched[group] if units[group] == "heads" else layer_names(group.producers, constants)
        for group in groups
    }
    for step in steps:
        names = [name for group in groups if units[group] == step.unit for name in makers[group]]
        if not names:
            found = ", ".join(sorted(set(units.values()))) or "nothing to cut"
            raise PlanError(f"The plan prunes {step.unit}, but this call of the model has none. It has {found}.")
        require_matches(step.include, names, f"{step.unit} step's include")
    assigned = {}
    for group in groups:
        choosing = [
            step
            for step in steps
            if step.unit == units[group] and step.selects(makers[group]) and not step.excludes(touched[group])
        ]
        if step_for_group := only_step(choosing, makers[group][0].removesuffix(".weight"), "prune"):
            assigned[group] = step_for_group
    for step in steps:
        coupled = [name for group, own in assigned.items() if own is step for name in touched[group]]
        for pattern in (each for each in step.related if not any(matches(each, name) for name in coupled)):
            raise PlanError(
                f"{pattern!r} is listed as related, but it neither makes nor reads the {step.unit} that go."
            )
    return assigned
