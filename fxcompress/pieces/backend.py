"""`backend()`: compress each piece that torch.compile captures."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxcompress.compiler import require_rules
from fxcompress.errors import CaptureError, PlanError
from fxcompress.formats.packing import CPU
from fxcompress.graph.nodes import is_written
from fxcompress.graph.rewrite import Rule
from fxcompress.graph.tracing import TRACING
from fxcompress.module import CompiledModule, report_on
from fxcompress.pieces.inputs import Inputs
from fxcompress.pieces.owners import owners_of
from fxcompress.pieces.weights import Weights
from fxcompress.plan import Plan, PlanLike
from fxcompress.report import Report
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention, Step


def _obstacles(step: Step) -> Iterator[str]:
    if step.data_needed_by:
        yield f"{step.data_needed_by} needs calibration data"
    if isinstance(step, KeepLayers):
        yield "keep_layers needs to see whole blocks"
    if isinstance(step, SparseAttention):
        yield "sparse_attention needs to see where masks, caches and keys come from"
    if isinstance(step, Prune) and not step.is_sparse:
        yield f"Pruning {step.unit} needs to see every layer that they reach"
    if isinstance(step, Prune) and step.budget == "global":
        yield "A global budget needs to see all layers at once"
    if isinstance(step, Quantize) and step.rotate:
        yield "rotate needs to see all layers at once"


def _without_grad_modes(graph: GraphModule) -> bool | None:
    """Pieces run without gradients. Returns the mode that this one leaves behind, if it sets any."""
    mode = None
    for node in graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        mode = bool(node.args[0])
        graph.graph.erase_node(node)
    graph.recompile()
    return mode


class Backend:
    """One piece may serve several layers or models, so its weights are looked up at each call."""

    def __init__(self, plan: Plan, rules: Sequence[Rule]) -> None:
        self.plan, self._rules = plan, rules
        self._models: list[Weights] = []
        self._no_weights = Weights([], Plan(), rules)

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        grad_mode, inputs = _without_grad_modes(graph), Inputs(graph, example_inputs)

        def piece(*arguments: Any) -> Any:
            weights = [arguments[at] for at in inputs.weights]
            key = inputs, *map(id, weights)
            for model in self._models if weights else [self._no_weights]:
                if key in model.modules and model.are(weights):
                    break
            else:
                model = self._prepare(key, inputs, arguments)
            if torch.is_grad_enabled() and any(owner.training for owner in model.owners):
                raise CaptureError("Compressed pieces give no gradients. Call `model.eval()` or use `torch.no_grad()`.")
            module, number = model.modules[key]
            results = module.forward(number, *inputs.others(arguments))
            if grad_mode is not None:
                torch.set_grad_enabled(grad_mode)
            return results

        return piece

    def _prepare(self, key: object, inputs: Inputs, arguments: Sequence[Any]) -> Weights:
        weights = [arguments[at] for at in inputs.weights]
        device = next((each.device for each in arguments if isinstance(each, Tensor) and not each.is_cpu), CPU)
        with TRACING:
            model = self._model_of(weights) if weights else self._no_weights
            if key not in model.modules:
                model.add_piece(key, inputs.run, weights, device)
                module, number = model.modules[key]
                try:
                    _require_constant_weights(module, (number, *inputs.others(arguments)))
                except BaseException:
                    del model.modules[key]
                    raise
            return model

    def _model_of(self, weights: Sequence[Tensor]) -> Weights:
        if model := next((model for model in self._models if model.are(weights)), None):
            return model
        owners = owners_of(weights)
        model = Weights(owners, self.plan, self._rules) if owners else self._no_weights
        if not model.are(weights):
            raise CaptureError(
                "A compiled function uses a parameter of no module that it can see. Put the parameter in an "
                "nn.Module, and pass that module to torch.compile or to the function."
            )
        self._models = [model, *(each for each in self._models if not {*each.owners} <= {*owners})]
        for owner in owners:
            weakref.finalize(owner, _forget, weakref.ref(self))
        return model

    @property
    def report(self) -> Report:
        """For the model that was compressed last, as far as its pieces have run."""
        if not self._models:
            raise CaptureError(
                "No piece with weights has run, or its model is deleted. Call the compiled model first. If it has a "
                "loop whose body reads a tensor's values, torch.compile left that function out: move the calls of "
                "its layers into methods of their own."
            )
        compiler = self._models[0].compiler
        return report_on(compiler.device, compiler.report())


def _forget(reference: "weakref.ref[Backend]") -> None:
    if found := reference():
        found._models = [model for model in found._models if model.owners]


def _require_constant_weights(module: CompiledModule, example: tuple[Any, ...]) -> None:
    program = module.program_for(module.bind_batch(example))
    for node in filter(is_written, program.module.graph.find_nodes(op="get_attr")):
        raise CaptureError(f"The model writes to its parameter {node.target} as it runs. Make that a buffer.")


def backend(plan: PlanLike, *, rules: Sequence[Rule] = ()) -> Backend:
    """For `torch.compile(model, backend=fxcompress.backend(plan))`. It takes models that `compile` cannot capture.

    Args:
        plan: As for `compile`, with the steps that treat one layer at a time and need no data.
        rules: Rules of your own, applied to each piece.
    """
    parsed = Plan.parse(plan)
    require_rules(rules)
    if parsed.compression:
        raise PlanError(
            "A DeepSpeed config needs the whole model. Pass fxcompress.Plan.parse(config).for_model(model)."
        )
    for obstacle in (obstacle for step in parsed.steps for obstacle in _obstacles(step)):
        raise PlanError(
            f"{obstacle}, which pieces of a model do not allow. Use fxcompress.compile, on submodules if need be."
        )
    return Backend(parsed, rules)
