"""Smaller and faster PyTorch models, by rewriting their torch.fx graph."""

from fxcompress import optim, rules, training
from fxcompress.attention.functional import sparse_attention, sparse_matmul, sparse_softmax, to_dense, to_sparse
from fxcompress.attention.layout import Layout
from fxcompress.compiler import compile
from fxcompress.errors import (
    CaptureError,
    ExportError,
    FusionWarning,
    FxcompressError,
    GenerationError,
    LoadError,
    PlanError,
    RuleError,
    SaveError,
    SearchWarning,
    SkippedStepWarning,
)
from fxcompress.export.onnx_export import Comparison, export_onnx
from fxcompress.export.saved import load, save
from fxcompress.module import CompiledModule
from fxcompress.pieces.backend import backend
from fxcompress.plan import Plan
from fxcompress.quantizers import dequantize, fake_quantize, quantize
from fxcompress.report import Attention, Layer, Pruned, Report
from fxcompress.searching.entry import search
from fxcompress.searching.found import Found
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention

__all__ = [
    "Attention",
    "CaptureError",
    "Comparison",
    "CompiledModule",
    "ExportError",
    "Found",
    "FusionWarning",
    "FxcompressError",
    "GenerationError",
    "KeepLayers",
    "Layer",
    "Layout",
    "LoadError",
    "Plan",
    "PlanError",
    "Prune",
    "Pruned",
    "Quantize",
    "Report",
    "RuleError",
    "SaveError",
    "SearchWarning",
    "SkippedStepWarning",
    "SparseAttention",
    "backend",
    "compile",
    "dequantize",
    "export_onnx",
    "fake_quantize",
    "load",
    "optim",
    "quantize",
    "rules",
    "save",
    "search",
    "sparse_attention",
    "sparse_matmul",
    "sparse_softmax",
    "to_dense",
    "to_sparse",
    "training",
]
