"""Plans: what to do to a model, as data."""

import difflib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError
from ruamel.yaml import YAML
from torch import nn

from fxcompress.deepspeed.config import TRAINER_KEYS, Compression
from fxcompress.deepspeed.translation import Translation
from fxcompress.errors import PlanError, suggestion
from fxcompress.settings import explain
from fxcompress.settings_file import read_settings
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention, Step

_MISSPELT = 0.8

_STEPS: dict[str, type[Step]] = {
    "quantize": Quantize,
    "sparse_attention": SparseAttention,
    "prune": Prune,
    "keep_layers": KeepLayers,
}

_COMPRESSION, _ATTENTION = "compression_training", "sparse_attention"

PlanLike: TypeAlias = "Plan | Step | Mapping[str, Any] | str | os.PathLike[str]"


class Plan:
    """A set of steps. The compiler orders them itself."""

    def __init__(self, *steps: Step) -> None:
        for step in steps:
            if not isinstance(step, Step):
                raise PlanError(f"Plan takes steps, as in Plan(Quantize(bits=4)), not a {type(step).__name__}.")
        self.steps = steps
        self.compression: Compression | None = None
        """DeepSpeed's section, until `for_model` makes steps of it."""
        self.notes: tuple[str, ...] = ()
        """For the report."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and (self.steps, self.compression) == (other.steps, other.compression)

    def __repr__(self) -> str:
        return f"Plan({', '.join(map(repr, self.steps))})" + f" with {_COMPRESSION}" * bool(self.compression)

    def for_model(self, model: nn.Module) -> "Plan":
        """The same plan as steps alone. A DeepSpeed config's depend on the names of the model's modules."""
        if self.compression is None:
            return self
        translation = Translation(self.compression, getattr(model, "_orig_mod", model))
        plan = Plan(*self.steps, *translation.steps)
        plan.notes = (*translation.notes, *["The DeepSpeed config enables no compression."] * (not plan.steps))
        return plan

    @property
    def attention_steps(self) -> list[SparseAttention]:
        return [step for step in self.steps if isinstance(step, SparseAttention)]

    @property
    def positions(self) -> int:
        """The length that position tables are extended to, or 0."""
        return max((step.positions or 0 for step in self.attention_steps), default=0)

    @property
    def fits_layouts(self) -> bool:
        return any(step.is_fitted for step in self.attention_steps)

    def to_yaml(self) -> str:
        """For a file that `parse` reads. Keys that have their defaults are left out."""
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.dump(self._data(exclude_defaults=True), text)
        return text.getvalue()

    def to_dict(self) -> dict[str, Any]:
        return self._data()

    def _data(self, **options: Any) -> dict[str, Any]:
        names = {kind: name for name, kind in _STEPS.items()}
        steps = [{names[type(step)]: step.model_dump(mode="json", **options)} for step in self.steps]
        return {"steps": steps} | ({_COMPRESSION: self.compression.model_dump(mode="json")} if self.compression else {})

    @classmethod
    def parse(cls, plan: PlanLike) -> "Plan":
        """Make a plan from a preset's name, a step, a dict, or the path of a JSON or YAML file."""
        if isinstance(plan, Plan):
            return plan
        if isinstance(plan, Step):
            return cls(plan)
        if isinstance(plan, str) and plan in PRESETS:
            return PRESETS[plan]
        return _from_file(Path(plan)) if isinstance(plan, str | os.PathLike) else _from_data(plan)


PRESETS = {
    "int8": Plan(Quantize(bits=8)),
    "int4": Plan(Quantize(bits=4, group=32, symmetric=False)),
    "fp8": Plan(Quantize(type="fp8", tolerance=0.06)),
}


def _from_data(data: object) -> Plan:
    if not isinstance(data, Mapping):
        raise PlanError(f"A plan is a mapping with a list under 'steps', not a {type(data).__name__}.")
    is_deepspeed = not data.keys().isdisjoint({_COMPRESSION, _ATTENTION, *TRAINER_KEYS}) and "steps" not in data
    if is_deepspeed:
        return _from_deepspeed(data)
    for key in data.keys() - {"steps", _COMPRESSION}:
        raise PlanError(f"Unknown key {key!r} in the plan. Steps go in a list under 'steps'.")
    if not isinstance(data.get("steps"), list | tuple):
        raise PlanError("A plan needs a list under 'steps', as in {'steps': [{'quantize': {'bits': 8}}]}.")
    plan = Plan(*(_step(entry, number) for number, entry in enumerate(data["steps"], 1)))
    plan.compression = _compression(data[_COMPRESSION]) if _COMPRESSION in data else None
    return plan


def _compression(section: object) -> Compression:
    try:
        return Compression.model_validate(section)
    except ValidationError as error:
        raise PlanError(f"{_COMPRESSION}: {explain(error, Compression)}") from None


def _from_deepspeed(config: Mapping[Any, Any]) -> Plan:
    """The other keys are the trainer's, unless one is a step or a misspelt section."""
    for key in map(str, config.keys() - {_COMPRESSION, _ATTENTION}):
        if key in _STEPS:
            raise PlanError(f"Unknown key {key!r} in the plan. Steps go in a list under 'steps'.")
        for near in difflib.get_close_matches(key, [_COMPRESSION, _ATTENTION], cutoff=_MISSPELT):
            raise PlanError(f"Unknown key {key!r} in the DeepSpeed config. Did you mean {near!r}?")
    plan = Plan() if config.get(_ATTENTION) is None else Plan(_step({_ATTENTION: config[_ATTENTION]}, 1))
    plan.compression = _compression(config.get(_COMPRESSION) or {})
    return plan


def _step(entry: object, number: int) -> Step:
    if isinstance(entry, Step):
        return entry
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise PlanError(f"Step {number} must be one name with its settings under it, as in 'quantize: {{bits: 8}}'.")
    [(name, settings)] = entry.items()
    if name not in _STEPS:
        raise PlanError(f"Step {number}: unknown step {name!r}.{suggestion(str(name), _STEPS)}")
    if not isinstance(settings, Mapping | None):
        raise PlanError(f"Step {number}: the settings of {name!r} must be a mapping, as in '{{bits: 8}}'.")
    try:
        return _STEPS[name](**{str(key): value for key, value in (settings or {}).items()})
    except PlanError as error:
        raise PlanError(f"Step {number}, {error}") from None


def _from_file(path: Path) -> Plan:
    if not path.is_file():
        presets = ", ".join(PRESETS)
        raise PlanError(f"{str(path)!r} is neither a preset ({presets}) nor a file.{suggestion(str(path), PRESETS)}")
    return read_settings(path, _from_data)
