import os

import onnx
import pytest
import torch
from helpers import NO_PLAN, Function, TinyLanguageModel, mlp, relative_error, tokens
from random_weights import random_weight

import fxcompress
from fxcompress import ExportError
from fxcompress.export import onnx_file, onnx_forms
from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import WeightFormat
from fxcompress.kernels import quantized_embedding, quantized_linear, reference


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("format", "activations"),
    [
        ("40x64 int8", "int8"),
        ("33x71 int8 asymmetric balanced", "int8"),
        ("33x71 int8", "int8/32"),
        ("33x71 int8/32 asymmetric", "float"),
        ("33x71 int4", "int8"),
        ("33x71 int4/32 asymmetric balanced", "int8/32"),
        ("64x128 int4/32", "int8"),
        ("32x96 int4/48", "float"),
        ("33x71 fp8", "fp8"),
        ("33x71 fp8/32 balanced", "float"),
    ],
)
def test_each_onnx_form_is_the_reference(tmp_path, format, activations, tied):
    parsed = WeightFormat.parse(format)
    weight, bias = pack(random_weight(parsed)), torch.randn(parsed.rows)

    def forward(self, x, ids, linear=quantized_linear, embedding=quantized_embedding):
        return linear(x, self.weight, self.bias, format, activations), embedding(
            ids, self.weight, format, x.dtype
        ) if tied else ids + 1

    model, x, ids = Function(forward, bias=bias), torch.randn(2, 5, parsed.columns), tokens(3, 4, vocabulary=32)
    model.register_buffer("weight", weight)
    fxcompress.export_onnx(fxcompress.compile(model, NO_PLAN, example_inputs=(x, ids)), tmp_path / "model.onnx")
    x[0, 0], x[1, 1, 3] = 0, torch.nan
    expected = forward(model, x, ids, reference.quantized_linear, reference.quantized_embedding)
    found = onnx_file.runner(tmp_path / "model.onnx")([x, ids])
    torch.testing.assert_close(found, list(expected), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("plan", ["int8", "int4", "fp8"])
def test_the_file_is_standard_packed_and_dynamic(tmp_path, plan):
    small = fxcompress.compile(TinyLanguageModel(2000, 256), plan, example_inputs=tokens(1, 5))
    comparison = fxcompress.export_onnx(small, path := tmp_path / "new" / "model.onnx")
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert comparison.bytes == path.stat().st_size < 1.1 * small.report.bytes
    assert list(path.parent.iterdir()) == [path]
    assert __file__.encode() not in path.read_bytes()
    values = [*model.graph.input, *model.graph.output]
    axes = {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values
    }
    assert axes == {"ids": ["n0", "n1"], "logits": ["n0", "n1", 2000]}
    for ids in (tokens(1, 1), tokens(4, 19)):
        assert relative_error(onnx_file.runner(path)([ids])[0], small(ids)["logits"]) < comparison.tolerance


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_models_export_after_loading(tmp_path, dtype):
    fxcompress.save(fxcompress.compile(TinyLanguageModel().to(dtype), "int8", example_inputs=tokens(2, 5)), tmp_path)
    assert fxcompress.export_onnx(fxcompress.load(tmp_path), tmp_path / "model.onnx").error < 0.01


def test_example_inputs_choose_the_graph(tmp_path):
    small = fxcompress.compile(TinyLanguageModel(), "int8", example_inputs=tokens(2, 5))
    comparison = fxcompress.export_onnx(
        small, tmp_path / "model.onnx", example_inputs={"ids": tokens(3, 3), "hidden": True}
    )
    assert list(comparison.errors) == ["states"]


def test_a_disagreement_fails_and_keeps_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_forms, "_narrow", lambda values, _: onnx_forms.op.Mul(values, onnx_forms._number(1.1)))
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ExportError, match="disagrees with the module: 'output' differs"):
        fxcompress.export_onnx(fxcompress.compile(mlp(), "int8", example_inputs=torch.randn(2, 64)), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_folder_or_a_pipe_is_refused_and_stays(tmp_path):
    small = fxcompress.compile(mlp(), "int8", example_inputs=torch.randn(2, 64))
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, cause in ((tmp_path, "is a folder"), (pipe, "is a device or a pipe")):
        with pytest.raises(ExportError, match=cause):
            fxcompress.export_onnx(small, path)
    assert [each.is_fifo() for each in tmp_path.iterdir()] == [True]


def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_LARGEST_SINGLE_FILE", 0)
    small = fxcompress.compile(mlp(), "int4", example_inputs=(x := torch.randn(2, 64)))
    fxcompress.export_onnx(small, tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert relative_error(onnx_file.runner(tmp_path / "model.onnx")([x])[0], small(x)) < 0.01


def test_an_op_without_an_onnx_form_is_named(tmp_path):
    small = fxcompress.compile(Function(lambda _, x: torch.special.zeta(x, x)), NO_PLAN, example_inputs=torch.ones(2))
    with pytest.raises(ExportError, match="zeta"):
        fxcompress.export_onnx(small, tmp_path / "model.onnx")
