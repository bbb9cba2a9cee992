"""0/1 Adam (Lu and others, 2022).

While ranks drift apart, each keeps the weights that they last had in common as `anchor`. Starting again from there,
and not from its own weights less its displacement, leaves all ranks with the same bits.
"""

import numpy as np
import torch

from fxcompress.kernels.formulas import Symbol
from fxcompress.kernels.sweeps import Entry
from fxcompress.optim import arithmetic
from fxcompress.optim.cohort import FIRST_STEP, Cohort
from fxcompress.optim.optimizer import CompressedOptimizer
from fxcompress.optim.options import ZeroOneOptions
from fxcompress.optim.step import Step


def variance_interval(step: int, scaler: int) -> int:
    """It doubles after `scaler` of its multiples."""
    interval, last = 1, FIRST_STEP - 1
    while (last := (last // interval + scaler) * interval) < step:
        interval *= 2
    return interval


def local_interval(steps_done: int, scaler: int, clipper: int) -> int:
    return min(1 << min(steps_done // scaler, clipper.bit_length()), clipper)


def _gradient(at: Entry) -> Symbol:
    return arithmetic.limited(at, arithmetic.scaled_gradient(at), at.rest1)


def _take_gradient(at: Entry, gradient: Symbol) -> None:
    arithmetic.take_step(at, arithmetic.advanced(at, gradient))


def _local_step(at: Entry) -> None:
    if at.has("new_anchor"):
        at.store("new_anchor", arithmetic.weight(at))
    arithmetic.take_step(at, arithmetic.local_momentum(at))


def _drift(at: Entry) -> Symbol:
    return arithmetic.weight(at) - at.old_anchor


def _displacement(at: Entry) -> Symbol:
    last = arithmetic.direction(at, arithmetic.local_momentum(at)) * at.lr * -1
    return _drift(at) + last if at.has("old_anchor") else last


def _meet(at: Entry, displacement: Symbol) -> None:
    start = at.old_anchor if at.has("old_anchor") else arithmetic.weight(at)
    arithmetic.store_weight(at, start + arithmetic.live(at, displacement))
    arithmetic.keep_momentum(at, displacement * at.new_factor)


class ZeroOneAdam(CompressedOptimizer):
    """Adam whose variance is updated ever more rarely, with 1-bit gradients between.

    After `var_freeze_step`, ranks take ever more steps alone between exchanges of the signs of how far they went.
    """

    _options = ZeroOneOptions

    @torch.no_grad()
    def synchronize(self) -> None:
        """Give all ranks the same weights now, as before evaluating or saving the model. Every rank must call it."""
        self._restore_weights()
        for cohort in self._cohorts():
            step = Step(cohort)
            step.chosen = step.recall("lr_sum") > 0
            if step.chosen.any():
                step.set_options()
                step.hold_variance()
                self._bind_anchors(step)
                self._reunite(step, _drift, step.recall("lr_sum"))
                torch.autograd.graph.increment_version(cohort.parameters)

    def _last_warm_step(self, cohort: Cohort) -> int:
        return int(cohort.options["var_freeze_step"]) + 1

    def _is_exact(self, cohort: Cohort) -> bool:
        step, options = cohort.next_step, cohort.options
        is_due = super()._is_exact(cohort) and step % variance_interval(step, options["var_update_scaler"]) == 0
        return is_due or options["non_freeze"]

    def _compressed_step(self, step: Step) -> None:
        options, steps_done = step.cohort.options, step.number - self._last_warm_step(step.cohort) - 1
        if steps_done < 0:
            step.reduce(_gradient, _take_gradient)
            return
        interval = local_interval(steps_done, options["local_step_scaler"], options["local_step_clipper"])
        sums, drifts = step.recall("lr_sum"), step.recall("lr_sum") > 0
        sums += step.option("lr") * step.corrections[0] * step.chosen
        self._bind_anchors(step)
        # With no learning rate there is no displacement to tell the momentum by.
        meets = (sums > 0) & (step.number % interval == 0)
        present, step.chosen = step.chosen, step.chosen & ~meets
        if step.chosen.any():
            step.unpack_momenta()
            step.provide("anchor")
            anchors = zip(step.cohort.states, step.chosen & ~drifts, strict=True)
            step.bind("new_anchor", [state["anchor"] if is_new else None for state, is_new in anchors])
            step.run(_local_step)
            step.remember("lr_sum", sums)
        for step.chosen, values in ((meets & ~present, _drift), (meets & present, _displacement)):
            if step.chosen.any():
                self._reunite(step, values, sums)
                if interval == 1:
                    step.pack_momenta()

    def _bind_anchors(self, step: Step) -> None:
        step.bind("old_anchor", [each["anchor"] if each.get("lr_sum") else None for each in step.cohort.states])

    def _reunite(self, step: Step, values: arithmetic.Values, sums: np.ndarray) -> None:
        factors = np.divide(-1, sums, out=np.zeros_like(sums), where=sums > 0)
        step.set(new_factor=factors)
        step.reduce(values, _meet)
        step.remember("result_factor", factors)
        step.remember("lr_sum", np.zeros_like(sums))
