import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from helpers import NO_PLAN, Function, TinyLanguageModel, full_disk, mlp, relative_error, tokens
from safetensors.torch import load_file, save_file
from torch import nn

import fxcompress
from fxcompress import CaptureError, LoadError
from fxcompress.export import saved
from fxcompress.export.files import staging


class Scores(NamedTuple):
    logits: torch.Tensor
    best: torch.Tensor


@pytest.fixture(scope="module")
def small():
    module = fxcompress.compile(TinyLanguageModel(), "int4", example_inputs=tokens(2, 5))
    module(tokens(2, 5), hidden=True)
    return module


@pytest.fixture
def folder(small, tmp_path):
    fxcompress.save(small, tmp_path / "model")
    return tmp_path / "model"


def weights_file(folder):
    [path] = folder.glob("*.safetensors")
    return path


def rewrite_manifest(folder, edit):
    """Edit a file and mend its checksum, so that the checks behind the checksum are reached."""
    manifest = json.loads((folder / saved.MANIFEST).read_text())
    edit(manifest)
    manifest["module_sha256"] = saved._json_digest(manifest["module"])
    (folder / saved.MANIFEST).write_text(json.dumps(manifest))


def test_a_loaded_module_is_the_same_module(small, folder):
    loaded, ids = fxcompress.load(folder), tokens(3, 9)
    assert torch.equal(loaded(ids)["logits"], small(ids)["logits"])
    assert torch.equal(loaded(ids=ids, hidden=True, mask=None)["states"], small(ids, hidden=True)["states"])
    assert (loaded.report, loaded.plan) == (small.report, small.plan)
    assert sum(tensor.nbytes for tensor in [*loaded.parameters(), *loaded.buffers()]) == small.report.bytes


@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
def test_every_released_format_still_loads(version):
    folder = Path(__file__).parent / f"saved/version-{version}"
    loaded, recorded = fxcompress.load(folder), load_file(folder / "calls.safetensors")
    assert relative_error(loaded(recorded["ids"])["logits"], recorded["logits"]) < 1e-3
    assert relative_error(loaded(recorded["ids"], hidden=True)["states"], recorded["states"]) < 1e-3


def test_saved_sparse_attention_keeps_its_random_blocks():
    folder = Path(__file__).parent / "saved/version-1-attention"
    recorded = load_file(folder / "calls.safetensors")
    assert relative_error(fxcompress.load(folder)(recorded["x"], recorded["padding"]), recorded["out"]) < 1e-5


def test_saving_a_loaded_module_writes_the_same_weights(folder, tmp_path):
    fxcompress.save(fxcompress.load(folder), tmp_path / "again")
    assert weights_file(tmp_path / "again").name == weights_file(folder).name


def test_a_loaded_module_lists_the_calls_that_it_takes(folder):
    with pytest.raises(CaptureError, match=r"(?s)before saving.*\(ids: int64\[n0, n1\]\)"):
        fxcompress.load(folder)(tokens(2, 5), torch.ones(2, 5))


def test_a_new_process_needs_no_source_and_no_extras(tmp_path):
    model = Function(lambda self, x: Scores(y := self.body(x), y.argmax(-1)), body=mlp())
    small = fxcompress.compile(model, "int8", example_inputs=torch.ones(2, 64))
    fxcompress.save(small, tmp_path)
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'triton', 'onnx']));"  # importing them now fails
        "import torch, fxcompress; scores = fxcompress.load('.')(torch.ones(3, 64));"
        "print(type(scores).__name__, scores.logits.sum().item())"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert printed.stdout == f"Scores {small(torch.ones(3, 64)).logits.sum().item()}\n"
    assert "FusionWarning" not in printed.stderr


