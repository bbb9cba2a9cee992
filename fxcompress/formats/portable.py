"""The layout on disk: plain row-major tensors, which no device or kernel owns."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.quantized import Balance, QuantizedWeight, WeightFormat, ceil_div


def two_to_a_byte(codes: Tensor) -> Tensor:
    """Pack 4-bit codes along the last axis, the first of each pair in the low nibble."""
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    pairs = codes.flatten().view(torch.int16)
    return (pairs | (pairs >> 4)).to(torch.uint8).view(*codes.shape[:-1], -1)


def _one_to_a_byte(packed: Tensor, width: int) -> Tensor:
    wide = packed.to(torch.int16)
    return (wide | (wide << 4)).bitwise_and_(0x0F0F).flatten().view(torch.uint8).view(len(packed), -1)[:, :width]


def to_parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    parts = {"codes": two_to_a_byte(weight.codes) if weight.format.bits == 4 else weight.codes, "scales": weight.scales}
    if weight.zeros is not None:
        parts["zeros"] = weight.zeros
    return parts | (weight.balance._asdict() if weight.balance else {})


def from_parts(read: Callable[[str], Tensor], format: WeightFormat) -> QuantizedWeight:
    def part(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = read(name)
        if tensor.dtype != dtype or tensor.shape != shape:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(f"the {name} of a '{format}' weight must be {dtype} {list(shape)}, not {found}")
        return tensor

    rows, columns = format.rows, format.columns
    codes = part("codes", torch.uint8, rows, ceil_div(columns * format.bits, 8))
    lengths = Balance._fields, (columns, columns, rows)
    return QuantizedWeight(
        format,
        _one_to_a_byte(codes, columns) if format.bits == 4 else codes,
        part("scales", torch.bfloat16, rows, format.groups),
        None if format.symmetric else part("zeros", torch.uint8, rows, format.groups),
        Balance(*(part(name, torch.float32, n) for name, n in zip(*lengths, strict=True))) if format.balanced else None,
    )
