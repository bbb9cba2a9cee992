"""Generate the kernels that work out a formula row by row: into a tensor, or into the tiles that a product reads."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from fxcompress.kernels.cpu.activations import RUN, InputTile, stage_token
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.formulas import Reader, RowFormula
from fxcompress.kernels.cpu.linear_kernel import LinearVariant, share_of
from fxcompress.kernels.cpu.live import Live
from fxcompress.kernels.cpu.vector import F32, I8, Code, Pointer, Value, Variable
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS, PackedWeight
from fxcompress.kernels.formulas import Formula

AXES = ("batch", "head", "token")
"""The axes before the row. Operands have a stride for each."""


class Reading(NamedTuple):
    """A formula, with what is compiled in of its operands."""

    formula: Formula
    dtypes: tuple[torch.dtype, ...]
    is_narrow: tuple[bool, ...]
    """Whether one number stands for a whole row."""
    is_whole: bool
    """Whether rows are whole vectors."""

    def arguments(self) -> list[str]:
        return [*AXES, "width", *(f"{at}{part}" for at in range(len(self.dtypes)) for part in ("", *AXES))]


def _place(given: Mapping[str, Value], name: object, index: tuple[Value, ...]) -> Value:
    first, *rest = (at * given[f"{name}{axis}"] for at, axis in zip(index, AXES, strict=True))
    return sum(rest, first)


def _index(given: Mapping[str, Value], row: Value) -> tuple[Value, Value, Value]:
    line = row // given["token"]
    return line // given["head"], line % given["head"], row % given["token"]


def _row(code: Code, reading: Reading, given: Mapping[str, Value], index: tuple[Value, ...]) -> RowFormula:
    def reader(at: int) -> Reader:
        floats, start = Floats(code, given[str(at)], reading.dtypes[at]), _place(given, at, index)
        if reading.is_narrow[at]:
            return lambda column, count: floats.load(start, None).splat(RUN)
        return lambda column, count: floats.load(start + column, RUN, count)

    return RowFormula(code, reading.formula, [*map(reader, range(len(reading.dtypes)))], given["width"], RUN)


def _arguments(code: Code, reading: Reading, names: list[str]) -> dict[str, Value]:
    given = code.arguments(["scratch", "tasks", "live", *names, *reading.arguments()])
    if reading.is_whole:
        given["width"] = given["width"].multiple_of(RUN)
    return given


def generate_rows(reading: Reading, dtype: torch.dtype) -> Code:
    """The result is the last tokens of `out`, which has `length` of them."""
    code = Code()
    given = _arguments(code, reading, ["out", *(f"out{axis}" for axis in AXES), "length"])
    out, live = Floats(code, given["out"], dtype), Live(code, given["live"], given["batch"])
    rows = given["batch"] * given["head"] * given["token"]
    with code.tasks() as task, code.loop(*share_of(rows, 1, task, given["tasks"])) as number:
        batch, head, token = index = _index(given, number)
        with code.when(token < live.length(batch, given["token"])):
            row = _row(code, reading, given, index)
            start = _place(given, "out", (batch, head, token + given["length"] - given["token"]))
            code.for_vectors(
                given["width"], RUN, lambda at, count: out.store(start + at, row.load(at, RUN, count), count)
            )
    return code


def staged_tiles(code: Code, given: Mapping[str, Value]) -> Pointer:
    """Without an address of their own, they are in the thread's scratch, after a row of floats."""
    return code.pointer(
        given["staged"].equals(0).where(given["scratch"] + (given["depth"] + RUN) * 4, given["staged"]), I8
    )


def generate_round(reading: Reading, variant: LinearVariant) -> Code:
    """Stages the live rows. From offset `signs` on, each tile gets a byte that is negative if a code is."""
    code, height = Code(), variant.tile.tokens
    given = _arguments(code, reading, ["staged", "token_bytes", "signs", "peak", "weight", *WEIGHT_ARGUMENTS])
    weight, live = PackedWeight(code, variant.weight, given), Live(code, given["live"], given["batch"])
    total, room = live.count(given["batch"] * given["head"] * given["token"]), code.pointer(given["scratch"], F32)
    staged = staged_tiles(code, given)
    with code.tasks() as task, code.loop(*share_of(total, height, task, given["tasks"]), height) as first:
        start, tokens = staged + first * given["token_bytes"], (total - first).min(height)
        tile = InputTile(start, tokens, weight.depth, variant.inputs)
        tile.signs = Variable(code.constant(0, I8, RUN)) if variant.looks_for_headroom else None
        with code.loop(0, tokens) as token:
            row = _row(code, reading, given, _index(given, live.row(first + token)))
            stage_token(code, row, code.index(0), given["width"], tile, token, room, weight, given["peak"].as_float())
        if tile.signs:
            (staged + given["signs"] + first // height).store(tile.signs.value.reduce("smin"))
    return code
