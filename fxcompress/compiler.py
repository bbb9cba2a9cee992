"""`compile()`: capture a model, run the passes, and wrap the result."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from fxcompress.errors import PlanError
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.calls import Batch, Call
from fxcompress.graph.capture import Captured, capture
from fxcompress.graph.devices import plain_inference, require_dense
from fxcompress.graph.nodes import attributes
from fxcompress.graph.observe import Taps
from fxcompress.graph.program import Program
from fxcompress.graph.rewrite import Rule, rewrite
from fxcompress.graph.signature import Signature
from fxcompress.graph.source import Source, require_module
from fxcompress.graph.spool import Spool
from fxcompress.huggingface.module import HuggingFaceModule
from fxcompress.huggingface.origins import Copied, is_pretrained, is_sentence_model
from fxcompress.module import CompiledModule
from fxcompress.passes.attention.positions import extend_positions
from fxcompress.passes.attention.sparsify import Sparsifier
from fxcompress.passes.fusion.fuse import fuse
from fxcompress.passes.ledger import Ledger, Measured, Settled
from fxcompress.passes.normalize import NORMALIZE
from fxcompress.passes.pruning.pruner import Pruner
from fxcompress.passes.quantization.calibrating import calibrate, spend_budget
from fxcompress.passes.quantization.candidates import Candidate
from fxcompress.passes.quantization.candidates import watch as watch_inputs
from fxcompress.passes.quantization.preparing import Preparer
from fxcompress.passes.quantization.quantizer import Quantizer
from fxcompress.passes.simplify import simplify
from fxcompress.plan import Plan, PlanLike
from fxcompress.report import Report
from fxcompress.selection import require_matches
from fxcompress.steps import LEARNED_SCORES, Prune, Quantize, Step

PASSES = ("capture", "normalize", "custom", "prune", "attention", "quantize", "simplify", "fuse")

Watcher = Callable[[str, GraphModule], None]
Item = TypeVar("Item")


def _fallbacks(plan: Plan) -> Iterator[str]:
    for step in (step for step in plan.steps if isinstance(step, Prune) and step.method in LEARNED_SCORES):
        yield f"The score {step.method} is learned in training. Without, the best one-shot score chose the {step.unit}."


class Compiler:
    """Builds the graphs of one model. They share its packed weights."""

    _normalizing: Sequence[Rule] = NORMALIZE

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        rules: Sequence[Rule],
        console: Console | None,
        watch: Watcher | None,
        device: torch.device | None,
        in_pieces: bool = False,
        settled: Settled | None = None,
        measured: Measured | None = None,
    ) -> None:
        with plain_inference():
            self.source = Source(model)
        self.device = device or self.source.device
        self._rules, self._watch = rules, watch
        self._console = console
        self._constants = self.source.constants
        names = [*self.source.keys, *(name for name, _ in self.source.model.named_modules(remove_duplicate=False))]
        require_matches((pattern for step in plan.steps for pattern in step.exclude), names, "exclude")
        self._ledger = ledger = Ledger(self._constants, settled, measured)
        self._pruner = Pruner(plan, self.source, ledger, in_pieces)
        self._quantizer = Quantizer([step for step in plan.steps if isinstance(step, Quantize)], ledger, self.device)
        self._preparer = Preparer(self._quantizer, ledger)
        self._sparsifier = Sparsifier(plan.attention_steps, self._constants)
        self._sparsifier.fitted |= settled.layouts if settled else {}
        self._positions = plan.positions
        self._extended: list[str] | None = None if self._positions else []
        self._read: set[str] = set()
        self._calls: list[str] = []
        self._declined = dict.fromkeys([*plan.notes, *(() if settled else _fallbacks(plan))])

    @contextlib.contextmanager
    def _pruned(
        self, call: Call, calibration: Iterable[Call] | None, beside: Iterable[Call] = ()
    ) -> Iterator[Calibration]:
        with plain_inference(), contextlib.ExitStack() as cleanup:
            if self._extended is None:
                self._extended = extend_positions(self.source, call, self._positions)
            self._sparsifier.is_calibrating = self._quantizer.has_data = calibration is not None
            batches = None if calibration is None else cleanup.enter_context(contextlib.closing(Spool(calibration)))
            graphs = self._capture(itertools.chain([call], beside, batches or ()))
            data = Calibration(graphs, batches, self._constants, self.device, self._track)
            if not self._pruner.is_decided:
                self._pruner.decide(data)
            yield data

    def build(
        self, call: Call, calibration: Iterable[Call] | None = None, beside: Iterable[Call] = ()
    ) -> list[Program]:
        """Programs for this call, those beside it and the calibration calls, the most general first."""
        with self._pruned(call, calibration, beside) as data:
            graphs = data.graphs
            modules = [graph.module for graph in graphs]
            for graph in graphs:
                self._run_pass("prune", graph, ())
            vectors = {key for module in modules for key, tensor in attributes(module).items() if tensor.ndim == 1}
            self._declined |= dict.fromkeys(self._preparer.apply(modules))
            self._pruner.release(self._read.union(*map(attributes, modules)))  # early, to lower the peak of memory
            self._decide(call, data, {module.graph: self._sparsifier.rewrite(module) for module in modules})
            programs = [self._finish(graph) for graph in graphs]
            for key in vectors - self._read:
                self._ledger.set_aside(key)
            self._quantizer.release(self._read)
            self._pruner.release(self._read)
            self._constants.own()
            return programs

    def _track(self, items: Iterable[Item], description: str) -> Iterable[Item]:
        return track(items, description, console=self._console) if self._console else items

    def _run_pass(self, name: str, graph: Captured, rules: Sequence[Rule]) -> list[str]:
        declined = rewrite(graph.module, rules, self._constants) if rules else []
        if self._watch:
            self._watch(name, graph.module)
        return list(map(str, declined))

    def _traces(self, call: Call) -> Iterator[Captured]:
        """Ever narrower graphs for a call, ready for the plan's steps."""
        graphs = capture(self.source, call)
        while True:
            with self._console.status("Capturing") if self._console else contextlib.nullcontext():
                if (graph := next(graphs, None)) is None:
                    return
                self._run_pass("capture", graph, ())
                self._run_pass("normalize", graph, self._normalizing)
                self._declined |= dict.fromkeys(self._run_pass("custom", graph, self._rules))
            yield graph

    def _capture(self, calls: Iterable[Call]) -> list[Captured]:
        """What happens to a weight depends on every way in which the model is called, so all are captured first."""
        graphs: list[Captured] = []
        signatures: list[Signature] = []
        for call in calls:
            traces = None
            while not any(each.accepts(call.structure, call.leaves) for each in signatures):
                traces = traces or self._traces(self._pruner.widened(call))
                if (graph := next(traces, None)) is None:
                    break
                if self._pruner.is_decided:
                    self._pruner.apply(graph)
                graphs.append(graph)
                signatures.append(graph.signature())
        return graphs

    def _decide(self, call: Call, data: Calibration, taps: Mapping[Graph, Taps]) -> list[Candidate]:
        candidates = self._quantizer.survey([graph.module for graph in data.graphs])
        if data.has_batches:
            calibrate(self._quantizer, candidates, data, taps)
            spend_budget(self._quantizer, candidates, data)
        else:
            data.probe(call, watch_inputs(candidates, data.real_rows, has_data=False), taps)
            for candidate in self._track(candidates, "Quantizing"):
                self._quantizer.decide(candidate)
        self._sparsifier.decide()
        return candidates

    def _finish(self, graph: Captured) -> Program:
        self._sparsifier.apply_fitted(graph.module)
        self._run_pass("attention", graph, ())
        self._quantizer.apply(graph.module)
        self._run_pass("quantize", graph, ())
        self._read.update(attributes(graph.module))  # folding takes a constant out of this graph alone
        simplify(graph.module, self._constants)
        self._run_pass("simplify", graph, ())
        for node in graph.module.graph.find_nodes(op="get_attr"):
            self._constants.retain(node.target)
            self._read.add(node.target)
            node.meta["name"] = self._constants.names.get(node.target, [node.target])[0].removesuffix(".packed")
        program = Program(graph.module, graph.signature(), graph.outputs)
        if self._watch:  # otherwise this waits for the first call, and for its device
            self._watch("fuse", fuse(program))
        self._calls.append(str(program.signature))
        return program

    def follow(self, device: torch.device, tensors: Mapping[str, Tensor]) -> None:
        """The module is now on `device`, with these tensors."""
        self.device = self._quantizer.device = device
        self._quantizer.adopt(tensors)

    def report(self) -> Report:
        return Report(
            layers=tuple(self._pruner.layers(self._quantizer.layers())),
            pruned=self._pruner.entries,
            original_bytes=self.source.original_bytes,
            bytes=self._constants.nbytes,
            calls=tuple(self._calls),
            declined=tuple(self._declined),
            attention=tuple(self._sparsifier.entries()),
            extended=tuple(self._extended or ()),
        )


