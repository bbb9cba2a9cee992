"""A model's weights as they were at one time, compressed once for all of its pieces."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxcompress.compiler import Compiler
from fxcompress.graph.rewrite import Rule
from fxcompress.module import CompiledModule
from fxcompress.pieces.owners import named_tensors
from fxcompress.plan import Plan

_SAMPLED_BYTES = 61

Function = Callable[[list[Tensor], Sequence[Any]], Any]
"""From weights and other inputs to results."""


class _Snapshot:
    """torch counts writes to a tensor, but not those through `.data`. On the CPU, a sample of its bytes shows those."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, weakref.ref(tensor)
        spread = torch.empty(0, dtype=torch.uint8)
        if tensor.is_cpu and tensor.layout == torch.strided:
            spread = tensor.detach().permute(tensor.dim_order()).reshape(-1).view(torch.uint8)
        self._sample = spread.numpy()[:: len(spread) // _SAMPLED_BYTES | 1]  # an odd step meets every byte of a float
        self._state = self._state_of(tensor)

    def _state_of(self, tensor: Tensor) -> tuple[int, int, bytes]:
        return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr(), self._sample.tobytes()

    def is_of(self, tensor: Tensor) -> bool:
        return self.tensor() is tensor and self._state_of(tensor) == self._state


class _Mirror(nn.Module):
    """A model's tensors under their names, with pieces in place of its code."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters, self._buffers = dict(model._parameters), dict(model._buffers)
        self._modules = {name: _Mirror(child) for name, child in model._modules.items() if child is not None}
        self._pieces: list[tuple[Function, list[str]]] = []

    def forward(self, piece: int, *inputs: Any) -> Any:
        function, names = self._pieces[piece]
        paths = (name.rpartition(".") for name in names)
        return function([getattr(self.get_submodule(owner), name) for owner, _, name in paths], inputs)


class Weights:
    def __init__(self, owners: Sequence[nn.Module], plan: Plan, rules: Sequence[Rule]) -> None:
        model = owners[0] if len(owners) == 1 else nn.ModuleList(owners)
        self._plan, self._owners = plan, [*map(weakref.ref, owners)]
        self._snapshots = {id(tensor): _Snapshot(name, tensor) for name, tensor in named_tensors(model)}
        self.compiler = Compiler(_Mirror(model), plan, rules, None, None, None, in_pieces=True)
        self.modules: dict[object, tuple[CompiledModule, int]] = {}
        """For a piece and its weights, the module and the number to call it with."""

    @property
    def owners(self) -> list[nn.Module]:
        return [model for reference in self._owners if (model := reference()) is not None]

    def are(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors are among the weights, and have not changed."""
        snapshots = self._snapshots
        return all((snapshot := snapshots.get(id(tensor))) and snapshot.is_of(tensor) for tensor in tensors)

    def add_piece(self, key: object, function: Function, tensors: Sequence[Tensor], device: torch.device) -> None:
        source = self.compiler.source
        pieces: Any = source.model._pieces
        pieces.append((function, [self._snapshots[id(tensor)].name for tensor in tensors]))
        self.modules[key] = CompiledModule(source.parameters, self._plan, device, self.compiler), len(pieces) - 1
