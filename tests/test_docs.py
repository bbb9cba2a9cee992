"""The examples in the documentation run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import plot_headline
import pytest
from helpers import slow
from ruamel.yaml import YAML

import fxcompress
from fxcompress.cli.subjects import SENTENCES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text("utf-8"))


EXAMPLES = [slow(page) if page.name == "generation.md" else page for page in PAGES if blocks(page, "python")]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    code = "\n".join(blocks(page, "python"))
    if "cuda" in code:
        request.getfixturevalue("gpu")
    if "sentence_transformers" in code:
        pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), {"__name__": "example"})


COMMANDS = [
    each for page in PAGES for text in blocks(page, "sh") for each in re.findall(r"(?m)(?:^|bin/)fxcompress (.*)", text)
]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands_run(command, tmp_path):
    rows = [f'"{each}",{("positive", "negative")[at % 2]}' for at, each in enumerate(SENTENCES * 4)]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,mood", *rows]))
    arguments = shlex.split(command) + ["--minutes", "1"] * command.startswith("search")
    assert subprocess.check_output([sys.executable, "-m", "fxcompress", *arguments], cwd=tmp_path)


def test_the_yaml_examples_are_plans():
    plans = [fxcompress.Plan.parse(YAML(typ="safe").load(text)) for page in PAGES for text in blocks(page, "yaml")]
    assert plans
    assert all(plan.steps for plan in plans)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path if path else page).read_text("utf-8"))
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_plot_shows_the_table_of_the_readme():
    texts = set(ElementTree.parse(plot_headline.PICTURE).getroot().itertext())
    assert (ratios := plot_headline.speed_ups())
    assert {*ratios, *(f"{each:g}x" for each in ratios.values())} <= texts, "run tools/plot_headline.py"


def test_ci_runs_the_test_command_of_the_readme():
    [command] = [text for text in blocks(PAGES[0], "sh") if "pytest" in text]
    assert command in (ROOT / ".ci/run").read_text()
