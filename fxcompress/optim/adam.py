"""1-bit Adam (Tang and others, 2021)."""

from fxcompress.optim import arithmetic
from fxcompress.optim.cohort import Cohort
from fxcompress.optim.optimizer import CompressedOptimizer
from fxcompress.optim.options import AdamOptions
from fxcompress.optim.step import Step


class OnebitAdam(CompressedOptimizer):
    """AdamW up to `freeze_step`. Then the variance is frozen, and the ranks exchange the signs of their momenta.

    model = DistributedDataParallel(model)
    optimizer = OnebitAdam(model.parameters(), lr=1e-3, freeze_step=2000).attach(model)
    """

    _options = AdamOptions

    def _last_warm_step(self, cohort: Cohort) -> int:
        return int(cohort.options["freeze_step"])

    def _compressed_step(self, step: Step) -> None:
        step.reduce(arithmetic.local_momentum, arithmetic.take_step)
        step.pack_momenta()
