"""Plans: what to do to a model, as data."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from fxcompress.errors import PlanError, suggestion
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention, Step

LARGEST_FILE = 64 << 10
DEEPEST_YAML = 16

_STEPS: dict[str, type[Step]] = {
    "quantize": Quantize,
    "sparse_attention": SparseAttention,
    "prune": Prune,
    "keep_layers": KeepLayers,
}

PlanLike: TypeAlias = "Plan | Step | Mapping[str, Any] | str | os.PathLike[str]"


class Plan:
    """A set of steps. The compiler orders them itself."""

    def __init__(self, *steps: Step) -> None:
        for step in steps:
            if not isinstance(step, Step):
                raise PlanError(f"Plan takes steps, as in Plan(Quantize(bits=4)), not a {type(step).__name__}.")
        self.steps = steps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.steps == other.steps

    def __repr__(self) -> str:
        return f"Plan({', '.join(map(repr, self.steps))})"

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

    def to_dict(self) -> dict[str, Any]:
        names = {kind: name for name, kind in _STEPS.items()}
        return {"steps": [{names[type(step)]: step.model_dump(mode="json")} for step in self.steps]}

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
    for key in data.keys() - {"steps"}:
        raise PlanError(f"Unknown key {key!r} in the plan. Steps go in a list under 'steps'.")
    if not isinstance(data.get("steps"), list | tuple):
        raise PlanError("A plan needs a list under 'steps', as in {'steps': [{'quantize': {'bits': 8}}]}.")
    return Plan(*(_step(entry, number) for number, entry in enumerate(data["steps"], 1)))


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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"the key {key!r} appears twice")
        settings[key] = value
    return settings


def _from_file(path: Path) -> Plan:
    if not path.is_file():
        presets = ", ".join(PRESETS)
        raise PlanError(f"{str(path)!r} is neither a preset ({presets}) nor a file.{suggestion(str(path), PRESETS)}")
    if path.stat().st_size > LARGEST_FILE:
        raise PlanError(f"{path} is larger than a plan may be ({LARGEST_FILE >> 10} KiB).")
    try:
        if path.suffix.lower() == ".json":
            return _from_data(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = DEEPEST_YAML
        return _from_data(yaml.load(path.read_bytes()))
    except (RecursionError, MaxDepthExceededError):
        raise PlanError(f"{path} is nested far deeper than a plan is.") from None
    except (ValueError, YAMLError) as error:
        raise PlanError(f"{path}: {error}") from None
