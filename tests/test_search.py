"""`search`: its order of plans, its margins, its result and its page."""

import html
import itertools
import math
import re
from unittest import mock

import pytest
import torch
from helpers import Function, full_disk, mlp, relative_error
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import prompts, tiny
from torch import nn

import fxcompress
from fxcompress import Plan, Prune, Quantize, SearchWarning
from fxcompress.graph.sensitivity import Sensitivity
from fxcompress.plan import PRESETS
from fxcompress.searching import bench, mending, strategy
from fxcompress.searching.costs import Item
from fxcompress.searching.dials import Dial, Level, name_of, plan_of
from fxcompress.searching.ladder import ladder
from fxcompress.searching.survey import SURVEYED, layout_dials
from fxcompress.searching.trials import Trial, with_margins

NAME = "<script>alert('&')</script>"


def redundant():
    """Three quarters of its neurons do next to nothing."""
    model = mlp(128)
    with torch.no_grad():
        model[2].weight[:, 64:] *= 1e-3
    return model


def batches(count=8, width=128):
    return [torch.randn(64, width) for _ in range(count)]


def quick(model, **options):
    options = {"calibration": batches(), "aim": "size", "seconds": 60, "progress": False} | options
    with mock.patch.object(mending, "_MOST_EPOCHS", 1), mock.patch.object(bench, "_TIMING_SHARE", 0):
        return fxcompress.search(model, **options)


@pytest.fixture(scope="module")
def searched():
    torch.manual_seed(0)
    model = Function(lambda self, x: getattr(self, NAME)(x), **{NAME: redundant()})
    before = [each.clone() for each in model.parameters()]
    found = quick(model, calibration=iter(batches()), max_drop=0.002)
    assert all(map(torch.equal, before, model.parameters()))
    return model, found


def test_it_finds_what_is_redundant_and_holds_on_new_data(searched, tmp_path):
    model, found = searched
    x = torch.randn(500, 128)
    assert torch.cosine_similarity(found.model(x), model(x)).mean() > 0.998
    assert found.model.report.ratio > 12
    assert any(isinstance(step, Prune) and step.keep <= 0.3 for step in found.plan.steps)
    assert found.best.bytes == min(each.bytes for each in found.trials if each.fits(0.002))
    assert any(not each.fits(0.002) for each in found.trials)
    assert "keep_layers" not in repr(found)

    (file := tmp_path / "plan.yaml").write_text(found.plan.to_yaml())
    assert Plan.parse(file) == found.plan
    fxcompress.save(found.model, tmp_path / "saved")
    assert relative_error(fxcompress.load(tmp_path / "saved")(x), found.model(x)) < 1e-6


def test_the_page_is_whole_and_names_stay_text(searched, tmp_path):
    found = searched[1]
    found.write_html(tmp_path / "report.html")
    with pytest.raises(OSError, match="too large"), full_disk():
        found.write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert NAME in html.unescape(page)
    assert not re.search(r"(src|href)=|nan|inf\b", page)
    assert page.count("<circle") == 1 + sum(each.drop is not None for each in found.trials)
    assert all(f"{name}: " in page for name in fxcompress.compiler.PASSES)
    assert all(times[Item(f"{NAME}.0")] > 0 for times in found.layer_seconds)
    assert (
        html.unescape(re.fullmatch(r'<iframe sandbox srcdoc="([^"]*)"[^>]*></iframe>', found._repr_html_())[1]) == page
    )


def test_evaluate_is_called_few_times_and_an_interrupt_gives_the_best_so_far():
    model, x, scores = redundant(), torch.randn(200, 128), []

    def evaluate(module):
        if len(scores) == 4:
            raise KeyboardInterrupt
        scores.append(-relative_error(module(x), model(x)))
        return torch.tensor(scores[-1])

    found = quick(model, evaluate=evaluate, max_drop=0.2)
    assert [each.score for each in found.trials if each.score is not None] == pytest.approx(scores)
    assert len(found.trials) > 4
    assert found.best.bytes < found.trials[2].bytes
    assert "The search was interrupted." in repr(found)


