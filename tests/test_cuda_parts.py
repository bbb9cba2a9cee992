"""A fused graph's parts on CUDA against their references, which run on the CPU. Without a GPU they are interpreted."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
import transformers
from helpers import relative_error, slow, tokens
from random_formulas import GATE, GELU, LAYER_NORM, RESIDUAL, RMS_NORM, ROTARY, random_operands, written
from random_weights import random_weight

import fxcompress
from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels.formulas import COPY
from fxcompress.kernels.fused import Append, Attend, Part, Product, Round, Rows
from fxcompress.passes.fusion.fuse import fuse, runnable

pytest.importorskip("triton")

from gpu_steps import BF16, F16, F32
from test_cuda_builds import SM_80, SM_90, run_script
from test_cuda_kernels import assert_close, moved

from fxcompress.kernels.cuda import linear, parts, routes, tilings, timing
from fxcompress.kernels.cuda.parts import on_cuda

pytestmark = pytest.mark.usefixtures("gpu")

CROWDED = tilings.Tiling(128, 128, 64, warps=4, stages=2)
"""Its formula takes a share of the tokens at a time."""

each_type = pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)


def on_gpu(tensor):
    """With its strides and its offset, which `.cuda()` would drop."""
    if tensor is None:
        return None
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    return memory.cuda().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def check(part, *operands):
    found, expected = on_cuda(part)(*map(on_gpu, operands)), part(*operands)
    assert found.is_contiguous()
    tolerance = max(1e-5, torch.finfo(expected.dtype).eps)
    torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=1e-5, equal_nan=True)


class Layer:
    """A formula, a linear op and a formula."""

    def __init__(self, format, activations, dtype, leading=(3,), before=COPY, after=COPY):
        settings = (format := WeightFormat.parse(format)), ActivationFormat.parse(activations), dtype
        self.round, self.product = Round(*settings, before), Product(*settings, after)
        self.weight, self.bias = pack(random_weight(format)), torch.randn(format.rows).to(dtype)
        self.inputs = random_operands(before, (*leading, format.columns), dtype)
        self.others = random_operands(after, (*leading, format.rows), dtype)[1:]

    def expected(self):
        return self.product(self.round(self.weight, *self.inputs), self.weight, self.bias, *self.others)

    def rounded(self):
        return on_cuda(self.round)(moved(self.weight, str(self.round.format)), *map(on_gpu, self.inputs))

    def found(self, rounded=None):
        operands = moved(self.weight, str(self.product.format)), *map(on_gpu, (self.bias, *self.others))
        return on_cuda(self.product)(rounded or self.rounded(), *operands).cpu()

    def check(self, rounded=None):
        found, expected = self.found(rounded), self.expected()
        assert found.dtype == expected.dtype
        # Unless the inputs are quantized, they are rounded to their own type on the way, as in an unfused graph.
        tolerance = max(3e-3, 4 * torch.finfo(self.round.dtype).eps)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@each_type
@pytest.mark.parametrize("formula", [LAYER_NORM, ROTARY, GATE], ids=["norm", "rotary", "gate"])
def test_rows(formula, dtype):
    check(Rows(formula, dtype), *random_operands(formula, (2, 3, 2, 70), dtype))


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "max", "min", "sqrt", "tanh", "sigmoid", "erf"])
def test_each_op_is_accurate_at_any_size_and_keeps_nan(op):
    sizes = torch.cat([torch.logspace(-30, 30, 20), torch.linspace(0, 6, 49), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([sizes, -sizes])
    is_binary = op in ("add", "sub", "mul", "div", "max", "min")
    part = Rows(written(lambda x, y: x.apply(op, y)) if is_binary else written(lambda x: x.apply(op)), F32)
    operands = [x, x.roll(3)][: 1 + is_binary]
    found = on_cuda(part)(*map(on_gpu, operands)).cpu()
    torch.testing.assert_close(found, part(*operands), rtol=5e-6, atol=1e-37, equal_nan=True)


def test_operands_of_any_strides_types_and_broadcast_shapes():
    formula = written(
        lambda x, row, column, one: (x * row - column.apply("mean") + column / one).apply("min", torch.inf)
    )
    x = torch.randn(2, 5, 3, 67).half()[..., 1:].transpose(1, 2)
    check(
        Rows(formula, F32), x, torch.randn(3, 1, 132)[..., ::2], torch.randn(2, 1, 5, 1).bfloat16(), torch.tensor(3.0)
    )


@pytest.mark.parametrize("formula", [LAYER_NORM, ROTARY], ids=["norm", "rotary"])
def test_rows_wider_than_one_tile(formula):
    check(Rows(formula, F32), *random_operands(formula, (2, 8202), F32))


def test_a_nan_spoils_only_its_own_row_and_float16_results_stay_finite():
    x, gain = random_operands(RMS_NORM, (3, 40), F32)
    x[1, 39] = torch.nan
    check(Rows(RMS_NORM, F16), x, gain * 1e5)


@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32), (32,)])
def test_empty_inputs_and_lone_rows(shape):
    check(Rows(RMS_NORM, F16), *random_operands(RMS_NORM, shape, F16))
    for activations in ("int8", "float"):
        Layer("20x32 int8", activations, F16, shape[:-1], RMS_NORM, RESIDUAL).check()


@pytest.mark.parametrize(
    ("formula", "dtype", "past", "new"),
    [(ROTARY, BF16, 7, 2), (ROTARY, F32, 0, 3), (COPY, F16, 4, 0), (RMS_NORM, F16, 1, 1)],
    ids=str,
)
def test_append(formula, dtype, past, new):
    cache = torch.randn(2, past, 3, 24).to(dtype).transpose(1, 2)
    check(Append(formula), cache, *random_operands(formula, (2, 3, new, 24), dtype))


@pytest.mark.parametrize(
    ("scheme", "activations", "dtype", "before", "after"),
    [
        ("int8", "int8", BF16, LAYER_NORM, GELU),
        ("int8 asymmetric balanced", "int8", F32, RMS_NORM, RESIDUAL),
        ("int8", "int4 static 2.5", F16, GATE, COPY),
        ("int4/32 asymmetric", "int8/32", F16, LAYER_NORM, GATE),
        ("int4/32", "float", F32, ROTARY, GELU),
        ("int4/32", "float", BF16, RMS_NORM, GATE),
        ("int4/32", "float", F16, COPY, RESIDUAL),
        ("fp8", "fp8", F16, RMS_NORM, GATE),
    ],
    ids=str,
)
def test_a_formula_on_each_side_of_a_linear_op(scheme, activations, dtype, before, after):
    Layer(f"70x90 {scheme}", activations, dtype, (2, 2), before, after).check()


@pytest.mark.parametrize(
    ("scheme", "activations", "dtype", "chosen"),
    [
        ("int8", "float", BF16, [tilings.DENSE]),
        ("int8", "float", F16, [tilings.DENSE, CROWDED, CROWDED._replace(parts=2)]),
        slow("int4/32 balanced", "float", F32, None),
        slow("int8", "int8", F16, None),
    ],
)
def test_the_epilogue_is_on_every_route(scheme, activations, dtype, chosen):
    layer = Layer(f"70x130 {scheme}", activations, dtype, (101 if chosen else 197,), after=GATE)
    rounded = layer.rounded()
    problem = linear.problem_of(rounded.shape, dtype, torch.device("cuda", 0), f"70x130 {scheme}", activations)
    for tiling in chosen or tilings.candidates(problem):
        with mock.patch.object(parts, "tiling_for", return_value=tiling):
            layer.check(rounded)


@pytest.mark.parametrize("activations", ["int8", "float"])
def test_a_layer_with_strided_operands_of_other_types_and_no_bias(activations):
    after = written(lambda x, whole, row: x * whole + row)
    layer = Layer("40x64 int8", activations, F16, (2, 3), after=after)
    layer.product, layer.bias = dataclasses.replace(layer.product, dtype=F32), None
    layer.inputs = [torch.randn(3, 2, 65)[..., 1:].transpose(0, 1)]
    layer.others = [torch.randn(3, 2, 40).bfloat16().transpose(0, 1), torch.randn(1, 80)[:, ::2]]
    layer.check()


@pytest.mark.parametrize("activations", ["int8", slow("int8/16")])
def test_a_norm_wider_than_one_tile_is_rounded(activations):
    Layer("3x8210 int8", activations, F32, (1,), LAYER_NORM).check()


def test_siblings_share_one_rounding():
    first, second = (Layer(f"{rows}x64 int8 asymmetric", "int8", F32, before=RMS_NORM) for rows in (20, 70))
    second.inputs = first.inputs
    second.check(first.rounded())


def test_a_nan_goes_through_a_layer_in_its_own_row_only():
    layer = Layer("20x40 int8", "int8", F16, before=RMS_NORM, after=written(lambda x: x.apply("max", 0)))
    layer.inputs[0][1, 39] = torch.nan
    found = layer.found()
    assert found[1].isnan().all()
    assert_close(found[::2], layer.expected()[::2])


def test_a_product_takes_the_tiling_that_was_tuned_for_its_linear_op(monkeypatch):
    layer, seconds = Layer("20x300 int4/32", "float", F16, after=GELU), iter(range(9, 0, -1))
    layer.product = dataclasses.replace(layer.product, dtype=F32)
    monkeypatch.setattr(timing, "seconds_per_call", lambda *_: next(seconds))
    formats = "20x300 int4/32", "float"
    x = layer.inputs[0].cuda()
    with linear.Tuning():
        fxcompress.kernels.quantized_linear(x, moved(layer.weight, formats[0]), None, *formats)
    default, *_, fastest = tilings.candidates(linear.problem_of(x.shape, F16, x.device, *formats))
    with mock.patch.object(routes, "run_product", wraps=routes.run_product) as run_product:
        layer.check()
    assert run_product.call_args.args[1] == fastest != default


@pytest.mark.parametrize(
    ("mask_shape", "is_causal", "shared"),
    [(None, False, 2), (None, True, 2), ((2, 1, 1, 5), False, 2), ((1, 1, 5, 5), False, 1), ((2, 6, 1, 5), False, 6)],
)
def test_attention_never_leaves_grouped_heads_to_torchs_slow_path(mask_shape, is_causal, shared):
    part, mask = Attend(0.3, is_causal), mask_shape and torch.randn(mask_shape)
    operands = torch.randn(2, 5, 6, 16).transpose(1, 2), *torch.randn(2, 2, shared, 5, 16), mask
    functional = torch.nn.functional
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as attention:
        check(part, *operands)
    assert not attention.call_args_list[0].kwargs["enable_gqa"]


def test_bad_operands_never_reach_a_kernel():
    x, layer = torch.zeros(1, 2, 3, 64).cuda(), Layer("20x64 int8", "int8", F32)
    with pytest.raises(ValueError, match="another is on cpu"):
        on_cuda(Rows(RESIDUAL, F32))(x, torch.zeros(64))
    with pytest.raises(RuntimeError, match="broadcast"):
        on_cuda(Rows(RESIDUAL, F32))(x, x[..., :32])
    with pytest.raises(ValueError, match="1 to 4 axes"):
        on_cuda(Rows(COPY, F32))(x[None])
    with pytest.raises(ValueError, match="cannot be lengthened"):
        on_cuda(Append(COPY))(x[:, :1], x)
    with pytest.raises(ValueError, match="inputs of width 32"):
        Layer("20x32 int8", "int8", F32).found(layer.rounded())


@pytest.mark.parametrize(("plan", "dtype", "bound"), [("int8", F32, 0.01), slow("int4", BF16, 0.03)])
def test_a_fused_transformer_gives_the_unfused_results_also_in_a_cuda_graph(plan, dtype, bound):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval().to(dtype).cuda(), tokens(1, 4).cuda() % 64
    with torch.no_grad():
        arguments = {"input_ids": ids[:, 3:], "cache": model(ids[:, :3]).past_key_values}
    small = fxcompress.compile(model, plan, example_inputs=arguments)
    call = small.call_parameters.bind((), arguments)
    program, inputs = small.program_for(call), [each.contiguous() for each in call.leaves]
    fused = fuse(program)
    nodes = [node for node in fused.graph.nodes if isinstance(node.target, Part)]
    assert {type(node.target) for node in nodes} == {Rows, Append, Round, Product, Attend}
    fused = runnable(fused, program).module
    found, graph = fused(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = fused(*inputs)
    graph.replay()
    assert all(map(torch.equal, replayed, found))
    assert max(map(relative_error, found, program.module(*inputs))) < bound


@pytest.mark.parametrize(
    ("family", "capability", "shared_kib", "instructions"),
    [slow("fused", "9.0", 227, SM_90), slow("all_fused", "9.0", 227, SM_90), slow("all_fused", "8.0", 163, SM_80)],
)
def test_kernels_with_formulas_fit_the_gpu(tmp_path, family, capability, shared_kib, instructions):
    kernels = json.loads(run_script("tests/cuda_builds.py", family, capability, TRITON_CACHE_DIR=str(tmp_path)))
    assert {each["name"] for each in kernels} >= {"formula_kernel", "_stage_kernel", "product_kernel", "finish_kernel"}
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > shared_kib << 10] == []
    for kernel in (kernel for kernel in kernels if kernel["name"] == "product_kernel"):
        assert {instructions[kernel["type"]], "LDGSTS"} <= set(kernel["loop"]), kernel
        assert not {"LDG", "STS"} & set(kernel["loop"]), kernel
