"""Generate the second half of the linear kernel: it reads tiles that are staged already, and ends in a formula."""

import itertools

import torch

from fxcompress.formats.bit_fields import CHUNK, QUAD
from fxcompress.formats.quantized import ceil_div
from fxcompress.formats.tiles import LINE, PANEL
from fxcompress.kernels.cpu.activations import RUN, InputTile
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.formulas import Reader, RowFormula
from fxcompress.kernels.cpu.linear_kernel import LinearVariant, Products, share_of
from fxcompress.kernels.cpu.live import Live
from fxcompress.kernels.cpu.products import Lookahead
from fxcompress.kernels.cpu.rows_kernel import staged_tiles
from fxcompress.kernels.cpu.unpacked import UnpackedPanel, unpacked_bytes
from fxcompress.kernels.cpu.vector import I8, I32, Code, Value, Variable
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS
from fxcompress.kernels.formulas import Formula

_ARGUMENTS = (
    *("scratch", "live", "batch", "staged", "token_bytes", "signs", "weight", "bias", "out"),
    *("tokens", "token_parts", "row_parts", *WEIGHT_ARGUMENTS),
)


def with_unsigned_inputs(variant: LinearVariant, has_small_pairs: bool) -> LinearVariant:
    """Where that is faster. A task then needs `scratch_bytes`."""
    weight, inputs, target = variant.weight, variant.inputs, variant.target
    unpacks = weight.bits <= 4 and weight.group and weight.chunk == CHUNK and target.dot(variant.operands).is_quick
    keeps_signs = has_small_pairs and target.gains_from_small_pairs(variant.operands)
    if (unpacks or keeps_signs) and inputs.integer and not variant.lone_tile:
        return variant._replace(inputs=inputs._replace(is_unsigned=True, has_sums=False))
    return variant


def scratch_bytes(variant: LinearVariant, depth: int) -> int:
    sums = ceil_div(depth, variant.inputs.segment) * LINE
    return (sums if variant.weight.bits == 8 else unpacked_bytes(depth)) * variant.inputs.is_unsigned


def generate_product(variant: LinearVariant, formula: Formula, dtypes: tuple[torch.dtype, ...]) -> Code:
    """`dtypes` are those of the result and of the formula's other operands. Each of those has a stride by token."""
    code = Code()
    given = code.arguments([*_ARGUMENTS, *(f"{at}{part}" for at in range(1, len(dtypes)) for part in ("", "stride"))])
    unsigned = _SmallPairTask if variant.weight.bits == 8 else _UnpackingTask
    with code.tasks() as task:
        (unsigned if variant.inputs.is_unsigned else _ProductTask)(code, variant, given).emit(task, formula, dtypes)
    return code


class _ProductTask(Products):
    def emit(self, task: Value, formula: Formula, dtypes: tuple[torch.dtype, ...]) -> None:
        code, given, parts = self.code, self.arguments, self.arguments["row_parts"]
        self.out, self._formula = Floats(code, given["out"], dtypes[0]), formula
        self._operands = [
            (Floats(code, given[str(at)], dtypes[at]), given[f"{at}stride"]) for at in range(1, len(dtypes))
        ]
        self._live = Live(code, given["live"], given["batch"])
        first, end = share_of(self._live.count(given["tokens"]), self.height, task // parts, given["token_parts"])
        signs = Variable(code.constant(0, I8))
        if self.variant.looks_for_headroom:
            with code.loop(first, end, self.height) as token:
                signs.value |= (staged_tiles(code, given) + given["signs"] + token // self.height).load()
        self.staged = staged_tiles(code, given) + first * given["token_bytes"]
        with code.when(first < end):
            rows = share_of(self.weight.rows, self.block_rows, task % parts, parts)
            self.multiply(first, end - first, *rows, signs.value)

    def prefetch_results(self, token: Value, row: Value) -> None:
        token = self._live.row(token)
        super().prefetch_results(token, row)
        for floats, stride in self._operands:
            floats.prefetch(token * stride + row, level=2)

    def finish(self, token: Value, row: Value, values: Value, count: Value | None) -> None:
        token, lanes = self._live.row(token), self.block_rows

        def reader(floats: Floats, stride: Value) -> Reader:
            return lambda column, count: floats.load(token * stride + column, lanes, count)

        readers = [lambda column, count: values, *(reader(*each) for each in self._operands)]
        result = RowFormula(self.code, self._formula, readers, self.weight.rows, lanes)
        super().finish(token, row, result.load(row, lanes, count), count)


class _SmallPairTask(_ProductTask):
    def start_block(self, panels: list[Value]) -> None:
        """Sums start below zero by what the inputs' 128s will add."""
        code, weight, lanes, segment = self.code, self.weight, self.lanes, self.variant.inputs.segment
        dot, codes = self.variant.target.dot(self.variant.operands), weight.codes(*panels)
        self.first_sums, offsets = code.pointer(self.arguments["scratch"], I32), code.constant(-128, I8, 4 * lanes)
        with code.loop(0, weight.depth, segment) as start:
            totals = {row: Variable(code.constant(0, I32, lanes)) for row in range(0, PANEL, lanes)}
            with code.loop(start, weight.depth.min(start + segment), RUN) as column:
                for line, (row, total) in itertools.product(range(RUN // QUAD), totals.items()):
                    word = ((codes + weight.line_offset(column)).cast(I32) + (line * PANEL + row)).load(lanes)
                    total.value = dot.step(total.value, dot.prepare(word), offsets)
            for row, total in totals.items():
                (self.first_sums + start // segment * PANEL + row).store(total.value * -1)


class _UnpackingTask(_ProductTask):
    def start_block(self, panels: list[Value]) -> None:
        dot, room = self.variant.target.dot(self.variant.operands), self.code.pointer(self.arguments["scratch"], I8)
        self._panel = UnpackedPanel(self.code, self.weight, dot, self.lanes, room)
        self._panel.fill(*panels)

    def multiply_tile(
        self, panels: list[Value], inputs: InputTile, height: int, lookahead: Lookahead | None, has_headroom: bool
    ) -> None:
        assert lookahead
        self._panel.multiply(inputs, height, self.results, lookahead)
