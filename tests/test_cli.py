import re
import runpy
import sys
from pathlib import Path

import pytest
import real_models as zoo
import torch
import transformers
from helpers import TinyLanguageModel, slow, tokens

import fxcompress
from fxcompress.cli.agreement import agreement
from fxcompress.cli.main import main
from fxcompress.cli.subjects import SENTENCES, ModelError, find_subject

FACTORY = "test_cli:tiny"


def tiny():
    return TinyLanguageModel(), tokens(2, 5)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, entry=main):
        monkeypatch.setattr(sys, "argv", ["fxcompress", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            entry()
        return capsys.readouterr().out if stop.value.code == 0 else stop.value.code

    return run


def test_compress_then_bench_and_export_the_saved_folder(run, tmp_path):
    printed = run("compress", FACTORY, "--plan", "int4", "-o", tmp_path, "--report", "--seconds", 0)
    assert re.search(r"(?s)embed = head.*3 of 3 layers.*x smaller.*x the speed.*of 10 predictions the same", printed)
    assert re.match(r"3 x 7: [\d.]+ ms on", run("bench", tmp_path, "--batch", 3, "--length", 7, "--seconds", 0))
    assert "ONNX Runtime agrees" in run("export", tmp_path, tmp_path / "model.onnx")
    assert "compressed already" in run("bench", tmp_path, "--plan", "int8")


def test_a_result_without_floats_is_compared_too():
    classes = torch.tensor([3, 4])
    assert agreement(classes, classes, ()) == "the result within 0.0%"


def test_no_weight_is_made_up(tmp_path, capsys):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))

    def loaded_without(part):
        model.save_pretrained(
            tmp_path, state_dict={key: each for key, each in model.state_dict().items() if part not in key}
        )
        return find_subject(str(tmp_path), None, None, fxcompress.Plan()).model

    torch.testing.assert_close(loaded_without("classifier").state_dict(), model.vit.state_dict())
    assert "lacks weights: classifier.bias, classifier.weight." in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"lacks weights: vit\.embeddings\.cls_token"):
        loaded_without("cls_token")


def test_a_hub_model_with_calibration_text(run, tmp_path):
    (tmp_path / "text.txt").write_text(
        "Première ligne.\n\nA second, longer line of text.\n", "utf-8-sig", newline="\r\n"
    )
    printed = run("compress", zoo.MINILM, "--text", tmp_path / "text.txt", "-o", tmp_path, "--seconds", 0)
    assert re.search(r"last_hidden_state within [0-4]\.\d%", printed)
    inputs = zoo.load_tokenizer(tmp_path / "tokenizer")(["Hello", "Hello again"], padding=True, return_tensors="pt")
    assert fxcompress.load(tmp_path)(**inputs).pooler_output.shape == torch.Size([2, 384])


@pytest.mark.slow
def test_a_longer_position_table_reaches_the_tokenizer_and_the_bench(run, tmp_path):
    (plan := tmp_path / "plan.yaml").write_text("steps: [sparse_attention: {mode: bigbird, positions: 600}]")
    assert "6 of 6 attentions sparse" in run("compress", zoo.MINILM, "--plan", plan, "-o", tmp_path, "--seconds", 0)
    assert zoo.load_tokenizer(tmp_path / "tokenizer").model_max_length == 600
    assert "too long for the original" in run("bench", zoo.MINILM, "--plan", plan, "--length", 600, "--seconds", 0)


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", slow("GPT2LMHeadModel")])
def test_search_on_a_table(run, tmp_path, architecture):
    """The time is too short for more than the float model, which is enough to see what is scored."""
    tokenizer, kind = zoo.load_tokenizer(zoo.MINILM), getattr(transformers, architecture)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": len(tokenizer)}
    model = kind(kind.config_class(**sizes, id2label={0: "bad", 1: "good"}))
    if is_classifier := hasattr(model, "classifier"):
        model.classifier.bias.data[1] = 9
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    rows = [f'"{text}";{("Good", 1, 1.0)[at % 3]}' for at, text in enumerate(SENTENCES)]
    (table := tmp_path / "a.csv").write_text("\n".join(["text;mood", *rows]), "utf-16")
    options = "--batch", 3, "--minutes", 0.01, "--html", tmp_path / "new/a.html", *("--label", "mood") * is_classifier
    printed = run("search", tmp_path, table, *options, "-o", tmp_path / "out")
    assert re.search(r"Score +1 -> 1," if is_classifier else r"Score +-10\.3", printed)
    assert "Plans tried" in (tmp_path / "new/a.html").read_text("utf-8")
    assert fxcompress.load(tmp_path / "out").plan == fxcompress.Plan()
    refusal = "is not one of 'bad', 'good'" if is_classifier else "for classifiers"
    assert refusal in run("search", tmp_path, table, "--batch", 3, "--label", "text")


def test_inspect_prints_each_pass(run):
    printed = run("inspect", FACTORY)
    assert re.findall(r"== (\w+)", printed) == [
        "capture",
        "normalize",
        "custom",
        "prune",
        "attention",
        "quantize",
        "simplify",
        "fuse",
    ]
    assert [*map(printed.count, ("aten.linear(", "fxcompress.quantized_linear(", "fused.product["))] == [3] * 3


def test_the_tool_shows_a_diff_of_one_module_and_pass(run):
    def tool():
        runpy.run_path(str(Path(__file__).parents[1] / "tools/inspect_passes.py"), run_name="__main__")

    lines = run(FACTORY, "--diff", "--pass", "quantize", "--module", "body.2", entry=tool).splitlines()
    assert [line[:7] for line in lines] == ["== quan", "@@ -1 +", "-linear", "+quanti"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("compress", FACTORY, "--plan", "int3"), "neither a preset"),
        (("compress", "test_cli:absent"), "Cannot find the factory"),
        (("compress", "helpers:mlp"), "must return a pair"),
        (("compress", Path(__file__).parent), "Cannot load the model"),
        (("inspect", FACTORY, "--pass", "quantise"), "Did you mean 'quantize'"),
        (("inspect", FACTORY, "--module", "bdy"), "Did you mean 'body'"),
    ],
)
def test_mistakes_end_with_one_message(run, arguments, message):
    assert re.match(f"error: .*{message}", run(*arguments))


@pytest.mark.usefixtures("gpu")
def test_compress_and_bench_on_a_gpu(run, tmp_path):
    printed = run("compress", FACTORY, "--plan", "fp8", "--device", "cuda", "-o", tmp_path, "--seconds", 0)
    assert re.search(r"(?s)on the GPU as a CUDA graph, sm_.*of 10 predictions the same", printed)
    assert "on the GPU" in run("bench", tmp_path, "--device", "cuda", "--length", 3, "--seconds", 0)


def test_a_missing_gpu_is_named(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a GPU" in run("compress", FACTORY, "--device", "cuda")
