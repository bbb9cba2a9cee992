"""Fused parts on the CPU, against their references, and the runner's promises about threads and caches."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import random_weight
from torch.fx import Graph

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.formats.headroom import has_small_pairs
from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels import fused
from fxcompress.kernels.cpu.native.stretch import Stretch
from fxcompress.kernels.formulas import COPY, Draft


def formula(function):
    draft = Draft()
    return draft.finish(function(*map(draft.read, range(function.__code__.co_argcount))))


NORM = formula(lambda x, w: (x - x.apply("mean")) * ((x * x).apply("mean") + 1e-5).rsqrt() * w)
GATE = formula(lambda x, gate: gate * gate.apply("sigmoid") * x)
ROTARY = formula(lambda x, cos, sin: x * cos + x.draft.read(0, "turned") * sin)


class Native:
    """`write` gets a function that calls a part, and the tensors. `loose` maps an input to the axis of its length."""

    def __init__(self, write, count, loose=None):
        graph, self.write = Graph(), write
        inputs = [graph.placeholder(f"x{at}") for at in range(count)]
        result = write(lambda part, *args, **kwargs: graph.call_function(part, args, kwargs), *inputs)
        graph.output([result])
        self.run = Stretch(graph, {}, [], {inputs[at]: axis for at, axis in (loose or {}).items()})

    def reference(self, *tensors):
        return self.write(lambda part, *args, **kwargs: part(*args, **kwargs), *tensors)


def assert_close(found, expected):
    torch.testing.assert_close(
        found, expected, rtol=max(1e-4, 2 * torch.finfo(found.dtype).eps), atol=5e-5, equal_nan=True
    )


def assert_matches(write, *tensors):
    native = Native(write, len(tensors))
    assert_close(native.run(*tensors)[0], native.reference(*tensors))


@pytest.mark.usefixtures("target")
class TestEachTarget:
    @pytest.mark.parametrize("op", ["sigmoid", "tanh", "erf", "sqrt"])
    def test_functions_over_their_whole_range(self, op):
        x = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 9, 500), torch.tensor([torch.inf, torch.nan])])
        x = torch.stack([x, -x])
        [found] = Native(lambda call, x: call(fused.Rows(formula(lambda x: x.apply(op)), torch.float32), x), 1).run(x)
        torch.testing.assert_close(
            found, getattr(torch, op)(x), rtol=1e-5, atol=2e-6 * (op == "erf") + 1e-25, equal_nan=True
        )

    def test_bounds_keep_nan(self):
        bounded = fused.Rows(formula(lambda x, y: x.apply("max", y).apply("min", 1)), torch.float32)
        values = torch.tensor([torch.nan, -torch.inf, 0.5, 2])
        assert_matches(lambda call, x, y: call(bounded, x, y), values[:, None].repeat(1, 4), values)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @settings(max_examples=15)
    @given(shape=st.lists(st.integers(0, 5), max_size=3), width=st.integers(2, 100), data=st.data())
    def test_rows_broadcast_and_follow_strides(self, dtype, shape, width, data):
        x = torch.randn(*shape[::-1], width + 3).to(dtype).permute(*reversed(range(len(shape))), -1)[..., 1:-2]
        other = [data.draw(st.sampled_from([1, size])) for size in x.shape[data.draw(st.integers(0, x.ndim)) :]]
        assert_matches(lambda call, x, w: call(fused.Rows(NORM, dtype), x, w), x, torch.randn(other))

    @pytest.mark.parametrize(
        ("scheme", "activations"),
        [("int8", "int8/32"), ("int4/32 asymmetric balanced", "int8"), ("fp8", "float"), ("int3/64", "int8/64")],
    )
    @settings(max_examples=10)
    @given(rows=st.integers(1, 90), columns=st.integers(33, 200), tokens=st.sampled_from([0, 1, 11, 12, 700]))
    def test_a_layer_between_two_formulas(self, scheme, activations, rows, columns, tokens):
        format = WeightFormat.parse(f"{rows}x{columns} {scheme}")
        kinds = format, ActivationFormat.parse(activations), torch.float32
        doubled = formula(lambda x, y: x + y)  # exact, so that both sides round the same numbers

        def write(call, x, weight, bias, gate):
            return call(
                fused.Product(*kinds, GATE), call(fused.Round(*kinds, doubled), weight, x, x), weight, bias, gate
            )

        x, weight = torch.randn(1, tokens, columns), pack(random_weight(format))
        assert_matches(write, x, weight, torch.randn(rows), torch.randn(1, tokens, rows))

    @pytest.mark.parametrize("mask_kind", ["none", "causal", "keys", "pairs", "float"])
    @settings(max_examples=12)
    @given(queries=st.sampled_from([1, 17, 32, 70]), keys=st.integers(1, 140), group=st.sampled_from([1, 3]))
    def test_attention(self, mask_kind, queries, keys, group):
        query = torch.randn(2, queries, 2 * group, 24).transpose(1, 2)
        key, value = torch.randn(2, 2, keys, 24), torch.randn(2, 2, keys + 5, 20)[:, :, 5:]
        masks = {
            "keys": torch.arange(keys) < torch.tensor([keys // 2, 0]).view(2, 1, 1, 1),
            "pairs": torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys // 2 - 4),
            "float": torch.randn(2, 1, queries, keys).index_fill(2, torch.tensor(0), torch.finfo(torch.float32).min),
        }
        part, mask = fused.Attend(0.3, mask_kind == "causal"), [masks[mask_kind]] if mask_kind in masks else []
        assert_matches(lambda call, *tensors: call(part, *(*tensors, None)[:4]), query, key, value, *mask)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    ("scheme", "activations"), [("int8", "int8"), ("int8/48", "int8/48"), ("int4/32 asymmetric", "int8")]
)
def test_unsigned_inputs_are_exact_at_the_ends_of_both_ranges(scheme, activations):
    format, signs = WeightFormat.parse(f"40x200 {scheme}"), torch.tensor([1.0, -1]).repeat(20)[:, None]
    values = torch.cat([signs[:20].expand(20, 200), torch.randn(20, 200)])
    quantized = round_to_nearest(values, format, search="paired" if format.bits == 8 else "span")
    assert has_small_pairs(quantized) == (format.bits == 8)
    kinds = format, ActivationFormat.parse(activations), torch.float32, COPY, has_small_pairs(quantized)
    x = torch.cat([signs[:4].expand(4, 200), torch.randn(9, 200)]) / 8

    def write(call, x, weight):
        return call(fused.Product(*kinds), call(fused.Round(*kinds), weight, x), weight, None)

    assert_matches(write, x, pack(quantized))


def test_live_rows():
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]], dtype=torch.bool)[:, None, None]
    assert fused.live_rows(mask).tolist() == [6, 2, 1, 3, 0, 1, 3, 6, 7, 8, 2, 4, 5]


def decoder():
    def write(call, keys, values, new, cos):
        keys, values = call(fused.Append(ROTARY), keys, new, cos, cos), call(fused.Append(COPY), values, new)
        return call(fused.Attend(None, False), new, keys, values, None)

    return Native(write, 4)


def step_inputs():
    return torch.randn(2, 3, 1, 32), torch.randn(32)


def test_a_cache_grows_in_place_and_no_earlier_result_changes():
    native, cache, history = decoder(), [torch.randn(2, 3, 4, 32), torch.randn(2, 3, 4, 32)], []
    for _ in range(100):
        inputs = step_inputs()
        expected = native.reference(*cache, *inputs)
        out, *cache = native.run(*cache, *inputs)
        assert_close(out, expected)
        history.append((cache, [each.clone() for each in cache]))
    for earlier, _ in history[::7]:
        native.run(*earlier, *step_inputs())
    assert all(torch.equal(*pair) for kept, copied in history for pair in zip(kept, copied, strict=True))
    assert len({kept[0].data_ptr() for kept, _ in history}) <= 4


def test_threads_that_continue_one_cache_get_their_own_tokens():
    native, news = decoder(), [step_inputs() for _ in range(8)]
    _, *cache = native.run(torch.randn(2, 3, 4, 32), torch.randn(2, 3, 4, 32), *step_inputs())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda new: native.run(*cache, *new), news))
    for (new, _), (_, _, values) in zip(news, results, strict=True):
        assert torch.equal(values, torch.cat([cache[1], new], 2))


def test_caches_of_several_shapes_keep_their_places():
    def write(call, new, *pasts):
        grown = [call(fused.Append(COPY), past, new) for past in pasts]
        return call(fused.Attend(None, False), new, grown[0], grown[2], None)

    native, cache = Native(write, 5), [torch.randn(2, 3, length, 32) for length in (4, 6, 4, 5)]
    for _ in range(3):
        new = torch.randn(2, 3, 2, 32)
        expected = native.reference(new, *cache), *(torch.cat([past, new], 2) for past in cache)
        results = native.run(new, *cache)
        assert_close(results[0], expected[0])
        cache = results[1:]
        assert all(map(torch.equal, cache, expected[1:]))


def test_a_grown_cache_can_be_copied_and_its_spare_room_holds_nothing():
    native = decoder()
    _, *cache = native.run(torch.ones(2, 3, 4, 32), torch.ones(2, 3, 4, 32), *step_inputs())
    torch.save(cache, file := io.BytesIO())
    file.seek(0)
    for copied in (copy.deepcopy(cache), torch.load(file)):
        whole = torch.empty(0).set_(copied[0].untyped_storage())
        assert whole.count_nonzero() == sum(each.count_nonzero() for each in cache)
        assert torch.equal(native.run(*copied, *step_inputs())[1][:, :, :5], cache[0])


def test_caches_that_do_not_fit_are_refused_before_a_kernel_runs():
    native = decoder()
    native.run(torch.randn(2, 3, 4, 32), torch.randn(2, 3, 4, 32), *step_inputs())
    with pytest.raises(ValueError, match="same length"):
        native.run(torch.randn(2, 3, 9, 32), torch.randn(2, 3, 4, 32), *step_inputs())
    with pytest.raises(ValueError, match="cannot take new tokens"):
        native.run(torch.randn(1, 3, 4, 32), torch.randn(1, 3, 4, 32), *step_inputs())


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_long_chain_with_any_number_of_threads(threads, count):
    def write(call, x, w):
        values = [x, x]
        for _ in range(30):
            values.append(call(fused.Rows(NORM, torch.float32), values[-1], w))
            values.append(call(fused.Rows(formula(lambda x, y: x + y * 0.5), torch.float32), *values[-1::-2][:2]))
        return values[-1]

    threads(count)
    native, inputs = Native(write, 2), (torch.randn(300, 256), torch.rand(256))
    assert relative_error(native.run(*inputs)[0], native.reference(*inputs)) < 1e-5
