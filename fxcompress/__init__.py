"""Smaller and faster PyTorch models, by rewriting their torch.fx graph."""

from fxcompress import rules
from fxcompress.compiler import compile
from fxcompress.errors import CaptureError, ExportError, FxcompressError, LoadError, PlanError, RuleError, SaveError
from fxcompress.export.onnx_export import Comparison, export_onnx
from fxcompress.export.saved import load, save
from fxcompress.module import CompiledModule
from fxcompress.plan import Plan, Quantize
from fxcompress.report import Layer, Report

__all__ = [
    "CaptureError",
    "Comparison",
    "CompiledModule",
    "ExportError",
    "FxcompressError",
    "Layer",
    "LoadError",
    "Plan",
    "PlanError",
    "Quantize",
    "Report",
    "RuleError",
    "SaveError",
    "compile",
    "export_onnx",
    "load",
    "rules",
    "save",
]
