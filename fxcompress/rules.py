"""All that is needed to write a rewrite rule."""

import torch

from fxcompress.graph.constants import Constant
from fxcompress.graph.nodes import fake, module_of
from fxcompress.graph.patterns import Pattern, call, constant, var
from fxcompress.graph.rewrite import Rule, Skip, rule

aten = torch.ops.aten

__all__ = ["Constant", "Pattern", "Rule", "Skip", "aten", "call", "constant", "fake", "module_of", "rule", "var"]
