"""Find the program for a call, in the form that runs fastest on its device."""

import operator
import warnings
from collections.abc import Sequence

import torch

from fxcompress.errors import CaptureError, FusionWarning
from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Call
from fxcompress.graph.devices import plain_inference, require_dense
from fxcompress.graph.program import Program
from fxcompress.graph.signature import flat_sizes
from fxcompress.graph.tracing import TRACING
from fxcompress.passes.fusion.fuse import fuse, runnable

_REMEMBERED_KINDS = 256
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_kind_of = operator.attrgetter("dtype", "ndim", "device")


def _fused_or_plain(program: Program) -> Program:
    try:
        return runnable(fuse(program), program)
    except Exception as error:  # such as a loaded op that has no shape function
        warnings.warn(f"A graph could not be fused, so its ops run one by one: {error}", FusionWarning, stacklevel=2)
        return program


def can_run_fused(call: Call, device: torch.device) -> bool:
    """Fused kernels take bare addresses, so nothing that traces or wraps torch's ops would see them."""
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    is_plain = {*map(type, call.leaves)} <= _PLAIN and not torch._C._len_torch_dispatch_stack()
    return is_plain or (device != CPU and not torch.compiler.is_compiling())


class Dispatch:
    """What it remembers holds for one list of programs on one device."""

    def __init__(self, programs: Sequence[Program], device: torch.device) -> None:
        self._programs, self._device = programs, device
        self._by_kinds: dict[object, list[Program]] = {}
        self._fused: dict[Program, tuple[object, Program]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts afresh, since machine code and addresses cannot be copied."""
        return Dispatch, (self._programs, self._device)

    def find(self, call: Call) -> Program | None:
        """Sizes are checked apart from the rest, because those of a key-value cache are new at each token."""
        key = call.structure, *map(_kind_of, call.leaves)
        candidates = self._by_kinds.get(key)
        if candidates is None:
            for name, tensor in zip(call.structure.leaf_names(), call.leaves, strict=True):
                require_dense(name, tensor)
                if tensor.device not in (CPU, self._device):
                    raise CaptureError(f"'{name}' is on {tensor.device}, and the module on {self._device}. Move one.")
            if len(self._by_kinds) >= _REMEMBERED_KINDS:
                self._by_kinds.clear()
            candidates = [each for each in self._programs if each.signature.takes_kinds(call.structure, call.leaves)]
            self._by_kinds[key] = candidates
        sizes = flat_sizes(call.leaves)
        return next((each for each in candidates if each.signature.takes_sizes(sizes)), None)

    def fused(self, program: Program) -> Program:
        """Made at the first call, and again if the graph was edited since."""
        code = program.module.code
        if self._fused.get(program, (None,))[0] != code:
            with TRACING, plain_inference():
                self._fused[program] = code, _fused_or_plain(program)
        return self._fused[program][1]

    def with_programs(self, programs: Sequence[Program], device: torch.device) -> "Dispatch":
        new = Dispatch(programs, device)
        new._fused = {program: self._fused[program] for program in programs if program in self._fused}
        return new
