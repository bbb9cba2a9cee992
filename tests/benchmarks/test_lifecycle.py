"""Compile, save, load, first call and export of a 135M model, each in a new process."""

import pytest
import real_models as zoo
from lifecycle import stage

PLANS = {
    "sparse": "steps: [quantize: {}, sparse_attention: {mode: bigbird, block: 64, num_random_blocks: 1}]",
    "pruned": "steps: [quantize: {}, prune: {unit: neurons, keep: 0.5}, prune: {unit: blocks, keep: 0.25}]",
}


@pytest.mark.parametrize("plan", ["int8", "int4", *PLANS])
def test_smollm2(benchmark, record, tmp_path, plan):
    if plan in PLANS:
        (tmp_path / "plan.yaml").write_text(PLANS[plan])
        plan = tmp_path / "plan.yaml"
    figures = benchmark.pedantic(lambda: stage("compile", tmp_path, zoo.SMOLLM2, plan) | stage("load", tmp_path))
    benchmark.extra_info.update(figures := figures | stage("export", tmp_path))
    measured = ", ".join(f"{name} {value:.2f}{'x' if name == 'memory' else ' s'}" for name, value in figures.items())
    record(measured, "30 s, 2x, load 3 s", figures["compile"] < 30 and figures["memory"] < 2 and figures["load"] < 3)


def test_calibration_memory_does_not_grow_with_the_data(record):
    few, many = (stage("calibrate", zoo.MINILM, str(count)) for count in (20, 200))
    figures = (f"{each['compile']:.1f} s and {each['memory'] / 1e6:.0f} MB" for each in (few, many))
    record(", then ".join(figures), "the same memory", many["memory"] < 1.1 * few["memory"])
