"""What the optimizers' rules share. m is `exp_avg`, v is `exp_avg_sq`, and d is the root of v with its epsilon.

While v stands still, `gain` holds 1 / d, and rules count m in units of d. In those units all entries are of like size,
so that one scale suits a whole bucket. DeepSpeed's bucketing sends m itself, times the operand `equaliser`.
"""

from collections.abc import Callable

from fxcompress.kernels.formulas import Symbol
from fxcompress.kernels.sweeps import Entry, if_positive

Values = Callable[..., Symbol]

LIMIT = 2.0
"""The largest m, in roots of the bias-corrected v, while v does not follow the gradients."""


def scaled_gradient(at: Entry) -> Symbol:
    """In units of d."""
    return at.gradient * at.gain * at.gradient_factor


def deviation(at: Entry, variance: Symbol) -> Symbol:
    return (variance * at.variance_correction + at.inner_eps).apply("sqrt") + at.outer_eps


def live(at: Entry, value: Symbol) -> Symbol:
    """Zero where an entry is masked, or never had a gradient. One bit cannot say zero.

    Values in units of d mean nothing there, until they pass through this.
    """
    evidence = at.sparse_gain if at.has("sparse_gain") else at.is_real
    return if_positive(evidence * at.mask if at.has("mask") else evidence, value, 0)


def limited(at: Entry, value: Symbol, share: Symbol | None = None) -> Symbol:
    """An entry whose gradient was tiny while v was measured would leap, and drown the rest of its bucket.

    `share` is how much of the value goes into m.
    """
    if at.has("equaliser"):
        return value
    limit = at.limit / share if share else at.limit
    return value.apply("min", limit).apply("max", limit * -1)


def weight(at: Entry) -> Symbol:
    """A 16-bit weight would round small updates away, so `remainder` keeps what it cannot hold."""
    return at.weight + at.remainder if at.has("remainder") else at.weight


def store_weight(at: Entry, value: Symbol) -> None:
    stored = at.store("weight", value)
    if at.has("remainder"):
        at.store("remainder", value - stored)


def direction(at: Entry, momentum: Symbol) -> Symbol:
    step = momentum * at.momentum_correction
    return step + at.weight_decay * weight(at) if at.has("weight_decay") else step


def descend(at: Entry, momentum: Symbol) -> None:
    store_weight(at, weight(at) - at.lr * direction(at, momentum))


def update_moments(at: Entry) -> Symbol:
    """With the ranks' mean gradient. Returns m in units of d."""
    mean = at.gradient * at.gradient_factor
    first = at.store("exp_avg", at.beta1 * at.exp_avg + at.rest1 * mean)
    second = at.store("exp_avg_sq", at.beta2 * at.exp_avg_sq + at.rest2 * mean * mean)
    return _quotient(at, first, second)


def _quotient(at: Entry, first: Symbol, second: Symbol) -> Symbol:
    root = deviation(at, second)
    return if_positive(root, first / root, 0)


def exact_momentum(at: Entry) -> Symbol:
    """What `update_moments` returned."""
    return _quotient(at, at.exp_avg, at.exp_avg_sq)


def encoded(at: Entry, value: Symbol) -> Symbol:
    return live(at, value / at.gain * at.equaliser if at.has("equaliser") else value)


def decoded(at: Entry, name: str) -> Symbol:
    signs = at.signs(name)
    return signs * at.gain * (1 / at.equaliser) if at.has("equaliser") else signs


def momentum(at: Entry) -> Symbol:
    """After a compressed step, m is a multiple of that step's result, and takes no other memory."""
    return at.exp_avg * at.gain if at.has("exp_avg") else decoded(at, "previous") * at.result_factor


def plain(at: Entry, value: Symbol) -> Symbol:
    """Out of the units of d."""
    return live(at, value / at.gain)


def keep_momentum(at: Entry, value: Symbol) -> None:
    if at.has("exp_avg"):
        at.store("exp_avg", plain(at, value))


def advanced(at: Entry, by: Symbol) -> Symbol:
    """m after one more gradient, both in units of d."""
    return limited(at, at.beta1 * momentum(at) + at.rest1 * by)


def local_momentum(at: Entry) -> Symbol:
    return advanced(at, scaled_gradient(at))


def take_step(at: Entry, momentum: Symbol) -> None:
    keep_momentum(at, momentum)
    descend(at, live(at, momentum))


def exact_step(at: Entry) -> None:
    descend(at, update_moments(at))
