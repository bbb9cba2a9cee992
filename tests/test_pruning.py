"""Structured pruning and dropped layers: what is chosen, the refit, and later calls."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, TinyLanguageModel, masked, mlp, op_names, relative_error, tokens
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxcompress
from fxcompress import CaptureError, KeepLayers, Plan, PlanError, Prune, Quantize
from fxcompress.algorithms.budgets import Offer, kernel_multiple, rounded_share, share_of, shared_counts
from fxcompress.algorithms.moments import Moments
from fxcompress.algorithms.patches import Geometry
from fxcompress.algorithms.removal import Reader, output_power, ranked_by_error, refit
from fxcompress.graph.constants import Constant
from fxcompress.rules import Skip, call, constant, rule, var

HALF = Prune(unit="neurons", keep=0.5)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def related(rows, width=64, rank=6):
    """Rows near a subspace, away from the origin."""
    basis = torch.randn(rank, width, generator=torch.Generator().manual_seed(1)) / rank**0.5
    return torch.randn(rows, rank) @ basis + 0.01 * torch.randn(rows, width) + 0.5


def batches(count=4):
    return [related(256) for _ in range(count)]


@pytest.mark.parametrize(
    ("count", "keep", "multiple", "expected"),
    [
        (25, 0.28, 1, 7),
        (3072, 0.3, None, 928),
        (100, 0.33, None, 32),
        (10, 0.01, None, 1),
        (100, 1, 16, 100),
        (100, 0.99, 16, 96),
    ],
)
def test_widths(count, keep, multiple, expected):
    assert rounded_share(count, keep, multiple or kernel_multiple(count)) == expected


@given(
    st.lists(st.tuples(st.integers(2, 60), st.integers(1, 8), st.floats(0.1, 9)), min_size=1, max_size=5),
    st.floats(0.5, 1),
)
def test_a_shared_budget_is_met_to_within_one_step(layers, keep):
    offers = [Offer(8 * units, torch.rand(8 * units).sort().values, size, step) for units, step, size in layers]
    counts = shared_counts(offers, keep)
    total = sum(offer.units * offer.size for offer in offers)
    kept = sum(count * offer.size for count, offer in zip(counts, offers, strict=True))
    assert abs(kept - keep * total) <= max(offer.multiple * offer.size for offer in offers)
    assert all(count == each.units or count % each.multiple == 0 for count, each in zip(counts, offers, strict=True))


def test_moments_match_the_covariance_far_from_the_origin():
    rows, moments = torch.randn(1500, 400) + 1000, Moments()
    for part in rows.split(130):
        moments.add(part[None])
    assert relative_error(moments.second(0, centred=True), rows.double().T.cov(correction=0)) < 1e-4
    assert relative_error(moments.mean(0), rows.mean(0)) < 1e-6


@pytest.mark.parametrize(
    ("layer", "geometry"),
    [
        (nn.Conv1d(4, 6, 4, padding="same", dilation=3, bias=False), Geometry((4,), (1,), None, (3,))),
        (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2, bias=False), Geometry((3, 2), (2, 1), (1, 0), (1, 1), 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_patches_times_matrices_is_the_convolution(layer, geometry):
    x = torch.randn(2, 4, *[11] * len(geometry.kernel))
    products = geometry.patches(x, torch.Generator()) @ geometry.matrices(layer.weight).mT
    assert relative_error(products.transpose(0, 1).flatten(1), layer(x).movedim(1, -1).flatten(0, -2)) < 1e-5


@given(st.integers(1, 3), st.sampled_from([1, 2, 4]), st.integers(0, 9))
def test_the_ranked_costs_add_up_to_the_error_of_the_refit(width, families, seed):
    torch.manual_seed(seed)
    rows, weight, units = related(400, 16 * width, 20), torch.randn(5, 16 * width), torch.arange(16).repeat(width)
    hessian = rows.T @ rows / 400 + 0.01 * torch.eye(16 * width)
    ranking = ranked_by_error([Reader(weight, hessian, units, 16)], torch.zeros(16), families, 8 // families)
    assert (ranking.units // (16 // families) == torch.arange(families)).all()
    error = output_power(weight - refit(weight, hessian, ~torch.isin(units, ranking.units)), hessian)
    assert error == pytest.approx(float(ranking.costs.sum()), rel=1e-2)


def test_data_and_the_refit_each_lower_the_error():
    model, data, x = mlp(), batches(), related(500)
    variants = [
        fxcompress.compile(model, HALF, example_inputs=x),
        fxcompress.compile(model, Prune(unit="neurons", keep=0.5, refit=False), calibration=data),
        fxcompress.compile(model, Prune(unit="neurons", keep=0.5, method="magnitude"), calibration=data),
        fxcompress.compile(model, HALF, calibration=data),
    ]
    errors = [relative_error(small(x), model(x)) for small in variants]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < errors[0] / 10
    methods = [small.report.pruned[0].method for small in variants]
    assert methods == ["magnitude", "second_order", "magnitude and refit", "second_order and refit"]
    spread = (model(x) - model(x).mean(0)).norm()
    assert variants[-1].report.pruned[0].error == pytest.approx(
        float((variants[-1](x) - model(x)).norm() / spread), rel=0.2
    )
    with masked(model, variants[1].report):
        assert relative_error(variants[1](x), model(x)) < 1e-5


def test_of_two_equal_neurons_one_stays():
    model = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 8, bias=False))
    model[0].weight[128:], model[0].bias[128:] = model[0].weight[:128], model[0].bias[:128]
    model[2].weight.sign_()[:, 128:] = model[2].weight[:, :128]
    small = fxcompress.compile(model, HALF, calibration=[torch.randn(4096, 512)])
    assert sorted(index % 128 for index in small.report.pruned[0].kept) == list(range(128))
    assert relative_error(small(x := torch.randn(99, 512)), model(x)) < 0.03


@pytest.mark.parametrize(
    "reader", [nn.Conv2d(32, 8, 3, 2, 1, bias=False), nn.Conv2d(32, 8, 3, groups=2), nn.ConvTranspose2d(32, 8, 2)]
)
def test_a_convolution_is_refitted(reader):
    reader.reset_parameters()  # it was made before the seed was set
    model, x = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Tanh(), reader), torch.randn(2, 3, 9, 9)
    steps = (Prune(unit="channels", keep=0.5, refit=refit) for refit in (True, False))
    refitted, cut = (fxcompress.compile(model, step, calibration=[torch.randn(16, 3, 24, 24)]) for step in steps)
    assert relative_error(refitted(x), model(x)) < relative_error(cut(x), model(x)) / 5


def test_a_tied_table_is_cut_but_never_refitted():
    model = TinyLanguageModel()
    model.body[2] = nn.Sequential(model.body[2], nn.LayerNorm(64))
    small = fxcompress.compile(model, Prune(unit="width", keep=0.5), calibration=[tokens(8, 50)])
    [table] = [tensor for tensor in small.state_dict().values() if len(tensor) == 200]
    assert torch.equal(table, model.embed.weight[:, small.report.pruned[0].kept])


def test_a_global_budget_takes_from_where_the_result_hardly_depends():
    model = Function(lambda self, x: self.vital(x) + 0.01 * self.idle(x), vital=mlp(), idle=mlp())
    data, x = [torch.randn(512, 64)], torch.randn(99, 64)
    even, shared = (
        fxcompress.compile(model, Prune(unit="neurons", keep=0.5, budget=budget), calibration=data)
        for budget in ("layer", "global")
    )
    assert [shared.report[name].shape[0] for name in ("vital.0", "idle.0")] == [112, 16]
    assert relative_error(shared(x), model(x)) < relative_error(even(x), model(x)) / 2


@pytest.mark.parametrize("name", ["attention_mask", "src_key_padding_mask"])
@pytest.mark.parametrize("shape", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x.flatten(0, 1)])
def test_padding_does_not_count(name, shape):
    model, x = Function(lambda self, x, **_: self.body(shape(x)), body=mlp()), related(600).view(6, 100, 64)
    is_real = torch.arange(100) < torch.arange(40, 100, 10)[:, None]
    mask = {name: ~is_real if "padding" in name else is_real.long()}
    plan = Plan(HALF, Prune(unit="weights", keep=0.5))
    first, second = (
        fxcompress.compile(model, plan, calibration=[{"x": torch.where(is_real[..., None], x, fill), **mask}])
        for fill in (0, 9 * torch.randn(6, 100, 64))
    )
    assert torch.equal(first(x, **mask), second(x, **mask))


def test_a_generator_serves_every_stage_and_its_batches_are_not_held(monkeypatch):
    monkeypatch.setattr("fxcompress.graph.spool._IN_MEMORY", 1)
    model, data, held = mlp(), [related(301) for _ in range(12)], []
    plan = Plan(HALF, Prune(unit="blocks", keep=0.5), Quantize())

    def stream():
        for number, batch in enumerate(data):
            yield batch.clone()
            if number in (3, 11):
                held.append(sum(type(each) is torch.Tensor and each.shape == (301, 64) for each in gc.get_objects()))

    streamed, listed = (fxcompress.compile(model, plan, calibration=each) for each in (stream(), data))
    assert torch.equal(streamed(data[0]), listed(data[0]))
    assert held[0] == held[1]


def test_the_model_is_unchanged_and_only_the_cut_weights_are_held():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    small = fxcompress.compile(model, HALF, calibration=batches())
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    assert small.report.bytes == sum(tensor.nbytes for tensor in small.state_dict().values()) == 4 * (2 * 64 * 64 + 128)
    assert [(layer.original_bytes, layer.result) for layer in small.report.layers] == [
        (32768, "cut from 128x64"),
        (32768, "cut from 64x128"),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    model, x = mlp().to(dtype), related(99).to(dtype)
    small = fxcompress.compile(model, HALF, calibration=[batch.to(dtype) for batch in batches()])
    assert relative_error(small(x), model(x)) < 0.05


def test_a_model_on_the_gpu(gpu):
    model, data, x = nn.Sequential(Block(), Block()), batches(2), related(9)
    plan = Plan(KeepLayers(keep=0.5), HALF, Prune(unit="blocks", keep=0.5))
    expected = fxcompress.compile(model, plan, calibration=data)(x)
    small = fxcompress.compile(model.to(gpu), plan, calibration=[batch.to(gpu) for batch in data])
    assert relative_error(small(x.to(gpu)).cpu(), expected) < 0.01


def branching():
    def forward(self, x, mode=None):
        hidden = self.up(x).relu()
        others = {"side": lambda: self.side(hidden), "hidden": lambda: hidden, "softmax": lambda: hidden.softmax(1)}
        others |= {"halves": lambda: hidden[:, :32] * hidden[:, 32:], "joined": lambda: hidden * self.whole(x)}
        return self.down(hidden), self.last(self.whole(x).softmax(1)), *([others[mode]()] if mode else [])

    return Function(forward, **{name: nn.Linear(64, 64) for name in ("up", "down", "side", "whole", "last")})


def test_a_later_call_is_cut_in_the_same_way():
    model, x = branching(), related(9)
    small = fxcompress.compile(model, Plan(HALF, Quantize(activations="float")), calibration=batches())
    kept, size = small.report.pruned[0].kept, small.report.bytes
    assert relative_error(small(x, "hidden")[2], model(x, "hidden")[2][:, kept]) < 0.02
    assert torch.equal(small(x, "hidden")[0], small(x)[0])
    assert small.report.bytes == size
    expected = F.linear(model(x, "hidden")[2][:, kept], model.side.weight[:, kept], model.side.bias)
    assert relative_error(small(x, "side")[2], expected) < 0.02


@pytest.mark.parametrize(
    ("mode", "reason"),
    [("softmax", "softmax works along"), ("halves", "another way"), ("joined", "softmax works along")],
)
def test_a_later_call_that_needs_what_was_cut_is_refused_unless_calibration_showed_it(mode, reason):
    model, x = branching(), related(9)
    small = fxcompress.compile(model, HALF, example_inputs=x)
    with pytest.raises(CaptureError, match=f"cannot do without the pruned.*{reason}.*calibration"):
        small(x, mode)
    assert small(x, "hidden")[2].shape == (9, 32)
    shown = fxcompress.compile(model, HALF, calibration=[x, (x, mode)])
    assert relative_error(shown(x, mode)[2], model(x, mode)[2]) < 1e-5


def test_a_later_call_may_not_cut_a_tensor_that_an_earlier_one_read_whole():
    def forward(self, x, mode=None):
        hidden = self.up(x).relu()
        return self.down(hidden * self.gain if mode == "inside" else hidden) * (self.gain if mode == "outside" else 1)

    model, x = Function(forward, up=nn.Linear(64, 64), down=nn.Linear(64, 64), gain=torch.rand(64)), related(9)
    for first, second in (("inside", "outside"), ("outside", "inside")):
        small = fxcompress.compile(model, HALF, example_inputs=x)
        small(x, first)
        with pytest.raises(CaptureError, match="cuts gain in another way"):
            small(x, second)


def test_a_later_call_with_a_bias_of_its_own_keeps_that_and_the_refit():
    def forward(self, x, bias=None):
        return F.linear(self.up(x).relu(), self.down, bias)

    model, x, bias = Function(forward, up=nn.Linear(64, 64), down=torch.randn(8, 64)), related(9), torch.randn(8)
    small = fxcompress.compile(model, HALF, calibration=batches())
    assert relative_error(small(x, bias), small(x) + bias) < 1e-5


def test_a_rule_sees_the_masked_weight_in_a_later_graph():
    seen: list[Constant] = []

    @rule(call(torch.ops.aten.linear, var(), constant("weight").where(lambda each: "up.weight" in each.names), var()))
    def look(weight):
        seen.append(weight.value.clone())
        return Skip("only looking")

    model, x = branching(), related(9)
    plan = Plan(HALF, Prune(unit="weights", keep=0.5), Quantize())
    small = fxcompress.compile(model, plan, example_inputs=x, rules=[look])
    small(x, "hidden")
    assert (seen[-1] != 0).sum() == 32 * 32
    assert relative_error(seen[-1], model.up.weight * (seen[-1] != 0)) < 0.01


def test_include_names_the_rows_and_exclude_keeps_a_layer_whole():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))

    def rows(**settings):
        small = fxcompress.compile(model, Prune(unit="neurons", keep=0.5, **settings), example_inputs=torch.ones(2, 32))
        return [layer.shape[0] for layer in small.report.layers]

    assert rows(include="1") == [32, 16, 32, 32]
    assert rows(exclude="1") == [32, 32, 16, 32]


class Block(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.body, self.gain = mlp(), gain

    def forward(self, x):
        return x + self.gain * self.body(x)


def test_layers_by_index_and_by_importance():
    model, x = nn.Sequential(Block(0.01), Block(), Block(0.02), Block()), related(9)
    for step in (KeepLayers(layers=[1, -1]), KeepLayers(keep=0.5)):
        small = fxcompress.compile(model, step, calibration=batches(1))
        assert small.report.pruned[0].kept == [1, 3]
        assert torch.equal(small(x), model[3](model[1](x)))
        assert small.report.bytes == small.report.original_bytes // 2
    assert small.report["0.body.0"].result == "dropped with its block"


def test_a_residual_connection_outside_the_block_goes_with_it():
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x

    model, x = Function(forward, blocks=nn.ModuleList([mlp(), mlp()])), related(9)
    assert torch.equal(fxcompress.compile(model, KeepLayers(layers=[1]))(x), x + model.blocks[1](x))


def test_what_a_dropped_block_makes_for_the_others_stays():
    class First(Block):
        def forward(self, x, shared=None):
            if shared is None:
                shared = torch.zeros(x.shape[0], 64)
                shared[:, :3] = 5
            return super().forward(x) + shared, shared

    model, x = (
        Function(lambda self, x: self.blocks[1](*self.blocks[0](x))[0], blocks=nn.ModuleList([First(), First()])),
        related(9),
    )
    small = fxcompress.compile(model, KeepLayers(layers=[1]), example_inputs=x)
    assert torch.equal(small(x), model.blocks[1](x)[0])
    assert op_names(small).count("aten.linear") == 2


def test_a_global_budget_for_layers_spans_the_stacks():
    model = Function(
        lambda self, x: self.b(self.a(x)), a=nn.Sequential(Block(), Block()), b=nn.Sequential(Block(0.1), Block(0.1))
    )
    small = fxcompress.compile(model, KeepLayers(keep=0.5, budget="global"), calibration=batches(1))
    assert [group.kept for group in small.report.pruned] == [[0, 1], []]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Prune(unit="heads", keep=0.5)], "prunes heads, but .* It has neurons"),
        ([Prune(unit="neurons", keep=0.5, include="bdy")], "'bdy' matches nothing. Did you mean 'body'"),
        (
            [HALF, Prune(unit="neurons", keep=0.2, include="1")],
            "More than one prune step selects '0.body.2'|'1.body.0'",
        ),
        ([Prune(unit="2:4"), Prune(unit="blocks", keep=0.2)], "More than one prune step selects '0.body.0'"),
        ([Prune(unit="neurons", keep=0.5, method="second_order")], "second_order needs data"),
        ([KeepLayers(keep=0.5)], "by importance needs data"),
        ([KeepLayers(layers=[2])], "there is no layer 2. The last is 1"),
    ],
)
def test_a_step_that_does_not_fit_the_model(steps, message):
    with pytest.raises(PlanError, match=message):
        fxcompress.compile(nn.Sequential(Block(), Block()), Plan(*steps), example_inputs=related(2))


def test_a_model_without_blocks_and_data_that_is_not_finite():
    with pytest.raises(PlanError, match="no repeated blocks"):
        fxcompress.compile(nn.Sequential(mlp(), mlp()), KeepLayers(layers=[0]), example_inputs=related(2))
    for step in (HALF, KeepLayers(keep=0.5), Prune(unit="2:4")):
        with pytest.raises(PlanError, match="NaN or infinity"):
            fxcompress.compile(nn.Sequential(Block(), Block()), step, calibration=[related(9) / 0])


@pytest.mark.parametrize("data", [torch.zeros(2, 64), torch.ones(1, 64), 1e6 * torch.randn(3, 64)])
@pytest.mark.parametrize("step", [HALF, Prune(unit="2:4")])
def test_too_little_data_does_no_harm(data, step):
    model, x = nn.Sequential(nn.Linear(64, 128, bias=False), nn.ReLU(), nn.Linear(128, 64)), torch.randn(99, 64)
    assert relative_error(fxcompress.compile(model, step, calibration=[data])(x), model(x)) < 1 + data.abs().max()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"prune": {"unit": "neuron", "keep": 0.5}}, "Did you mean 'neurons'"),
        ({"prune": {"unit": "heads"}}, "keep is missing"),
        ({"prune": {"unit": "heads", "keep": 50}}, "keep: .* less than or equal to 1"),
        ({"prune": {"unit": "4:2"}}, "0 < N < M"),
        ({"prune": {"unit": "2:4", "keep": 0.5}}, "keep does not apply to 2:4"),
        ({"prune": {"unit": "weights", "keep": 0.5, "block": [4, 1]}}, "block does not apply"),
        ({"prune": {"unit": "heads", "keep": 0.5, "method": "wanda"}}, "are magnitude, l1, topk and second_order"),
        ({"keep_layers": {}}, "either layers"),
        ({"keep_layers": {"layers": [2, 1]}}, "stay in their order"),
    ],
)
def test_a_malformed_step(step, message):
    with pytest.raises(PlanError, match=message):
        Plan.parse({"steps": [step]})


def test_a_plan_file_and_its_data_form(tmp_path):
    (path := tmp_path / "plan.yaml").write_text(
        "steps:\n  - prune: {unit: 2:4}\n  - keep_layers:\n      layers: [0, 2]\n"
    )
    plan = Plan(Prune(unit="2:4"), KeepLayers(layers=[0, 2]))
    assert Plan.parse(path) == plan == Plan.parse(plan.to_dict())
    assert share_of(768, plan.steps[0].share) == 384
