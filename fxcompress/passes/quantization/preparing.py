"""The changes that keep a model's result, and make it easier to quantize."""

from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from fxcompress.graph.rewrite import rewrite
from fxcompress.passes.ledger import Ledger
from fxcompress.passes.quantization.batch_norm import batch_norm_rule
from fxcompress.passes.quantization.quantizer import Quantizer
from fxcompress.passes.quantization.rotation import Rotator
from fxcompress.steps import Quantize


class Preparer:
    def __init__(self, quantizer: Quantizer, ledger: Ledger) -> None:
        def selects(wants: Callable[[Quantize], bool]) -> Callable[[str], bool]:
            return lambda key: (step := quantizer.step_for(key)) is not None and wants(step)

        self._quantizer = quantizer
        self._fold_batch_norm = batch_norm_rule(ledger, selects(lambda step: step.convolutions != "never"))
        self._rotator = Rotator(ledger, selects(lambda step: step.rotate))
        self._is_to_rotate = any(step.rotate for step in quantizer.steps)

    @property
    def rotates(self) -> bool:
        return bool(self._rotator.turns)

    def apply(self, modules: Sequence[GraphModule]) -> list[str]:
        """The first graphs decide the rotations. Returns what the report should say."""
        decides, self._is_to_rotate = self._is_to_rotate, False
        if decides:
            self._rotator.decide(modules)
        for module in modules if self._quantizer.steps else ():
            rewrite(module, [self._fold_batch_norm], self._quantizer.constants)
            self._rotator.apply(module)
        is_idle = decides and not self.rotates
        return ["rotate changed nothing: no rotation of these layers is exact without many more ops"] * is_idle