@pytest.mark.parametrize(
    ("options", "message"), [({"max_drop": 0}, "8 bits.* drops"), ({"seconds": 1e-3}, "time ran out")]
)
def test_if_nothing_fits_it_says_so_and_is_lossless(options, message):
    model, x = nn.Linear(128, 64), torch.randn(3, 128)
    with pytest.warns(SearchWarning, match=f"No plan was found.*{message}"):
        found = quick(model, **options)
    assert found.plan == Plan()
    assert relative_error(found.model(x), model(x)) < 1e-6
    assert "lossless compile" in found.html()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aim": "speed"}, "'latency' or 'size'"),
        ({"max_drop": -1}, "0 or more"),
        ({"seconds": float("inf")}, "finite"),
        ({"evaluate": 3}, "is a function"),
        ({"evaluate": lambda _: {"accuracy": 1}}, "must return one number"),
        ({"evaluate": lambda _: float("nan")}, "gave nan for the float model"),
        ({"calibration": torch.ones(4, 128)}, "not one batch"),
        ({"calibration": [torch.ones(4, 128)]}, "two calibration batches"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(nn.Linear(128, 2), **options)


def dial(name, harms, items, technique="neurons"):
    shares = [1 - (at + 1) / (len(harms) + 1) for at in range(len(harms))]
    steps = [Prune(unit="neurons", keep=share, include=name) for share in shares]
    levels = [Level(*each, dict.fromkeys(map(Item, items), each[1])) for each in zip(steps, shares, harms, strict=True)]
    return Dial(technique, name, 1, levels)


@given(
    st.lists(
        st.tuples(st.lists(st.floats(0, 9), min_size=1, max_size=4), st.sets(st.sampled_from("abcd"))), max_size=6
    ),
    st.lists(st.floats(0.1, 9), min_size=4, max_size=4),
)
def test_each_rung_is_cheaper_and_has_the_cost_and_harm_of_its_setting(dials, costs):
    dials = [dial(str(at), sorted(harms), items) for at, (harms, items) in enumerate(dials)]
    costs = dict(zip(map(Item, "abcd"), costs, strict=True))
    points = ladder(dials, costs, {"neurons": 2}, 0.03)
    assert all(later.cost < earlier.cost for earlier, later in itertools.pairwise(points))
    for setting, cost, harm in points:
        left = (own * math.prod(each.factors.get(item, 1) for each in setting.values()) for item, own in costs.items())
        assert (cost, harm) == pytest.approx(
            (sum(left) / sum(costs.values()), 2 * sum(e.harm for e in setting.values()))
        )


def test_the_ladder_turns_what_saves_most_for_its_harm_and_never_what_saves_nothing():
    dials = slow, quick, free = dial("slow", [2], "a"), dial("quick", [1], "b"), dial("free", [0], "c")
    points = ladder(dials, {Item("a"): 10, Item("b"): 1, Item("c"): 0}, {"neurons": 1}, 0.01)
    assert [[*each.setting] for each in points] == [[], [slow], [slow, quick]]
    assert name_of(points[1].setting, dials) == "8 bits, 83% of the neurons"
    assert free not in points[-1].setting


@pytest.fixture(scope="module")
def surveyed():
    """An encoder whose second block does little, and whose first has idle neurons."""
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True, norm_first=True) for _ in range(3)]
    with torch.no_grad():
        blocks[0].linear2.weight[:, 64:] *= 1e-3
        for each in (*blocks[1].linear2.parameters(), *blocks[1].self_attn.out_proj.parameters()):
            each *= 0.02
    model, data = nn.Sequential(*blocks).eval(), [torch.randn(2, 64, 64) for _ in range(8)]
    work = bench.Bench(model, data, None, 1, "size", 1e-3)
    work.compile("float", Plan())
    _, surveyor = work.survey()
    costs = work.latest_costs()
    return work, surveyor.dials(costs, costs), costs


def test_the_survey_tells_the_layers_apart(surveyed):
    _, dials, costs = surveyed
    assert [each.name for each in ladder(dials, costs, {"layers": 1}, 0)[1].setting] == ["1"]
    first = {each.name: each.levels[8].harm for each in dials if each.technique == "neurons"}
    assert first["0.linear1"] < first["1.linear1"] < first["2.linear1"] / 100
    widths = {each.name: each.levels for each in dials if each.technique == "bits"}
    assert widths["1.linear2"][0].harm < widths["2.linear2"][0].harm / 100
    assert all(levels[0].harm < levels[5].harm < levels[-1].harm for levels in widths.values())


