"""Packed weights in either memory layout. A tensor's dtype tells which: uint8 is the CPU's, and int32 is CUDA's."""

import math

import torch
from torch import Tensor

from fxcompress.formats import fragments, tiles
from fxcompress.formats.quantized import QuantizedWeight, WeightFormat

CPU = torch.device("cpu")


def _type_and_shape(format: WeightFormat, for_cuda: bool) -> tuple[torch.dtype, tuple[int, ...]]:
    if for_cuda:
        return torch.int32, fragments.layout_of(format).shape
    return torch.uint8, (tiles.layout_of(format).nbytes,)


def packed_bytes(format: WeightFormat, device: torch.device) -> int:
    dtype, shape = _type_and_shape(format, device.type == "cuda")
    return dtype.itemsize * math.prod(shape)


def check_packed(packed: Tensor, format: WeightFormat, device: torch.device | None = None) -> None:
    """With a device, the weight must be in that device's layout."""
    dtype, shape = _type_and_shape(format, device.type == "cuda" if device else packed.dtype == torch.int32)
    if packed.dtype != dtype or packed.shape != shape:
        raise ValueError(
            f"a '{format}' weight is {str(dtype).removeprefix('torch.')} {list(shape)} here, not {packed.dtype} "
            f"{list(packed.shape)}. To change devices, move the compiled module itself, which repacks its weights"
        )


def pack(weight: QuantizedWeight) -> Tensor:
    """In the layout of the device that the weight is on."""
    return fragments.pack(weight) if weight.codes.is_cuda else tiles.pack(weight)


def unpack(packed: Tensor, format: WeightFormat) -> QuantizedWeight:
    check_packed(packed, format)
    return (fragments if packed.dtype == torch.int32 else tiles).unpack(packed, format)


def repack(packed: Tensor, format: WeightFormat, device: torch.device) -> Tensor:
    """Move a weight to a device and its layout."""
    if packed.device.type == device.type:
        return packed.to(device)
    # The GPU does the shuffling in both directions.
    if device.type == "cuda":
        return fragments.pack(unpack(packed.to(device), format))
    return tiles.pack(unpack(packed, format)).to(device)
