"""The commands."""

import enum
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

import fxcompress
from fxcompress.cli.agreement import agreement
from fxcompress.cli.passes import PassPrinter
from fxcompress.cli.samples import read_samples
from fxcompress.cli.scoring import task_of
from fxcompress.cli.subjects import ModelError, Subject, find_subject
from fxcompress.export.files import publish, staging
from fxcompress.export.saved import MANIFEST
from fxcompress.graph.calls import UNNAMED, Batch
from fxcompress.graph.structure import rebuild
from fxcompress.measuring import latencies, runner
from fxcompress.module import CompiledModule

app = typer.Typer(
    help="Make a trained PyTorch model smaller and faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class FloatType(enum.StrEnum):
    float32 = enum.auto()
    float16 = enum.auto()
    bfloat16 = enum.auto()


class DeviceType(enum.StrEnum):
    cpu = enum.auto()
    cuda = enum.auto()


class Aim(enum.StrEnum):
    latency = enum.auto()
    size = enum.auto()


Model = Annotated[str, typer.Argument(help="A Hugging Face name or folder, or module:factory.")]
ModelOrSaved = Annotated[str, typer.Argument(help="A model, or a folder that 'compress' saved.")]
PlanOption = Annotated[str | None, typer.Option(help="int8 (the default), int4, fp8, or a JSON or YAML file.")]
Text = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Calibration text: a sample to a line, or a CSV or TSV file."),
]
Dtype = Annotated[FloatType | None, typer.Option(help="The type to load a Hugging Face model in (default: float32).")]
Device = Annotated[DeviceType, typer.Option(help="Where to compile and run.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", file_okay=False, help="A folder to save into.")]
Seconds = Annotated[float, typer.Option(min=0, help="How long to time for.")]


def _console() -> Console:
    return Console(file=sys.stderr)


def _original(model: str, plan: fxcompress.Plan, text: Path | None, dtype: FloatType | None, device: str) -> Subject:
    if _is_saved(model):
        raise ModelError(f"{model} is compressed already. This command needs the original model.")
    target = _found(device)
    subject = find_subject(model, getattr(torch, dtype) if dtype else None, text, plan)
    subject.model.to(target)
    return subject


def _save(small: CompiledModule, subject: Subject, folder: Path) -> None:
    fxcompress.save(small, folder)
    if subject.tokenizer:
        with staging(folder / "tokenizer") as stage:
            try:
                subject.tokenizer.save_pretrained(stage)
            except Exception as error:  # the tokenizers library has no narrower class for a full disk
                raise OSError(f"The module is saved in {folder}, but its tokenizer is not: {error}") from error
            for file in [each for each in stage.rglob("*") if each.is_file()]:
                (target := folder / "tokenizer" / file.relative_to(stage)).parent.mkdir(exist_ok=True)
                publish(file, target)


def _compile(
    model: str, plan: str | None, text: Path | None, dtype: FloatType | None, device: str = "cpu", **options: Any
) -> tuple[Subject, CompiledModule]:
    parsed = fxcompress.Plan.parse(plan or "int8")
    subject = _original(model, parsed, text, dtype, device)
    inputs: dict[str, Any] = {"example_inputs": subject.example, "calibration": subject.calibration, "progress": True}
    return subject, fxcompress.compile(subject.model, parsed, **(inputs | options))


def _found(device: str) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise ModelError("--device cuda needs a GPU, and a CUDA build of torch.")
    return torch.device(device, 0) if device == "cuda" else torch.device(device)


def _is_saved(model: str) -> bool:
    return (Path(model) / MANIFEST).exists()


def _compile_or_load(
    model: str, plan: str | None, text: Path | None, dtype: FloatType | None, device: str = "cpu"
) -> tuple[Subject | None, CompiledModule]:
    if _is_saved(model) and not (plan or text or dtype):
        return None, fxcompress.load(model).to(_found(device))
    return _compile(model, plan, text, dtype, device)


def _speed(small: CompiledModule, subject: Subject | None, batch: Batch, seconds: float) -> str:
    if on_gpu := small.device.type == "cuda":
        small.use_cuda_graphs()
    runs = [runner(module, batch, small.device) for module in ([small] if subject is None else [small, subject.model])]
    compressed, *original = latencies(runs, seconds, _console(), rounds=3, warm_ups=1 + on_gpu)
    ours = f"{compressed * 1e3:.2f} ms"
    times = f"{original[0] * 1e3:.2f} ms -> {ours} ({original[0] / compressed:.2f}x the speed)" if original else ours
    place = "the GPU as a CUDA graph" if on_gpu else f"{torch.get_num_threads()} threads"
    return f"{times} on {place}, {small.report.kernels}"


@app.command()
def compress(
    model: Model,
    plan: PlanOption = None,
    output: Output = None,
    text: Text = None,
    dtype: Dtype = None,
    device: Device = DeviceType.cpu,
    report: Annotated[bool, typer.Option(help="Also print what was done to each layer.")] = False,
    seconds: Seconds = 2,
) -> None:
    """Compress a model, and print its size, speed-up and agreement with the original."""
    subject, small = _compile(model, plan, text, dtype, device)
    results = [runner(module, subject.evaluation, small.device)() for module in (subject.model, small)]
    if output:
        _save(small, subject, output)
    speed = _speed(small, subject, subject.evaluation, seconds)
    if report:
        print(small.report, end="\n\n")
    print(f"Size       {small.report.summary}")
    print(f"Speed      {speed}")
    print(f"Agreement  {agreement(results[0], results[1], subject.evaluation)}, on {subject.evaluation_kind}")
    if output:
        print(f"Saved      {output}")


