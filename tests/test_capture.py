import copy
import dataclasses
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from helpers import NO_PLAN, WEIGHT_ONLY, Function, TinyLanguageModel, mlp, relative_error, tokens
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fxcompress
from fxcompress import CaptureError


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    value: torch.Tensor
    label: str


class Memory:
    def __init__(self, total):
        self.total = total


@pytest.mark.parametrize("how", ["example_inputs", "calibration", "first call"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (4, 4)])
def test_one_graph_takes_any_batch_and_length(how, shape):
    model, example = TinyLanguageModel(), {"ids": tokens(*shape), "mask": torch.ones(shape)}
    options = {"example_inputs": example, "calibration": iter([example])}
    small = fxcompress.compile(model, "int8", **{how: options[how]} if how in options else {})
    for size in (shape, (1, 1), (3, 17), (1, 9), (5, 1)):
        ids, mask = tokens(*size), torch.rand(size)
        assert relative_error(small(ids, mask=mask)["logits"], model(ids, mask)["logits"]) < 0.03
    assert small(tokens(0, 4), torch.ones(0, 4))["logits"].shape == (0, 4, 200)
    assert len(small.graphs) == 1


def test_an_axis_of_one_that_is_no_batch_stays_one():
    model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.Flatten(), nn.Linear(32, 32))
    small = fxcompress.compile(model, "int8", example_inputs=torch.randn(1, 1, 10))
    assert relative_error(small(x := torch.randn(6, 1, 10)), model(x)) < 0.03
    assert len(small.graphs) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda _, x: x * 2 if x.shape[1] > 4 else x,
        lambda _, x: x * 3 if x.shape[1] % 2 else x,
        lambda _, x: x + 1 if x.shape[0] * x.shape[1] < 10 else x,
        lambda _, x: x * len(x),
        lambda _, x: x.squeeze().sum(-1) * x.squeeze().dim(),
        lambda _, x: sum(row * position for position, row in enumerate(x)),
    ],
)
@pytest.mark.parametrize("example", [(1, 1), (3, 6)])
def test_branches_on_sizes_are_never_taken_for_granted(function, example):
    small = fxcompress.compile(Function(function), NO_PLAN, example_inputs=torch.randn(example))
    for shape in ((1, 1), (1, 6), (2, 3), (3, 1), (4, 5), (3, 6)):
        assert torch.equal(small(x := torch.randn(shape)), function(None, x))


def test_other_keyword_arguments_share_the_packed_weights():
    model, ids = TinyLanguageModel(), tokens(2, 5)
    small = fxcompress.compile(model, "int8", example_inputs=ids)
    size = small.report.bytes
    assert relative_error(small(ids, hidden=True)["states"], model(ids, hidden=True)["states"]) < 0.03
    assert torch.equal(small(mask=torch.ones(2, 5), ids=ids)["logits"], small(ids, None)["logits"])
    assert len(small.graphs) == 3
    assert small.report.bytes == size == sum(tensor.nbytes for tensor in [*small.parameters(), *small.buffers()])


def test_a_later_call_may_reach_new_layers_and_read_freed_weights():
    def forward(self, x, more=False):
        return self.second(self.first(x)) + self.first.weight[3] if more else self.first(x)

    model, x = Function(forward, first=nn.Linear(64, 64), second=nn.Linear(64, 64)), torch.randn(40, 64)
    small = fxcompress.compile(model, "int8", example_inputs=x)
    assert small.report["second"].reason == "no captured call reads it"
    assert relative_error(small(x, more=True), model(x, more=True)) < 0.03
    assert small.report["second"].format == "int8"


def test_inputs_and_outputs_keep_their_structure_and_type():
    def forward(_, pair, options):
        value = pair.first * options["scale"] + pair.second[0].value
        return Pair(value, [Result(value + 1, pair.second[0].label), None, value.max(0), value.shape[0]])

    arguments = Pair(torch.randn(3, 2), [Result(torch.randn(3, 2), "a")]), {"scale": 2}
    found, expected = fxcompress.compile(Function(forward), NO_PLAN)(*arguments), forward(None, *arguments)
    assert repr(found) == repr(expected)
    assert type(found.second[0]) is Result


def test_equal_literals_of_other_types_get_their_own_graphs():
    small, x = fxcompress.compile(Function(lambda _, x, y: x * y), NO_PLAN), torch.ones(2, dtype=torch.bool)
    assert [small(x, y).dtype for y in (True, 1, 1.0)] == [torch.bool, torch.int64, torch.float32]


def test_changes_to_arguments_reach_the_caller():
    def forward(_, x, memory, log):
        memory.total = memory.total + x.mul_(2)
        log.append(x.sum())
        return memory

    small, x, memory, log = (
        fxcompress.compile(Function(forward), NO_PLAN),
        torch.ones(3, 2).T,
        Memory(torch.ones(2, 3)),
        [],
    )
    assert small(x, memory, log) is memory
    assert (x.unique().tolist(), memory.total.unique().tolist(), log) == ([2], [3], [12])


def test_the_same_tensor_twice_does_not_join_two_inputs():
    x = torch.randn(2, 3)
    small = fxcompress.compile(Function(lambda _, a, b: a - b), NO_PLAN, example_inputs=(x, x))
    assert torch.equal(small(x, 2 * x), -x)


def test_a_training_model_is_compiled_for_inference_and_left_alone():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.5)), torch.randn(8, 64)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = fxcompress.compile(model, "int8", example_inputs=x)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    result = small.train()(x)
    assert relative_error(result, model.eval()(x)) < 0.02
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert torch.equal(small(x), result)


