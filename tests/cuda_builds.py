"""Build the kernels of every default configuration for one GPU, and print what is in them as JSON.

This needs no GPU. It runs as a script because Triton cannot compile in a process in which it interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from gpu_optimizers import trained
from random_attention import random_call
from random_formulas import GATE, GELU, LAYER_NORM, RESIDUAL, RMS_NORM, ROTARY, random_operands, written
from simulated_gpu import properties
from triton.backends.compiler import GPUTarget

from fxcompress.formats.fragments import layout_of
from fxcompress.formats.pruned import SparseFormat
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels.convolution_call import Convolution
from fxcompress.kernels.cpu import sweep as cpu_sweep
from fxcompress.kernels.cuda import attention, convolution, embedding, groupwise, pruned, routes, rows, sweep, tilings
from fxcompress.kernels.cuda.attention_work import default_tiling
from fxcompress.kernels.cuda.formulas import Source
from fxcompress.kernels.cuda.results import Epilogue
from fxcompress.kernels.groupwise_call import Backend
from fxcompress.kernels.pruned_call import Formats
from fxcompress.optim import OnebitLamb, ZeroOneAdam

CASES = [
    ("8192x8192 int4/128", "float", torch.bfloat16),
    ("1030x2090 int4/32 asymmetric balanced", "int8/32", torch.float32),
    ("8192x8192 int8", "float", torch.float16),
    ("8192x8192 int8", "int8", torch.bfloat16),
    ("4096x4096 fp8", "fp8", torch.bfloat16),
    ("8192x8192 int4/32 asymmetric", "float", torch.float16),
    ("50257x3080 int8 asymmetric balanced", "int8", torch.float32),
    ("8192x8192 int8/48 asymmetric", "float", torch.bfloat16),
    ("8192x8192 fp8/64", "float", torch.bfloat16),
]
PRUNED_CASES = [
    ("8192x8192 816:8192 tiles", None, torch.bfloat16),
    ("1030x2090 512:2090 tiles", "int4/32 asymmetric", torch.float32),
    ("8192x8192 832:8192", "int8", torch.float16),
    ("8192x8192 2:4", None, torch.float16),
]
FUSED_CASES = [
    ("8192x8192 int8", "int8", torch.bfloat16, LAYER_NORM, GATE),
    ("8192x8192 int8 asymmetric", "int8", torch.float16, RMS_NORM, GELU),
    ("8192x8192 int4/128", "float", torch.bfloat16, RMS_NORM, GATE),
    ("4096x4096 fp8", "fp8", torch.float16, RMS_NORM, RESIDUAL),
    ("1030x14336 int4/32 asymmetric balanced", "int8/32", torch.float32, LAYER_NORM, GATE),
]
_BF16 = {"dtype": torch.bfloat16, "sizes": (64, 64)}
_CAUSAL = {"reach": (0, None, 0), "padding": "bool", "heads": (4, 2)}
ATTENTION_CASES = [
    *({**_BF16, "block": block} for block in (16, 32, 64, 128)),
    *({**_CAUSAL, "dtype": torch.float16, "sizes": (128, 128), "block": block} for block in (16, 128)),
    {**_BF16, **_CAUSAL, "block": 64, "queries": 1, "reach": (4095, None, 0)},
    {**_BF16, "block": 64, "bias": "float", "padding": "float"},
    {**_BF16, "block": 64, "sizes": (256, 256)},
    {"dtype": torch.float32, "sizes": (64, 64), "block": 64, "padding": "bool"},
]


def longest_loop(listing):
    lines = listing.splitlines()
    labels = {line.strip(":"): number for number, line in enumerate(lines) if line.startswith(".L_")}
    jumps = [(re.search(r"BRA.*\((\.L_\w+)\)", line), number) for number, line in enumerate(lines)]
    return "\n".join(max((lines[labels[jump[1]] : end] for jump, end in jumps if jump), key=len, default=[]))


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )
    loop = longest_loop(listing)
    return {
        "name": kernel.name,
        "races": bool(
            re.search(r"GMMA\S* R\d+, R\d+", loop) and not re.search(r"gsb0, 0x0 ", loop.rpartition("GMMA")[2])
        ),
        "shared": kernel.metadata.shared,
        "spills": len(re.findall(r"\s(LDL|STL)\b", listing)),
        "loop": Counter(re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z0-9]+)", loop)),
    }


def linear_launches(gpu):
    for text, activations, dtype in CASES:
        format = WeightFormat.parse(text)
        weight, bias = torch.empty(layout_of(format).shape, dtype=torch.int32), torch.empty(format.rows, dtype=dtype)
        for tokens in sorted(set(map(tilings.token_class, range(1, 10_000)))):
            problem = tilings.Problem(gpu, format, ActivationFormat.parse(activations), dtype, tokens)
            yield {"case": f"{text}, {activations}, {tokens}", "type": str(problem.staged_type or dtype)}
            x = torch.empty(tokens, format.columns, dtype=dtype)
            routes.run_linear(problem, tilings.candidates(problem)[0], x, weight, bias)
        embedding.float_rows(weight, layout_of(format), dtype, torch.empty(5, dtype=torch.long))


def narrow_launches(gpu):
    for text in ("4096x4100 int3/64 asymmetric", "4096x4096 int2/32 asymmetric", "4096x4096 binary/128"):
        format, dtype = WeightFormat.parse(text), torch.bfloat16
        weight = torch.empty(layout_of(format).shape, dtype=torch.int32)
        for tokens in (16, 512):
            problem = tilings.Problem(gpu, format, ActivationFormat(quantized=False), dtype, tokens)
            yield {"case": f"{text}, {tokens}", "type": str(dtype)}
            routes.run_linear(
                problem, tilings.candidates(problem)[0], torch.empty(tokens, format.columns, dtype=dtype), weight, None
            )
    embedding.float_rows(weight, layout_of(format), dtype)
    for groups, activations in ((1, "int8"), (2, "int8 static 2.5")):
        formats = Convolution.parse(
            f"3x3 stride 2x2 pad 1x1 and 1x1 dilation 1x1 groups {groups}", "256x1152 int8", activations
        )
        x, out = torch.empty(8, 56, 56, 128 * groups, dtype=dtype), torch.empty(8 * 28 * 28, 256, dtype=dtype)
        yield {"case": f"convolution, {activations}", "type": "torch.int8"}
        problem = tilings.Problem(gpu, formats.format, formats.activations, dtype, tilings.token_class(len(out)))
        convolution.run_convolution(
            problem, formats, x, torch.empty(layout_of(formats.format).shape, dtype=torch.int32), out[0], out
        )
    backend, x = Backend(groupwise.run_groupwise, lambda _: 1), torch.empty(64, 4096, dtype=dtype)
    for groups, bits, symmetric in ((64, 8, True), (8192, 4, False)):
        yield {"case": f"{groups} groups, {bits} bits", "type": str(dtype)}
        backend.dequantize(*backend.quantize(x, groups, bits, symmetric), bits, dtype)
        backend.fake_quantize(x, groups, bits, symmetric, None, torch.empty((), dtype=torch.int32))
    backend.fake_quantize(x, 64, 2, True, None, None)
    backend.fake_quantize(x, 1, 8, False, torch.empty(1, 2), None)


def attention_launches(gpu):
    for settings in ATTENTION_CASES:
        call = random_call(**{"queries": 4096, "keys": 4096, "device": "meta"} | settings).for_kernel()
        yield {"case": str(settings), "type": str(call.query.dtype)}
        out, statistics = call.results()
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=False):
            attention.run_forward(call, default_tiling(call, gpu, is_backward=False), out, statistics)
            if call.query.shape[2] > 1:
                attention.run_backward(call, default_tiling(call, gpu, is_backward=True), out, out, statistics)


def pruned_launches(gpu):
    for sparsity, scheme, dtype in PRUNED_CASES:
        sparse = SparseFormat.parse(sparsity)
        formats = Formats.parse(sparsity, f"{sparse.rows}x{sparse.slots} {scheme}" if scheme else "float", "float")
        shape, kind = (layout_of(formats.values).shape, torch.int32) if scheme else (sparse.float_shape, dtype)
        weight, indices = torch.empty(shape, dtype=kind), torch.empty(sparse.index_shape, dtype=torch.int32)
        yield {"case": f"{sparsity}, {scheme}", "type": str(dtype)}
        pruned.expanded(formats, weight, indices, dtype)
        for tokens in (1, 64):
            x, out = torch.empty(tokens, sparse.columns, dtype=dtype), torch.empty(tokens, sparse.rows, dtype=dtype)
            pruned.run_product(formats, x, weight, indices, out[0], out)


def fused_launches(gpu, cases=FUSED_CASES[:1], token_counts=(1, 512)):
    yield {"case": "rotary", "type": "torch.bfloat16"}
    operands = random_operands(ROTARY, (2, 8, 5, 128), torch.bfloat16)
    rows.run_rows(Source.of(ROTARY, operands), torch.bfloat16, past=operands[0])
    others = written(lambda x: x.apply("max", -3).apply("min", float("inf")).apply("tanh"))
    rows.run_rows(Source.of(others, [torch.empty(3, 1001)]), torch.float16)
    for text, activations, dtype, before, after in cases:
        format = WeightFormat.parse(text)
        weight, bias = torch.empty(layout_of(format).shape, dtype=torch.int32), torch.empty(format.rows, dtype=dtype)
        for tokens in token_counts:
            problem = tilings.Problem(
                gpu, format, ActivationFormat.parse(activations), dtype, tilings.token_class(tokens)
            )
            yield {"case": f"{text}, {activations}, {tokens}, {after}", "type": str(problem.staged_type or dtype)}
            source = Source.of(before, random_operands(before, (tokens, format.columns), dtype))
            epilogue = Epilogue(after, random_operands(after, (tokens, format.rows), dtype)[1:])
            inputs = routes.prepare(problem, source, weight)
            routes.multiply(problem, tilings.candidates(problem)[0], inputs, weight, bias, dtype, epilogue)


def all_fused_launches(gpu):
    return fused_launches(gpu, FUSED_CASES, (1, 32, 64, 128, 256, 512, 4096))


def sweep_launches(gpu):
    """The sweeps are those that run on the CPU."""
    with torch.device("cpu"), mock.patch.object(cpu_sweep, "run_sweep", wraps=cpu_sweep.run_sweep) as run:
        for kind, dtype in ((OnebitLamb, torch.bfloat16), (ZeroOneAdam, torch.float32)):
            trained(kind, [(40,)], dtype, "cpu", steps=4)
        sweeps = dict.fromkeys(call.args[0] for call in run.call_args_list)
    for each in sweeps:
        yield {"case": " ".join(each.names), "type": ""}
        table = torch.empty(4, 4, dtype=torch.int64)
        sweep.launch(each, table, table, torch.empty(3, 4), 64)


def builds(family, capability):
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    with mock.patch("torch.cuda.get_device_properties", return_value=properties(capability)):
        gpu = tilings.gpu_of(torch.device("cuda"))
    built, labels, launch = {}, {}, triton.JITFunction.run

    def build_only(function, *args, **options):
        kernel = launch(function, *args, **options | {"warmup": True})
        if kernel.hash not in built:
            built[kernel.hash] = describe(kernel) | labels

    with mock.patch.object(triton.JITFunction, "run", build_only), torch.device("meta"):
        for each in globals()[f"{family}_launches"](gpu):
            labels.update(each)
    return list(built.values())


if __name__ == "__main__":
    print(json.dumps(builds(sys.argv[1], tuple(map(int, sys.argv[2].split("."))))))
