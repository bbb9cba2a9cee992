"""Distil what a plan's pruning takes away."""

import itertools
from collections.abc import Sequence

from torch import nn

from fxcompress.compiler import Watcher
from fxcompress.graph.calls import Batch
from fxcompress.module import CompiledModule
from fxcompress.passes.ledger import Measured
from fxcompress.plan import Plan
from fxcompress.steps import Quantize
from fxcompress.training.conversion import converted
from fxcompress.training.descent import Budget
from fxcompress.training.distillation import Lesson, taught
from fxcompress.training.losses import Losses

_MOST_EPOCHS = 20
_RATE = 1e-4


def mended(
    model: nn.Module,
    plan: Plan,
    calibration: Sequence[Batch],
    training: Sequence[Batch],
    seconds: float,
    measured: Measured | None,
    watch: Watcher,
) -> CompiledModule:
    """It trains in float. In so few steps, training on a grid would not reach what calibration does at once."""
    later = [step for step in plan.steps if isinstance(step, Quantize)]
    pruning = Plan(*(step for step in plan.steps if step not in later))
    lesson = Lesson(Budget(_MOST_EPOCHS * len(training), seconds), _RATE, Losses(attention=0))
    student = taught(model, pruning, calibration, itertools.cycle(training), lesson, measured=measured)
    calls = map(student.planner.source.parameters.bind_batch, calibration)
    return converted(student, later=later, calibration=calls, measured=measured, watch=watch)
