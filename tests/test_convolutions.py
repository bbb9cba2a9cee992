"""Convolutions in a model: batch norm, what is fused, layouts, and what stays in float."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, op_names, relative_error
from torch import nn

import fxcompress
from fxcompress import Plan, Prune, Quantize

CONVOLUTION = "fxcompress.quantized_convolution"
ALWAYS = Quantize(convolutions="always")


def batch_norm(channels, kind=nn.BatchNorm2d, **options):
    norm = kind(channels, **options).eval()
    for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
        tensor.data.uniform_(0.3, 2)
    return norm


def residual_block():
    def forward(self, x, skips_norm=False):
        inner = self.first(x) if skips_norm else self.norm(self.first(x))
        out = self.last(F.relu(inner, inplace=True))
        out += x
        return F.relu6(out)

    last = nn.Sequential(nn.Conv2d(32, 32, 1), batch_norm(32, affine=False))
    return Function(forward, first=nn.Conv2d(32, 32, 3, padding=1, bias=False), norm=batch_norm(32), last=last).eval()


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.Conv2d(8, 32, 3, stride=2, padding=1), [(2, 8, 9, 12), (3, 8, 14, 7)]),
        (nn.Conv2d(8, 32, (2, 4), padding="same", dilation=(3, 1)), [(2, 8, 9, 12), (1, 8, 6, 7)]),
        (nn.Conv2d(32, 64, 3, stride=(3, 1), groups=2, padding=2, padding_mode="reflect"), [(32, 9, 12), (32, 11, 5)]),
        (nn.Conv1d(16, 32, 5, stride=3, dilation=2, bias=False), [(2, 16, 40), (3, 16, 17)]),
    ],
    ids=["strided", "same", "grouped", "1d"],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolution_runs_at_any_size_saves_and_exports(layer, shapes, tmp_path):
    first, second = map(torch.randn, shapes)
    small = fxcompress.compile(layer, ALWAYS, example_inputs=first + 3)
    assert CONVOLUTION in op_names(small)
    assert small.report.layers[0].shape == layer.weight.shape
    fxcompress.save(small, tmp_path)
    loaded = fxcompress.load(tmp_path)
    assert loaded(second).is_contiguous()
    assert relative_error(loaded(second + 3), layer(second + 3)) < 0.02
    assert fxcompress.export_onnx(loaded, tmp_path / "model.onnx", example_inputs=second + 3).error < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_residuals_and_activations_are_fused(dtype, device, tmp_path):
    model, x = residual_block().to(dtype), torch.randn(2, 32, 3, 2).to(dtype)
    small = fxcompress.compile(model, ALWAYS, example_inputs=x, device=device)
    assert op_names(small) == [CONVOLUTION, CONVOLUTION, "aten.contiguous"]
    assert [(layer.name, layer.methods[0]) for layer in small.report.layers] == [
        (name, "batch norm folded") for name in ("first", "last.0")
    ]
    assert small.report.bytes - sum(tensor.nbytes for tensor in small.state_dict().values()) <= 16  # the batch counts
    assert relative_error(small(x).cpu(), model(x)) < 0.02
    if device.type == "cpu":
        assert fxcompress.export_onnx(small, tmp_path / "model.onnx").error < 0.02


def test_a_later_graph_may_leave_a_folded_norm_out():
    model, x = residual_block(), torch.randn(2, 32, 5, 5)
    model.norm.weight.data[:4] = 0
    small = fxcompress.compile(model, ALWAYS, example_inputs=x)
    assert all(relative_error(small(x, skips), model(x, skips)) < 0.02 for skips in (False, True))
    assert [layer.name for layer in small.report.layers].count("first") == 2


def write_through_a_view(y):
    y.view(-1, y.shape[-1])[::2] = 0
    return y


def write_under_a_view(y):
    flat = y.flatten(1)
    y.mul_(2)
    return flat + 1


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.view(y.shape[0], -1),
        lambda y: F.max_pool2d(y.sigmoid(), 2).view(-1),
        lambda y: y.as_strided((5, 5), (7, 2)) + 1,
        lambda y: y + y,
        lambda y: (y + 1).relu() + y.relu(),
        lambda y: y.relu() + y[:1],
        lambda y: y.clamp(max=0.1).clamp(-1, 2),
        lambda y: torch.cond(y.sum() > 0, lambda y: y.view(-1) + 1, lambda y: y.view(-1) * 2, (y.abs(),)),
        write_through_a_view,
        write_under_a_view,
    ],
)
def test_what_follows_sees_the_layout_that_it_expects(after):
    model, x = Function(lambda self, x: after(self.layer(x)), layer=nn.Conv2d(8, 16, 3)), torch.randn(2, 8, 8, 6)
    small = fxcompress.compile(model, ALWAYS, example_inputs=x)
    assert CONVOLUTION in op_names(small)
    assert relative_error(small(x), model(x)) < 0.02


def test_a_depthwise_convolution_stays_in_float_unless_asked_for():
    model = nn.Sequential(nn.Conv2d(64, 64, 5, groups=64), batch_norm(64), nn.Conv2d(64, 128, 1))
    x = torch.randn(2, 64, 9, 9)
    for plan, formats in [("int4", [None, "int8"]), (Quantize(bits=4, convolutions="always"), ["int4", "int4"])]:
        small = fxcompress.compile(model, plan, calibration=[x])
        assert [layer.format and layer.format.split()[0] for layer in small.report.layers] == formats
        assert "aten.batch_norm" not in op_names(small)
        assert relative_error(small(x), model(x)) < (0.1 if formats[0] else 0.02)
    assert "gptq" in small.report["2"].methods
    assert "batch norm folded; in float: with 25 inputs to 1 outputs" in str(
        fxcompress.compile(model, "int8", example_inputs=x).report
    )
    assert torch.equal(fxcompress.compile(model, Quantize(convolutions="never"))(x), model(x))


def test_static_ranges_come_from_every_pixel():
    x = torch.randn(1, 8, 80, 80)
    x[0, 3, 41, 17] = 9
    step = Quantize(activations="int8", ranges="static", scaling="none", convolutions="always")
    assert (
        fxcompress.compile(nn.Conv2d(8, 16, 3), step, calibration=[x]).report.layers[0].activations == "int8 static 9.0"
    )


def test_pruned_channels_are_quantized():
    model, x = residual_block(), torch.randn(4, 32, 12, 12)
    steps = Prune(unit="channels", keep=0.75), ALWAYS
    pruned, small = (fxcompress.compile(model, Plan(*each), calibration=[x]) for each in (steps[:1], steps))
    assert op_names(small).count(CONVOLUTION) == 2
    assert small.report["first"].original_bytes == model.first.weight.nbytes
    assert small.report["first"].shape == (24, 32, 3, 3)
    assert relative_error(small(x), pruned(x)) < 0.02
