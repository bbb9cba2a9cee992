"""`convert()`: write the trained values back into the model, and compile it with every choice already made."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from fxcompress.compiler import Compiler, Watcher, empty_module
from fxcompress.errors import CaptureError
from fxcompress.formats.packing import CPU
from fxcompress.graph.axes.cutting import uncut
from fxcompress.graph.calls import Batch, Call
from fxcompress.graph.devices import plain_inference
from fxcompress.module import CompiledModule
from fxcompress.passes.ledger import Measured
from fxcompress.plan import Plan
from fxcompress.selection import anchored
from fxcompress.steps import Quantize, SparseAttention, Step
from fxcompress.training.rounding import training_form
from fxcompress.training.techniques import Techniques
from fxcompress.training.trainable import Trainable, unwrapped


def _trained_model(trainable: Trainable, techniques: Techniques) -> nn.Module:
    """In the original's shapes, with zeros for what is pruned."""
    planner, constants = trainable.planner, trainable.planner.source.constants
    for name, parameter in trainable.named_parameters():
        if not parameter.isfinite().all():
            raise FloatingPointError(f"{name} holds NaN or infinity: the training has diverged.")
    masks = defaultdict(list)
    for view, mask in techniques.final_masks(trainable.step_count, trainable.tensor).items():
        masks[constants.origins.get(view.key, view.key)].append((view, mask))
    memo = {id(constants.tensors[key]): constants.tensors[key] for key in planner.lost}
    for key, place in trainable.places.items():
        original, is_parameter = constants.tensors[key], isinstance(constants.tensors[key], nn.Parameter)
        values = getattr(*place).detach().to(CPU, copy=key in masks or not is_parameter).contiguous()
        for view, mask in masks.get(key, ()):
            view.of(values).mul_(mask.cpu())
        values = values if values.shape == original.shape else uncut(values, planner.cut_masks(key), original.shape)
        memo[id(original)] = nn.Parameter(values, requires_grad=False) if is_parameter else values
    return copy.deepcopy(planner.source.model, memo)


def _steps(trainable: Trainable, techniques: Techniques) -> Iterator[Step]:
    """One for each rounded tensor. The plan's own see the others, and say why they stay in float."""
    constants = trainable.planner.source.constants
    for key, rounding in techniques.rounded.items():
        settings = {"activations": str(rounding.current), "ranges": "dynamic", "exclude": ()}
        yield rounding.step.model_copy(update={**settings, "include": (anchored(constants.names[key][0]),)})
    trained_in_float = trainable.read_keys - trainable.planner.read_at_first
    keys = (constants.origins.get(key, key) for key in (*techniques.rounded, *trained_in_float))
    spared = [anchored(constants.names[key][0]) for key in keys if key in trainable.places]
    for step in trainable.plan.steps:
        if isinstance(step, Quantize):
            yield training_form(step).model_copy(update={"exclude": (*step.exclude, *spared)})
        else:
            yield step.model_copy(update={"positions": None}) if isinstance(step, SparseAttention) else step


def converted(
    trained: Trainable,
    examples: Sequence[Call] = (),
    later: Sequence[Quantize] = (),
    calibration: Iterable[Call] | None = None,
    measured: Measured | None = None,
    watch: Watcher | None = None,
) -> CompiledModule:
    """`later` steps took no part in the training, and are carried out on the calibration data."""
    planner = trained.planner
    if (techniques := trained.techniques) is None:
        raise CaptureError("Nothing is captured yet. Call the trainable module once, or pass `example_inputs`.")
    with plain_inference(), torch.random.fork_rng(devices=[]):
        plan = Plan(*_steps(trained, techniques), *later)
        unfinished = f"Training stopped at step {trained.step_count}, and its schedules end at {trained.final_step}."
        plan.notes = (
            *planner.notes,
            *[f"{unfinished} The rest was done at once."] * (trained.step_count < trained.final_step),
        )
        names = planner.source.constants.names
        settled = planner.settled(techniques.final_cuts(), (names[key][0] for key in techniques.rounded))
        model = _trained_model(trained, techniques)
        compiler = Compiler(model, plan, planner.rules, None, watch, planner.device, settled=settled, measured=measured)
        module = empty_module(compiler, Plan(*trained.plan.steps, *later) if later else trained.plan)
        first, *others = *examples, *planner.first_calls
        module.add_programs(compiler.build(first, calibration, others), compiler.report())
    return module


def convert(trainable: nn.Module, *, example_inputs: Batch | None = None) -> CompiledModule:
    """The fast module that a trainable one stands for. The trainable one is not changed, and may go on training.

    Args:
        example_inputs: A call to capture beside those that `prepare` saw, such as one without labels.
    """
    if not isinstance(trained := unwrapped(trainable), Trainable):
        raise TypeError(f"convert takes the result of fxcompress.training.prepare, not a {type(trained).__name__}.")
    examples = [] if example_inputs is None else [trained.planner.source.parameters.bind_batch(example_inputs)]
    if trained.techniques is None and examples:
        trained.graph_for(examples[0])
    return converted(trained, examples)
