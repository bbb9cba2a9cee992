"""The step that leaves weights out: its methods, its storage, and quantization, saving and export on top of it."""

from pathlib import Path

import pytest
import torch
from helpers import Function, TinyLanguageModel, mlp, op_names, relative_error, tokens
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import fxcompress
from fxcompress import Plan, PlanError, Prune, Quantize
from fxcompress.algorithms.removal import output_power, refit
from fxcompress.algorithms.thinning import Quota, best_mask, block_sums, sparse_gpt

PRUNED, QUANTIZED, DENSE = "fxcompress.pruned_linear", "fxcompress.quantized_linear", "aten.linear"
WEIGHTS, BLOCKS = Prune(unit="weights", keep=0.3), Prune(unit="blocks", keep=0.25)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def uneven(rows, width=256):
    """Related inputs of very different sizes."""
    generator = torch.Generator().manual_seed(1)
    mixing, sizes = torch.randn(width // 4, width, generator=generator), torch.randn(width, generator=generator).exp()
    return (torch.randn(rows, width // 4) @ mixing / width**0.5 + 0.1 * torch.randn(rows, width)) * sizes


def weight_of(small, width):
    return (small(torch.eye(width)) - small(torch.zeros(2, width))[0]).T


@pytest.mark.parametrize(
    ("step", "block", "window", "kept"),
    [
        (WEIGHTS, (1, 1), 256, 77),
        (Prune(unit="2:4"), (1, 1), 4, 2),
        (BLOCKS, (16, 16), 16, 4),
        (Prune(unit="blocks", keep=0.25, block=(32, 64)), (32, 64), 4, 1),
        (Prune(unit="blocks", keep=0.25, block=(4, 1)), (4, 1), 256, 64),
    ],
)
def test_magnitude_keeps_the_largest_and_nothing_else(step, block, window, kept):
    model = nn.Linear(256, 64, bias=False)
    small = fxcompress.compile(model, step, example_inputs=torch.ones(2, 256))
    found = weight_of(small, 256)
    assert torch.equal(found, model.weight * (found != 0))
    sizes, is_kept = (block_sums(each.square(), block).unflatten(1, (-1, window)) for each in (model.weight, found))
    assert torch.equal(is_kept > 0, sizes >= sizes.topk(kept).values[..., -1:])
    assert op_names(small) == [PRUNED]
    assert (
        small.report.bytes
        == small.report.layers[0].bytes
        == sum(each.nbytes for each in small.buffers()) + sum(each.nbytes for each in small.parameters())
    )
    assert small.report.ratio > 1.8


@given(
    st.sampled_from([Quota(50), Quota(2, 4), Quota(3, 7), Quota(4, None, (16, 16)), Quota(9, None, (3, 10))]),
    st.integers(130, 300),
)
def test_sparse_gpt_meets_the_quota_and_beats_its_own_mask_without_a_refit(quota, columns):
    rows, weight = uneven(900, columns), torch.randn(20, columns)
    hessian = rows.T @ rows / 900
    new, mask = sparse_gpt(weight, hessian, quota)
    assert not new[~mask].any()
    counts = [(block_sums(each.float(), quota.block) > 0).sum(1) for each in (mask, best_mask(weight.abs(), quota))]
    assert torch.equal(*counts)
    best = torch.cat([refit(row[None], hessian, kept) for row, kept in zip(weight, mask, strict=True)])
    errors = [output_power(weight - each, hessian) for each in (best, new, weight * mask)]
    assert errors == pytest.approx(sorted(errors))


@pytest.mark.parametrize("unit", ["weights", "2:4", "blocks"])
def test_each_method_beats_the_one_before(unit):
    model, data, x = nn.Linear(256, 64), [uneven(1000)], uneven(300)
    errors = []
    for method in ("magnitude", "wanda", "auto"):
        step = Prune(unit=unit, keep=None if unit == "2:4" else 0.5, method=method)
        small = fxcompress.compile(model, step, calibration=data)
        errors.append(relative_error(small(x), model(x)))
    assert errors == sorted(errors, reverse=True)
    assert "sparsegpt" in small.report.layers[0].result
    assert small.report.layers[0].error == pytest.approx(errors[-1], rel=0.25)


@pytest.mark.parametrize("data", [None, [torch.randn(300, 64)]])
def test_a_global_budget(data):
    model = Function(lambda self, x: self.large(x) + self.small(x), large=nn.Linear(64, 64), small=nn.Linear(64, 64))
    model.small.weight /= 4
    step = Prune(unit="weights", keep=0.5, budget="global", storage="compressed")
    small = fxcompress.compile(model, step, example_inputs=torch.ones(2, 64), calibration=data)
    shares = [float(layer.pruning.partition("%")[0]) for layer in small.report.layers]
    assert shares[0] > 70
    assert sum(shares) == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("prune", "quantize", "op", "said"),
    [
        (WEIGHTS, None, PRUNED, "30.1% of the weights kept by sparsegpt"),
        (Prune(unit="weights", keep=0.8), None, DENSE, "stored dense since it would be no smaller"),
        (WEIGHTS, Quantize(), QUANTIZED, "stored dense since that is faster or smaller; int8"),
        (Prune(unit="weights", keep=0.05), Quantize(), PRUNED, "; int8, float activations"),
        (Prune(unit="2:4", storage="compressed"), Quantize(bits=4, group=32), PRUNED, "; int4/32, float activations"),
        (Prune(unit="2:4"), Quantize(type="fp8"), PRUNED, "; fp8, float activations"),
        (BLOCKS, Quantize(), PRUNED, "16x16 blocks kept by sparsegpt; int8, int8 activations"),
        (Prune(unit="blocks", keep=0.9), Quantize(), QUANTIZED, "stored dense"),
        (BLOCKS, Quantize(activations="int8/64"), QUANTIZED, "int8/64 activations"),
    ],
)
def test_storage_saving_and_export(tmp_path, prune, quantize, op, said):
    model, data, x = nn.Sequential(nn.Linear(256, 250), nn.GELU(), nn.Linear(250, 256)), [uneven(600)], uneven(9)
    small = fxcompress.compile(model, Plan(prune, *filter(None, [quantize])), calibration=data)
    assert op_names(small)[0] == op
    assert said in small.report["0"].result
    assert small.report.bytes == sum(tensor.nbytes for tensor in small.state_dict().values())
    assert small.report.bytes == sum(layer.bytes for layer in small.report.layers) + 4 * (250 + 256)
    if quantize:
        assert relative_error(small(x), fxcompress.compile(model, prune, calibration=data)(x)) < 0.2
    fxcompress.save(small, tmp_path)
    loaded = fxcompress.load(tmp_path)
    assert torch.equal(loaded(x), small(x))
    assert loaded.report == small.report
    assert fxcompress.export_onnx(loaded, tmp_path / "model.onnx").bytes < small.report.bytes + 20_000


def test_bfloat16_reports_where_the_dense_kernel_takes_over(monkeypatch, tmp_path):
    monkeypatch.setattr("fxcompress.kernels.pruned_costs.multiplies_bfloat16", lambda: True)
    small = fxcompress.compile(mlp().bfloat16(), Prune(unit="2:4"), example_inputs=torch.ones(2, 64).bfloat16())
    assert small.report["0"].result == "2:4 kept by magnitude; dense kernel from 384 tokens"
    assert fxcompress.export_onnx(small, tmp_path / "model.onnx").error < 1e-5


@pytest.mark.parametrize(("keep", "op"), [(0.125, PRUNED), (0.5, QUANTIZED)])
def test_an_input_that_int8_would_ruin_gets_floats_or_the_balanced_dense_kernel(keep, op):
    model, x = nn.Linear(256, 256), torch.randn(600, 256)
    x[:, 0], model.weight[:, 0], prune = 3000, 0, Prune(unit="blocks", keep=keep)
    small, in_float = (fxcompress.compile(model, plan, calibration=[x]) for plan in (Plan(prune, Quantize()), prune))
    assert op_names(small) == [op]
    assert relative_error(small(x), in_float(x)) < 0.03


def test_compressed_storage_refuses_activations_that_it_has_no_kernel_for():
    plan = Plan(Prune(unit="2:4", storage="compressed"), Quantize(activations="int8"))
    with pytest.raises(PlanError, match=r"'0' is to be stored compressed.*'int8' activations"):
        fxcompress.compile(mlp(), plan, example_inputs=torch.ones(2, 64))


def test_layers_that_stay_dense_are_explained():
    def forward(self, ids):
        return self.tiny(self.conv(self.model(ids)["logits"].mT).mT)

    model = Function(forward, model=TinyLanguageModel(), conv=nn.Conv1d(200, 32, 1), tiny=nn.Linear(32, 2))
    small = fxcompress.compile(model, WEIGHTS, example_inputs=tokens(2, 5))
    reasons = {group.name: group.reason for group in small.report.pruned}
    assert reasons.keys() == {"model.embed", "conv", "tiny"}
    assert "also read by aten.embedding" in reasons["model.embed"]
    assert "prune their channels" in reasons["conv"]
    assert op_names(small).count(PRUNED) == 2


def test_parts_of_one_parameter_and_a_later_graph():
    model, x = nn.MultiheadAttention(64, 4).eval(), torch.randn(5, 2, 64)
    small = fxcompress.compile(model, Plan(BLOCKS, Quantize(activations="float")), example_inputs=(x, x + 1, x + 2))
    assert op_names(small).count(PRUNED) == 4
    assert sum(layer.original_bytes for layer in small.report.layers) == 4 * 4 * 64 * 64
    size, later = small.report.bytes, small(x, x + 1, x + 2, need_weights=False)[0]
    assert relative_error(later, small(x, x + 1, x + 2)[0]) < 1e-5
    assert small.report.bytes == size


@pytest.mark.parametrize("quantize", [(), (Quantize(),)])
def test_moving_to_the_gpu_and_back(gpu, quantize):
    x = torch.randn(3, 64)
    small = fxcompress.compile(mlp(), Plan(BLOCKS, *quantize), example_inputs=x)
    expected = small(x)
    assert relative_error(small.to(gpu).use_cuda_graphs()(x.to(gpu)).cpu(), expected) < 0.01
    assert small.report.bytes == sum(tensor.nbytes for tensor in small.state_dict().values())
    assert "dense kernel from 640 tokens" in small.report["0"].result
    assert torch.equal(small.cpu()(x), expected)


def test_saved_sparse_weights_keep_their_meaning():
    folder = Path(__file__).parent / "saved/version-1-pruning"
    recorded, loaded = load_file(folder / "calls.safetensors"), fxcompress.load(folder)
    assert relative_error(loaded(recorded["x"]), recorded["out"]) < 1e-3
    assert [layer.sparsity for layer in loaded.report.layers] == ["48x300 32:300", "32x48 2:4", "64x32 16:32 tiles"]
