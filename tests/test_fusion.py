"""Fused graphs give what their unfused form gives, and are as few calls as promised."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import NO_PLAN, WEIGHT_ONLY, Function, mlp, relative_error, slow
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxcompress
from fxcompress.graph.structure import Flattened
from fxcompress.kernels import fused
from fxcompress.kernels.cpu.native.stretch import Stretch
from fxcompress.passes.fusion.fuse import fuse, runnable

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}


def tiny(kind, task, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings, initializer_range=0.1)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def parts(small, kind=fused.Part):
    return [node for node in fuse(small.programs[-1]).graph.nodes if isinstance(node.target, kind)]


def native_calls(small):
    program = small.programs[-1]
    return sum(isinstance(node.target, Stretch) for node in runnable(fuse(program), program).module.graph.nodes)


def assert_keeps_the_result(small, *args, tolerance=1e-5, **kwargs):
    found, expected = (
        Flattened(small.use_fusion(enabled)(*copy.deepcopy(args), **copy.deepcopy(kwargs))) for enabled in (True, False)
    )
    small.use_fusion()
    assert found.structure == expected.structure
    assert max(map(relative_error, found.leaves, expected.leaves)) < tolerance


def padded(lengths, width):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1, 128, mask.shape) * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize(
    "kind", ["llama", *map(slow, ["gpt2", "qwen3", "gemma2", "gpt_neox", "phi", "opt", "mistral"])]
)
def test_decoders_with_a_cache(kind):
    model = tiny(kind, "CausalLM", sliding_window=8) if kind == "mistral" else tiny(kind, "CausalLM")
    small, inputs = fxcompress.compile(model, WEIGHT_ONLY), padded([7, 4], 7)
    mask, cache = inputs["attention_mask"].flip(1), transformers.DynamicCache(config=model.config)
    for ids in (inputs["input_ids"], *torch.randint(128, (3, 2, 1))):
        call = {"input_ids": ids, "attention_mask": mask, "cache": cache, "logits_to_keep": 1}
        assert_keeps_the_result(small, **call)
        small(**call)
        mask = F.pad(mask, (0, 1), value=1)
    if kind in ("llama", "gpt2", "qwen3"):
        assert native_calls(small) == 1
        assert len(parts(small, fused.Append)) == 4


def test_siblings_share_their_rounding_and_no_pointwise_op_is_left_alone():
    plan = fxcompress.Quantize(activations="int8", scaling="none")
    small = fxcompress.compile(
        tiny("llama", "CausalLM"), plan, example_inputs={"input_ids": torch.ones(2, 5).long(), "use_cache": False}
    )
    assert (len(parts(small, fused.Round)), len(parts(small, fused.Product))) == (2 * 4 + 1, 2 * 7 + 1)
    assert {str(node.target.formula) for node in parts(small, fused.Rows)} == {"mul turned mul add"}


@pytest.fixture(scope="module")
def classifier():
    model = tiny("bert", "SequenceClassification", num_hidden_layers=3)
    return fxcompress.compile(model, WEIGHT_ONLY, example_inputs=padded([5, 3], 5))


def test_a_classifier_skips_padding_in_every_layer(classifier):
    whole = [node for node in parts(classifier, fused.Product) if not isinstance(node.meta["val"].shape[-2], int)]
    assert sum("live" in node.kwargs for node in whole) == 2 * 6 + 2


@settings(max_examples=15)
@given(
    st.integers(1, 40).flatmap(
        lambda n: st.lists(st.lists(st.booleans(), min_size=n, max_size=n), min_size=1, max_size=4)
    )
)
def test_any_mask_gives_the_same_classes(classifier, rows):
    mask = torch.tensor(rows).long()
    assert_keeps_the_result(classifier, input_ids=torch.randint(128, mask.shape), attention_mask=mask)


@pytest.mark.parametrize("reader", [lambda states: states, lambda states: states[:, -1], lambda states: states.mean(1)])
def test_padding_that_reaches_a_result_is_computed(reader):
    model = Function(lambda self, **inputs: reader(self.body(**inputs)[0]), body=tiny("bert", "MaskedLM").bert)
    small = fxcompress.compile(model, WEIGHT_ONLY)
    assert_keeps_the_result(small, **padded([9, 2, 5], 9))
    assert not any(node.target.skips_queries for node in parts(small, fused.Attend))


@pytest.mark.parametrize("plan", ["int8", slow("int4"), slow("fp8")])
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float16), torch.bfloat16])
def test_fusion_adds_no_error(plan, dtype):
    model, inputs = tiny("bert", "SequenceClassification", num_labels=32), padded([30, 12, 21, 3], 30)
    expected, small = model(**inputs).logits, fxcompress.compile(copy.deepcopy(model).to(dtype), plan)
    errors = [relative_error(small.use_fusion(enabled)(**inputs).logits, expected) for enabled in (True, False)]
    assert errors[0] < 1.3 * errors[1]


def write_between(self, x):
    y = self.a(x)
    z = self.a(y).relu()
    y[:, 0] += 1
    return z + self.a(y) * 2


def write_to_input(self, x):
    y = self.a(x * 2)
    x.add_(1)
    return y, self.a(x)


@pytest.mark.parametrize(
    "function",
    [
        write_between,
        write_to_input,
        lambda self, x: ((y := self.a(x))[:, 1:], y.transpose(0, 1), F.gelu(y, approximate="tanh")),
        lambda self, x: self.a(self.a(x).cumsum(1)) + self.a(x.flip(0)),
        lambda self, x: self.a(self.a(y := self.a(x)[:, 1:]).cumsum(1)) + self.b(y),
        lambda self, x: self.a(self.a(x).transpose(0, 1).reshape(-1, 64)),
        lambda self, x: self.a(x)[..., :1].reshape(1, -1) * 2 + 1,
        lambda self, x: self.a(x) * x[:, :1] + x.mean(-1, keepdim=True) - x[0, 0, 0],
        lambda self, x: torch.sub((y := self.a(x)).chunk(2, -1)[0], y[..., 32:], alpha=3).clamp(-1, None) ** 3,
        lambda self, x: F.layer_norm(self.a(x), [64]) + F.rms_norm(x, [64]) + F.rms_norm(x, [64], eps=0.1) ** 2,
        lambda self, x: self.a(x[None, None]).relu() + self.a(x[0, 0]) + self.a(x.double().float() / 3),
        lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [self.a(x)]) * x.shape[1],
        lambda self, x: self.a(x[x[..., 0] > 0]).tanh(),
    ],
)
def test_graphs_of_other_shapes(function, tmp_path):
    small = fxcompress.compile(Function(function, a=nn.Linear(64, 64), b=nn.Linear(64, 64)), WEIGHT_ONLY)
    assert_keeps_the_result(small, torch.randn(3, 5, 64))
    assert_keeps_the_result(small, torch.randn(7, 64, 2).transpose(1, 2))
    fxcompress.save(small, tmp_path)
    assert_keeps_the_result(fxcompress.load(tmp_path), torch.randn(3, 5, 64))


def test_a_float_model_in_16_bits_rounds_as_it_did():
    model, ids = tiny("llama", "CausalLM").bfloat16(), torch.randint(128, (2, 9))
    assert torch.equal(fxcompress.compile(model, NO_PLAN)(ids).logits, model(ids).logits)


def test_threads_and_later_calls_leave_results_alone(classifier, threads):
    threads(2)
    batches = [padded([length, 2], length) for length in (3, 9, 30, 30, 64) * 4]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: classifier(**batch).logits, batches))
    assert all(torch.equal(found, classifier(**batch).logits) for found, batch in zip(results, batches, strict=True))


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_are_used(assign):
    x = torch.randn(3, 64)
    small, other = (fxcompress.compile(mlp(), WEIGHT_ONLY, example_inputs=x) for _ in range(2))
    small(x)
    small.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(small.share_memory()(x), other(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_tracers_see_the_ops():
    small, (x, other) = fxcompress.compile(mlp(), WEIGHT_ONLY), torch.randn(2, 3, 64)
    small(x)
    for traced in (make_fx(small)(x), torch.jit.trace(lambda x: small(x), x), torch.vmap(lambda x: small(x[None])[0])):
        torch.testing.assert_close(traced(other), small(other))


def test_an_edited_graph_is_fused_again():
    small, x = fxcompress.compile(mlp(), WEIGHT_ONLY), torch.randn(3, 64)
    before = small(x)
    [gelu] = small.graph_module.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)
    gelu.target = torch.ops.aten.relu.default
    small.graph_module.recompile()
    assert relative_error(small(x), before) > 0.01
