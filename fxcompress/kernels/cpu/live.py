"""Read the result of `live_rows` from generated code."""

from fxcompress.kernels.cpu.vector import I64, Code, Value, Variable


class Live:
    """At address 0, every row is live."""

    def __init__(self, code: Code, address: Value, batch: Value) -> None:
        self._code, self._address, self._batch = code, address, batch

    def _entry(self, at: Value | int, otherwise: Value) -> Value:
        found = Variable(otherwise)
        with self._code.when(self._address > 0):
            found.value = (self._code.pointer(self._address, I64) + at).load()
        return found.value

    def count(self, rows: Value) -> Value:
        return self._entry(0, rows)

    def length(self, sequence: Value, tokens: Value) -> Value:
        return self._entry(sequence + 1, tokens)

    def row(self, number: Value) -> Value:
        return self._entry(self._batch + number + 1, number)
