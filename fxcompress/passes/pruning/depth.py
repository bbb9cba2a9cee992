"""Leave out whole repeated blocks."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from fxcompress.algorithms.budgets import share_of
from fxcompress.errors import CaptureError, PlanError
from fxcompress.graph.blocks import Run, leave_out, runs, stacks
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.capture import Captured
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import attributes
from fxcompress.passes.ledger import Ledger, only_step
from fxcompress.report import Pruned
from fxcompress.selection import is_within, require_matches
from fxcompress.steps import KeepLayers


class _Change:
    """How far a block turns its input: one less the cosine, on average over tokens or images."""

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def enter(self, rows: Tensor) -> None:
        self._before = rows.to(torch.float32, copy=True)

    def leave(self, rows: Tensor) -> None:
        self.total += float((1 - F.cosine_similarity(self._before, rows.float())).sum())
        self.count += len(rows)
        del self._before


def _obstacle(calls: Sequence[Run]) -> str | None:
    return next((run.obstacle for run in calls if run.obstacle), None) if calls else "no captured call runs it"


class Dropper:
    def __init__(self, steps: Sequence[KeepLayers], ledger: Ledger, model: nn.Module) -> None:
        self._steps, self._ledger, self._stacks = steps, ledger, stacks(model)
        self._dropped: dict[str, list[str]] = {}
        self._read_before: set[str] = set()
        self._read_after: set[str] = set()
        self.lost: set[str] = set()

    def _find(self, graphs: Sequence[Captured]) -> dict[str, dict[str, list[Run]]]:
        """The outermost stacks that have a block to spare, with the calls of each block."""
        found: dict[str, dict[str, list[Run]]] = {}
        for name, blocks in self._stacks.items():
            if not any(is_within(name, outer) for outer in found):
                by_graph = [runs(graph.module.graph, blocks) for graph in graphs]
                calls = {block: [run for each in by_graph for run in each[block]] for block in blocks}
                if not all(map(_obstacle, calls.values())):
                    found[name] = calls
        return found

    def decide(self, data: Calibration) -> None:
        if self._ledger.settled:
            entries = [each for each in self._ledger.settled.pruned if each.unit == "layers"]
            self._dropped = {each.name: [self._stacks[each.name][at] for at in each.removed] for each in entries}
            self._ledger.entries += entries
            return
        found = self._find(data.graphs)
        if not found:
            raise PlanError(
                "The plan has a keep_layers step, but this call of the model has no repeated blocks: no ModuleList or "
                "Sequential of one class whose members each add to their input."
            )
        calls = {block: each for stack in found.values() for block, each in stack.items()}
        for step in self._steps:
            require_matches(step.include, calls, "keep_layers step's include")
        steps = {
            block: only_step([step for step in self._steps if step.selects([block])], block, "keep_layers")
            for block in calls
        }
        free = [block for block, step in steps.items() if step and not _obstacle(calls[block])]
        changes = _measure({block: calls[block] for block in free if steps[block].keep}, data)  # type: ignore[union-attr]
        dropped: set[str] = set()
        for step in self._steps:
            mine = {name: [block for block in stack if steps[block] is step] for name, stack in found.items()}
            if step.layers is not None:
                dropped.update(
                    *(_by_index(step.layers, found[name], blocks) for name, blocks in mine.items() if blocks)
                )
            elif step.keep:
                pools = [[*itertools.chain(*mine.values())]] if step.budget == "global" else mine.values()
                dropped.update(*(_by_change(step.keep, pool, changes) for pool in pools))
        for name, stack in found.items():
            if any(map(steps.get, stack)):
                self._dropped[name] = [block for block in stack if block in dropped]
                self._record(name, stack, any(block in changes for block in stack))

    def changes(self, data: Calibration) -> dict[str, dict[str, float | None]]:
        """By stack, how far each block turns its input. None is for one that has to stay."""
        found = self._find(data.graphs)
        free = {block: calls for stack in found.values() for block, calls in stack.items() if not _obstacle(calls)}
        changes = _measure(free, data)
        return {name: {block: changes.get(block) for block in stack} for name, stack in found.items()}

    def _record(self, name: str, stack: Mapping[str, list[Run]], is_measured: bool) -> None:
        removed = tuple(index for index, block in enumerate(stack) if block in self._dropped[name])
        held = [f"{block} stays, since {why}" for block, calls in stack.items() if (why := _obstacle(calls))]
        reason = "; ".join(held) or (None if self._dropped[name] else "the budget keeps all")
        method = "importance" if is_measured else "index"
        entry = Pruned(names=(name,), unit="layers", count=len(stack), removed=removed, method=method, reason=reason)
        self._ledger.entries.append(entry)

    def apply(self, graph: Captured) -> None:
        constants = self._ledger.constants
        editor = Editor(graph.module, constants)
        self._read_before.update(attributes(graph.module))
        for name, dropped in self._dropped.items():
            calls = runs(editor.graph, self._stacks[name])
            # From the last, so that each block's input is still in the graph when its turn comes.
            blocks = {run.nodes[0]: (block, run) for block in dropped for run in calls[block]}
            for block, run in map(blocks.__getitem__, sorted(blocks, reverse=True)):
                if run.obstacle:
                    raise CaptureError(f"This call cannot do without {block}, which the plan drops: {run.obstacle}.")
                leave_out(editor, run)
        editor.finish()
        for key in attributes(graph.module).keys() & self.lost:
            raise CaptureError(f"This call reads {constants.names[key][0]}, which went with a dropped block.")
        self._read_after.update(attributes(graph.module))

    def give_up_weights(self) -> None:
        for key in self._read_before - self._read_after - self.lost:
            tensor = self._ledger.constants.tensors[key]
            self._ledger.restorers[key] = functools.partial(torch.zeros, tensor.shape, dtype=tensor.dtype)
            self.lost.add(key)


def _by_change(keep: float, blocks: Sequence[str], changes: Mapping[str, float]) -> list[str]:
    idlest = sorted((block for block in blocks if block in changes), key=changes.__getitem__)
    return idlest[: len(blocks) - share_of(len(blocks), keep)]


def _by_index(layers: Sequence[int], stack: Mapping[str, list[Run]], selected: Sequence[str]) -> list[str]:
    blocks = list(stack)
    for index in (index for index in layers if not -len(blocks) <= index < len(blocks)):
        raise PlanError(
            f"keep_layers: there is no layer {index}. The last is {blocks[-1]}. To choose a stack, use `include`."
        )
    dropped = [block for block in selected if block not in {blocks[index] for index in layers}]
    for block in dropped:
        if reason := _obstacle(stack[block]):
            raise PlanError(f"keep_layers: {block} cannot be dropped: {reason}.")
    return dropped


def _measure(calls: Mapping[str, list[Run]], data: Calibration) -> dict[str, float]:
    observers: dict[Node, list[Callable[[Tensor], None]]] = defaultdict(list)
    changes = {block: _Change() for block in calls}

    def show(watch: Callable[[Tensor], None], node: Node, value: Tensor) -> None:
        watch(value.flatten(1) if value.ndim > 3 else data.real_rows(node, value))

    for block, change in changes.items():
        for run in calls[block]:
            for node, watch in ((run.entry, change.enter), (run.exit, change.leave)):
                assert node is not None
                observers[node].append(functools.partial(show, watch, node))
    data.observe(observers, "Measuring blocks")
    for block in (block for block, change in changes.items() if not math.isfinite(change.total)):
        raise PlanError(f"The calibration data gives NaN or infinity in {block!r}.")
    # A block that no data reached cannot be judged, and stays.
    return {block: change.total / change.count for block, change in changes.items() if change.count}
