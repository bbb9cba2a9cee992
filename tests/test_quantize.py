import pytest
import torch
import torch.nn.functional as F
from helpers import WEIGHT_ONLY, Function, TinyLanguageModel, mlp, op_names, relative_error, tokens
from torch import nn

import fxcompress
from fxcompress import Quantize
from fxcompress.algorithms.samples import RowSample


@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 32), (4, None), (8, 16)])
@pytest.mark.parametrize("activations", ["int8", "float"])
def test_weights_on_the_grid_survive_exactly_at_a_ragged_width(bits, group, activations):
    model, top = nn.Linear(70, 20), 2 ** (bits - 1)
    model.weight.data = torch.randint(-top, top, (20, 70)).index_fill(1, torch.arange(0, 70, 16), -top) / 4
    model.bias.data = torch.arange(20.0)
    x = torch.randint(-127, 128, (3, 70)).index_fill(1, torch.tensor(0), 127).float()
    small = fxcompress.compile(model, Quantize(bits=bits, group=group, activations=activations), example_inputs=x)
    assert op_names(small) == ["fxcompress.quantized_linear"]
    assert {tensor.dtype for tensor in small.state_dict().values() if tensor.numel() > 20} == {torch.uint8}
    assert torch.equal(small(x), model(x))


def test_tied_weights_stay_one_copy():
    small = fxcompress.compile(TinyLanguageModel(), "int8", example_inputs=tokens(2, 5))
    assert small.report["head"].names == ("embed", "head")
    assert small.report["head"].ops == ("quantized_embedding", "quantized_linear")
    assert sum(tensor.dtype == torch.uint8 for tensor in small.state_dict().values()) == 3


def test_slices_of_one_parameter_are_packed_and_the_parameter_freed():
    model = Function(lambda self, x, y: self.attention(x, y, y)[0], attention=nn.MultiheadAttention(128, 4))
    x, y = torch.randn(5, 2, 128), torch.randn(7, 2, 128)
    small = fxcompress.compile(model, "int8", example_inputs=(x, y))
    assert [layer.shape for layer in small.report.layers if layer.format] == [(128, 128), (256, 128), (128, 128)]
    assert small.report.ratio > 3.5
    assert relative_error(small(x, y), model(x, y)) < 0.03


def poisoned():
    layer = nn.Linear(64, 64)
    layer.weight.data[3, 3] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("layer", "function", "reason"),
    [
        (nn.Conv1d(64, 8, 1), lambda self, x: self.layer(x.mT), "a float convolution is faster"),
        (nn.ConvTranspose1d(64, 64, 1), lambda self, x: self.layer(x.mT), "read by aten.conv_transpose1d"),
        (
            nn.Linear(64, 64),
            lambda self, x: self.layer(x) * self.layer.weight.norm(),
            "read by aten.linalg_vector_norm",
        ),
        (nn.Linear(64, 64), lambda self, x: F.linear(x, self.layer.weight.mul_(1)), "writes to it"),
        (nn.Linear(64, 64), lambda self, x: F.linear(x, self.layer.weight, self.layer.bias[:1]), "bias"),
        (nn.Linear(64, 64), lambda self, x: x, "no captured call reads it"),
        (nn.Linear(64, 2), lambda self, x: self.layer(x), "no smaller"),
        (nn.Linear(64, 64).double(), lambda self, x: self.layer(x.double()), "float64"),
        (poisoned(), lambda self, x: self.layer(x), "NaN or infinity"),
    ],
)
def test_a_layer_that_is_left_alone_is_explained(layer, function, reason):
    model, x = Function(function, layer=layer).requires_grad_(False), torch.randn(2, 5, 64)
    small = fxcompress.compile(model, "int8", example_inputs=x)
    assert reason in small.report["layer"].reason
    assert reason in str(small.report)
    torch.testing.assert_close(small(x), model(x), rtol=0, atol=0, equal_nan=True)


def test_the_reported_error_is_the_measured_one():
    model, x = nn.Linear(256, 256, bias=False), torch.randn(200, 256)
    small = fxcompress.compile(model, "int4", example_inputs=x)
    assert small.report.layers[0].error == pytest.approx(relative_error(small(x), model(x)), rel=0.1)


def outlier_inputs(kind):
    x = torch.randn(300, 256)
    if kind == "offset":
        x[:, 7] += 500
    elif kind == "channel":
        x[:, 7] *= 500
    elif kind == "scattered":
        x[:, :16] *= 1 + 2000 * F.one_hot(torch.randint(16, (300,)), 16)
    return x


@pytest.mark.parametrize("kind", ["offset", "channel", "scattered"])
def test_a_fragile_layer_gets_more_precision(kind):
    model = nn.Linear(256, 128, bias=False)
    model.weight.data[:, :16] /= 500
    x, example = outlier_inputs(kind), outlier_inputs(kind)
    errors = [
        relative_error(fxcompress.compile(model, plan, example_inputs=example)(x), model(x))
        for plan in ("int8", Quantize(activations="int8"))
    ]
    assert errors[0] < 0.03 < 0.3 < errors[1]


def test_a_sound_layer_gets_the_fastest_kernel():
    [layer] = fxcompress.compile(nn.Linear(256, 128), "int8", example_inputs=outlier_inputs("none")).report.layers
    assert (layer.format, layer.activations) == ("int8", "int8")


def test_an_example_that_shows_nothing_keeps_float_activations():
    [layer] = fxcompress.compile(nn.Linear(64, 64), "int8", example_inputs=torch.zeros(2, 64)).report.layers
    assert layer.activations == "float"


def test_calibration_is_a_stream_of_any_batches():
    batches = (
        {"ids": tokens(2, length), **({"mask": torch.ones(2, length)} if length > 20 else {})} for length in (9, 1, 30)
    )
    small = fxcompress.compile(model := TinyLanguageModel(), "int8", calibration=batches)
    assert len(small.graphs) == 2
    assert relative_error(small(ids := tokens(3, 8))["logits"], model(ids)["logits"]) < 0.03


def test_a_sample_is_bounded_and_draws_on_every_batch():
    sample = RowSample(4, size=64)
    for batch in range(8):
        sample.add(torch.cat([torch.full((100, 1), batch + 1.0), torch.randn(100, 3)], dim=1))
    sample.add(torch.full((500, 4), torch.nan))
    assert len(sample.rows()) == 64
    assert sample.rows()[:, 0].unique().tolist() == list(range(1, 9))


@pytest.mark.parametrize("plan", ["int8", "int4", WEIGHT_ONLY])
def test_a_nan_comes_out_of_a_model(plan):
    small = fxcompress.compile(mlp(), plan, example_inputs=(x := torch.randn(3, 64)))
    x[1, 5] = torch.nan
    assert small(x).isnan().sum(1).tolist() == [0, 64, 0]


def test_compiling_twice_gives_the_same_bytes():
    model, ids = TinyLanguageModel(), tokens(2, 5)
    first, second = (fxcompress.compile(model, "int4", example_inputs=ids).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
