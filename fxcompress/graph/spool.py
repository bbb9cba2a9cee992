"""Calibration batches that are read once, and can then be gone through any number of times."""

import struct
import tempfile
from collections.abc import Iterable, Iterator

import safetensors.torch

from fxcompress.graph.calls import Call
from fxcompress.graph.structure import Structure, rebuild
from fxcompress.graph.tracing import copies

_IN_MEMORY = 16 << 20
_HEADER = struct.Struct("qq")


class Spool:
    """Past a few megabytes, the tensors wait in a temporary file that has no name."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115  (`close` does that)
        self._forms: dict[tuple[Structure, tuple[str, ...]], int] = {}
        self._count = 0
        for call in calls:
            data = safetensors.torch.save({str(at): tensor for at, tensor in enumerate(copies(call.leaves))})
            form = self._forms.setdefault((call.structure, call.positional), len(self._forms))
            self._file.write(_HEADER.pack(form, len(data)) + data)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Call]:
        forms = list(self._forms)
        self._file.seek(0)
        for _ in range(self._count):
            form, size = _HEADER.unpack(self._file.read(_HEADER.size))
            (structure, positional), tensors = forms[form], safetensors.torch.load(self._file.read(size))
            yield Call(rebuild(structure, (tensors[str(at)] for at in range(len(tensors)))), positional)

    def close(self) -> None:
        self._file.close()
