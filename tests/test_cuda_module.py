"""Compiled modules on a GPU, which is simulated where there is none."""

import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from helpers import NO_PLAN, Function, TinyLanguageModel, mlp, op_names, relative_error, tokens
from torch import nn

import fxcompress
from fxcompress import CaptureError, replay

on_the_gpu = pytest.mark.usefixtures("gpu")


def distinct_bytes(module):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in module.state_dict().values()}.values())


def small_on_gpu(plan="int4", dtype=torch.float16):
    model = TinyLanguageModel().to(dtype).cuda()
    return model, fxcompress.compile(model, plan, example_inputs=tokens(1, 5).cuda())


@on_the_gpu
@pytest.mark.parametrize(
    ("plan", "dtype", "bound"),
    [("int8", torch.float32, 0.02), ("int4", torch.bfloat16, 0.12), ("fp8", torch.float16, 0.06)],
)
def test_a_model_on_the_gpu_is_compiled_for_it(plan, dtype, bound):
    model, small = small_on_gpu(plan, dtype)
    ids = tokens(3, 4).cuda()
    found = small(ids)["logits"]
    assert (found.device, found.dtype, small.device) == (ids.device, dtype, ids.device)
    assert relative_error(found, model(ids)["logits"]) < bound
    assert op_names(small).count("fxcompress.quantized_linear") == 3
    assert all(tensor.is_cuda for tensor in (*small.state_dict().values(), *model.parameters()))
    assert small.report.kernels.startswith("sm_")


@on_the_gpu
def test_4_bit_weights_meet_float_activations_on_a_gpu():
    assert {layer.activations for layer in small_on_gpu()[1].report.layers} == {"float"}


@on_the_gpu
@pytest.mark.parametrize("plan", ["int8", "int4", "fp8"])
def test_moving_there_and_back_changes_nothing(plan):
    ids = tokens(2, 5)
    small = fxcompress.compile(TinyLanguageModel(), plan, example_inputs=ids)
    expected = small(ids)["logits"]
    assert relative_error(small.to("cuda")(ids.cuda())["logits"].cpu(), expected) < 0.01
    assert torch.equal(small.cpu()(ids)["logits"], expected)


@on_the_gpu
def test_a_graph_captured_after_a_move_shares_the_weights():
    ids = tokens(2, 5)
    small = fxcompress.compile(TinyLanguageModel(), "int8", example_inputs=ids)
    expected = fxcompress.compile(TinyLanguageModel(), "int8", example_inputs=ids).report.bytes
    left_behind = [weakref.ref(tensor) for tensor in small.buffers() if tensor.dtype == torch.uint8]
    size = distinct_bytes(small.cuda())
    assert small(ids.cuda(), hidden=True)["states"].is_cuda
    assert (len(small.graphs), distinct_bytes(small)) == (2, size)
    assert size < 1.5 * expected
    gc.collect()
    assert [reference() for reference in left_behind] == [None] * 3


@on_the_gpu
def test_a_module_saved_on_a_gpu_loads_and_exports_anywhere(tmp_path):
    _, small = small_on_gpu(dtype=torch.float32)
    ids = tokens(2, 5)
    expected = small(ids.cuda())["logits"].cpu()
    fxcompress.save(small, tmp_path)
    loaded = fxcompress.load(tmp_path)
    assert relative_error(loaded(ids)["logits"], expected) < 1e-3
    assert torch.equal(loaded.to("cuda")(ids.cuda())["logits"].cpu(), expected)
    assert fxcompress.export_onnx(small, tmp_path / "model.onnx").error < 1e-3
    assert small.device.type == "cuda"


@on_the_gpu
def test_a_language_model_decodes_with_its_cache():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, **sizes)).eval().cuda()
    ids = tokens(1, 6).cuda()
    small = fxcompress.compile(model, "int8", example_inputs=ids)

    def decode(module):
        cache = module(ids[:, :4]).past_key_values
        return torch.cat([module(ids[:, step, None], cache=cache).logits for step in (4, 5)], dim=1)

    with torch.no_grad():
        assert relative_error(decode(small), decode(model)) < 0.03


@on_the_gpu
def test_model_code_may_name_its_gpu():
    def forward(self, x):
        return self.body(x.cuda() + torch.arange(64, device="cuda") / 64) * torch.ones(64).to("cuda")

    model, x = Function(forward, body=mlp()).cuda(), torch.randn(2, 64)
    small = fxcompress.compile(model, NO_PLAN, example_inputs=x)
    assert relative_error(small(x), model(x)) < 1e-5
    assert relative_error(small.cpu()(x), model(x).cpu()) < 1e-5