def test_odd_graphs_and_names_round_trip(tmp_path):
    def forward(self, x):
        y = self.parts['a"b\n'](x[:, : x.shape[1] // 2 + 1]) @ self.turned.T.view(64, 64)
        y = y.masked_fill(y > 0.5, -torch.inf).exp() + torch.tensor([1.0]).to(torch.float64)
        return {1: torch.cond(y.sum() > 0, torch.sin, torch.cos, (x,)), "y": y, "rest": (x.shape, 1e999)}

    parts = nn.ModuleDict({'a"b\n': nn.Linear(64, 64)})
    small = fxcompress.compile(Function(forward, parts=parts, turned=torch.randn(64, 64).T), NO_PLAN)
    expected = small(x := torch.randn(2, 6, 64))
    fxcompress.save(small, tmp_path)
    assert repr(fxcompress.load(tmp_path)(x)) == repr(expected)


def test_saving_again_replaces_only_the_module(folder):
    (folder / "notes.txt").write_text("mine")
    other = fxcompress.compile(mlp(), "int8", example_inputs=torch.randn(2, 64))
    fxcompress.save(other, folder)
    assert sorted(path.name for path in folder.iterdir()) == [saved.MANIFEST, "notes.txt", weights_file(folder).name]
    assert fxcompress.load(folder).report == other.report


@pytest.mark.parametrize("moves", [0, 1])
def test_an_interrupted_save_leaves_the_old_module(small, folder, monkeypatch, moves):
    publish, allowed = saved.publish, iter(range(moves))

    def failing(*paths):
        if next(allowed, None) is None:
            raise OSError("disk full")
        publish(*paths)

    monkeypatch.setattr(saved, "publish", failing)
    with pytest.raises(OSError, match="disk full"):
        fxcompress.save(fxcompress.compile(mlp(), "int8", example_inputs=torch.randn(2, 64)), folder)
    assert fxcompress.load(folder).report == small.report


def test_a_full_disk_is_named_and_changes_nothing(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    other = fxcompress.compile(mlp(), "int8", example_inputs=torch.randn(2, 64))
    with pytest.raises(OSError, match=r"left as it was.*too large"), full_disk():
        fxcompress.save(other, folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_killed_save_keeps_the_old_module_and_the_next_one_clears_up(small, folder):
    code = f"""
import os, signal, fxcompress
fxcompress.export.saved.publish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
fxcompress.save(fxcompress.load({str(Path(__file__).parent / "saved/version-1")!r}), {str(folder)!r})"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert len([*folder.rglob("weights*")]) == 2
    assert fxcompress.load(folder).report == small.report
    with staging(folder) as in_use:
        fxcompress.save(small, folder)
        assert in_use.is_dir()
    assert sorted(folder.iterdir()) == [folder / saved.MANIFEST, weights_file(folder)]


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", lambda data: data[:-100], "cut short or damaged"),
        ("*.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "cut short or damaged"),
        ("*.safetensors", None, "is missing"),
        ("*.json", lambda data: data[:-100], "cut short or is not JSON"),
        ("*.json", lambda data: data.replace(b"200x64", b"900x64"), "edited or damaged"),
        ("*.json", lambda data: data.replace(b'"version":1', b'"version":2'), "Upgrade fxcompress"),
        ("*.json", lambda data: b"{}", "format: Field required"),
        ("*.json", lambda data: b"[" * 100_000, "recursion"),
        ("*.json", None, "there is no"),
    ],
)
def test_damage_is_named(folder, pattern, damage, message):
    [path] = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(LoadError, match=message):
        fxcompress.load(folder)


def test_reformatted_json_still_loads(small, folder):
    path = folder / saved.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert fxcompress.load(folder).report == small.report


def test_a_tensor_of_the_wrong_shape_is_refused(folder):
    path = weights_file(folder)
    tensors = {
        name: (tensor[:-1] if name.endswith("scales") else tensor).clone() for name, tensor in load_file(path).items()
    }
    save_file(tensors, path)
    digest = saved._file_digest(path)
    path.rename(folder / f"weights-{digest[:16]}.safetensors")
    rewrite_manifest(folder, lambda manifest: manifest.update(weights_sha256=digest))
    with pytest.raises(LoadError, match="the scales of a"):
        fxcompress.load(folder)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("call_function", {"target": "os.path.exists"}, "allow_ops"),
        ("call_function", {"target": "aten.save.default"}, "not a tensor op"),
        ("call_function", {"target": "aten.from_file.default"}, "not a tensor op"),
        ("call_function", {"target": "aten.missing.default"}, "not registered"),
        ("call_function", {"name": "x = print(1); y"}, "should match pattern"),
        ("call_function", {"kwargs": {"a=print(1), b": 1}}, "should match pattern"),
        ("call_function", {"args": [{"node": "later"}]}, "refers to nothing known"),
        ("call_function", {"args": [{"class": "builtins:dict"}]}, "refers to nothing known"),
        ("call_function", {"op": "call_method"}, "Input should be"),
        ("get_attr", {"target": 'a"); print(1) #'}, "cannot name a tensor"),
        ("get_attr", {"target": "absent"}, "absent"),
    ],
)
def test_a_graph_holds_only_tensor_ops(folder, op, change, message):
    def edit(manifest):
        next(node for node in manifest["module"]["programs"][0]["graph"]["nodes"] if node["op"] == op).update(change)

    rewrite_manifest(folder, edit)
    with pytest.raises(LoadError, match=message):
        fxcompress.load(folder)


@pytest.mark.parametrize("name", ["this:Anything", "subprocess:Popen", "collections:defaultdict"])
def test_a_class_name_imports_and_builds_nothing(folder, name):
    rewrite_manifest(
        folder, lambda manifest: manifest["module"]["programs"][0]["outputs"]["children"][0].update(type=name)
    )
    result = fxcompress.load(folder)(tokens(2, 5))
    assert type(result).__base__ is fxcompress.export.classes.Fields
    assert result.logits is result["logits"] is result[0]
    assert "this" not in sys.modules


@torch.library.custom_op("saved_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


def test_the_users_own_ops_load_only_when_allowed(tmp_path):
    fxcompress.save(
        fxcompress.compile(Function(lambda _, x: double(x)), NO_PLAN, example_inputs=torch.ones(2)), tmp_path
    )
    with pytest.raises(LoadError, match=r"allow_ops=\['saved_test'\]"):
        fxcompress.load(tmp_path)
    assert fxcompress.load(tmp_path, allow_ops=["saved_test"])(torch.ones(3)).tolist() == [2, 2, 2]


def test_saved_narrow_formats_and_convolutions_keep_their_meaning():
    folder = Path(__file__).parent / "saved" / "version-1-quantization"
    recorded, loaded = load_file(folder / "calls.safetensors"), fxcompress.load(folder)
    assert relative_error(loaded(recorded["x"]), recorded["out"]) < 1e-3
    formats = [layer.format for layer in loaded.report.layers]
    assert formats == ["int8", "int3/32 asymmetric", "int2", "ternary/32", "binary"]
