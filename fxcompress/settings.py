"""The base of everything that a plan holds."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fxcompress.errors import PlanError, suggestion


class Settings(BaseModel):
    """Frozen, and checked when made. A fault is a `PlanError` that names the key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise PlanError(f"{type(self).__name__}: {explain(error, type(self))}") from None


def explain(error: ValidationError, settings: type[BaseModel]) -> str:
    problems = []
    for problem in error.errors(include_input=False):
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            problems.append(f"unknown key {key!r}.{suggestion(key, settings.model_fields)}")
        else:
            problems.append(f"{key}: " * bool(key) + problem["msg"].removeprefix("Value error, ").rstrip(".") + ".")
    return " ".join(problems)
