"""Generate the second half of the linear kernel: it reads tiles that are staged already, and ends in a formula."""

import torch

from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.formulas import Reader, RowFormula
from fxcompress.kernels.cpu.linear_kernel import LinearVariant, Products, share_of
from fxcompress.kernels.cpu.live import Live
from fxcompress.kernels.cpu.vector import I8, Code, Value, Variable
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS
from fxcompress.kernels.formulas import Formula

_ARGUMENTS = (
    *("scratch", "live", "batch", "staged", "token_bytes", "signs", "weight", "bias", "out"),
    *("tokens", "token_parts", "row_parts", *WEIGHT_ARGUMENTS),
)


def generate_product(variant: LinearVariant, formula: Formula, dtypes: tuple[torch.dtype, ...]) -> Code:
    """`dtypes` are those of the result and of the formula's other operands. Each of those has a stride by token."""
    code = Code()
    given = code.arguments([*_ARGUMENTS, *(f"{at}{part}" for at in range(1, len(dtypes)) for part in ("", "stride"))])
    with code.tasks() as task:
        _ProductTask(code, variant, given).emit(task, formula, dtypes)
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
                signs.value |= (code.pointer(given["staged"] + given["signs"], I8) + token // self.height).load()
        self.staged = code.pointer(given["staged"], I8) + first * given["token_bytes"]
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
