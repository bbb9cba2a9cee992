"""Compile, save, load, first call and export of a 135M model, each in a new process."""

import pytest
import real_models as zoo
from lifecycle import stage


@pytest.mark.parametrize("plan", ["int8", "int4", "sparse"])
def test_smollm2(benchmark, record, tmp_path, plan):
    if plan == "sparse":
        plan = tmp_path / "plan.yaml"
        plan.write_text("steps: [quantize: {}, sparse_attention: {mode: bigbird, block: 64, num_random_blocks: 1}]")
    figures = benchmark.pedantic(lambda: stage("compile", tmp_path, zoo.SMOLLM2, plan) | stage("load", tmp_path))
    benchmark.extra_info.update(figures := figures | stage("export", tmp_path))
    measured = ", ".join(f"{name} {value:.2f}{'x' if name == 'memory' else ' s'}" for name, value in figures.items())
    record(measured, "30 s, 2x, load 3 s", figures["compile"] < 30 and figures["memory"] < 2 and figures["load"] < 3)
