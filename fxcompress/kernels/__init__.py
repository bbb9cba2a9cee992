"""Registered ops. Importing this package puts them in `torch.ops.fxcompress`."""

from fxcompress.kernels.ops import (
    pruned_linear,
    quantized_convolution,
    quantized_embedding,
    quantized_linear,
    sparse_attention,
    sparse_attention_backward,
)

__all__ = [
    "pruned_linear",
    "quantized_convolution",
    "quantized_embedding",
    "quantized_linear",
    "sparse_attention",
    "sparse_attention_backward",
]