@app.command()
def inspect(
    model: Model,
    plan: PlanOption = None,
    passes: Annotated[list[str] | None, typer.Option("--pass", help="Show only this pass. Repeatable.")] = None,
    modules: Annotated[list[str] | None, typer.Option("--module", help="Show only this module. Repeatable.")] = None,
    diff: Annotated[bool, typer.Option(help="Show only what each pass changed.")] = False,
    text: Text = None,
    dtype: Dtype = None,
) -> None:
    """Print the graph after each pass."""
    _compile(model, plan, text, dtype, watch=PassPrinter(passes or (), modules or (), diff), progress=False)


@app.command()
def export(
    model: ModelOrSaved,
    output: Annotated[Path, typer.Argument(dir_okay=False, help="The ONNX file to write.")],
    plan: PlanOption = None,
    text: Text = None,
    dtype: Dtype = None,
) -> None:
    """Export to ONNX, and check the file in ONNX Runtime."""
    _, small = _compile_or_load(model, plan, text, dtype)
    with _console().status("Exporting"):
        comparison = fxcompress.export_onnx(small, output)
    print(comparison)


def _sized_batch(small: CompiledModule, batch: int | None, length: int | None) -> tuple[str, Batch]:
    signature = small.programs[0].signature
    sizes = dict(signature.sizes)
    for axis, (option, size) in enumerate((("--batch", batch), ("--length", length))):
        names = [spec.shape[axis] for spec in signature.tensors if len(spec.shape) > axis]
        free = [name for name in names if isinstance(name, str)]
        if size and not free:
            raise ModelError(f"{option} does not apply: the model takes {signature}.")
        sizes |= dict.fromkeys(free, size or (1, 32)[axis])
    if not signature.admits(sizes):
        raise ModelError(f"Those sizes do not fit: the model takes {signature}.")
    tensors = signature.sample(sizes)
    named = rebuild(signature.structure, iter(tensors))
    unnamed = any(name.startswith(UNNAMED) for name in named)
    return " x ".join(map(str, tensors[0].shape if tensors else ())), tuple(named.values()) if unnamed else named


@app.command()
def bench(
    model: ModelOrSaved,
    plan: PlanOption = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Batch size (default: 1).")] = None,
    length: Annotated[int | None, typer.Option(min=1, help="Sequence length (default: 32).")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Threads (default: torch's).")] = None,
    dtype: Dtype = None,
    device: Device = DeviceType.cpu,
    seconds: Seconds = 5,
) -> None:
    """Time the compressed model on made-up inputs, beside the original if that is given."""
    if threads:
        torch.set_num_threads(threads)
    subject, small = _compile_or_load(model, plan, None, dtype, device)
    shape, inputs = _sized_batch(small, batch, length)
    if subject and small.report.extended:
        try:  # on the CPU, where an index out of range can be recovered from
            runner(subject.model.cpu(), inputs, torch.device("cpu"))()
            subject.model.to(small.device)
        except (IndexError, RuntimeError):
            subject, shape = None, f"{shape} (too long for the original)"
    print(f"{shape}: {_speed(small, subject, inputs, seconds)}")


@app.command()
def search(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder, of a model that takes text.")],
    data: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A text, CSV or TSV file of samples.")],
    column: Annotated[str | None, typer.Option(help="The column of the text (default: the longest).")] = None,
    label: Annotated[str | None, typer.Option(help="The column of a classifier's labels, to score accuracy.")] = None,
    max_drop: Annotated[float, typer.Option(min=0, help="What the score may lose. 0.01 is one point.")] = 0.01,
    aim: Annotated[Aim, typer.Option(help="What to lower.")] = Aim.latency,
    minutes: Annotated[float, typer.Option(min=0.01, max=1e6, help="The time budget.")] = 15,
    batch: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens that a sample is cut to.")] = 128,
    seed: int = 0,
    output: Output = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, writable=True, help="A file for the report.")] = None,
    dtype: Dtype = None,
    device: Device = DeviceType.cpu,
) -> None:
    """Find the fastest or smallest plan within an accuracy budget, and print it."""
    samples = read_samples(data, column, label)
    # A fault in these would otherwise show only after the whole search.
    for folder in filter(None, (output, html and html.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    subject = _original(model, fxcompress.Plan(), None, dtype, device)
    calibration, evaluate = task_of(subject, samples, batch, length, seed)
    budget: dict[str, Any] = {"max_drop": max_drop, "aim": aim.value, "seconds": 60 * minutes, "seed": seed}
    with warnings.catch_warnings(action="ignore", category=fxcompress.SearchWarning):  # the summary says the same
        found = fxcompress.search(subject.model, calibration=calibration, evaluate=evaluate, **budget)
    print(found.plan.to_yaml(), found, sep="\n")
    if output:
        _save(found.model, subject, output)
        print(f"Saved      {output}")
    if html:
        found.write_html(html)
        print(f"Report     {html}")


def main() -> None:
    try:
        app()
    except (fxcompress.FxcompressError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
