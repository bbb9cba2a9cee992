"""A private copy of the user's model on the CPU, which can be traced again after its large weights are freed."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxcompress.errors import CaptureError
from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Parameters
from fxcompress.graph.constants import Constants
from fxcompress.graph.devices import require_dense


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, under each of their names."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in itertools.chain(module._parameters.items(), module._buffers.items(), vars(module).items()):
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}" if prefix else name, value


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"The model must be a torch.nn.Module with Python code, not a {type(model).__name__}.")


class Source:
    def __init__(self, model: nn.Module) -> None:
        model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
        self.constants = Constants()
        self.keys: dict[str, str] = {}
        """The constant behind each tensor name of the model."""
        self.device = CPU
        """Where the user's model is."""
        self.keeps_gradients = False
        """Whether graphs are to be differentiated, and so must stop a gradient where the model does."""
        replacements = self._share_tensors(model)
        self.original_bytes = self.constants.nbytes
        try:
            self.model = copy.deepcopy(model, replacements).eval()
        except Exception as error:
            raise CaptureError(
                f"The model cannot be copied with copy.deepcopy: {error}. Remove that attribute before compiling."
            ) from error
        self.parameters = Parameters.of(model.forward)

    def _share_tensors(self, model: nn.Module) -> dict[int, Any]:
        """A deepcopy memo that gives the copy its own tensor objects, over the same memory."""
        replacements: dict[int, Any] = {}
        by_memory: dict[object, str] = {}
        for name, tensor in _named_tensors(model):
            if nn.parameter.is_lazy(tensor):
                raise CaptureError(f"'{name}' is not initialized. Run the model once before compiling it.")
            require_dense(name, tensor)
            if tensor.is_cuda:
                if self.device not in (CPU, tensor.device):
                    raise CaptureError(f"The model is on {self.device} and on {tensor.device}. Move it to one device.")
                self.device = tensor.device
            memory = tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride(), type(tensor)
            if memory in by_memory:
                self.constants.names[by_memory[memory]].append(name)
            else:
                # A forward pass may write to buffers, so only parameters are shared.
                is_parameter = isinstance(tensor, nn.Parameter)
                shared = is_parameter and tensor.is_cpu and not tensor.is_inference()
                own = tensor.detach().to(CPU, copy=not shared)
                own = nn.Parameter(own, requires_grad=False) if is_parameter else own
                by_memory[memory] = self.constants.add(own, name, borrowed=shared)
                if tensor.is_cuda:
                    self.constants.on_the_gpu[by_memory[memory]] = tensor.detach()
            self.keys[name] = by_memory[memory]
            replacements[id(tensor)] = self.constants.tensors[by_memory[memory]]
        return replacements
