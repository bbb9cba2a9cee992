"""A stand-in for a GPU, so that all the CUDA code runs where there is none. It says nothing about speed.

Tensors report a CUDA device and keep their data on the CPU. Triton kernels run in the interpreter, which needs
TRITON_INTERPRET=1 before Triton is imported. As on a GPU, mixing devices is an error, new memory holds rubbish, and a
CUDA graph replays the work that it recorded, on the same memory.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import torch
from interpreter import faithful_interpreter
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_TAKE_CPU_TENSORS = (aten.copy_, aten.index, aten.index_put_, aten.index_put)
_WAIT_FOR_THE_GPU = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)
_CPU_FORMS: dict[Any, Callable[..., Any]] = {
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten._convert_weight_to_int4pack.default: lambda codes, _: aten._convert_weight_to_int4pack_for_cpu(
        torch.stack([codes >> 4, codes & 0xF], dim=2).flatten(1).int(), 1
    ),
    aten._weight_int4pack_mm.default: aten._weight_int4pack_mm_for_cpu,
}
_LARGEST_FILLED = 1 << 28
"""Bytes of new memory that are filled with rubbish. More is left untouched, so that it takes no room."""
_addressed = WeakIdKeyDictionary()
"""The tensors whose addresses were asked for."""


def properties(capability: tuple[int, int] = (9, 0)) -> SimpleNamespace:
    """Those of an A100, an L4 or an H100, but with no cache for a benchmark to defeat."""
    processors, shared_kib = {(8, 0): (108, 163), (8, 9): (58, 99), (9, 0): (132, 227)}[capability]
    major, minor = capability
    return SimpleNamespace(
        name=f"simulated sm_{major}{minor}",
        major=major,
        minor=minor,
        multi_processor_count=processors,
        shared_memory_per_block_optin=shared_kib << 10,
        L2_cache_size=0,
    )


class GpuTensor(Tensor):
    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, host: Tensor) -> "GpuTensor":
        layout: Any = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, host.shape, device=CUDA, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("A simulated tensor was used outside its simulation.")

    def data_ptr(self) -> int:
        _addressed[self.host] = None
        return self.host.data_ptr()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GpuTensor({self.host})"


def _on_the_host(value: Any) -> Any:
    return value.host if isinstance(value, GpuTensor) else CPU if isinstance(value, torch.device) else value


class _Graph:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []

    def pool(self) -> None:
        return None

    def replay(self) -> None:
        with _disable_current_modes(), torch.inference_mode():  # a real replay may write to any tensor
            for step in self.steps:
                step()


class _Gpu(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.recording: _Graph | None = None

    @contextlib.contextmanager
    def record(self, graph: _Graph, *_: Any, **__: Any) -> Iterator[None]:
        self.recording = graph
        try:
            yield
        finally:
            self.recording = None

    def launch(self, step: Callable[[], object]) -> None:
        if self.recording:
            self.recording.steps.append(step)
        else:
            with _disable_current_modes():
                step()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        from_gpu = any(isinstance(each, GpuTensor) for each in tensors)
        to_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else from_gpu
        if not from_gpu and not to_gpu:
            return func(*args, **kwargs)
        with self:
            if func.namespace == "fxcompress":
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode skips this step
                return result
        is_mixed = from_gpu and any(each.is_cpu and each.ndim for each in tensors)
        if is_mixed and func.overloadpacket not in _TAKE_CPU_TENSORS:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
        if self.recording and (is_mixed or not to_gpu or func.overloadpacket in _WAIT_FOR_THE_GPU):
            raise RuntimeError(f"{func} is not permitted when a stream is capturing")
        return self._run(func, args, kwargs, to_gpu)

    def _run(self, func: Any, args: Any, kwargs: Any, to_gpu: bool) -> Any:
        host_args, host_kwargs = tree_map(_on_the_host, (args, kwargs))

        def compute() -> Any:
            return _CPU_FORMS.get(func, func)(*host_args, **host_kwargs)

        if func._schema.is_mutable:
            self.launch(compute)
            return kwargs.get("out", args[0])
        result = compute()
        if "empty" in func.name():
            result.untyped_storage()[:_LARGEST_FILLED].fill_(0xFF)
        elif self.recording and not func.is_view:
            self.launch(lambda: tree_map(lambda old, new: old is None or old.copy_(new), result, compute()))
        return tree_map_only(Tensor, GpuTensor, result) if to_gpu else result


class _FirstGpu(TorchFunctionMode):
    """Gives "cuda" its index, which torch would ask the driver for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def indexed(value: Any) -> Any:
            return CUDA if isinstance(value, str | torch.device) and str(value) == "cuda" else value

        if func is Tensor.cuda:
            return args[0].to(CUDA)
        args = tuple(map(indexed, args)) if func is Tensor.to else args
        return func(
            *args, **{name: indexed(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        )


class _Idle:
    """Streams, events and device guards have nothing to do where all work is done at once."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.wait = self.record = lambda *_: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None


def _milliseconds(run: Callable[[], object], *_: Any, **__: Any) -> float:
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


@contextlib.contextmanager
def _switched_on(switch: Callable[[bool], object]) -> Iterator[None]:
    switch(True)
    try:
        yield
    finally:
        switch(False)


@contextlib.contextmanager
def _idle_device_guard() -> Iterator[None]:
    """Indexing selects a tensor's device in C++. The CPU's way of doing that, which is to do nothing, stands in."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cpu, cuda = guards
    guards[1] = cpu
    try:
        yield
    finally:
        guards[1] = cuda


@contextlib.contextmanager
def simulated_gpu(capability: tuple[int, int] = (9, 0)) -> Iterator[None]:
    gpu = _Gpu()

    def require_gpu(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, GpuTensor):
            raise ValueError("A kernel's argument is not on the GPU.")
        return tensor.host

    replacements: dict[str, Any] = {
        **dict.fromkeys(("_lazy_init", "synchronize", "empty_cache", "device", "Stream", "Event"), _Idle),
        "get_device_properties": lambda device=None: properties(capability),
        "is_current_stream_capturing": lambda: gpu.recording is not None,
        "is_available": lambda: True,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
        "CUDAGraph": _Graph,
        "graph": gpu.record,
    }
    with (
        _idle_device_guard(),
        mock.patch.multiple(torch.cuda, **replacements),
        mock.patch("triton.testing.do_bench_cudagraph", _milliseconds),
        _switched_on(torch._C._set_only_lift_cpu_tensors),  # so that torch.tensor(..., device="cuda") is seen
        _switched_on(torch.__future__.set_swap_module_params_on_conversion),  # so that tied weights stay tied
        faithful_interpreter(require_gpu, gpu.launch, _addressed),
        _FirstGpu(),
        gpu,
    ):
        yield
