"""Registered ops. Importing this package puts them in `torch.ops.fxcompress`."""

from fxcompress.kernels.ops import quantized_embedding, quantized_linear, sparse_attention, sparse_attention_backward

__all__ = ["quantized_embedding", "quantized_linear", "sparse_attention", "sparse_attention_backward"]
