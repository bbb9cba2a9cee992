"""`save` and `load`: a folder with fxcompress.json and one safetensors file.

The weights file is named after its content and written first. Replacing the JSON file then switches from the old
module to the new one in a single step.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fxcompress.errors import LoadError, SaveError
from fxcompress.export.files import publish, staging
from fxcompress.export.graphs import NAMESPACES, SavedProgram
from fxcompress.export.values import Record
from fxcompress.formats.packing import CPU, pack, unpack
from fxcompress.formats.portable import from_parts, to_parts
from fxcompress.formats.quantized import WeightFormat
from fxcompress.graph.calls import Parameters
from fxcompress.graph.devices import plain_inference
from fxcompress.graph.program import Program
from fxcompress.huggingface.module import HuggingFaceModule
from fxcompress.huggingface.origins import Described
from fxcompress.huggingface.rehearsal import rehearse
from fxcompress.module import CompiledModule
from fxcompress.passes.packed import packed_uses
from fxcompress.placement import packed_formats, placed, tensors_of
from fxcompress.plan import Plan
from fxcompress.report import Report

MANIFEST = "fxcompress.json"
VERSION = 1
LARGEST_MANIFEST = 256 << 20

_WEIGHTS = "weights-{}.safetensors"
_NAME_DIGITS = 16


class SavedTensor(Record):
    format: str | None = None
    """For a packed weight, which is stored as several parts."""
    dim_order: list[int] | None = None
    """For a tensor that is not contiguous in memory."""


class SavedModule(Record):
    positional: list[str]
    optional: list[str]
    plan: dict[str, JsonValue]
    report: Report
    tensors: dict[str, SavedTensor]
    programs: Annotated[list[SavedProgram], Field(min_length=1)]
    transformers: Described | None = None


class Manifest(Record):
    format: Literal["fxcompress"]
    version: Literal[1]
    weights_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    module_sha256: str
    module: dict[str, Any]


def _json_digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stored_tensors(programs: Sequence[Program]) -> Iterator[tuple[str, SavedTensor, dict[str, Tensor]]]:
    formats = packed_formats(programs)
    for key, tensor in tensors_of(programs).items():
        if key in formats:
            parts = {f"{key}.{name}": part for name, part in to_parts(unpack(tensor, formats[key])).items()}
            yield key, SavedTensor(format=str(formats[key])), parts
        else:
            order = None if tensor.is_contiguous() else list(tensor.dim_order())
            yield key, SavedTensor(dim_order=order), {key: tensor.detach()}


def save(module: CompiledModule, folder: str | os.PathLike[str], *, generation: bool = True) -> None:
    """Write every graph captured so far, and the packed weights. Other files in the folder are left alone.

    Args:
        generation: If the model can generate, first capture the graphs that this commonly needs.
    """
    if not isinstance(module, CompiledModule):
        raise TypeError(f"save takes the result of fxcompress.compile, not a {type(module).__name__}.")
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise SaveError(f"{folder} is a file. A module is saved as a folder.")
    described = None
    if isinstance(module, HuggingFaceModule):
        described = module.described()
        if generation and module.can_capture and described and described.generation_config is not None:
            rehearse(module)
            described = module.described()  # the first capture may raise the limits in the config
    programs = placed(module.programs, CPU)
    entries: dict[str, SavedTensor] = {}
    tensors: dict[str, Tensor] = {}
    for key, entry, parts in _stored_tensors(programs):
        entries[key] = entry
        tensors |= {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}
    saved = SavedModule(
        positional=list(module.call_parameters.positional),
        optional=sorted(module.call_parameters.optional),
        plan=module.plan.to_dict(),
        report=module.report.on(CPU),
        tensors=entries,
        programs=[SavedProgram.of(program) for program in programs],
        transformers=described,
    ).model_dump(mode="json", exclude_defaults=True)
    superseded = _weights_in_use(folder)
    with staging(folder) as stage:
        try:
            save_file(tensors, stage / "weights")
        except SafetensorError as error:
            raise OSError(f"Cannot save to {folder}, which is left as it was: {error}") from error
        digest = _file_digest(stage / "weights")
        manifest = Manifest(
            format="fxcompress", version=1, weights_sha256=digest, module_sha256=_json_digest(saved), module=saved
        )
        (stage / MANIFEST).write_text(json.dumps(manifest.model_dump(), separators=(",", ":")))
        shutil.copymode(stage / MANIFEST, stage / "weights")  # safetensors ignores the umask
        publish(stage / "weights", _weights_path(folder, manifest))
        publish(stage / MANIFEST, folder / MANIFEST)
    if superseded and superseded != _weights_path(folder, manifest):
        superseded.unlink(missing_ok=True)


def _weights_path(folder: Path, manifest: Manifest) -> Path:
    return folder / _WEIGHTS.format(manifest.weights_sha256[:_NAME_DIGITS])


def _weights_in_use(folder: Path) -> Path | None:
    try:
        return _weights_path(folder, _read_manifest(folder))
    except (OSError, ValueError, RecursionError):
        return None


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"there is no {path}")
    if path.stat().st_size > LARGEST_MANIFEST:
        raise ValueError(f"{MANIFEST} is larger than {LARGEST_MANIFEST >> 20} MiB")
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{MANIFEST} is cut short or is not JSON ({error})") from None
    if isinstance(data, dict) and isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise ValueError(
            f"it has format version {data['version']}, and this release reads up to {VERSION}. Upgrade fxcompress"
        )
    return Manifest.model_validate(data)


def _read_tensor(file: Any, key: str, entry: SavedTensor) -> Tensor:
    if entry.format:
        return pack(from_parts(lambda name: file.get_tensor(f"{key}.{name}"), WeightFormat.parse(entry.format)))
    tensor = file.get_tensor(key)
    order = entry.dim_order or [*range(tensor.ndim)]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _load(folder: Path, namespaces: Collection[str]) -> CompiledModule:
    manifest = _read_manifest(folder)
    weights = _weights_path(folder, manifest)
    if _json_digest(manifest.module) != manifest.module_sha256:
        raise ValueError(f"{MANIFEST} does not match its checksum: it was edited or damaged")
    if not weights.is_file():
        raise ValueError(f"{weights.name} is missing")
    if _file_digest(weights) != manifest.weights_sha256:
        raise ValueError(f"{weights.name} does not match its checksum: it is cut short or damaged")
    saved = SavedModule.model_validate(manifest.module)
    with safe_open(weights, "pt") as file:
        tensors = {key: _read_tensor(file, key, entry) for key, entry in saved.tensors.items()}
    programs = [program.restore(tensors, namespaces) for program in saved.programs]
    for use in (use for program in programs for use in packed_uses(program.module.graph)):
        if saved.tensors[use.key].format != str(use.format):
            raise ValueError(f"the graph reads {use.key} as '{use.format}', but it is not stored so")
    settings = Parameters(tuple(saved.positional), frozenset(saved.optional)), Plan.parse(saved.plan)
    module = HuggingFaceModule(saved.transformers, *settings) if saved.transformers else CompiledModule(*settings)
    module.add_programs(programs, saved.report)
    return module


def load(folder: str | os.PathLike[str], *, allow_ops: Collection[str] = ()) -> CompiledModule:
    """Read a saved module. It needs neither the original weights nor the model's source, and runs no code from it.

    Args:
        allow_ops: Namespaces of your own custom ops that the graphs may call. Register those ops first.
    """
    try:
        with plain_inference():
            return _load(Path(folder), {*NAMESPACES, *allow_ops})
    except ValidationError as error:
        first = error.errors()[0]
        raise LoadError(f"Cannot load {folder}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RuntimeError,
        SyntaxError,
        OSError,
        SafetensorError,
    ) as error:
        raise LoadError(f"Cannot load {folder}: {error}.") from error
