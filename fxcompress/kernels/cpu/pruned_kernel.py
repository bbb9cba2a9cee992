"""Generate the kernels of the pruned linear op."""

from typing import NamedTuple

import torch

from fxcompress.formats.tiles import PANEL
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.linear_kernel import share_of
from fxcompress.kernels.cpu.matrices import Matrix
from fxcompress.kernels.cpu.pruned_products import Route
from fxcompress.kernels.cpu.pruned_weights import STEP, SparseCoding, SparseWeight
from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import F32, I8, I32, I64, Code
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS

POINTERS = ("x", "weight", "indices", "bias", "out", "scratch")


class Sizes(NamedTuple):
    tokens: int
    token_parts: int
    row_parts: int
    task_bytes: int
    width: int
    reach: int


class PrunedVariant(NamedTuple):
    """Everything that is compiled into a kernel."""

    target: Target
    route: type[Route]
    weight: SparseCoding
    dtype: torch.dtype
    tile_tokens: int


def generate_pruned(variant: PrunedVariant) -> Code:
    """A task stages one tile of its tokens at a time, and walks its rows for that."""
    code, height = Code(), variant.tile_tokens
    arguments = code.arguments((*POINTERS, *Sizes._fields, *WEIGHT_ARGUMENTS))
    with code.tasks() as task:
        weight = SparseWeight(code, variant.weight, variant.dtype, arguments)
        x, bias, out = (Floats(code, arguments[name], variant.dtype) for name in ("x", "bias", "out"))
        scratch = code.pointer(arguments["scratch"], I8) + task * arguments["task_bytes"]
        results, addend = Matrix(code.stack(F32, height * PANEL), height, PANEL), code.stack(F32, PANEL)
        route = variant.route(code, variant.target, weight, height, arguments["width"], scratch, results)
        first, end = share_of(arguments["tokens"], height, task // arguments["row_parts"], arguments["token_parts"])
        rows = share_of(weight.rows, PANEL, task % arguments["row_parts"], arguments["row_parts"])
        with code.loop(first, end, height) as tile:
            # A ragged last tile repeats its last token, and those results are dropped.
            route.stage(x, lambda token: (tile + token).min(end - 1) * arguments["width"])
            with code.loop(*rows, PANEL) as panel:
                route.multiply(panel)
                count = weight.rows - panel
                addend.store(code.constant(0, F32, PANEL))
                with code.when(arguments["bias"] > 0):
                    addend.store(bias.load(panel, PANEL, count))
                for is_whole, lanes in ((count >= PANEL, None), (count < PANEL, count)):
                    with code.when(is_whole), code.loop(0, (end - tile).min(height)) as token:
                        at = (tile + token) * weight.rows + panel
                        out.store(at, results.at(token).load(PANEL) + addend.load(PANEL), lanes)
    return code


def generate_expansion(coding: SparseCoding, dtype: torch.dtype) -> Code:
    """A task writes one panel of the dense weight [panels * 16, reach] to `out`."""
    code = Code()
    arguments = code.arguments((*POINTERS, *Sizes._fields, *WEIGHT_ARGUMENTS))
    with code.tasks() as task:
        weight, panel = SparseWeight(code, coding, dtype, arguments), task * PANEL
        out = Floats(code, arguments["out"] + panel * weight.reach * dtype.itemsize, dtype)
        values, places = Floats.on_the_stack(code, dtype, STEP * PANEL), code.stack(I32, STEP * PANEL)
        with code.loop(0, weight.reach * PANEL, PANEL) as at:
            out.store(at, code.constant(0, F32, PANEL))
        row_starts = code.lane_numbers(PANEL) * weight.reach.to(I32)
        with code.loop(0, weight.slots, STEP) as slot:
            for step, (value, column) in enumerate(weight.entries(panel, slot, PANEL)):
                values.store(code.index(step * PANEL), value)
                (places + step * PANEL).store(row_starts + column)
            with code.loop(0, STEP * PANEL, PANEL) as first:
                for lane in range(PANEL):
                    place = (places + first + lane).load().to(I64, signed=False)
                    (out.start + place).store((values.start + first + lane).load())
    return code
