"""What the default CUDA kernels compile to, and the script that checks them on a GPU. Neither needs one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import slow

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]
SM_80 = {"torch.float16": "HMMA", "torch.bfloat16": "HMMA", "torch.int8": "IMMA"}
SM_90 = {"torch.float16": "HGMMA", "torch.bfloat16": "HGMMA", "torch.int8": "IGMMA", "torch.float8_e4m3fn": "QGMMA"}


def run_script(script, *arguments, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | settings
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tools"), *sys.path])
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("capability", "shared_kib", "instructions"), [slow("8.0", 163, SM_80), slow("9.0", 227, SM_90)]
)
def test_default_kernels_use_tensor_cores_and_fit_the_gpu(tmp_path, capability, shared_kib, instructions):
    kernels = json.loads(run_script("tests/cuda_builds.py", "linear", capability, TRITON_CACHE_DIR=str(tmp_path)))
    assert {kernel["name"] for kernel in kernels} == {
        "product_kernel",
        "finish_kernel",
        "_stage_kernel",
        "_rows_kernel",
    }
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > shared_kib << 10] == []
    products = [kernel for kernel in kernels if kernel["name"] == "product_kernel"]
    assert {kernel["type"] for kernel in products} == set(instructions)
    for kernel in products:
        assert {instructions[kernel["type"]], "LDGSTS"} <= set(kernel["loop"]), kernel
        # Every load is asynchronous, and dequantized weights never leave the registers.
        assert not {"LDG", "STS"} & set(kernel["loop"]), kernel
        assert not kernel["races"], "a step ends while the tensor cores still read its registers"
        assert "int4" not in kernel["case"] or not {"I2F", "I2FP"} & set(kernel["loop"]), kernel


@pytest.mark.parametrize(("capability", "shared_kib"), [slow("8.0", 99), slow("9.0", 227)])
def test_attention_kernels_use_tensor_cores_and_fit_the_gpu(tmp_path, capability, shared_kib):
    """The kernels for sm_80 also serve sm_86 and sm_89, which have less shared memory."""
    kernels = json.loads(run_script("tests/cuda_builds.py", "attention", capability, TRITON_CACHE_DIR=str(tmp_path)))
    assert {kernel["name"] for kernel in kernels} == {"attention_kernel", "attention_gradient_kernel", "merge_kernel"}
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > shared_kib << 10] == []
    for kernel in (kernel for kernel in kernels if kernel["name"] != "merge_kernel"):
        assert "LDGSTS" in kernel["loop"], kernel
        assert {"HMMA", "HGMMA"} & set(kernel["loop"]), kernel
    assert any("HGMMA" in kernel["loop"] for kernel in kernels) == (capability == "9.0")


@pytest.mark.parametrize("capability", [slow("8.0"), slow("9.0")])
def test_pruned_kernels_fit_the_gpu_and_tiles_use_tensor_cores(tmp_path, capability):
    kernels = json.loads(run_script("tests/cuda_builds.py", "pruned", capability, TRITON_CACHE_DIR=str(tmp_path)))
    assert {kernel["name"] for kernel in kernels} == {"product_kernel", "expansion_kernel"}
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > 99 << 10] == []
    for kernel in (kernel for kernel in kernels if kernel["name"] == "product_kernel"):
        assert ("HMMA" in kernel["loop"]) == ("tiles" in kernel["case"]), kernel


@pytest.mark.parametrize(
    ("capability", "shared_kib", "instructions"), [slow("8.0", 163, SM_80), slow("9.0", 227, SM_90)]
)
def test_narrow_formats_convolutions_and_quantizers_fit_the_gpu(tmp_path, capability, shared_kib, instructions):
    kernels = json.loads(run_script("tests/cuda_builds.py", "narrow", capability, TRITON_CACHE_DIR=str(tmp_path)))
    assert {kernel["name"] for kernel in kernels} >= {"product_kernel", "_stage_kernel", "groupwise_kernel"}
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > shared_kib << 10] == []
    for kernel in (kernel for kernel in kernels if kernel["name"] == "product_kernel"):
        assert {instructions[kernel["type"]], "LDGSTS"} <= set(kernel["loop"]), kernel
        assert "STS" not in kernel["loop"], kernel


@pytest.mark.parametrize("capability", [slow("8.0"), slow("9.0")])
def test_the_optimizers_kernels_keep_everything_in_registers(tmp_path, capability):
    kernels = json.loads(run_script("tests/cuda_builds.py", "sweep", capability, TRITON_CACHE_DIR=str(tmp_path)))
    assert {kernel["name"] for kernel in kernels} == {"sweep_kernel"}
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > 128] == []


def test_the_gpu_check_runs_every_step():
    table = run_script("tools/gpu_check.py", "--simulated")
    assert "FAILED" not in table
    assert re.search(
        r"(?s)simulated sm_90.*right.*2\.8x.*0\.75x.*1\.5x.*2\.3x.*1\.2x FlexAttention.*pruned.*cuDNN", table
    )
