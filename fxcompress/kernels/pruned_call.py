"""The formats of a pruned linear op, and what they ask of its tensors."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.packing import check_packed, unpack
from fxcompress.formats.pruned import FLOAT, SparseFormat, expand, from_panels
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels import checks

SCHEMA = "Tensor x, Tensor weight, Tensor indices, Tensor? bias, str sparsity, str format, str activations"
NARROWEST_VALUES = 4
"""With fewer bits, the indices would outweigh what leaving out the zeros saves."""


class Formats(NamedTuple):
    sparse: SparseFormat
    values: WeightFormat | None
    """None for floats."""
    activations: ActivationFormat

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(sparsity: str, format: str, activations: str) -> "Formats":
        sparse, rounding = SparseFormat.parse(sparsity), ActivationFormat.parse(activations)
        values = None if format == FLOAT else WeightFormat.parse(format)
        if values and ((values.rows, values.columns) != (sparse.rows, sparse.slots) or values.balanced):
            raise ValueError(f"a '{sparse}' weight has {sparse.rows}x{sparse.slots} unbalanced values, not '{values}'")
        if values and values.bits < NARROWEST_VALUES:
            raise ValueError(f"the values of a pruned weight have 4 or 8 bits, not {values.bits}")
        if rounding not in activation_formats(sparse, values):
            raise ValueError(f"a '{sparse}' weight of '{format}' values does not take '{rounding}' activations")
        return Formats(sparse, values, rounding)

    def check_input(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        checks.check_input(shape, dtype, self.sparse)

    def check_weight(
        self,
        weight: Tensor,
        indices: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> None:
        wanted = [("indices", indices, torch.int32, self.sparse.index_shape)]
        if self.values:
            check_packed(weight, self.values, device)
        else:
            wanted.append(("values", weight, dtype, self.sparse.float_shape))
        for name, tensor, kind, shape in wanted:
            if tensor.dtype != kind or tensor.shape != shape:
                found = f"{tensor.dtype} {list(tensor.shape)}"
                raise ValueError(f"the {name} of a '{self.sparse}' weight must be {kind} {list(shape)}, not {found}")
        if bias is not None:
            checks.check_bias(bias, dtype, self.sparse)

    def dense(self, weight: Tensor, indices: Tensor) -> Tensor:
        """The float32 weight that the tensors stand for."""
        values = unpack(weight, self.values).dequantize() if self.values else from_panels(weight, self.sparse.rows)
        return expand(values.float(), indices, self.sparse)


def activation_formats(sparse: SparseFormat, values: WeightFormat | None) -> list[ActivationFormat]:
    """Fastest first. Only a tile has the runs of neighbours that an integer dot product takes."""
    is_integer = sparse.tiled and values is not None and not values.fp8
    return [*([ActivationFormat(quantized=True)] if is_integer else []), ActivationFormat(quantized=False)]
