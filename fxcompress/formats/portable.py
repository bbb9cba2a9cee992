"""The layout on disk: plain row-major tensors, which no device or kernel owns."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.bit_fields import planes
from fxcompress.formats.quantized import Balance, QuantizedWeight, WeightFormat, ceil_div, in_groups


class Digits(NamedTuple):
    """One digit of each code, as many to a byte as fit, the first lowest. It counts `unit` times in its code."""

    name: str
    radix: int
    unit: int = 1

    @property
    def powers(self) -> list[int]:
        return [self.radix**place for place in range(8) if self.radix ** (place + 1) <= 256]

    def packed(self, digits: Tensor) -> Tensor:
        first, *others = in_groups(digits, len(self.powers)).unbind(-1)
        for digit, power in zip(others, self.powers[1:], strict=True):
            first = first.add(digit, alpha=power)
        return first

    def table(self) -> Tensor:
        """[256, digits]: what each byte adds to its codes."""
        return (torch.arange(256)[:, None] // torch.tensor(self.powers) % self.radix * self.unit).to(torch.uint8)

    def unpacked(self, packed: Tensor) -> Tensor:
        if self.radix == 256:
            return packed
        return torch.from_numpy(self.table().numpy().take(packed.numpy(), axis=0)).flatten(-2)


def digits_of(format: WeightFormat) -> list[Digits]:
    if format.ternary:
        return [Digits("codes", 3)]
    named = zip(("codes", "high_bits"), planes(format.bits), strict=False)
    return [Digits(name, 1 << width, 1 << place) for name, (width, place) in named]


def to_parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    codes, digits = weight.codes, digits_of(weight.format)
    is_whole = len(digits) == digits[0].unit == 1
    parts = {each.name: each.packed(codes if is_whole else codes // each.unit % each.radix) for each in digits}
    parts["scales"] = weight.scales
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
    codes, *more = (
        each.unpacked(part(each.name, torch.uint8, rows, ceil_div(columns, len(each.powers))))[:, :columns]
        for each in digits_of(format)
    )
    lengths = Balance._fields, (columns, columns, rows)
    return QuantizedWeight(
        format,
        sum(more, codes),
        part("scales", torch.bfloat16, rows, format.groups),
        None if format.symmetric else part("zeros", torch.uint8, rows, format.groups),
        Balance(*(part(name, torch.float32, n) for name, n in zip(*lengths, strict=True))) if format.balanced else None,
    )
