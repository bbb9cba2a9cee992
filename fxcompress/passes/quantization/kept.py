"""Quantize the values of a pruned weight, unless a dense kernel would serve it better."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.fx import Node

from fxcompress.algorithms.precision import Choice, Recipe, quantize_kept
from fxcompress.errors import PlanError
from fxcompress.formats.packing import packed_bytes
from fxcompress.formats.pruned import SparseFormat, compress, expand, from_panels
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.graph.constants import Constants, View, as_constant
from fxcompress.graph.nodes import arguments
from fxcompress.kernels.pruned_call import NARROWEST_VALUES, activation_formats
from fxcompress.kernels.pruned_costs import beats_dense_integers
from fxcompress.passes.ledger import Thinning


def require_a_zero(bits: int, layer: str) -> None:
    if bits == 1:
        raise PlanError(f"{layer} has sparse weights, and binary ones have no zero. Make them ternary.")


@dataclass(frozen=True)
class Kept:
    """Where the values of a pruned linear op are."""

    format: SparseFormat
    indices: View
    constants: Constants

    @classmethod
    def of(cls, node: Node, constants: Constants) -> Self:
        indices = as_constant(arguments(node)["indices"], constants)
        assert indices is not None
        return cls(SparseFormat.parse(arguments(node)["sparsity"]), indices.view, constants)

    def _spread(self, values: Tensor) -> Tensor:
        return expand(values, self.indices.of(self.constants.value(self.indices.key, values.device)), self.format)

    def dense(self, panels: Tensor) -> Tensor:
        return self._spread(from_panels(panels, self.format.rows))

    def compressed(self, dense: Tensor) -> tuple[Tensor, Tensor]:
        """Values and indices that stand for a weight that was stored with its zeros."""
        return compress(dense.cpu(), dense.cpu() != 0, self.format)

    def quantize(
        self, panels: Tensor, dense: WeightFormat, recipe: Recipe, inputs: Tensor | None, name: str, thinning: Thinning
    ) -> Choice | None:
        """None if the weight is better off dense."""
        sparse, device, must = self.format, panels.device, thinning.must_stay_compressed
        format = replace(dense, columns=sparse.slots)
        require_a_zero(dense.bits, repr(name))
        # A direct grid's groups are runs of the dense columns.
        has_kernel = format.bits >= NARROWEST_VALUES and not (recipe.is_static or (recipe.direct and dense.groups > 1))
        ladder = activation_formats(sparse, format) if has_kernel else []
        if recipe.activations:
            ladder = [each for each in ladder if each == recipe.activations]
        elif panels.is_cuda:
            ladder = ladder[-1:]
        if must and not ladder:
            wanted = f"{dense.scheme} with {'static ' * recipe.is_static}'{recipe.activations or 'auto'}' activations"
            raise PlanError(f"{name!r} is to be stored compressed, and that has no kernel for {wanted}.")

        def pays(activations: ActivationFormat) -> bool:
            is_smaller = packed_bytes(format, device) + sparse.index_bytes < packed_bytes(dense, device)
            dense_takes_floats = str(recipe.activations) == "float" or (dense.fp8 and not panels.is_cuda)
            return must or (is_smaller and (dense_takes_floats or beats_dense_integers(sparse, activations.quantized)))

        if not any(map(pays, ladder)):
            return None
        choice = quantize_kept(
            from_panels(panels, sparse.rows), format, self._spread, ladder, recipe, inputs, thinning.error
        )
        return choice if pays(choice.activations) else None