def require_rules(rules: Sequence[Rule]) -> None:
    if not all(isinstance(each, Rule) for each in rules):
        raise TypeError("`rules` takes functions decorated with @fxcompress.rules.rule(pattern).")


def empty_module(compiler: Compiler, plan: Plan) -> CompiledModule:
    source = compiler.source
    settings = source.parameters, plan, compiler.device, compiler
    has_methods = is_pretrained(source.model) or is_sentence_model(source.model)
    return HuggingFaceModule(Copied(source), *settings) if has_methods else CompiledModule(*settings)


def first_calls(
    bind: Callable[[Batch], Call], example: Batch | None, calibration: Iterable[Batch] | None
) -> tuple[Call | None, Iterator[Call] | None]:
    """Without an example, the first calibration batch is one."""
    if calibration is None:
        return None if example is None else bind(example), None
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError("`calibration` is an iterable of batches. For a single batch, pass [batch].")
    remaining = iter(calibration)
    if (first := next(remaining, None)) is None:
        raise ValueError("`calibration` holds no batches. If it is a generator, it may have been used up.")
    return bind(first if example is None else example), map(bind, itertools.chain([first], remaining))


def module_from(
    compiler: Compiler, plan: Plan, example: Batch | None, calibration: Iterable[Batch] | None
) -> CompiledModule:
    module = empty_module(compiler, plan)
    call, batches = first_calls(module.bind_batch, example, calibration)
    if call is not None:
        module.build(call, batches)
    compiler.source.constants.on_the_gpu.clear()
    return module


