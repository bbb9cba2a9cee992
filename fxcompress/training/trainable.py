"""`prepare()`, and the module that it returns."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, cast

import torch
from rich.console import Console
from torch import Tensor, nn

from fxcompress.compiler import first_calls, plan_for, require_rules
from fxcompress.errors import PlanError
from fxcompress.graph.axes.cutting import cut
from fxcompress.graph.calls import Batch, Call
from fxcompress.graph.rewrite import Rule
from fxcompress.passes.ledger import Measured
from fxcompress.plan import Plan, PlanLike
from fxcompress.steps import Prune
from fxcompress.training.clock import Scheduled
from fxcompress.training.graphs import Context, Graphs, Marker, TrainingGraph
from fxcompress.training.planning import Planner
from fxcompress.training.schedules import last_change
from fxcompress.training.techniques import Techniques


class Trainable(Scheduled):
    """Takes the model's arguments, and returns its output type. `model` holds the parameters, and cannot be called."""

    def __init__(
        self,
        model: nn.Module,
        planner: Planner,
        call: Call | None,
        calibration: Iterable[Call] | None,
        marker: Marker | None = None,
    ) -> None:
        super().__init__()
        self.planner, self._marker = planner, marker
        self.techniques: Techniques | None = None
        self._graphs: Graphs | None = None
        self._early_state: dict[str, Tensor] = {}
        """What was loaded for the techniques before the first call made them."""
        self._device = planner.source.device
        if call is not None:
            self._decide(call, calibration)
        self._hold_tensors(model)
        self.training = model.training
        self.__class__ = _taking_arguments_of(cast(Any, type(self.model)))

    def _decide(self, call: Call, calibration: Iterable[Call] | None) -> None:
        with torch.inference_mode(False):
            self.techniques = self.planner.decide(call, calibration).to(self._device)
        self._graphs = Graphs(self.planner, self.techniques.layers, self._marker)
        self.planner.source.constants.on_the_gpu.clear()
        if self._early_state:
            self.techniques.load_state_dict(self._early_state)
            self._early_state = {}

    def _hold_tensors(self, model: nn.Module) -> None:
        """Each once, under its first name, so that a state dict has no aliases."""
        source, planner = self.planner.source, self.planner
        constants, own = source.constants, dict[str, Tensor]()
        is_learned = {name: each.requires_grad for name, each in model.named_parameters(remove_duplicate=False)}
        for key in dict.fromkeys(source.keys.values()):
            original, names = constants.tensors[planner.cut_key(key)], constants.names[key]
            is_held = key not in planner.lost
            own[key] = original.detach().to(self._device, copy=is_held, memory_format=torch.contiguous_format)
            if isinstance(original, nn.Parameter):
                own[key] = nn.Parameter(own[key], any(map(is_learned.get, names)))
                if own[key].is_cpu:  # the planner then needs no copy of its own
                    constants.replace(planner.cut_key(key), own[key].data)
        self.model = copy.deepcopy(source.model, {id(constants.tensors[key]): each for key, each in own.items()})
        for mine, theirs in zip(self.model.modules(), model.modules(), strict=True):
            mine.training = theirs.training
        self.places: dict[str, tuple[nn.Module, str]] = {}
        """Of each of the model's tensors that is still needed, by its key."""
        for name, key in source.keys.items():
            owner, _, attribute = name.rpartition(".")
            place = self.model.get_submodule(owner), attribute
            if key in planner.lost or self.places.setdefault(key, place) != place:
                setattr(*place, None)
        vars(self.model)["forward"] = _refuse_call

    @property
    def plan(self) -> Plan:
        return self.planner.plan

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def final_step(self) -> int:
        """The count from which on the schedules change nothing more."""
        return max(map(last_change, self.plan.steps), default=0)

    def tensor(self, key: str) -> Tensor:
        """For a key that a graph reads."""
        constants = self.planner.source.constants
        if (origin := constants.origins.get(key, key)) not in self.places:
            return constants.tensors[key]
        tensor: Tensor = getattr(*self.places[origin])
        is_cut_late = tensor.shape != constants.tensors[key].shape
        masks = self.planner.cut_masks(origin) if is_cut_late else []
        return cut(tensor, [(axis, mask.to(tensor.device)) for axis, mask in masks])

    def graph_for(self, call: Call) -> TrainingGraph:
        if self._graphs is None:
            self._decide(call, None)
        assert self._graphs
        return self._graphs.find(call, tuple(each.training for each in self.model.modules()))

    @property
    def read_keys(self) -> set[str]:
        return self._graphs.read if self._graphs else set()

    def context(self, device: torch.device | None = None) -> Context:
        assert self.techniques
        place, moment = device or self._device, self.moment()
        return Context(lambda key: self.tensor(key).to(place), [*self.techniques.layers.values()], moment, place)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.planner.source.parameters.bind(args, kwargs)
        return self.graph_for(call)(call, self.context())[0]

    def advance(self) -> None:
        super().advance()
        if self.techniques:
            self.techniques.after_step(self.step_count, self.tensor)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({f"{prefix}techniques.{name}": each for name, each in self._early_state.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.techniques is None:
            start = f"{prefix}techniques."
            names = [name for name in state if name.startswith(start)]
            self._early_state = {name.removeprefix(start): state.pop(name).clone() for name in names}
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype in {each.dtype for each in self.model.parameters()} or {torch.float32}:
            if (moved := fn(torch.empty(0, dtype=dtype, device=self._device))).dtype != dtype:
                raise TypeError(
                    f"A trainable module cannot change to {moved.dtype}. Convert the model, or use autocast."
                )
        self._device = moved.device
        self.planner.follow(moved.device, {})
        return super()._apply(fn, recurse)

    def _replicate_for_data_parallel(self) -> Self:
        """Replicas would read the first GPU's tensors, and no schedule would advance."""
        raise TypeError(
            "A trainable module cannot run in nn.DataParallel. Use DistributedDataParallel, as under torchrun."
        )

    @property
    def device(self) -> torch.device:
        return self._device

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self.model),), self.__getstate__()

    def __repr__(self) -> str:
        return f"Trainable({type(self.model).__name__}, at step {self.step_count}, final from {self.final_step})"


