"""What a step of a plan does at each optimizer step. Nothing here has state, so a resumed run needs only the count."""

import math
from typing import NamedTuple

from fxcompress.steps import Prune, Quantize, Step


class Moment(NamedTuple):
    step: int
    is_training: bool = False
    """Whether running ranges move, and rounding may be stochastic."""


END = Moment(1 << 62)


def _drops(step: Quantize) -> list[int]:
    """The calls, counted from 1 at `start`, at which a bit is lost. No call loses two."""
    calls = [0]
    for lost in range((step.start_bits or step.bits) - step.bits):
        calls.append(max(calls[-1] + 1, step.period << lost))
    return calls[1:]


def width_at(step: Quantize, count: int) -> tuple[int, float]:
    """The bits, and the share of the float weight that is mixed in."""
    call = count - step.start + 1
    passed = [each for each in _drops(step) if each <= call]
    share = max(0, 1 - step.blend * (call - max(passed, default=0))) if step.blend else 0
    return (step.start_bits or step.bits) - len(passed), share if call > 0 else 1


def activation_start(step: Quantize) -> int:
    return step.start if step.activation_start is None else step.activation_start


def _prunings(step: Prune) -> int:
    return ((step.start if step.end is None else step.end) - step.start) // step.stride


def density_at(step: Prune, count: int) -> float | None:
    """What gradual pruning goes down to at this count, if it prunes there."""
    done, between = divmod(count - step.start, step.stride)
    if between or not 0 <= done <= _prunings(step):
        return None
    return step.share if done == _prunings(step) else step.share ** (done / _prunings(step))


def last_change(step: Step) -> int:
    """From this count on, the step does what `convert` will."""
    if isinstance(step, Prune):
        return step.start + _prunings(step) * step.stride
    if isinstance(step, Quantize):
        calls = max(_drops(step), default=0) + (math.ceil(1 / step.blend) if step.blend else 0)
        return max(step.start + max(0, calls - 1), activation_start(step))
    return 0


def is_gradual(step: Prune) -> bool:
    """One that is through at step 0 has seen no gradient, and chooses in one shot."""
    return step.method == "snip_momentum" and last_change(step) > 0
