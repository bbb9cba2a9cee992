"""Each feature through each interface, on models that nothing was tuned on, at a usual size and at ten times it."""

import subprocess
import sys
import time

import pytest
import real_models as zoo

import fxcompress
from fxcompress import KeepLayers, Plan, Prune, Quantize, SparseAttention
from fxcompress.measuring import latencies, runner

PLANS = {
    "int8": Plan.parse("int8"),
    "int4": Plan.parse("int4"),
    "pruned": Plan(KeepLayers(keep=0.8), *(Prune(unit=each, keep=0.5) for each in ("neurons", "heads")), Quantize()),
    "sparse": Plan(SparseAttention(mode="bigbird", block=16, num_random_blocks=1), Quantize()),
}


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


@pytest.fixture(scope="module", params=[zoo.MPNET, zoo.DISTILGPT2, zoo.DINOV2], ids=lambda name: name.split("/")[1])
def model(request):
    return zoo.load_model(request.param)


def batch(model, count=1):
    """One image, or 128 tokens, for each sample."""
    return zoo.inputs_for(model, count, 128) | ({"use_cache": False} if model.can_generate() else {})


@pytest.mark.parametrize("plan", PLANS)
def test_compile_call_save_and_load(model, plan, record, tmp_path):
    usual, large = batch(model), batch(model, 10)
    small, compiling = seconds(fxcompress.compile, model, PLANS[plan], calibration=[batch(model, 2)] * 4)
    first = seconds(small, **usual)[1]
    times = [
        latencies([runner(m, each, small.device) for m in (small, model)], 1, None, 2, 1) for each in (usual, large)
    ]
    saving = seconds(fxcompress.save, small, tmp_path, generation=False)[1]
    loaded, loading = seconds(fxcompress.load, tmp_path)
    figures = (
        f"compile {compiling:.1f} s, first call {first:.1f} s",
        *(f"{ours * 1e3:.1f} ms ({theirs / ours:.2f}x float)" for ours, theirs in times),
        f"save {saving:.1f} s, load {loading:.1f} s and its first call {seconds(loaded, **usual)[1]:.1f} s",
    )
    record(", ".join(figures), "faster than float", all(ours < theirs for ours, theirs in times))


def test_ten_times_the_calibration(model, record):
    few, many = (
        seconds(fxcompress.compile, model, PLANS["pruned"], calibration=[batch(model)] * count)[1] for count in (4, 40)
    )
    record(f"{few:.1f} s, then {many:.1f} s", "10x at most", many < 10 * few)


def test_export(model, record, tmp_path):
    small = fxcompress.compile(model, "int8", example_inputs=batch(model))
    record(f"{seconds(fxcompress.export_onnx, small, tmp_path / 'model.onnx')[1]:.1f} s")


def test_distill(model, record):
    taken = seconds(fxcompress.training.distill, model, PLANS["pruned"], [batch(model)] * 4, progress=False)[1]
    record(f"{taken:.1f} s with 4 steps")


def test_command_line(model, record, tmp_path):
    command = [sys.executable, "-m", "fxcompress", "compress", model.name_or_path, "-o", tmp_path]
    record(f"{seconds(subprocess.check_output, command)[1]:.1f} s")