def _refuse_call(*args: Any, **kwargs: Any) -> None:
    raise TypeError("This model only holds the parameters. Call the trainable module, or `convert` it to generate.")


@functools.cache
def _taking_arguments_of(model_class: Any) -> type[Trainable]:
    """The Hugging Face Trainer picks columns and labels by the name of the class and the signature of its `forward`."""

    def forward(self: Trainable, /, *args: Any, **kwargs: Any) -> Any:
        return Trainable.forward(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(model_class.forward)  # type: ignore[attr-defined]
    return type(f"Trainable{model_class.__name__}", (Trainable,), {"forward": forward})


def _blank(model_class: Any) -> Trainable:
    return object.__new__(_taking_arguments_of(model_class))


def unwrapped(model: nn.Module) -> Any:
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module  # type: ignore[assignment]
    return model


def prepare_with(
    model: nn.Module,
    plan: PlanLike,
    example_inputs: Batch | None,
    calibration: Iterable[Batch] | None,
    rules: Sequence[Rule],
    console: Console | None,
    marker: Marker | None = None,
    device: torch.device | None = None,
    measured: Measured | None = None,
) -> Trainable:
    model = unwrapped(model)
    parsed, has_example = plan_for(model, plan), example_inputs is not None or calibration is not None
    require_rules(rules)
    adds_parameters = parsed.positions or any(
        isinstance(step, Prune) and step.method == "topk" for step in parsed.steps
    )
    if adds_parameters and not has_example:
        raise PlanError("With topk or `positions`, the parameters depend on the graph. Pass `example_inputs`.")
    with torch.inference_mode(False):
        planner = Planner(model, parsed, rules, console, device, may_cut=has_example, measured=measured)
        planner.require_data(calibration is not None)
        call, calls = first_calls(planner.source.parameters.bind_batch, example_inputs, calibration)
        return Trainable(model, planner, call, calls, marker)


def prepare(
    model: nn.Module,
    plan: PlanLike,
    *,
    example_inputs: Batch | None = None,
    calibration: Iterable[Batch] | None = None,
    rules: Sequence[Rule] = (),
    progress: bool = False,
) -> Trainable:
    """A copy of the model that computes what the compressed one will, and can be trained. `convert` finishes it.

    The arguments are those of `compile`. Build the optimizer from the result's parameters.
    """
    return prepare_with(model, plan, example_inputs, calibration, rules, Console(file=sys.stderr) if progress else None)
