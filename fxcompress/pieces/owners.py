"""Find the model that a piece's weights belong to. Dynamo names them only from the function that it cut."""

import gc
import inspect
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

_DEPTH = 2


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _compiled_frames() -> list[types.FrameType]:
    """Those from torch.compile's wrapper inwards. Reading another frame's variables would keep them alive."""
    frames = [frame := inspect.currentframe()]
    while frame and (frame := frame.f_back):
        frames.append(frame)
    names = [frame.f_globals.get("__name__", "") for frame in frames if frame]
    last = max((at for at, name in enumerate(names) if name == "torch._dynamo.eval_frame"), default=0)
    pairs = zip(frames[: last + 1], names, strict=False)
    return [frame for frame, name in pairs if frame and not name.startswith("fxcompress.")]


def _modules_in_reach() -> Iterator[nn.Module]:
    frames = _compiled_frames()
    values: Collection[Any] = [each for frame in frames for each in (frame.f_globals | frame.f_locals).values()]
    for depth in range(_DEPTH + 1):
        # Not isinstance, which would wake lazy proxies.
        yield from (vars(each).get("_modules", {}).get("_orig_mod", each) for each in values if _is(each, nn.Module))
        holders = [each for each in values if depth < _DEPTH and not _is(each, nn.Module, type, types.ModuleType)]
        values = {id(each): each for each in gc.get_referents(*holders)}.values()


def _is(value: object, *classes: type) -> bool:
    return issubclass(type(value), classes)


def owners_of(tensors: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that the running code can see, and that hold any of these tensors."""
    modules = {id(module): module for module in _modules_in_reach()}.values()
    wanted, owners = set(map(id, tensors)), []
    for module in sorted(modules, key=lambda module: -len([*module.modules()])):
        if held := wanted & {id(tensor) for _, tensor in named_tensors(module)}:
            wanted -= held
            owners.append(module)
    return owners
