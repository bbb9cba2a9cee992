"""ZeroQuant's layer-wise distillation: each block in turn learns the teacher's output for the teacher's input."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_map_only

from fxcompress.errors import PlanError
from fxcompress.graph.calls import Call
from fxcompress.training.descent import Budget, Descent
from fxcompress.training.graphs import Context, TrainingGraph
from fxcompress.training.losses import show_masks, state_loss
from fxcompress.training.marks import Mark, aligned, pairs
from fxcompress.training.teacher import Teacher
from fxcompress.training.trainable import Trainable


def _is_fetch(node: Node) -> bool:
    return node.op == "call_method" and node.target == "tensor"


class _Cursor:
    """One batch on its way through a graph. Its live values wait on the CPU."""

    def __init__(self, graph: TrainingGraph, call: Call, context: Context) -> None:
        self.graph, self._context, self._module = graph, context, graph.on(context.device).module
        *nodes, output = self._module.graph.nodes
        *inputs, self._context_node = self._module.graph.find_nodes(op="placeholder")
        self._waiting = [node for node in nodes if node.op != "placeholder" and not _is_fetch(node)]
        self._marks: dict[Mark, Node] = dict(zip(graph.marks, output.args[0][1], strict=True))
        self._values: dict[Node, Any] = dict(zip(inputs, call.copy().leaves, strict=True))

    def _before(self, mark: Mark) -> list[Node]:
        return [node for node in self._waiting if node <= self._marks[mark]]

    def keys_before(self, mark: Mark) -> list[str]:
        return [str(each.args[1]) for node in self._before(mark) for each in node.all_input_nodes if _is_fetch(each)]

    def _run(self, mark: Mark) -> dict[Node, Any]:
        context = self._context
        values = tree_map_only(Tensor, lambda each: each.to(context.device, copy=True), self._values)
        values[self._context_node] = context

        def value(node: Node) -> Any:
            return context.tensor(str(node.args[1])) if _is_fetch(node) else values[node]

        for node in self._before(mark):
            target: Any = node.target
            args, kwargs = map_arg((node.args, node.kwargs), value)
            if node.op == "call_method":
                values[node] = getattr(context, target)(*args[1:])
            else:
                values[node] = getattr(self._module, target) if node.op == "get_attr" else target(*args, **kwargs)
        return values

    def peek(self, mark: Mark) -> Tensor:
        return self._run(mark)[self._marks[mark]]

    @torch.no_grad()
    def advance(self, mark: Mark) -> None:
        values, end = self._run(mark), self._marks[mark]
        self._waiting = [node for node in self._waiting if node > end]
        live = {end, *(each for node in self._waiting for each in node.all_input_nodes)} - {self._context_node}
        self._values = tree_map_only(Tensor, Tensor.cpu, {node: values[node] for node in live & values.keys()})

    def __getitem__(self, mark: Mark) -> Tensor:
        return self._values[self._marks[mark]]

    def __setitem__(self, mark: Mark, value: Tensor) -> None:
        self._values[self._marks[mark]] = value


class _Lesson:
    """One batch, for student and teacher."""

    def __init__(self, student: Trainable, teacher: Teacher, call: Call) -> None:
        self._call, self._device, self._pruned = call, teacher.context.device, student.planner.pruned
        self.student = _Cursor(student.graph_for(call), call, student.context(self._device))
        self._teacher = _Cursor(teacher.graph_for(call), call, teacher.context)
        self.pairs = pairs([*self.student.graph.marks], [*self._teacher.graph.marks])

    def consult_teacher(self, mark: Mark) -> None:
        self._teacher.advance(self.pairs[mark])

    def _target(self, mark: Mark, like: Tensor) -> Tensor:
        return aligned(self._teacher[self.pairs[mark]], like.shape, mark, self._pruned).to(like.device)

    def loss(self, mark: Mark) -> Tensor:
        found, graph = self.student.peek(mark), self.student.graph
        show_masks(graph, self._call.leaves, self._device)
        return state_loss(found, self._target(mark, found), graph, graph.marks[mark])

    def move_on(self, mark: Mark) -> None:
        """The next block gets the teacher's input."""
        self.student.advance(mark)
        self.student[mark] = self._target(mark, self.student[mark])


def _train_block(student: Trainable, lessons: Sequence[_Lesson], mark: Mark, descent: Descent, budget: Budget) -> None:
    tensors = dict.fromkeys(student.tensor(key) for each in lessons for key in each.student.keys_before(mark))
    parameters, turns = [each for each in tensors if isinstance(each, nn.Parameter)], itertools.cycle(lessons)
    for each in parameters:
        each.data = each.data.to(student.planner.device)
    descent.run(parameters, lambda: next(turns).loss(mark), budget, mark.name)
    for each in parameters:
        each.data = each.data.to(student.device)


def distill_by_layer(
    student: Trainable, teacher: Teacher, calls: Sequence[Call], descent: Descent, budget: Budget
) -> None:
    student.step_count = student.final_step
    student.techniques.finish(student.tensor)  # type: ignore[union-attr]
    lessons = [_Lesson(student, teacher, call) for call in calls]
    marks = dict.fromkeys(
        mark for each in lessons for mark in sorted(each.pairs, key=each.student.graph.marks.__getitem__)
    )
    if not (blocks := sum(mark.kind == "block" for mark in marks)):
        raise PlanError("Layer-wise distillation needs repeated blocks: a ModuleList or Sequential of one class.")
    for mark in marks:
        reaching = [each for each in lessons if mark in each.pairs]
        for each in reaching:
            each.consult_teacher(mark)
        if mark.kind == "block":
            _train_block(student, reaching, mark, descent, budget.shared_by(blocks))
        for each in reaching:
            each.move_on(mark)