def test_a_counter_counts_only_real_calls():
    model = Function(lambda self, x: self.layer(x) * 0 + self.calls.add_(1), layer=nn.Linear(64, 64))
    model.register_buffer("calls", torch.zeros(()))
    small = fxcompress.compile(model, "int8", example_inputs=(x := torch.randn(1, 64)))
    assert [small(x).mean().item(), small(x).mean().item(), model.calls.item()] == [1, 2, 0]


def test_the_float_weights_are_freed():
    model = TinyLanguageModel()
    storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
    small = fxcompress.compile(model, "int8", example_inputs=tokens(2, 5))
    del model
    gc.collect()
    assert all(storage.expired() for storage in storages)
    assert small.report.ratio > 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("plan", "bound"), [("int8", 0.03), ("int4", 0.2), (WEIGHT_ONLY, 0.02)])
def test_each_float_type(dtype, plan, bound):
    model, ids = TinyLanguageModel().to(dtype), tokens(3, 7)
    small = fxcompress.compile(model, plan, example_inputs=ids)
    assert small(ids)["logits"].dtype == dtype
    assert all(layer.format for layer in small.report.layers)
    assert relative_error(small(ids)["logits"], model(ids)["logits"]) < bound


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode):
    x = torch.randn(4, 64)
    with mode():
        small = fxcompress.compile(mlp(), "int8")
        inside = small(x.clone())
    assert torch.equal(small(x.requires_grad_()), inside)


def test_a_compiled_module_works_with_torch_compile_and_deepcopy():
    small, ids = fxcompress.compile(TinyLanguageModel(), "int8"), tokens(2, 5)
    traced = torch.compile(small, backend="aot_eager")(ids)["logits"]
    torch.testing.assert_close(traced, small(ids)["logits"])
    twin = copy.deepcopy(small)
    assert torch.equal(twin(ids, hidden=True)["states"], small(ids, hidden=True)["states"])


def test_threads_may_race_to_the_first_calls():
    model, ids = TinyLanguageModel(), tokens(2, 5)
    small = fxcompress.compile(model, "int8")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda number: small(ids, hidden=number % 2 == 1), range(200)))
    assert all(torch.equal(result["logits"], results[0]["logits"]) for result in results[::2])
    assert len(small.graphs) == 2


def test_control_flow_ops_and_autocast_regions():
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.first(x)
        return torch.cond(x.sum() > 0, lambda x: self.second(x), torch.neg, (x,))

    model = Function(forward, first=nn.Linear(64, 64), second=nn.Linear(64, 64))
    small = fxcompress.compile(model, "int8", example_inputs=(x := torch.randn(3, 64)))
    assert all(relative_error(small(sign * x), model(sign * x)) < 0.03 for sign in (9, -9))
    assert small.report["first"].format == "int8"
    assert "read by cond" in small.report["second"].reason


def test_a_branch_on_values_names_its_line(capfd):
    def forward(_, x):
        if x.sum() > 0:
            return x
        return -x

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(CaptureError, match=rf"(?s)test_capture.py:{line}\n +if x.sum\(\) > 0:.*torch.where"):
        fxcompress.compile(Function(forward), "int8", example_inputs=torch.randn(2, 3))
    assert capfd.readouterr().err == ""


def test_a_trip_through_numpy_names_its_line():
    model = Function(lambda _, x: torch.from_numpy(x.numpy() * 2))
    with pytest.raises(CaptureError, match=r"(?s)test_capture.py:\d+.*from_numpy.*custom_op"):
        fxcompress.compile(model, "int8", example_inputs=torch.randn(2, 3))


def test_wrong_inputs_are_blamed_and_the_module_survives():
    small = fxcompress.compile(mlp(), "int8", example_inputs=torch.randn(2, 64))
    with pytest.raises(CaptureError, match=r"(?s)model itself fails.*cannot be multiplied"):
        small(torch.randn(2, 63))
    assert small(torch.randn(5, 64)).shape == (5, 64)


def test_the_number_of_graphs_is_limited(monkeypatch):
    monkeypatch.setattr(fxcompress.module, "MOST_GRAPHS", 2)
    small = fxcompress.compile(Function(lambda _, x, y: x * y), NO_PLAN)
    with pytest.raises(CaptureError, match="limit of 2 graphs"):
        [small(torch.ones(2), y) for y in range(3)]


def nested(depth):
    return [nested(depth - 1)] if depth else torch.ones(2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fxcompress.compile(torch.sin, "int8"), "must be a torch.nn.Module"),
        (lambda: fxcompress.compile(mlp().to("meta"), "int8"), "'0.weight' is on meta"),
        (lambda: fxcompress.compile(nn.LazyLinear(3), "int8"), "not initialized"),
        (lambda: fxcompress.compile(Function(None, lock=threading.Lock()), "int8"), "cannot be copied"),
        (lambda: fxcompress.compile(fxcompress.compile(mlp(), "int8"), "int8"), "compiled already"),
        (lambda: fxcompress.compile(mlp(), "int8", calibration=[]), "holds no batches"),
        (lambda: fxcompress.compile(mlp(), "int8", calibration=torch.ones(3, 64)), r"pass \[batch\]"),
        (lambda: fxcompress.compile(mlp(), "int8", example_inputs="text"), "A batch is"),
        (lambda: fxcompress.compile(mlp(), "int8")(torch.ones(2, 64).numpy()), "ndarray"),
        (lambda: fxcompress.compile(mlp(), "int8")(nested(40)), "nested more than"),
        (lambda: fxcompress.compile(mlp(), "int8").report, "Nothing is captured yet"),
        (lambda: fxcompress.compile(mlp(), "int8").half(), "cannot be changed to torch.float16"),
    ],
)
def test_misuse_is_explained(action, message):
    with pytest.raises((TypeError, ValueError, CaptureError), match=message):
        action()
