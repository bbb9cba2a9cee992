"""`search`: its order of plans, its margins, its result and its page."""

import html
import itertools
import re
from unittest import mock

import pytest
import torch
from helpers import Function, mlp, relative_error
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxcompress
from fxcompress import Plan, Prune, Quantize, SearchWarning
from fxcompress.plan import PRESETS
from fxcompress.searching import bench
from fxcompress.searching.knobs import Effect, knobs_for, ladder, plan_of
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
    with mock.patch.object(bench, "_MOST_EPOCHS", 1), mock.patch.object(bench, "_TIMING_SHARE", 0):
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
    assert any("heads does not apply" in each for each in found.notes)

    (file := tmp_path / "plan.yaml").write_text(found.plan.to_yaml())
    assert Plan.parse(file) == found.plan
    fxcompress.save(found.model, tmp_path / "saved")
    assert relative_error(fxcompress.load(tmp_path / "saved")(x), found.model(x)) < 1e-6


def test_the_page_is_whole_and_names_stay_text(searched, tmp_path):
    found = searched[1]
    found.write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert NAME in html.unescape(page)
    assert not re.search(r"(src|href)=|nan|inf\b", page)
    assert page.count("<circle") == 1 + sum(each.drop is not None for each in found.trials)
    assert all(f"{name}: " in page for name in fxcompress.compiler.PASSES)
    assert all(times[f"{NAME}.0"] > 0 for times in found.layer_seconds)
    assert (
        html.unescape(re.fullmatch(r'<iframe sandbox srcdoc="([^"]*)"[^>]*></iframe>', found._repr_html_())[1]) == page
    )


def test_evaluate_is_called_few_times_and_an_interrupt_gives_the_best_so_far():
    model, x, scores = redundant(), torch.randn(200, 128), []

    def evaluate(module):
        if len(scores) == 3:
            raise KeyboardInterrupt
        scores.append(-relative_error(module(x), model(x)))
        return torch.tensor(scores[-1])

    found = quick(model, evaluate=evaluate, max_drop=0.2)
    assert [each.score for each in found.trials if each.score is not None] == pytest.approx(scores)
    assert len(found.trials) > 3
    assert found.best is found.trials[-1]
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


@given(
    st.lists(st.tuples(st.floats(0, 10), st.floats(0.1, 1.5)), min_size=6, max_size=6),
    st.sampled_from(["latency", "size"]),
)
def test_the_ladder_gets_cheaper_and_leaves_out_what_gains_nothing(figures, aim):
    model = nn.Sequential(*(nn.Conv1d(1, 1, 1) for _ in range(6)))
    effects = {knob: Effect(*each) for knob, each in zip(knobs_for(model, aim, 1024), figures, strict=False)}
    points = ladder(effects)
    for earlier, later in itertools.pairwise(points):
        assert later.cost < earlier.cost
        assert all(later.setting[name] <= level for name, level in earlier.setting.items())
    assert not points[-1].setting.keys() & {knob.name for knob, effect in effects.items() if effect.cost >= 1}
    plan = plan_of(points[-1].setting, 1e6)
    assert isinstance(plan.steps[-1], Quantize)


def test_the_ladder_takes_the_harmless_knob_first():
    bits, neurons, heads = knobs_for(nn.Identity(), "latency", 1)
    points = ladder({bits: Effect(1, 1.1), neurons: Effect(1, 0.7), heads: Effect(1e-3, 0.8)})
    assert [*points[3].setting] == ["heads"]
    assert points[-1].setting == {"heads": heads.levels[-1], "neurons": neurons.levels[-1]}


def test_a_plan_reads_back_from_its_yaml(tmp_path):
    for plan in (
        Plan(),
        *PRESETS.values(),
        Plan(Quantize(type="ternary", exclude="a: b")),
        plan_of({"bits": 4, "attention": 0.9, "layers": 2 / 3}, 1e6),
    ):
        (file := tmp_path / "plan.yaml").write_text(plan.to_yaml())
        assert Plan.parse(file) == plan


def test_a_lucky_score_does_not_pass():
    plan = Plan(Quantize())
    figures = (0.01, 0.1), (0.1, 1.2), (0.2, 2.3), (0.15, 0.5), (5, 40)
    trials = with_margins([Trial("", plan, 1, 1, 1, distance, -drop, drop) for distance, drop in figures], 1)
    assert [each.fits(1) for each in trials] == [True, False, False, False, False]
