"""Run a program as a CUDA graph: one launch for all of its kernels."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcompress.errors import CaptureError
from fxcompress.graph.program import Program

MOST_REPLAYS = 32
_REMEMBERED_CALLS = 4096


class _Replay:
    """Inputs are copied to fixed places, except those that the program writes to, which it uses where they are."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], pool: Any, stream: torch.cuda.Stream) -> None:
        with torch.inference_mode(False):  # later calls may come in any mode
            self._inputs = {at: torch.empty_like(each) for at, each in enumerate(inputs) if not program.written[at]}
        used = [self._inputs.get(at, each) for at, each in enumerate(inputs)]
        self.graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                results = program.module.forward(*used)
        except RuntimeError as error:
            raise CaptureError(
                "This call cannot be recorded as a CUDA graph. A step that waits for the GPU, such as .item() or "
                f"indexing by a mask, is the usual cause. Call use_cuda_graphs(False).\n{error.__context__ or error}"
            ) from error
        # An input that is handed back is kept as its position, so that the caller's memory is not held.
        positions = {id(each): at for at, each in enumerate(used)}
        self._handed_back = [positions.get(id(result)) for result in results]
        self._results = [None if id(result) in positions else result for result in results]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        for at, fixed in self._inputs.items():
            fixed.copy_(inputs[at])
        self.graph.replay()
        return [
            inputs[at] if at is not None else result.clone() if isinstance(result, Tensor) else result
            for at, result in zip(self._handed_back, self._results, strict=True)
        ]


class Replays:
    """The CUDA graphs of one module. They share their working memory, so one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._stream, self._finished = torch.cuda.Stream(device), torch.cuda.Event()
        self._replays: OrderedDict[object, _Replay] = OrderedDict()
        self._warmed: dict[object, int] = {}

    def run(self, program: Program, inputs: Sequence[Tensor]) -> Any:
        places = [each.data_ptr() for each, written in zip(inputs, program.written, strict=True) if written]
        key = program, *places, *[each.shape for each in inputs]
        with self._lock, torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing() or not self._is_ready(key, program, inputs):
                return program.module.forward(*inputs)
            self._replays.move_to_end(key)
            self._finished.wait()
            results = self._replays[key](inputs)
            self._finished.record()
            return results

    def _is_ready(self, key: object, program: Program, inputs: Sequence[Tensor]) -> bool:
        """A call is recorded when it comes again. Its first run compiled its kernels and set up its thread."""
        if key in self._replays:
            return True
        if self._warmed.pop(key, None) != threading.get_ident():
            if len(self._warmed) >= _REMEMBERED_CALLS:
                self._warmed.clear()
            self._warmed[key] = threading.get_ident()
            return False
        pool = next((replay.graph.pool() for replay in self._replays.values()), None)
        self._replays[key] = _Replay(program, inputs, pool, self._stream)
        if len(self._replays) > MOST_REPLAYS:
            self._replays.popitem(last=False)
        return True