def test_a_setting_becomes_a_plan_that_does_just_that_without_measuring_again(surveyed, tmp_path):
    work, dials, _ = surveyed
    by_name = {(each.technique, each.name): each for each in dials}
    turns = {
        ("layers", "1"): 0,
        ("neurons", "1.linear1"): 3,
        ("neurons", "0.linear1"): 11,
        ("heads", "2.self_attn.in_proj_weight"): 0,
        ("bits", "2.linear1"): 6,
    }
    setting = {by_name[key]: by_name[key].levels[at] for key, at in turns.items()}
    attention = Item("0.self_attn", "attention")
    [layout] = layout_dials({attention: 2}, {attention: 1})
    (file := tmp_path / "plan.yaml").write_text(
        plan_of(setting | {layout: layout.levels[1]}, [*dials, layout]).to_yaml()
    )
    with mock.patch.object(Sensitivity, "observe") as differentiate:
        work.compile("", Plan.parse(file))
    differentiate.assert_not_called()
    report = work.modules[len(work.trials) - 1].report
    kept = {each.name: len(each.kept) for each in report.pruned}
    assert kept == {"": 2, "0.linear1": 64, "2.self_attn.in_proj_weight": 3}
    assert (report["2.linear1"].format, report["2.linear2"].format) == ("int3/64 asymmetric", "int8")
    assert [each.name for each in report.attention if each.layout] == ["0.self_attn"]


@pytest.mark.slow
def test_for_size_every_layer_is_rotated_whatever_its_bits():
    model, data = tiny("llama"), [prompts(12, 12) for _ in range(4)]
    work = bench.Bench(model, data, None, 1, "size", 1e-3)
    work.compile("float", Plan())
    _, surveyor = work.survey()
    first, *_ = dials = surveyor.dials(work.latest_costs(), {})
    work.compile("", plan := plan_of({first: first.levels[4]}, dials))
    assert {(step.bits, step.rotate) for step in plan.steps} == {(4, True), (8, True)}
    layers = [each for each in work.modules[2].report.layers if each.name.endswith("proj")]
    assert {"rotated" in each.methods for each in layers} == {True}


def test_distillation_mends_pruning_and_keeps_the_calibrated_formats(surveyed):
    work, plan = (
        surveyed[0],
        Plan(Prune(unit="neurons", keep=0.25, refit=False, budget="global"), *SURVEYED["size"].steps),
    )
    cut = work.compile("", plan)
    with mock.patch.object(mending, "_MOST_EPOCHS", 4):
        mended = work.distill("", plan, 60)
    module = work.modules[len(work.trials) - 1]
    assert mended.distance < 0.9 * cut.distance
    assert "gptq" in module.report["2.linear1"].methods
    assert module.plan == plan


@pytest.mark.slow
def test_latency_is_measured_for_each_kernel_and_layouts_are_tried():
    model = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True).eval()
    found = quick(model, calibration=[torch.randn(1, strategy.SPARSE_FROM, 64) for _ in range(4)], aim="latency")
    assert any("of the attention" in each.name for each in found.trials)
    assert {Item("linear1"), Item("self_attn.out_proj"), Item("self_attn", "attention")} <= {*found.layer_seconds[1]}
    assert sum(found.layer_seconds[1].values()) == pytest.approx(found.best.seconds)


def test_a_plan_reads_back_from_its_yaml(tmp_path):
    for plan in (
        Plan(),
        *PRESETS.values(),
        Plan(Quantize(type="ternary", exclude="a: b")),
        Plan(Quantize(bits=3, budget="1MB")),
    ):
        (file := tmp_path / "plan.yaml").write_text(plan.to_yaml())
        assert Plan.parse(file) == plan


def test_a_lucky_score_does_not_pass():
    plan = Plan(Quantize())
    figures = (0.01, 0.1), (0.1, 1.2), (0.2, 2.3), (0.15, 0.5), (5, 40)
    trials = with_margins([Trial("", plan, 1, 1, 1, distance, -drop, drop) for distance, drop in figures], 1)
    assert [each.fits(1) for each in trials] == [True, False, False, False, False]
