"""Train a model as it will be once it is compressed."""

from fxcompress.training.conversion import convert
from fxcompress.training.distillation import distill
from fxcompress.training.losses import Losses
from fxcompress.training.parallel import ColumnParallelLinear, RowParallelLinear
from fxcompress.training.trainable import Trainable, prepare

__all__ = ["ColumnParallelLinear", "Losses", "RowParallelLinear", "Trainable", "convert", "distill", "prepare"]
