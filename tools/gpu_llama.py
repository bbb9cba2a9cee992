"""A Llama-shaped decoder with random weights, which takes one token at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    shared_heads: int = 8
    vocabulary: int = 128_256
    context: int = 256


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


class _Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.head_width = shape, shape.width // shape.heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(shape.width, 1e-5, dtype=torch.bfloat16) for _ in range(2))
        self.qkv = _linear(shape.width, (shape.heads + 2 * shape.shared_heads) * self.head_width)
        self.out = _linear(shape.width, shape.width)
        self.gate_and_up, self.down = _linear(shape.width, 2 * shape.hidden), _linear(shape.hidden, shape.width)
        for name in ("keys", "values"):
            cache = torch.randn(1, shape.shared_heads, shape.context, self.head_width, dtype=torch.bfloat16)
            self.register_buffer(name, cache)

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        heads, shared = self.shape.heads, self.shape.shared_heads
        turned, value = (
            self.qkv(self.attention_norm(x)).view(1, -1, 1, self.head_width).split([heads + shared, shared], 1)
        )
        query, key = torch.addcmul(turned * cos, turned.roll(self.head_width // 2, -1), sin).split([heads, shared], 1)
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        # The queries that share a key head attend as if they were consecutive tokens.
        queries = query.reshape(1, shared, -1, self.head_width)
        x = x + self.out(F.scaled_dot_product_attention(queries, self.keys, self.values, mask).reshape(1, -1))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor
    masks: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width, dtype=torch.bfloat16)
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.norm, self.head = (
            nn.RMSNorm(shape.width, 1e-5, dtype=torch.bfloat16),
            _linear(shape.width, shape.vocabulary),
        )
        half = shape.width // shape.heads // 2
        angles = torch.arange(shape.context)[:, None] * 500_000 ** (-torch.arange(half) / half)
        self.register_buffer("cos", angles.cos().repeat(1, 2).bfloat16())
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 1).bfloat16())
        self.register_buffer("masks", torch.full((shape.context, shape.context), -torch.inf).triu(1).bfloat16())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, tables = self.embed(token), [table[position] for table in (self.cos, self.sin, self.masks)]
        for layer in self.layers:
            x = layer(x, position, *tables)
        return self.head(self.norm(x))
