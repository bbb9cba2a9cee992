"""ONNX Runtime, with its best settings and torch's number of threads."""

import warnings

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quant_pre_process,
    quantize_dynamic,
    quantize_static,
)
from onnxruntime.transformers.optimizer import optimize_model

from fxcompress.kernels.cpu.targets import runnable_targets

# Without VNNI, full-range weights saturate ONNX Runtime's sums and ruin its accuracy.
REDUCE_RANGE = runnable_targets()[0].name == "avx2"


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def runner(session, inputs):
    feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    return lambda: session.run(None, feed)


def _one_op(name, columns, weights, **attributes):
    node = helper.make_node(name, ["x", *weights], ["y"], domain="com.microsoft", **attributes)
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["m", width])
        for name, width in (("x", columns), ("y", "n"))
    )
    graph = helper.make_graph(
        [node], name, [x], [y], [numpy_helper.from_array(value, name) for name, value in weights.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return session_of(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def int8_linear(rows, columns):
    """The fused op that the runtime makes of a dynamically quantized MatMul."""
    random = np.random.default_rng(0)
    weights = {"codes": random.integers(-127, 128, (columns, rows), np.int8), "scales": random.random(rows, np.float32)}
    return _one_op("DynamicQuantizeMatMul", columns, weights)


def int4_linear(rows, columns, group):
    random, groups = np.random.default_rng(0), -(-columns // group)
    weights = {
        "codes": random.integers(0, 256, (rows, groups, group // 2), np.uint8),
        "scales": random.random((rows, groups), np.float32),
    }
    return _one_op("MatMulNBits", columns, weights, K=columns, N=rows, bits=4, block_size=group, accuracy_level=4)


class _FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


_FUSED_AS = {"gpt2": "gpt2", "t5": "t5", "whisper": "bart", "vit": "vit"}


def dynamic_int8(model, inputs, folder):
    """Dynamic int8 from each of torch's exporters, with and without the transformer fusions."""
    names, sessions, config = list(inputs), {}, model.config
    wrapped = _FirstOutput(model, names).eval()
    lengths = {name: {1: "target" if "decoder" in name else "length"} for name in names if inputs[name].ndim == 2}
    axes = {name: {0: "batch", **lengths.get(name, {})} for name in names}
    routes = {"dynamo": {"dynamic_shapes": (tuple(axes.values()),)}, "script": {"dynamic_axes": axes}}
    for route, dynamic in routes.items():
        plain, fused = folder / f"{route}.onnx", folder / f"{route}-fused.onnx"
        options = {"input_names": names, "dynamo": route == "dynamo", "external_data": False, "verbose": False}
        try:
            torch.onnx.export(wrapped, tuple(inputs.values()), plain, **options, **dynamic)
        except torch.onnx.OnnxExporterError as error:  # the table shows which files there were
            warnings.warn(f"The {route} exporter fails on {config.model_type}: {type(error).__name__}", stacklevel=2)
            continue
        kind = _FUSED_AS.get(config.model_type, "bert")
        optimize_model(str(plain), kind, config.num_attention_heads, config.hidden_size).save_model_to_file(str(fused))
        for path in (plain, fused):
            types = {"DefaultTensorType": TensorProto.FLOAT}
            quantize_dynamic(
                path,
                path,
                op_types_to_quantize=["MatMul", "Gemm", "Attention", "Gather"],  # its integer convolutions are slow
                per_channel=True,
                reduce_range=REDUCE_RANGE,
                weight_type=QuantType.QInt8,
                extra_options=types,
            )
            sessions[path.stem] = session_of(path)
    return sessions


class _Reader(CalibrationDataReader):
    def __init__(self, batches):
        self.batches = ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)

    def get_next(self):
        return next(self.batches, None)


def static_int8(model, batches, folder):
    """Static int8 per channel, as fused operators and as quantize-dequantize pairs."""
    names, plain, sessions = list(batches[0]), folder / "float.onnx", {}
    options = {"input_names": names, "dynamic_axes": {name: {0: "batch"} for name in names}, "dynamo": False}
    torch.onnx.export(_FirstOutput(model, names).eval(), tuple(batches[0].values()), plain, **options)
    quant_pre_process(plain, plain, skip_symbolic_shape=True)
    for form in (QuantFormat.QOperator, QuantFormat.QDQ):
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8, "reduce_range": REDUCE_RANGE}
        quantize_static(plain, folder / "int8.onnx", _Reader(batches), form, per_channel=True, **types)
        sessions[form.name] = session_of(folder / "int8.onnx")
    return sessions
