"""Say where a capture failed, and what to do about it."""

import traceback
from pathlib import Path

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fxcompress.errors import CaptureError

_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parents[1]

_IN_PARTS = "or compile the submodules around that line one by one"


def _location(error: BaseException) -> str:
    """The innermost line of the model's code. For a model made only of torch.nn layers, that is a line of theirs."""
    frames = traceback.extract_tb(error.__traceback__)
    entry = max((i for i, frame in enumerate(frames) if Path(frame.filename).is_relative_to(_OURS)), default=-1)
    inside = [frame for frame in frames[entry + 1 :] if not frame.filename.startswith("<")]
    own = [frame for frame in inside if not Path(frame.filename).is_relative_to(_TORCH)]
    forwards = [frame for frame in inside if frame.name == "forward"]
    lines = [frame for frame in own if forwards and inside.index(frame) >= inside.index(forwards[0])] or forwards
    return f" at {lines[-1].filename}:{lines[-1].lineno}\n    {lines[-1].line}" if lines else ""


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def model_failure(error: Exception, device: torch.device) -> CaptureError:
    place = "" if device.type == "cpu" else ", also on the CPU, where it is traced"
    return CaptureError(
        f"The model itself fails on these inputs{_location(error)}\n{_headline(error)}\n"
        f"Check that the same call works on the original model{place}."
    )


def trace_failure(error: Exception) -> CaptureError:
    if isinstance(error, GuardOnDataDependentSymNode):
        advice = (
            "Python code here depends on a tensor's values, which a graph does not know.\n"
            f"Use torch.where or torch.cond, {_IN_PARTS}."
        )
    else:
        advice = (
            f"{_headline(error)}\nTensors have no data during capture, so this line may use only torch's own ops.\n"
            f"Rewrite it with those, wrap it in a torch.library.custom_op, {_IN_PARTS}."
        )
    return CaptureError(f"The model cannot be captured{_location(error)}\n{advice}")
