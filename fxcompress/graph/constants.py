"""The tensors that all the graphs of one model share, and the views through which a graph reads them."""

import functools
import hashlib
import itertools
import keyword
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress.formats.packing import CPU
from fxcompress.graph.nodes import is_written, op_of, share_memory

aten = torch.ops.aten

_VIEWS = {
    *(aten.t, aten.transpose, aten.permute, aten.numpy_T, aten.mT, aten.detach, aten.alias, aten.view, aten.reshape),
    *(aten.slice, aten.narrow, aten.select, aten.squeeze, aten.unsqueeze, aten.flatten, aten.unflatten),
    *(aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, operator.getitem),
}
_RESERVED = frozenset(dir(GraphModule)) | frozenset(vars(torch.nn.Module())) | {"meta", "self", "shape_env"}


def is_free_name(name: str) -> bool:
    """Whether a name can be a GraphModule's attribute, and stand in its generated code."""
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not keyword.iskeyword(name) and name not in _RESERVED


def free_name(wish: str, taken: Iterable[str]) -> str:
    stem = re.sub(r"\W", "_", wish, flags=re.ASCII)
    stem = stem if is_free_name(stem) else f"t_{stem}"
    return next(
        name for name in itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1))) if name not in taken
    )


def _stand_in(tensor: Tensor) -> Tensor:
    """Random values of the tensor's shape in almost no memory: each row is the one before, moved along by one."""
    values = torch.randn(sum(tensor.shape), generator=torch.Generator().manual_seed(0)) / max(tensor.shape) ** 0.5
    values = values.abs() if tensor.ndim == 1 else values  # it may be a variance
    return values.to(tensor.dtype).as_strided(tensor.shape, [1] * tensor.ndim)


class Constants:
    """Tensors by key. A key is also the attribute under which graphs hold the tensor."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[str, list[str]] = {}
        """The names that the model has for each tensor."""
        self.origins: dict[str, str] = {}
        """For a tensor that takes the place of one of the model's, the key of that one."""
        self.on_the_gpu: dict[str, Tensor] = {}
        """The caller's own copies, lent so that calibration need not send weights there again for each batch."""
        self._borrowed: set[str] = set()
        self._foreign: set[str] = set()
        self._restorers: dict[str, Callable[[], Tensor]] = {}
        self._by_content: dict[tuple[object, ...], str] = {}

    def add(self, tensor: Tensor, name: str, borrowed: bool = False, foreign: bool = False) -> str:
        """A borrowed tensor is our object over someone else's memory. A foreign one is not even our object."""
        key = free_name(name, self.tensors)
        self.tensors[key], self.names[key] = tensor, [name]
        if borrowed:
            self._borrowed.add(key)
        if foreign:
            self._foreign.add(key)
        return key

    def derive(self, key: str, values: Tensor, suffix: str) -> str:
        """Add a tensor that takes another's place, and answers to its names."""
        is_parameter = isinstance(self.tensors[key], torch.nn.Parameter)
        values = values.detach().to(CPU).contiguous()
        new = self.add(torch.nn.Parameter(values, requires_grad=False) if is_parameter else values, f"{key}_{suffix}")
        self.names[new], self.origins[new] = self.names[key], self.origins.get(key, key)
        return new

    def key_of(self, tensor: Tensor) -> str | None:
        return next((key for key, known in self.tensors.items() if known is tensor), None)

    def intern(self, tensor: Tensor, name: str) -> str:
        """The key of a tensor that a rule made. Every graph that makes it again shares the first copy."""
        if (key := self.key_of(tensor)) is not None:
            return key
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        content = tensor.dtype, tensor.shape, hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).digest()
        if content not in self._by_content:
            self._by_content[content] = self.add(tensor, name)
        return self._by_content[content]

    def replace(self, key: str, values: Tensor) -> None:
        """Give a tensor other values, of any shape. The model's copy holds the same object, so it changes too."""
        self.tensors[key].data = values
        self._borrowed.discard(key)
        self.on_the_gpu.pop(key, None)

    def value(self, key: str, device: torch.device = CPU) -> Tensor:
        if key in self.on_the_gpu and self.on_the_gpu[key].device == device:
            return self.on_the_gpu[key]
        return (self._restorers[key]() if key in self._restorers else self.tensors[key]).to(device)

    def release(self, key: str, restore: Callable[[], Tensor]) -> None:
        """Free a tensor. The model can still be traced, with a stand-in; `restore` makes the values on demand."""
        if key not in self._foreign and key not in self._restorers:
            self.tensors[key].data = _stand_in(self.tensors[key])
            self._restorers[key] = restore
            self._borrowed.discard(key)

    def is_released(self, key: str) -> bool:
        return key in self._restorers

    def retain(self, key: str) -> None:
        """Make sure that a tensor holds real values, because a graph reads it."""
        if key in self._restorers:
            self.tensors[key].data = self._restorers.pop(key)()

    def own(self) -> None:
        """Copy what is still borrowed, so that the caller may change or free the original."""
        while self._borrowed:
            tensor = self.tensors[self._borrowed.pop()]
            tensor.data = tensor.data.clone()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for key, tensor in self.tensors.items() if key not in self._restorers)


@dataclass(frozen=True)
class View:
    """Which elements of which constant: the same in every graph of a model."""

    key: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        whole = whole.contiguous()
        return whole.as_strided(self.shape, self.stride, whole.storage_offset() + self.offset)


def covers(views: Iterable[View], shape: torch.Size) -> bool:
    covered = torch.zeros(shape, dtype=torch.bool)
    for view in views:
        view.of(covered).fill_(True)
    return bool(covered.all())


@dataclass(frozen=True)
class Constant:
    """A tensor known at compile time: a parameter or a buffer, or a transpose, slice or reshape of one."""

    node: Node
    view: View
    constants: Constants

    @functools.cached_property
    def value(self) -> Tensor:
        return self.view.of(self.constants.value(self.view.key).detach())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.constants.tensors[self.view.key].dtype

    @property
    def names(self) -> list[str]:
        return self.constants.names[self.view.key]


def is_static_view(node: Node) -> bool:
    return op_of(node) in _VIEWS and len(node.all_input_nodes) == 1


def readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads a constant's values, with the view through which it does."""
    for user in node.users:
        if is_static_view(user):
            yield from readers(user)
        else:
            yield user, node


def as_constant(node: object, constants: Constants) -> Constant | None:
    if not isinstance(node, Node):
        return None
    chain = [node]
    while is_static_view(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    source = chain.pop()
    if source.op != "get_attr" or source.target not in constants.tensors or is_written(source):
        return None
    whole = view = torch.empty(constants.tensors[source.target].shape, device="meta")
    for step in reversed(chain):
        view = step.target(view, *step.args[1:], **step.kwargs)  # type: ignore[operator]
    if not isinstance(view, Tensor) or not share_memory(view, whole):  # a reshape may copy
        return None
    return Constant(node, View(source.target, tuple(view.shape), view.stride(), int(view.storage_offset())), constants)