@on_the_gpu
def test_the_default_device_changes_nothing():
    model, ids = TinyLanguageModel(), tokens(2, 5)
    expected = fxcompress.compile(model, "int8", example_inputs=ids)(ids)["logits"]
    with torch.device("cuda", 0):
        assert torch.equal(fxcompress.compile(model, "int8", example_inputs=ids)(ids)["logits"], expected)


@on_the_gpu
def test_mixed_devices_are_named():
    small = fxcompress.compile(mlp(), "int8", example_inputs=torch.ones(2, 64))
    with pytest.raises(CaptureError, match="'input' is on cuda:0, and the module on cpu"):
        small(torch.ones(2, 64).cuda())
    with pytest.raises(TypeError, match=r"cannot be changed to torch\.float16"):
        small.to("cuda", torch.float16)
    assert small.device.type == "cpu"


@pytest.mark.parametrize("method", ["use_cuda_graphs", "tune"])
def test_gpu_features_say_so_on_the_cpu(method):
    with pytest.raises(ValueError, match="must be on a GPU"):
        getattr(fxcompress.compile(mlp(), "int8"), method)()


@on_the_gpu
def test_tuning_keeps_the_result_and_records_a_choice_for_each_shape_of_layer(monkeypatch):
    from fxcompress.kernels.cuda import timing, tuning

    monkeypatch.setattr(timing, "seconds_per_call", lambda *_: 1.0)
    x = torch.randn(2, 64).half().cuda()
    small = fxcompress.compile(nn.Sequential(mlp(), mlp()).half().cuda(), "int4", example_inputs=x)
    expected = small.use_fusion(False)(x)
    assert torch.equal(small.use_fusion().tune(x), expected)
    assert len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob(f"*/{tuning._FILE}"))) == 2


@on_the_gpu
class TestCudaGraphs:
    @pytest.fixture
    def replayed(self, gpu, monkeypatch):
        """The graphs that have been replayed, once for each time."""
        graphs, original = [], torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or original(graph))
        return graphs

    def test_a_repeated_shape_is_replayed_and_earlier_results_stay(self, replayed):
        _, small = small_on_gpu()
        batches = [tokens(1, length).cuda() for length in (2, 2, 3, 2, 3)]
        expected = [small(ids)["logits"] for ids in batches]
        small.use_cuda_graphs()
        with torch.inference_mode():
            found = [small(ids)["logits"] for ids in batches[:2]]
        found += [small(ids)["logits"] for ids in batches[2:]]
        assert all(map(torch.equal, found, expected))
        assert (len(replayed), len(set(replayed))) == (3, 2)

    def test_an_argument_is_written_once_for_each_call(self, replayed):
        model = Function(lambda self, x, total: total.add_(x * self.weight), weight=torch.ones(4)).cuda()
        small = fxcompress.compile(model, NO_PLAN).use_cuda_graphs()
        x, totals = torch.ones(4).cuda(), [torch.zeros(4).cuda() for _ in range(2)]
        for total in totals * 3:
            assert small(x, total) is total
        assert [total.cpu().tolist() for total in totals] == [[3] * 4] * 2
        assert len(replayed) == 4

    def test_the_least_recent_graph_makes_room(self, replayed, monkeypatch):
        monkeypatch.setattr(replay, "MOST_REPLAYS", 2)
        small = fxcompress.compile(mlp().cuda(), NO_PLAN).use_cuda_graphs()
        for rows in (2, 2, 3, 3, 2, 4, 4, 2, 3):
            small(torch.ones(rows, 64).cuda())
        assert [replayed.index(graph) for graph in replayed] == [0, 1, 0, 3, 0]

    def test_the_callers_own_graph_can_hold_the_module(self):
        _, small = small_on_gpu()
        ids, other, graph = tokens(1, 2).cuda(), tokens(1, 2).cuda(), torch.cuda.CUDAGraph()
        expected = small.use_cuda_graphs()(other)["logits"]
        with torch.cuda.graph(graph):
            found = small(ids)["logits"]
        ids.copy_(other)
        graph.replay()
        assert torch.equal(found, expected)

    def test_a_model_that_waits_for_the_gpu_is_named(self):
        model = Function(lambda self, x: (x * self.weight).nonzero(), weight=torch.ones(4)).cuda()
        small, x = fxcompress.compile(model, NO_PLAN).use_cuda_graphs(), torch.ones(4).cuda()
        small(x)
        with pytest.raises(CaptureError, match="cannot be recorded as a CUDA graph"):
            small(x)
        assert len(small.use_cuda_graphs(False)(x)) == 4