def plan_for(model: nn.Module, plan: PlanLike) -> Plan:
    if isinstance(model, CompiledModule):
        raise TypeError("This model is compiled already. Start from the original again, with the whole plan.")
    if isinstance(getattr(model, "planner", None), Compiler):
        raise TypeError("This model is prepared already. Finish it with fxcompress.training.convert.")
    require_module(model)
    return Plan.parse(plan).for_model(model)


def require_data(steps: Iterable[Step], has_data: bool) -> None:
    for setting in (step.data_needed_by for step in steps if step.data_needed_by and not has_data):
        raise PlanError(f"{setting} needs data. Pass `calibration`, with batches like those in use, and as long.")


def checked_device(device: torch.device | str | None) -> torch.device | None:
    if device is None:
        return None
    require_dense("device", place := torch.empty(0).to(device))
    return place.device


def compile(
    model: nn.Module,
    plan: PlanLike,
    *,
    example_inputs: Batch | None = None,
    calibration: Iterable[Batch] | None = None,
    rules: Sequence[Rule] = (),
    progress: bool = False,
    watch: Watcher | None = None,
    device: torch.device | str | None = None,
) -> CompiledModule:
    """Compress a model for inference. The model itself is not changed, and stays where it is.

    Args:
        plan: A preset ("int8", "int4", "fp8"), a `Plan`, a step, a dict, or the path of a JSON or YAML file.
            A DeepSpeed config is a plan too.
        example_inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments. Without it, the
            first calibration batch is the example; without either, the first call is.
        calibration: Batches like those that the model will see. They are read once.
        rules: Rules of your own, applied after normalization and before the plan's steps.
        progress: Show progress bars on standard error.
        watch: Called with each pass's name and the graph after it.
        device: Where the work is done and the result is put. By default, where the model is.
    """
    parsed = plan_for(model, plan)
    require_rules(rules)
    require_data(parsed.steps, calibration is not None)
    console = Console(file=sys.stderr) if progress else None
    compiler = Compiler(model, parsed, rules, console, watch, checked_device(device))
    return module_from(compiler, parsed, example_inputs, calibration)
