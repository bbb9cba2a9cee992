"""Make Triton's interpreter compute what a GPU would, and check each address.

On its own it has no bfloat16 arithmetic, inline PTX or device assertions, and its casts to fp8 round in another way.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

_KEPT_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar.name not in _KEPT_AS_BITS:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(_KEPT_AS_BITS[handle.dtype.scalar.name][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _cast(builder: Any, source: Any, wanted: Any, *_: Any, original: Any = InterpreterBuilder.cast_impl) -> Any:
    source = _widened(source)
    if source.dtype.scalar.is_floating() and wanted.scalar.is_int():  # a GPU turns NaN into 0
        source = TensorHandle(np.nan_to_num(source.data), source.dtype.scalar)
    if wanted.scalar.name not in _KEPT_AS_BITS:
        return original(builder, source, wanted)
    dtype, bits = _KEPT_AS_BITS[wanted.scalar.name]
    return TensorHandle(torch.from_numpy(np.array(source.data)).to(dtype).view(bits).numpy(), wanted.scalar)


def _dot(builder: Any, a: Any, b: Any, total: Any, *_: Any) -> Any:
    left, right = (_widened(each).data.astype(total.data.dtype) for each in (a, b))
    return TensorHandle(left @ right + total.data, total.dtype.scalar)


def _lop3(a: Tensor, b: Tensor, c: Tensor, table: int) -> Tensor:
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return sum((term for row, term in enumerate(terms) if table >> row & 1), torch.zeros_like(a))


def _prmt(low: Tensor, high: Tensor, order: Tensor) -> Tensor:
    digits = torch.stack([order >> shift & 0xF for shift in (0, 4, 8, 12)], dim=-1).long()
    return torch.cat([low, high], dim=-1).view(torch.uint8).gather(-1, digits[:, 0]).view(torch.int32)


def _on_pairs(opcode: str, *operands: Tensor) -> Tensor:
    dtype = torch.bfloat16 if "bf16" in opcode else torch.float16
    if opcode.startswith("cvt"):
        return torch.cat(operands[::-1], dim=-1).to(dtype).view(torch.int32)
    a, b, c = (operand.view(dtype).double() for operand in operands)
    return (a * b + c).to(dtype).view(torch.int32)


def _inline_ptx(builder: Any, text: str, constraints: str, handles: Sequence[Any], *_: Any) -> Any:
    opcode, _result, *names = re.split(r"[ ,;]+", text.rstrip(";"))
    if opcode == "mov.b32":
        return SimpleNamespace(get_result=lambda _: handles[0])
    registers = [torch.from_numpy(np.array(handle.data)).reshape(-1, 1) for handle in handles]
    operands: list[Any] = [registers[int(name[1:]) - 1] if name[0] == "$" else int(name, 0) for name in names]
    if re.fullmatch(r"fma\.rn\.b?f16x2|cvt\.rn\.b?f16x2\.f32", opcode):
        result = _on_pairs(opcode, *operands)
    else:
        functions: dict[str, Callable[..., Tensor]] = {"lop3.b32": _lop3, "prmt.b32": _prmt}
        result = functions[opcode](*operands)
    return SimpleNamespace(get_result=lambda _: TensorHandle(result.numpy().reshape(handles[0].data.shape), tl.int32))


def _assert(builder: Any, condition: Any, message: str) -> None:
    if not condition.data.all():
        raise AssertionError(message)


def _patch_tensor(tensor: type, scope: Any, original: Any = interpreter._patch_lang_tensor) -> None:
    """Triton 3.6 calls int() on an array, which NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _patching_once() -> Any:
    """Triton patches its language again at each call within a kernel. Once a launch for each module does the same."""
    scopes: dict[str, Any] = {}

    def patch(function: Any, original: Any = interpreter._patch_lang) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = original(function)
        return scopes[function.__module__]

    return mock.patch.object(interpreter, "_patch_lang", patch)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())


@contextlib.contextmanager
def faithful_interpreter(
    on_the_host: Callable[[Tensor], Tensor], launch: Callable[..., None], addressed: Iterable[Tensor]
) -> Iterator[None]:
    """`on_the_host` gives the memory behind a kernel's argument. `launch` is handed a function that runs the kernel.

    A kernel that makes pointers of integers may also reach the tensors that are in `addressed` at the time.
    """
    spans: list[tuple[int, int]] = []
    run, load, store = (
        InterpretedFunction.run,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )

    def check(pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        size = pointers.get_element_ty().primitive_bitwidth // 8
        inside = any(
            start <= addresses.min() and addresses.max() + size <= end for start, end in spans if addresses.size
        )
        if addresses.size and (not inside or (addresses % size).any()):
            raise MemoryError("a kernel used an address that is outside its arguments, or not aligned")

    def to_pointer(builder: Any, address: Any, type: Any, original: Any = InterpreterBuilder.create_int_to_ptr) -> Any:
        value = address.data.item()
        if not any(start <= value < end for start, end in spans):
            spans.extend(span for span in map(_span, addressed) if span[0] <= value < span[1])
        return original(builder, address, type)

    def checked_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return store(builder, pointers, values, mask, *rest)

    def checked_run(kernel: Any, *args: Any, **options: Any) -> None:
        arguments = tree_map_only(Tensor, on_the_host, args)

        def start() -> None:
            spans[:] = [_span(each) for each in tree_leaves(arguments) if isinstance(each, Tensor)]
            builder = interpreter.interpreter_builder
            settings = dataclasses.replace(builder.options, debug=options.get("debug", False), sanitize_overflow=False)
            with np.errstate(all="ignore"), mock.patch.object(builder, "options", settings), _patching_once():
                run(kernel, *arguments, **options)

        launch(start)

    operations: dict[str, Any] = {
        "cast_impl": _cast,
        "create_assert": _assert,
        "create_dot": _dot,
        "create_fp_to_fp": _cast,
        "create_inline_asm": _inline_ptx,
        "create_int_to_ptr": to_pointer,
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
    }
    with (
        mock.patch.multiple(InterpreterBuilder, **operations),
        mock.patch.object(InterpretedFunction, "run", checked_run),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
    ):
        yield
