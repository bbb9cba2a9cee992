"""The attention op on each instruction set and on CUDA, against the reference."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_attention import BIGBIRD, error_in_tolerances, random_call

from fxcompress import kernels
from fxcompress.kernels import reference
from fxcompress.kernels.cpu import attention

PER_HEAD = {**BIGBIRD, "different_layout_per_head": True}
CYCLIC = {"mode": "fixed", "different_layout_per_head": True, "num_different_global_patterns": 2}
NO_DIAGONAL = {"mode": "lines", "diagonals": [[-2]]}
CASES = {
    "plain": {"queries": 129, "block": 32, "sizes": (64, 64)},
    "grouped": {
        "queries": 70,
        "heads": (4, 2),
        "batch": 2,
        "config": CYCLIC,
        "dtype": torch.bfloat16,
        "reach": (0, None, 0),
    },
    "masked": {
        "queries": 150,
        "keys": 170,
        "block": 64,
        "sizes": (40, 24),
        "padding": "float",
        "bias": "bool",
        "config": PER_HEAD,
    },
    "biased": {
        "queries": 100,
        "block": 48,
        "sizes": (8, 80),
        "padding": "bool",
        "bias": "float",
        "dtype": torch.float16,
    },
    "window": {"queries": 140, "keys": 300, "block": 128, "heads": (1, 1), "sizes": (128, 128), "reach": (160, 37, 5)},
    "decoding": {
        "queries": 1,
        "keys": 700,
        "block": 64,
        "config": {"mode": "dense"},
        "heads": (3, 1),
        "reach": (699, None, 0),
    },
    "one query": {"queries": 1, "keys": 90, "block": 32, "padding": "bool", "bias": "float", "reach": (70, 50, 3)},
    "empty rows": {"queries": 60, "keys": 20, "config": NO_DIAGONAL},
    "long rows": {
        "queries": 400,
        "heads": (1, 1),
        "batch": 2,
        "sizes": (16, 24),
        "padding": "bool",
        "reach": (5, None, None),
    },
}


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("case", ["plain", "masked", "biased", "one query"])
def test_each_instruction_set_matches_the_reference(case):
    assert error_in_tolerances(random_call(**CASES[case])) <= 1


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_the_reference(device, case):
    assert error_in_tolerances(random_call(**CASES[case], device=device)) <= 1


@pytest.mark.parametrize("length", [1, 127, 129, 1025])
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("after", [None, 0])
def test_ragged_lengths(length, block, after):
    call = random_call(length, block=block, sizes=(64, 64), reach=(0, None, after))
    assert error_in_tolerances(call._replace(key=call.key.contiguous())) <= 1


_LIMITS = st.none() | st.integers(-20, 90)


@given(
    queries=st.integers(0, 90),
    keys=st.integers(0, 120),
    reach=st.tuples(st.integers(0, 70), _LIMITS, _LIMITS),
    config=st.sampled_from([PER_HEAD, CYCLIC, NO_DIAGONAL, {"mode": "dense"}]),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    batch=st.integers(0, 2),
    count=st.integers(1, 5),
)
def test_any_call_on_any_number_of_threads(threads, count, **settings):
    threads(count)
    assert error_in_tolerances(random_call(**settings, block=32, padding="bool")) <= 1


@pytest.mark.parametrize("shape", [(1, 50), (50, 1), (2, 1, 50, 50), (), "transposed"])
def test_a_bias_may_have_any_strides(device, shape):
    bias = torch.randn(50, 50).to(device).T if shape == "transposed" else torch.randn(shape).to(device)
    assert error_in_tolerances(random_call(50, batch=2, device=device)._replace(bias=bias)) <= 1


def test_queries_that_overlap_in_memory():
    call = random_call(20)
    assert error_in_tolerances(call._replace(query=torch.randn(1, 2, 51).unfold(2, 32, 1))) <= 1


def test_a_hidden_row_gives_zeros_and_no_gradient(device):
    call = random_call(40, batch=2, device=device)
    padding = torch.tensor([0, torch.finfo(torch.float32).min]).view(2, 1, 1, 1).to(device)
    call = call._replace(padding=padding, bias=(torch.arange(40) != 7)[:, None].to(device))
    out, statistics = kernels.sparse_attention(*call)
    gradients = kernels.sparse_attention_backward(torch.ones_like(out), out, statistics, *call)
    assert not any(each[1].any() for each in (out, *gradients))
    assert not out[0, :, 7].any()
    assert out[0, :, 8].all()


def test_a_large_finite_mask_on_a_whole_row_leaves_an_average(device):
    call = random_call(40, config={"mode": "dense"}, device=device)
    call = call._replace(query=call.query * 0, padding=torch.full((40,), -1e30).to(device))
    assert error_in_tolerances(call) <= 1


def test_nan_reaches_just_the_queries_that_see_it(device):
    call = random_call(100, config={"mode": "local_sliding_window"}, reach=(0, None, 0), device=device)
    call.key[:, :, 20] = math.nan
    found = kernels.sparse_attention(*call)[0].cpu().isnan().any(3)[0, 0]
    assert found.nonzero().flatten().tolist() == list(range(20, 48))


def test_large_scores_do_not_overflow():
    call = random_call(100)._replace(scale=300.0)
    expected = reference.sparse_attention(*(each.double() for each in call[:3]), *call[3:])
    torch.testing.assert_close(kernels.sparse_attention(*call)[0], expected.float(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("step", [1, 2])
def test_a_repeated_call_reads_its_new_tensors(step):
    """A step of 2 makes the launcher copy them."""
    for _ in range(3):
        call = random_call(30, sizes=(32 * step, 32), padding="bool")
        assert error_in_tolerances(call._replace(query=call.query[..., ::step], key=call.key[..., ::step])) <= 1


def test_new_lengths_compile_nothing():
    for length in (1, 5, 40):
        kernels.sparse_attention(*random_call(length, block=64))
    before = attention.attention_kernel.cache_info().misses
    for length in (1, 16, 17, 333, 2000):
        kernels.sparse_attention(*random_call(length, block=64))
    assert attention.attention_kernel.cache_info().misses == before


def test_threads_may_call_at_once():
    calls = [random_call(200 + 10 * number) for number in range(8)]
    expected = [kernels.sparse_attention(*call)[0] for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda call: kernels.sparse_attention(*call)[0], calls), expected))


def test_the_op_keeps_the_rules_of_torch():
    call = random_call(40, heads=(4, 2), padding="bool", reach=(3, 20, 0))
    for tensor in call[:3]:
        tensor.requires_grad_()
    assert set(torch.library.opcheck(kernels.sparse_attention, tuple(call)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"key": call.key[:, :, :-1]}, "must be .batch, heads"),
        (lambda call: {"key": call.key[..., :-1]}, "must be .batch, heads"),
        (lambda call: {"query": call.query[:, :1]}, "must be .batch, heads"),
        (lambda call: {"query": call.query[0]}, "must be .batch, heads"),
        (lambda call: {"value": call.value.half()}, "need one dtype"),
        (lambda call: {"query": call.query.double()}, "not torch.float64"),
        (lambda call: {"value": call.value.repeat(1, 1, 1, 9)}, "sizes of 1 to 256"),
        (lambda call: {"padding": call.query[0, 0, :, :20]}, "does not broadcast"),
        (lambda call: {"bias": call.query}, "does not broadcast"),
        (lambda call: {"bias": call.query.long()}, "a mask is bool"),
        (lambda call: {"offset": -1}, "cannot be negative"),
        (lambda call: {"layout": "fixed"}, "a layout starts with"),
        (lambda call: {"layout": 'plain {"block": 24}'}, "multiple of 16, not 24"),
    ],
)
def test_bad_arguments_are_refused(device, change, message):
    call = random_call(20, device=device)
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.sparse_attention(*call._replace(**change(call)))


def test_the_backward_op_checks_its_own_arguments():
    call = random_call(20)
    out, statistics = kernels.sparse_attention(*call)
    with pytest.raises(ValueError, match="not those of this call"):
        kernels.sparse_attention_backward(out[:, :, 1:], out, statistics, *call)


def test_a_cuda_graph_outlives_the_cache_of_layouts(gpu):
    from fxcompress.kernels.cuda import attention_work
    from fxcompress.kernels.cuda.tilings import gpu_of

    call = random_call(40, device=gpu)
    kernels.sparse_attention(*call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = kernels.sparse_attention(*call)[0]
    work = attention_work.work_for(call, attention_work.default_tiling(call, gpu_of(gpu), False), by_key=False)
    assert id(work) in attention_work._recorded
    attention_work._work.cache_clear()
    call.value.mul_(2)
    graph.replay()
    assert torch.equal(replayed, kernels.sparse_attention(*call)[0])
