"""Small models and measures that the tests share."""

import contextlib
import functools
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcompress
from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.formats.packing import pack
from fxcompress.formats.quantized import FP8, QuantizedWeight, WeightFormat
from fxcompress.graph.nodes import op_name
from fxcompress.graph.structure import Flattened

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
HAS_GPU = torch.cuda.is_available()
"""A real one."""
NO_PLAN = fxcompress.Plan()
WEIGHT_ONLY = fxcompress.Quantize(activations="float")


def relative_error(found, expected):
    assert found.shape == expected.shape
    return float(
        (found.double() - expected.detach().double()).norm() / expected.detach().double().norm().clamp(min=1e-300)
    )


def op_names(module):
    return [op_name(node.target) for node in module.graph_module.graph.nodes if node.op == "call_function"]


def every_fp8_code():
    """A weight of one row with every code but the two NaNs, and its values."""
    codes = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8)
    weight = QuantizedWeight(WeightFormat.parse("1x254 fp8"), codes, torch.ones(1, 1, dtype=torch.bfloat16))
    return weight, codes[0].view(FP8).float()


def packed(weight, bits=8, group=None, symmetric=True):
    """The packed tensor and format text of a float weight."""
    format = WeightFormat(*weight.shape, bits, group, symmetric)
    return pack(round_to_nearest(weight, format)), str(format)


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Function(nn.Module):
    """A model from a function of (self, ...) and its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class TinyLanguageModel(nn.Module):
    def __init__(self, vocabulary=200, width=64):
        super().__init__()
        self.embed, self.body = nn.Embedding(vocabulary, width), mlp(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask=None, hidden=False):
        states = self.embed(ids)
        states = states + self.body(states if mask is None else states * mask[..., None])
        return {"states": states} if hidden else {"logits": self.head(states)}


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        out += x
        return F.relu_(out)


class TinyResNet(nn.Module):
    def __init__(self, width=16, blocks=2):
        super().__init__()
        self.conv1, self.fc = nn.Conv2d(3, width, 3, padding=1), nn.Linear(width, 10)
        self.layer1 = nn.Sequential(*(Residual(width) for _ in range(blocks)))
        for norm in (each for each in self.modules() if isinstance(each, nn.BatchNorm2d)):
            for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(vector, 0.3, 1.2)

    def forward(self, x):
        return self.fc(self.layer1(self.conv1(x)).mean((2, 3)))


def tokens(*shape, vocabulary=200):
    return torch.randint(vocabulary, shape)


def shared_file(name):
    if "FXCOMPRESS_DATA" not in os.environ:
        pytest.skip("FXCOMPRESS_DATA does not name the folder of evaluation data")
    return Path(os.environ["FXCOMPRESS_DATA"]) / name


def token_mask(layout):
    """Bool [heads, tokens, tokens]."""
    tokens = torch.arange(layout.length) // layout.block
    return layout.blocks()[:, tokens[:, None], tokens]


class WithLayout(torch.overrides.TorchFunctionMode):
    """Applies a layout to an unedited model's self-attention as a dense mask. A row of hidden keys gives zeros."""

    def __init__(self, config, heads=4):
        """`heads` is for hand-written attention, which may fold them into the batch."""
        super().__init__()
        self.config, self.heads = config, heads

    def live(self, heads, length):
        return token_mask(fxcompress.Layout.from_config(self.config, heads=heads, length=length))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and args[0].shape[2] == args[1].shape[2]:
            live, mask = self.live(*args[0].shape[1:3]), (*args, kwargs.get("attn_mask"))[3]
            live = live.tril() if kwargs.get("is_causal") else live
            if mask is not None:
                live = live & mask if mask.dtype == torch.bool else torch.where(live, mask, -torch.inf)
            return func(*args[:3], **kwargs | {"attn_mask": live, "is_causal": False})
        if func in (F.softmax, torch.Tensor.softmax):
            x = args[0].view(-1, self.heads, *args[0].shape[-2:])
            x = x.masked_fill(~self.live(*x.shape[1:3]), -torch.inf)
            return (x.softmax(-1).nan_to_num() * (x.amax(-1, keepdim=True) > -9e3)).view(args[0].shape)
        return func(*args, **kwargs)


@contextlib.contextmanager
def masked(model, report):
    """The unedited model, with the pruned units zeroed at the input of each layer that reads them."""

    def hide(group, layer, arguments):
        x, axis = arguments[0], -1 - len(getattr(layer, "kernel_size", ()))
        units = x.unflatten(axis, (group.count, -1)).index_fill(axis - 1, torch.tensor(group.removed), 0)
        return units.reshape(x.shape)

    with contextlib.ExitStack() as hooks:
        for group in (group for group in report.pruned if group.removed):
            for name in group.readers:
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(functools.partial(hide, group)))
        yield model


def assert_saves_loads_and_exports(small, inputs, folder, graph_bytes=0):
    """`graph_bytes` is for a model so small that its graph is a large share of the file."""
    fxcompress.save(small, folder, generation=False)
    loaded = fxcompress.load(folder)
    found, expected = Flattened(loaded(**inputs)), Flattened(small(**inputs))
    assert found.structure == expected.structure
    assert all(map(torch.equal, found.leaves, expected.leaves))
    saved_bytes = sum(path.stat().st_size for path in folder.iterdir())
    comparison = fxcompress.export_onnx(loaded, folder / "model.onnx", example_inputs=inputs)
    assert max(saved_bytes, comparison.bytes) < 1.06 * small.report.bytes + graph_bytes
    return saved_bytes


@contextlib.contextmanager
def full_disk():
    """No file can grow past a kilobyte."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
