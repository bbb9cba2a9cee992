"""Say how close two results are."""

from typing import Any

from fxcompress.graph.calls import Batch
from fxcompress.measuring import main_result


def agreement(original: Any, compressed: Any, batch: Batch) -> str:
    (name, expected), (_, found) = (main_result(each, batch) for each in (original, compressed))
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    closeness = f"{name or 'the result'} within {error:.1%}"
    if not name.endswith("logits"):
        return closeness
    same = expected.argmax(-1) == found.argmax(-1)
    return f"{int(same.sum())} of {same.numel()} predictions the same, {closeness}"
