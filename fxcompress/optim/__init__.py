"""Optimizers that send one bit for each weight between data-parallel ranks."""

from fxcompress.optim.adam import OnebitAdam
from fxcompress.optim.config import from_config
from fxcompress.optim.lamb import OnebitLamb
from fxcompress.optim.zero_one import ZeroOneAdam

__all__ = ["OnebitAdam", "OnebitLamb", "ZeroOneAdam", "from_config"]
