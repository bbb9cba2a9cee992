"""`distill()`: prepare a model, train it to do what the original does, and convert it."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Literal, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, nn

from fxcompress.compiler import checked_device
from fxcompress.errors import PlanError
from fxcompress.graph.blocks import stacks
from fxcompress.graph.calls import Batch, Call
from fxcompress.graph.source import require_module
from fxcompress.module import CompiledModule
from fxcompress.passes.ledger import Measured
from fxcompress.plan import PlanLike
from fxcompress.training.conversion import convert
from fxcompress.training.descent import Budget, Descent
from fxcompress.training.layerwise import distill_by_layer
from fxcompress.training.losses import Losses, attention_loss, output_loss, show_masks, state_loss
from fxcompress.training.marks import Marker, aligned, pairs
from fxcompress.training.teacher import Teacher
from fxcompress.training.trainable import Trainable, prepare_with, unwrapped

_RATES = {"end_to_end": 5e-5, "layerwise": 5e-6}
_CALIBRATION_BATCHES, _HELD_BATCHES = 32, 100


class Lesson(NamedTuple):
    budget: Budget
    rate: float
    losses: Losses
    is_layerwise: bool = False
    train_mode: bool = False


def _again_and_again(first: list[Batch], rest: Iterator[Batch], batches: Iterable[Batch]) -> Iterator[Batch]:
    """A loader shuffles anew for each pass. What a generator gives is kept."""
    once = itertools.chain(first, rest)
    if rest is batches:
        yield from itertools.cycle(once)
    yield from once
    while True:
        again = iter(batches)
        if (batch := next(again, None)) is None:
            raise ValueError("`batches` is empty on its second pass. Pass a list, a DataLoader or a generator.")
        yield batch
        yield from again


def _loss(student: Trainable, teacher: Teacher, call: Call, weights: Losses) -> Tensor:
    with torch.no_grad():
        own = call.copy()  # a model may write to its arguments
        _, expected, theirs = teacher.graph_for(own)(own, teacher.context)
    graph, own = student.graph_for(call), call.copy()
    _, found, ours = graph(own, student.context())
    show_masks(graph, call.leaves, student.device)
    terms = [weights.output * output_loss(found, expected, graph, weights.temperature)] if weights.output else []
    for mark, partner in pairs([*ours], [*theirs]).items():
        value, target = ours[mark], aligned(theirs[partner], ours[mark].shape, mark, student.planner.pruned)
        if mark.kind == "attention":
            terms.append(weights.attention * attention_loss(value, target))
        else:
            terms.append(weights.hidden * state_loss(value, target, graph, graph.marks[mark]))
    if not any(each.requires_grad for each in terms):
        raise PlanError(
            "There is nothing to distil: no result, block or attention with a weight in `losses` has a gradient."
        )
    return sum(terms[1:], terms[0])


def taught(
    model: nn.Module,
    plan: PlanLike,
    calibration: Sequence[Batch],
    batches: Iterator[Batch],
    lesson: Lesson,
    console: Console | None = None,
    device: torch.device | None = None,
    measured: Measured | None = None,
) -> Trainable:
    """End to end, `batches` has no end."""
    budget, rate, weights, is_layerwise, train_mode = lesson
    marker = Marker(
        stacks(model) if weights.hidden else {}, bool(weights.attention) and not is_layerwise, not is_layerwise
    )
    with torch.inference_mode(False), torch.enable_grad():
        student = prepare_with(model, plan, None, calibration, (), console, marker, device, measured).train()
        student.model.train(train_mode)
        bind = student.planner.source.parameters.bind_batch
        teacher, calls = Teacher(model, bind(calibration[0]), marker, student.planner.device), map(bind, batches)
        columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.4g}")
        with Progress(*columns, console=console, disable=console is None) as bar:
            descent = Descent(rate, bar)
            if is_layerwise:
                held = itertools.islice(calls, min(_HELD_BATCHES, budget.steps or _HELD_BATCHES))
                distill_by_layer(student, teacher, [*held], descent, budget)
            else:
                student.to(student.planner.device)
                teacher.move_to_its_device()
                descent.run(
                    student.parameters(), lambda: _loss(student, teacher, next(calls), weights), budget, "Distilling"
                )
    return student


def _budget(batches: Iterable[Batch], steps: int | None, seconds: float | None) -> Budget:
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("`batches` is an iterable of batches. For a single batch, pass [batch].")
    for name, value in (("steps", steps), ("seconds", seconds)):
        if value is not None and not 0 < value < torch.inf:
            raise ValueError(f"`{name}` must be above 0 and finite, not {value}.")
    if steps or seconds:
        return Budget(steps, seconds)
    if not isinstance(batches, Sized):
        raise ValueError(
            "Give `steps` or `seconds`. Without either it takes a step for each batch, and `batches` has no length."
        )
    return Budget(len(batches), None)


def distill(
    model: nn.Module,
    plan: PlanLike,
    batches: Iterable[Batch],
    *,
    steps: int | None = None,
    seconds: float | None = None,
    method: Literal["end_to_end", "layerwise"] = "end_to_end",
    learning_rate: float | None = None,
    losses: Losses | None = None,
    train_mode: bool = False,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> CompiledModule:
    """Compress a model, and train the result to do what the model does. The model itself is not changed.

    Args:
        batches: Inputs without labels. They are gone through as often as the budget allows.
        steps, seconds: The training ends with whichever is spent first. Without either, it has a step for each batch.
        method: "layerwise" trains one block at a time, and needs far less memory.
        learning_rate: The highest rate of AdamW. By default 5e-5, or 5e-6 layer by layer.
        losses: The weights of the end-to-end terms.
        train_mode: Whether the student has dropout, and batch norms that follow the data.
        device: Where the work is done and the result is put. By default, where the model is.
        progress: Show a progress bar on standard error.
    """
    require_module(model := unwrapped(model))
    if method not in _RATES:
        raise ValueError(f"`method` is {' or '.join(map(repr, _RATES))}, not {method!r}.")
    is_layerwise, weights, budget = method == "layerwise", losses or Losses(), _budget(batches, steps, seconds)
    if is_layerwise and (losses or train_mode):
        raise ValueError(
            "Layer-wise distillation compares only the blocks' outputs. It takes no `losses` or `train_mode`."
        )
    if not any(each.requires_grad for each in model.parameters()):
        raise ValueError("All the model's parameters are frozen. Call `model.requires_grad_()` first.")
    if not (first := list(itertools.islice(rest := iter(batches), _CALIBRATION_BATCHES))):
        raise ValueError("`batches` is empty. If it is a generator, it may have been used up.")
    lesson = Lesson(
        budget, _RATES[method] if learning_rate is None else learning_rate, weights, is_layerwise, train_mode
    )
    console, place = Console(file=sys.stderr) if progress else None, checked_device(device)
    stream = itertools.chain(first, rest) if is_layerwise else _again_and_again(first, rest, batches)
    return convert(taught(model, plan, first, stream, lesson, console, place))
