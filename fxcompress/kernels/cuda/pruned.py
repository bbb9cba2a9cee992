"""The pruned linear op on CUDA: its own kernels for few tokens, and torch's dense or 2:4 kernels for many."""

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxcompress.formats.fragments import FragmentLayout, layout_of
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.checks import check_same_device
from fxcompress.kernels.cuda.pruned_kernels import Sparsity, expansion_kernel, product_kernel
from fxcompress.kernels.pruned_call import Formats
from fxcompress.kernels.pruned_costs import dense_from

_WIDTH = 64
_TILE_TOKENS, _SINGLE_TOKENS = (16, 64), (1, 4)
"""The fewest and the most that one program takes."""

_SPARSE_CORE_PRODUCTS = 1 << 30
"""Dense multiply-adds from which the time that torch takes to launch its 2:4 kernel is won back."""

_semi_structured = WeakIdKeyDictionary()
"""torch's own form of each 2:4 weight that has met enough tokens, with the versions of the tensors behind it."""


def _settings(formats: Formats) -> tuple[Sparsity, FragmentLayout | None]:
    sparsity = Sparsity(*(getattr(formats.sparse, name) for name in Sparsity._fields))
    return sparsity, layout_of(formats.values) if formats.values else None


def run_product(formats: Formats, x: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, out: Tensor) -> None:
    fewest, most = _TILE_TOKENS if formats.sparse.tiled else _SINGLE_TOKENS
    height = min(most, max(fewest, triton.next_power_of_2(len(x))))
    grid = (formats.sparse.panels * ceil_div(len(x), height),)
    product_kernel[grid](
        x, weight, indices, bias, out, len(x), *_settings(formats), height, _WIDTH, enable_fp_fusion=True
    )


def expanded(formats: Formats, weight: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    sparse = formats.sparse
    dense = weight.new_zeros((sparse.rows, sparse.columns), dtype=dtype)
    expansion_kernel[(sparse.panels * ceil_div(sparse.slots, _WIDTH),)](
        weight, indices, dense, *_settings(formats), _WIDTH
    )
    return dense


def _suits_sparse_cores(formats: Formats, x: Tensor) -> bool:
    sparse = formats.sparse
    fits = (sparse.kept, sparse.window) == (2, 4) and x.itemsize == 2 and not (sparse.rows % 16 or sparse.columns % 16)
    is_large = len(x) * sparse.rows * sparse.columns >= _SPARSE_CORE_PRODUCTS
    # A second copy of a quantized weight, in 16 bits, would undo its quantization.
    return fits and is_large and not formats.values and _has_sparse_cores(x.device)


def _has_sparse_cores(device: torch.device) -> bool:
    return torch.backends.cusparselt.is_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _weight_for_torch(formats: Formats, x: Tensor, weight: Tensor, indices: Tensor) -> Tensor:
    if _suits_sparse_cores(formats, x):
        state = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in (weight, indices)]
        known, converted = _semi_structured.get(weight, (None, None))
        if known == state:
            return converted
        if not torch.cuda.is_current_stream_capturing():  # a CUDA graph would own the memory
            converted = torch.sparse.to_sparse_semi_structured(expanded(formats, weight, indices, x.dtype))
            _semi_structured[weight] = state, converted
            return converted
    return expanded(formats, weight, indices, x.dtype)


def pruned_linear(x: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, *texts: str) -> Tensor:
    formats = Formats.parse(*texts)
    check_same_device(weight, x, indices, bias)
    formats.check_input(x.shape, x.dtype)
    formats.check_weight(weight, indices, bias, x.dtype, x.device)
    shape, dtype = (*x.shape[:-1], formats.sparse.rows), x.dtype
    if not x.numel():
        return x.new_empty(shape)
    x, weight, indices = x.contiguous().view(-1, x.shape[-1]), weight.contiguous(), indices.contiguous()
    if formats.activations.quantized:  # chosen for a CPU. It gains nothing here, but is part of the op's meaning
        x = formats.activations.round(x.float()).to(dtype).contiguous()
    with torch.cuda.device(x.device):
        if len(x) >= (dense_from(formats.sparse, dtype, x.device) or torch.inf):
            return F.linear(x, _weight_for_torch(formats, x, weight, indices), bias).contiguous().view(shape)
        out = x.new_empty((len(x), shape[-1]))
        run_product(formats, x, weight, indices, None if bias is None else bias.contiguous(), out)
    return out.view(shape)
