"""Read a plan or a DeepSpeed config from JSON or YAML."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from fxcompress.errors import PlanError

LARGEST_FILE = 64 << 10
DEEPEST_YAML = 16

_Result = TypeVar("_Result")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"the key {key!r} appears twice")
        settings[key] = value
    return settings


def read_settings(path: Path, interpret: Callable[[object], _Result]) -> _Result:
    """Every fault, also one that `interpret` finds, is a `PlanError` that names the file."""
    if not path.is_file():
        raise PlanError(f"{str(path)!r} is not a file.")
    if path.stat().st_size > LARGEST_FILE:
        raise PlanError(f"{path} is larger than a plan may be ({LARGEST_FILE >> 10} KiB).")
    try:
        if path.suffix.lower() == ".json":
            return interpret(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = DEEPEST_YAML
        return interpret(yaml.load(path.read_bytes()))
    except (RecursionError, MaxDepthExceededError):
        raise PlanError(f"{path} is nested far deeper than a plan is.") from None
    except (ValueError, YAMLError) as error:
        raise PlanError(f"{path}: {error}") from None
