"""Every instruction set, whether or not this machine can run it."""

import re

import pytest
import torch

from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels.convolution_call import Convolution
from fxcompress.kernels.cpu.attention_kernels import Backward, Forward, OneQuery
from fxcompress.kernels.cpu.attention_tiles import AttentionVariant
from fxcompress.kernels.cpu.convolution import convolution_variant
from fxcompress.kernels.cpu.convolution_kernel import generate_convolution
from fxcompress.kernels.cpu.dense_attention import Dense
from fxcompress.kernels.cpu.embedding import generate_embedding
from fxcompress.kernels.cpu.groupwise_kernel import GroupwiseKernel
from fxcompress.kernels.cpu.jit import assembly
from fxcompress.kernels.cpu.linear import linear_variant
from fxcompress.kernels.cpu.linear_kernel import generate_linear
from fxcompress.kernels.cpu.native.runner import generate_runner
from fxcompress.kernels.cpu.product_kernel import generate_product, with_unsigned_inputs
from fxcompress.kernels.cpu.pruned import pruned_variant
from fxcompress.kernels.cpu.pruned_kernel import generate_pruned
from fxcompress.kernels.cpu.rows_kernel import Reading, generate_round
from fxcompress.kernels.cpu.targets import TARGETS, host_target
from fxcompress.kernels.cpu.vector import Code
from fxcompress.kernels.formulas import Draft
from fxcompress.kernels.groupwise_call import Job, Scheme
from fxcompress.kernels.pruned_call import Formats

CASES = [
    ("avx512-vnni", "x86_64", r"vpdpbusd\s.*zmm", r"vfmadd\w+ps\s.*zmm", r"vpmaddubsw"),
    ("avx-vnni", "x86_64", r"\{vex\}\s+vpdpbusd\s.*ymm", r"vfmadd\w+ps\s.*ymm", r"zmm|vpmaddubsw"),
    ("avx2", "x86_64", r"vpmaddubsw\s.*ymm", r"vfmadd\w+ps\s.*ymm", r"zmm|vpdpbusd"),
    ("arm-dot", "aarch64", r"sdot\s+v\d+\.4s", r"fmla\s+v\d+\.4s", r"usdot|smmla"),
    ("portable", "x86_64", r"pmullw", r"mulps", r"[yz]mm"),
    ("portable", "aarch64", r"mul\s+v\d+\.8h", r"fmla\s+v\d+\.4s", r"sdot"),
]
CALL = r"\n\s+(callq?|blr?)\s"


@pytest.mark.parametrize(("name", "architecture", "integer", "real", "absent"), CASES)
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [("int8", "int8"), ("int4/32 asymmetric balanced", "int8/32"), ("int4", "float"), ("fp8", "fp8")],
)
def test_kernels_use_their_instructions_and_call_no_runtime(
    name, architecture, integer, real, absent, scheme, activations
):
    target, format = TARGETS[name], WeightFormat.parse(f"768x768 {scheme}")
    variant = linear_variant(target, format, ActivationFormat.parse(activations), torch.float16, 100)
    linear, embedding = (
        assembly(code, target, f"{architecture}-linux-gnu")
        for code in (generate_linear(variant), generate_embedding(variant.weight, torch.float16))
    )
    assert len(re.findall(integer if variant.inputs.integer else real, linear)) > 4 * variant.tile.tokens
    assert not re.search(f"{absent}|{CALL}", linear + embedding)


@pytest.mark.parametrize(("name", "architecture", "_", "real", "absent"), CASES)
def test_attention_kernels_are_vector_code_and_call_no_runtime(name, architecture, _, real, absent):
    variant = AttentionVariant(TARGETS[name], torch.float16, 16, 16, 32, 32, torch.bool, torch.bfloat16)
    for generator in (Forward, OneQuery, Backward):
        listing = assembly(generator(variant).code, TARGETS[name], f"{architecture}-linux-gnu")
        assert len(re.findall(real, listing)) > 16
        assert not re.search(f"{absent}|{CALL}", listing)


@pytest.mark.parametrize(("name", "architecture", "integer", "real", "absent"), CASES)
@pytest.mark.parametrize(
    ("texts", "tokens"),
    [
        (("64x768 80:768 tiles", "64x80 int4/32", "int8"), 99),
        (("64x768 80:768", "float", "float"), 99),
        (("64x768 2:4", "64x384 int8", "float"), 1),
    ],
)
def test_pruned_kernels_are_vector_code_and_call_no_runtime(name, architecture, integer, real, absent, texts, tokens):
    variant = pruned_variant(TARGETS[name], Formats.parse(*texts), torch.float16, tokens)
    listing = assembly(generate_pruned(variant), TARGETS[name], f"{architecture}-linux-gnu")
    assert len(re.findall(integer if texts[2] == "int8" else real, listing)) >= 8
    assert not re.search(f"{absent}|{CALL}", listing)


@pytest.mark.parametrize(("name", "architecture", "integer", "_", "absent"), CASES)
def test_convolutions_and_quantizers_call_no_runtime(name, architecture, integer, _, absent):
    target, window = TARGETS[name], "3x3 stride 1x1 pad 1x1 and 1x1 dilation 1x1 groups 1"
    codes = [
        generate_convolution(
            convolution_variant(target, Convolution.parse(window, "64x576 int3/32", "int8"), torch.float32)
        )
    ]
    for op in ("quantize", "dequantize", "fake_quantize"):
        job = Job(op, Scheme(4, False), torch.float16, is_packed=True, is_stochastic=True)
        codes.append(GroupwiseKernel(job, 16, True, Code(target.converts_halves)).code)
    listing = "".join(assembly(code, target, f"{architecture}-linux-gnu") for code in codes)
    assert len(re.findall(integer, listing)) > 16
    assert not re.search(f"{absent}|{CALL}", listing)


def test_an_unknown_target_is_an_error(monkeypatch):
    monkeypatch.setenv("FXCOMPRESS_CPU", "avx3")
    with pytest.raises(ValueError, match=r"runs only: .*portable"):
        host_target.__wrapped__()


@pytest.mark.parametrize(("name", "architecture", "integer", "real", "absent"), CASES)
def test_fused_parts_are_vector_code_and_call_no_runtime(name, architecture, integer, real, absent):
    target, draft, half = TARGETS[name], Draft(), torch.float16
    x = draft.read(0).apply("erf").apply("tanh").apply("sigmoid").apply("max", draft.read(1))
    pointwise, by_rows = draft.finish(x), draft.finish(x.apply("mean").rsqrt() * draft.read(1, "turned"))
    plain = linear_variant(target, WeightFormat.parse("64x64 int4/32"), ActivationFormat(True), half, 100)
    variant, reading = with_unsigned_inputs(plain, False), Reading(by_rows, (half, half), (False, False), False)
    for code, wanted in (
        (generate_product(variant, pointwise, (half, half)), integer),
        (generate_round(reading, variant), real),
        (Dense(AttentionVariant(target, half, 16, 32, 32, 32, None, torch.bool)).code, real),
    ):
        listing = assembly(code, target, f"{architecture}-linux-gnu")
        assert re.search(wanted, listing)
        assert not re.search(f"{absent}|{CALL}", listing)
    assert re.search("lock|ldadd|ldx|ldax", assembly(generate_runner(target), target, f"{architecture}-linux-gnu"))
