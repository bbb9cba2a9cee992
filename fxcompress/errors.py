"""The errors that fxcompress raises on purpose."""

import difflib
from collections.abc import Iterable


class FxcompressError(Exception):
    """The base of every error below."""


class PlanError(FxcompressError, ValueError):
    """A plan or an option is malformed, or does not fit the model."""


class CaptureError(FxcompressError, RuntimeError):
    """A model or a call cannot be turned into a graph."""


class GenerationError(FxcompressError, RuntimeError):
    """A module cannot generate, or not with these arguments."""


class RuleError(FxcompressError, RuntimeError):
    """A rewrite rule produced something that cannot stand in the graph."""


class SaveError(FxcompressError, ValueError):
    """A module cannot be saved, or not in that place."""


class LoadError(FxcompressError, ValueError):
    """A saved module or optimizer state is missing, damaged or not safe to load."""


class ExportError(FxcompressError, RuntimeError):
    """ONNX export failed, or the exported model disagrees with the module."""


class FusionWarning(UserWarning):
    """A graph gives the right results, but more slowly than it could."""


class SearchWarning(UserWarning):
    """A search found nothing better than the lossless compile."""


class SkippedStepWarning(RuntimeWarning):
    """An optimizer left the weights as they were, because a gradient was not finite."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing if none is near."""
    near = difflib.get_close_matches(name, sorted(set(known)), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
