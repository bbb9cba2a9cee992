"""What a compile did to each layer."""

import io
import math
from collections import Counter
from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, JsonValue
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table

from fxcompress.formats.packing import packed_bytes
from fxcompress.formats.pruned import SparseFormat
from fxcompress.formats.quantized import WeightFormat
from fxcompress.kernels.pruned_costs import dense_from

UNSELECTED = "the plan does not select it"


def human_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


class Layer(BaseModel):
    """One weight matrix. It has a `format` if it was quantized, and a `reason` if it was not."""

    model_config = ConfigDict(frozen=True)

    names: tuple[str, ...]
    """Several where layers are tied."""
    shape: tuple[int, ...]
    original_bytes: int
    bytes: int
    ops: tuple[str, ...] = ()
    format: str | None = None
    activations: str | None = None
    error: float | None = None
    """The relative error of the layer's output on sample inputs; for an embedding or without inputs, of its rows."""
    methods: tuple[str, ...] = ()
    """What was done to it beyond rounding to the nearest, in order."""
    reason: str | None = None
    pruning: str | None = None
    """What pruning did to it."""
    sparsity: str | None = None
    """Its sparse format, if it is stored without its zeros."""
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """With `sparsity`, the type that it runs in."""
    dense_from: int | None = None
    """With `sparsity`, the number of tokens from which a dense kernel is faster on this device, and is used."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def result(self) -> str:
        activations = f", {self.activations} activations" if self.activations else ""
        dense = self.dense_from and f"dense kernel from {self.dense_from} tokens"
        parts = self.pruning, self.format and f"{self.format}{activations}", ", ".join(self.methods), dense
        done = [str(each) for each in parts if each]
        unselected = self.reason in (None, UNSELECTED)
        return (
            "; ".join([*done, *([] if unselected else [f"in float: {self.reason}"])])
            if done
            else f"unchanged: {self.reason}"
        )

    def on(self, device: torch.device) -> Self:
        update: dict[str, int | None] = {}
        shape, sparse = self.shape, SparseFormat.parse(self.sparsity) if self.sparsity else None
        if sparse:
            shape, is_integer = (sparse.rows, sparse.slots), self.activations == "int8"
            update["dense_from"] = dense_from(sparse, getattr(torch, str(self.dtype)), device, is_integer)
        if self.format:
            format = WeightFormat.parse(f"{shape[0]}x{math.prod(shape[1:])} {self.format}")
            update["bytes"] = packed_bytes(format, device) + (sparse.index_bytes if sparse else 0)
        return self.model_copy(update=update) if update else self


class Pruned(BaseModel):
    """Units that stay or go together. `reason` says why any had to stay, or what else to know."""

    model_config = ConfigDict(frozen=True)

    names: tuple[str, ...]
    """The layers that make them. For layers, their stack."""
    readers: tuple[str, ...] = ()
    """The layers that take them as inputs."""
    unit: str
    count: int
    removed: tuple[int, ...] = ()
    """Their indices in the original."""
    method: str | None = None
    error: float | None = None
    """The largest relative error that it adds to a reading layer's output, on the calibration data."""
    reason: str | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def kept(self) -> list[int]:
        return sorted(set(range(self.count)).difference(self.removed))

    @property
    def result(self) -> str:
        if not self.removed:
            return f"unchanged: {self.reason}"
        indices = f"keeps {', '.join(map(str, self.kept))}" if self.unit in ("heads", "layers") else None
        return "; ".join(filter(None, [f"by {self.method}", indices, self.reason]))


class Attention(BaseModel):
    """One attention. It has a `layout` if it was made sparse, and a `reason` if it was not."""

    model_config = ConfigDict(frozen=True)

    name: str
    layout: dict[str, JsonValue] | None = None
    """A config for `Layout.from_config`."""
    masks: tuple[str, ...] = ()
    """Those of the model's own that it keeps: "causal", "window", "padding", and "bias" for any other."""
    mass: float | None = None
    """The share of the calibration data's attention that a fitted layout keeps."""
    reason: str | None = None

    @property
    def result(self) -> str:
        if self.layout is None:
            return f"dense: {self.reason}"
        mode = self.layout["mode"] if self.mass is None else f"fitted to {self.mass:.1%} of the mass"
        return f"{mode}, blocks of {self.layout['block']}"


