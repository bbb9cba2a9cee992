"""Smaller and faster PyTorch models, by rewriting their torch.fx graph."""

from fxcompress.compiler import compile
from fxcompress.plan import Plan, Quantize
