"""torch.compile with fxcompress as its backend."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import NO_PLAN, WEIGHT_ONLY, Function, relative_error
from tiny_models import prompts, tiny
from torch import nn

import fxcompress
from fxcompress import CaptureError, KeepLayers, Plan, PlanError, Prune, Quantize, SparseAttention
from fxcompress.passes.quantization import quantizer


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.positive, self.negative = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        y = self.first(x)
        if x.sum() > 0:
            return x + self.positive(y)
        return x + self.negative(y)


def branching(blocks=1):
    return nn.Sequential(*(Block() for _ in range(blocks))).eval()


def compiled(model, plan, **options):
    backend = fxcompress.backend(plan)
    return torch.compile(model, backend=backend, **options), backend


def test_each_branch_is_compressed_once_and_under_its_name_in_the_model(monkeypatch):
    packings = []
    monkeypatch.setattr(quantizer, "pack", lambda each, pack=quantizer.pack: packings.append(each) or pack(each))
    model, x = branching(2), torch.rand(3, 64) + 1
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CaptureError, match="depends on a tensor's values"):
        fxcompress.compile(model, "int8", example_inputs=x)
    small, backend = compiled(model, Quantize(exclude="1.first"))
    assert 0 < relative_error(small(x), model(x)) < 0.01
    assert backend.report["0.negative"].reason == "no captured call reads it"
    for other in (-x, torch.rand(5, 64) + 1, torch.rand(9, 64) + 1):
        assert 0 < relative_error(small(other), model(other)) < 0.01
    assert [layer.names[0] for layer in backend.report.layers if not layer.format] == ["1.first"]
    assert len(packings) == 5
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_pieces_are_pruned_and_quantized_as_a_whole_model_is():
    model, x, plan = branching(), torch.rand(3, 64), Plan(Prune(unit="2:4", include="positive"), WEIGHT_ONLY)
    straight = Function(lambda self, x: x + self.positive(self.first(x)), **dict(model[0].named_children()))
    small, backend = compiled(model, plan)
    assert torch.equal(small(x), fxcompress.compile(straight, plan)(x))
    assert "2:4 kept" in backend.report["0.positive"].pruning


def test_the_steps_of_a_loop_that_stops_early_are_pieces():
    def step(layer, x):
        return layer(x).relu()

    def forward(self, x):
        for layer in self.layers:
            x = step(layer, x)
            if x.max() < 0:
                break
        return x

    model = Function(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(2))).eval()
    small, backend = compiled(model, WEIGHT_ONLY)
    assert 0 < relative_error(small(x := torch.randn(3, 64)), model(x)) < 0.01
    assert [layer.names for layer in backend.report.layers if layer.format] == [("layers.0",), ("layers.1",)]


def test_changed_weights_and_other_instances_are_never_stale():
    model, x = nn.Linear(64, 64).eval(), torch.randn(3, 64)
    small, backend = compiled(model, WEIGHT_ONLY)
    changes = [
        lambda: None,
        lambda: model.load_state_dict(nn.Linear(64, 64).state_dict()),
        lambda: model.weight.data.mul_(2),
        lambda: setattr(model.weight, "data", torch.randn(64, 64)),
        lambda: setattr(model, "weight", nn.Parameter(torch.randn(64, 64))),
    ]
    for change in changes:
        change()
        assert 0 < relative_error(small(x), model(x)) < 0.01
    other = nn.Linear(64, 64).eval()
    assert 0 < relative_error(torch.compile(other, backend=backend)(x), other(x)) < 0.01
    assert relative_error(small(x), model(x)) < 0.01
    packed = weakref.ref(backend._models[0])
    del other
    gc.collect()
    assert packed() is None


def test_buffers_and_numbers_that_vary_stay_inputs():
    def forward(self, x, count, factor):
        self.norm.num_batches_tracked += 1
        with torch.no_grad():
            return self.layer(x).view(x.shape[0], -1)[:, :count] * factor

    model = Function(forward, layer=nn.Linear(64, 64), norm=nn.BatchNorm1d(2)).eval()
    small, backend = compiled(model, NO_PLAN, dynamic=True)
    for size in (3, 4, 5):
        x = torch.randn(size, 2, 64)
        assert torch.allclose(small(x, 2 * size, 0.5), model(x, 2 * size, 0.5), atol=1e-6)
    assert model.norm.num_batches_tracked == 6
    assert len(backend.report.calls) == 1
    assert torch.is_grad_enabled()


def test_a_function_may_call_several_models_and_batch_norms_fold():
    front = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.Flatten()).eval()
    models, x = {"back": nn.Linear(128, 64).eval()}, torch.randn(2, 16, 4, 4)
    small, backend = compiled(lambda x: models["back"](front(x)), Quantize(convolutions="always"))
    assert 0 < relative_error(small(x), models["back"](front(x))) < 0.03
    assert [layer.methods[:1] for layer in backend.report.layers if layer.format].count(("batch norm folded",)) == 1


@pytest.mark.slow
def test_a_transformers_model_generates():
    model, inputs = tiny("llama", 2), prompts(3, 6)
    expected, backend = model.generate(**inputs, max_new_tokens=8), fxcompress.backend(WEIGHT_ONLY)
    model.compile(backend=backend)
    assert torch.equal(model.generate(**inputs, max_new_tokens=8)[:, :9], expected[:, :9])
    assert all(layer.format for layer in backend.report.layers)


@pytest.mark.parametrize(
    "step",
    [
        KeepLayers(layers=[0]),
        SparseAttention(),
        Prune(unit="heads", keep=0.5),
        Prune(unit="weights", keep=0.5, budget="global"),
        Quantize(rotate=True),
        Quantize(bits=4, method="gptq"),
    ],
)
def test_steps_that_need_the_whole_model_are_refused(step):
    with pytest.raises(PlanError, match="pieces of a model do not allow"):
        fxcompress.backend(step)


def test_mistakes_are_explained():
    x, loose = torch.rand(3, 64), nn.Parameter(torch.randn(64, 64))
    for step in (Quantize(include="frist"), Quantize(exclude="frist"), Prune(unit="2:4", include="frist")):
        with pytest.raises(PlanError, match="Did you mean 'first'"):
            compiled(branching(), step)[0](x)
    with pytest.raises(CaptureError, match="no gradients"):
        compiled(nn.Linear(64, 64), NO_PLAN)[0](x)
    with pytest.raises(CaptureError, match="parameter of no module"):
        compiled(lambda x: x @ loose, NO_PLAN)[0](x)
    writer = Function(lambda self, x: x + self.total.add_(1), total=torch.zeros(64))
    with torch.no_grad(), pytest.raises(CaptureError, match="writes to its parameter total"):
        compiled(writer, NO_PLAN)[0](x)
    with pytest.raises(CaptureError, match="Call the compiled model first"):
        _ = fxcompress.backend("int8").report
