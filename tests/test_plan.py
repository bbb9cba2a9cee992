import json

import pytest
from helpers import TinyLanguageModel, tokens

import fxcompress
from fxcompress import Plan, PlanError, Quantize
from fxcompress.selection import matches

PLAN = Plan(Quantize(bits=4, group=64, exclude=["head"]))
DATA = {"steps": [{"quantize": {"bits": 4, "group": 64, "exclude": "head"}}]}
YAML = "# comment\nsteps:\n  - quantize: {bits: 4, group: 64, exclude: [head]}\n"


def test_every_spelling_is_the_same_plan():
    for plan in (PLAN, PLAN.steps[0], DATA, PLAN.to_dict(), {"steps": PLAN.steps}):
        assert Plan.parse(plan) == PLAN


@pytest.mark.parametrize(("name", "text"), [("plan.yaml", YAML), ("plan.JSON", json.dumps(DATA, indent="\t"))])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert Plan.parse(tmp_path / name) == Plan.parse(str(tmp_path / name)) == PLAN


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("int88", "Did you mean 'int8'"),
        ({"step": []}, "under 'steps'"),
        ({"steps": {"quantize": {}}}, "needs a list"),
        ({"steps": [{"quantise": {}}]}, "Did you mean 'quantize'"),
        ({"steps": [{"quantize": {"bit": 4}}]}, "unknown key 'bit'. Did you mean 'bits'"),
        ({"steps": [{"quantize": None, "bits": 4}]}, "one name with its settings under it"),
        ({"steps": [{"quantize": {"bits": 5}}]}, "bits is 1, 2, 3, 4 or 8"),
        ({"steps": [{"quantize": {"group": 24}}]}, "multiple of 16"),
        ({"steps": [{"quantize": {"include": []}}]}, "at least 1"),
        ({"steps": [{"quantize": {"group": 32, "activations": "int8/64"}}]}, "same group"),
        ({"steps": [{"quantize": {"type": "fp8", "bits": 4}}]}, "fp8 weights have 8 bits"),
        ({"steps": [{"quantize": {"activations": "fp8"}}]}, "need fp8 weights"),
        (8, "not a int"),
    ],
)
def test_mistakes_are_named(plan, message):
    with pytest.raises(PlanError, match=message):
        Plan.parse(plan)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "", "A plan is a mapping"),
        ("a.yaml", "steps:\n - quantize: {bits: 4, bits: 8}", "duplicate key"),
        ("a.json", '{"steps": [], "steps": []}', "appears twice"),
        ("a.json", '{"steps": [', "line 1"),
        ("a.yaml", "steps: !!python/object/apply:print [1]", "constructor"),
        ("a.json", "[" * 50_000, "nested"),
        ("a.yaml", "[" * 50_000, "nested"),
        ("a.yaml", "#" * 70_000, "larger than"),
    ],
    ids=range(8),
)
def test_bad_files_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(PlanError, match=f"(?s){name}.*{message}"):
        Plan.parse(tmp_path / name)


def test_patterns_match_whole_parts_of_a_name():
    assert matches("layer.1", "bert.layer.1.out")
    assert matches("*_proj", "layers.0.q_proj.weight")
    assert not matches("layer.1", "bert.layer.10.out")
    assert not matches("classifier", "pre_classifier")


@pytest.mark.parametrize("setting", ["include", "exclude"])
def test_a_pattern_that_matches_nothing_fails_before_any_call(setting):
    with pytest.raises(PlanError, match=f"{setting} pattern 'haed' matches nothing. Did you mean 'head'"):
        fxcompress.compile(TinyLanguageModel(), Quantize(**{setting: "haed"}))


def test_steps_may_not_overlap():
    with pytest.raises(PlanError, match=r"More than one quantize step selects 'body\.0'"):
        fxcompress.compile(TinyLanguageModel(), Plan(Quantize(), Quantize(bits=4, include="body.0")))


def test_each_step_takes_its_own_layers():
    plan = Plan(Quantize(exclude=["body", "head"]), Quantize(bits=4, include="body", exclude="2", activations="int8"))
    report = fxcompress.compile(TinyLanguageModel(), plan, example_inputs=tokens(2, 5)).report
    assert [(layer.name, layer.format) for layer in report.layers] == [
        ("embed", None),
        ("body.0", "int4"),
        ("body.2", None),
    ]
    assert report["head"].reason == "the plan does not select it"
