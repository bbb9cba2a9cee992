"""Random quantized weights, for the tests and the GPU check."""

import torch

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.formats.packing import CPU
from fxcompress.formats.quantized import Balance, QuantizedWeight, WeightFormat


def random_weight(format: WeightFormat, device: torch.device = CPU) -> QuantizedWeight:
    rows, columns, balance = format.rows, format.columns, None
    with device:
        if format.balanced:
            balance = Balance(torch.randn(columns), torch.rand(columns) + 0.5, torch.randn(rows))
        values = torch.randn(rows, columns) / columns**0.5
    return round_to_nearest(values, format, balance)