def _table(*columns: str | Column) -> Table:
    return Table(*columns, box=SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _lines(table: Table) -> list[str]:
    if not table.rows:
        return []
    text = io.StringIO()
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return [*(line.rstrip() for line in text.getvalue().splitlines()), ""]


class Report(BaseModel):
    model_config = ConfigDict(frozen=True)

    layers: tuple[Layer, ...]
    original_bytes: int
    """All of the model's parameters and buffers."""
    bytes: int
    """All the tensors that the compiled module holds."""
    calls: tuple[str, ...]
    """The arguments that each captured graph takes."""
    declined: tuple[str, ...] = ()
    """Where one of the user's rules matched but was not applied, or a setting had no effect, and why."""
    attention: tuple[Attention, ...] = ()
    """Empty unless the plan has a sparse attention step."""
    pruned: tuple[Pruned, ...] = ()
    """Empty unless the plan cuts units or drops layers."""
    extended: tuple[str, ...] = ()
    """The position tables that were made longer."""
    kernels: str = ""
    """The instruction set that the custom ops use on this machine."""

    def on(self, device: torch.device, kernels: str = "") -> Self:
        """Each device has its own layout of packed weights, with its own padding."""
        layers = tuple(layer.on(device) for layer in self.layers)
        growth = sum(layer.bytes for layer in layers) - sum(layer.bytes for layer in self.layers)
        return self.model_copy(update={"layers": layers, "bytes": self.bytes + growth, "kernels": kernels})

    @property
    def ratio(self) -> float:
        return self.original_bytes / self.bytes if self.bytes else 1.0

    @property
    def summary(self) -> str:
        compressed = sum(bool(layer.format or layer.pruning) for layer in self.layers)
        sizes = f"{human_bytes(self.original_bytes)} -> {human_bytes(self.bytes)} ({self.ratio:.2f}x smaller)"
        sparse = sum(each.layout is not None for each in self.attention)
        attention = f"; {sparse} of {len(self.attention)} attentions sparse" if self.attention else ""
        removed = Counter[str]()
        for group in self.pruned:
            removed[group.unit] += len(group.removed)
        pruned = "".join(f"; {count} {unit} removed" for unit, count in removed.items() if count)
        return f"{compressed} of {len(self.layers)} layers compressed: {sizes}{pruned}{attention}"

    def __getitem__(self, name: str) -> Layer:
        return {name: layer for layer in self.layers for name in layer.names}[name]

    def __str__(self) -> str:
        figures = (Column(title, justify="right") for title in ("before", "after", "error"))
        table = _table("layer", "shape", *figures, "kernel", "result")
        for layer in self.layers:
            table.add_row(
                " = ".join(layer.names),
                "x".join(map(str, layer.shape)),
                human_bytes(layer.original_bytes),
                human_bytes(layer.bytes),
                "" if layer.error is None else f"{layer.error:.2%}",
                f"{'+'.join(layer.ops)} ({self.kernels})" if layer.ops else "torch" * bool(layer.bytes),
                layer.result,
            )
        pruned = _table("pruned", "unit", *(Column(title, justify="right") for title in ("kept", "error")), "result")
        for group in self.pruned:
            others = f" and {len(group.names) - 1} more" * (len(group.names) > 1)
            kept = f"{group.count - len(group.removed)} of {group.count}"
            error = "" if group.error is None else f"{group.error:.2%}"
            pruned.add_row(group.name + others, group.unit, kept, error, group.result)
        attention = _table("attention", "masks", "kernel", "result")
        for each in self.attention:
            kernel = f"sparse_attention ({self.kernels})" if each.layout else "torch"
            attention.add_row(each.name, ", ".join(each.masks), kernel, each.result)
        calls = (f"takes {call}" for call in self.calls)
        tables = (line for each in (table, pruned, attention) for line in _lines(each))
        return "\n".join([*tables, *self.extended, *self.declined, *calls, self.summary])
