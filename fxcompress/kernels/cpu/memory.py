"""Memory for kernels."""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

_ALWAYS_MAPPED = 32 << 20
"""From this size on, glibc maps each allocation afresh."""


def prefer_huge_pages(fresh: Tensor) -> None:
    """Faulting in a large result 4 KiB at a time takes a third as long as computing it."""
    if fresh.nbytes >= _ALWAYS_MAPPED and sys.platform == "linux" and type(fresh) is Tensor and fresh.is_cpu:
        lead = -fresh.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(fresh.data_ptr() + lead), ctypes.c_size_t(fresh.nbytes - lead)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


_freed: deque[mmap.mmap] = deque(maxlen=2)


def _keep(memory: mmap.mmap) -> None:
    memory.madvise(mmap.MADV_FREE)  # the system may take the pages back whenever it needs them
    _freed.append(memory)


def recycled(fresh: Tensor) -> Tensor:
    """In place of a large, contiguous, unwritten result. Clearing new pages takes as long as filling them."""
    if fresh.nbytes < _ALWAYS_MAPPED or sys.platform != "linux":
        return fresh
    for memory in list(_freed):
        with contextlib.suppress(ValueError):  # another thread was faster
            if len(memory) == fresh.nbytes:
                _freed.remove(memory)
                break
    else:
        memory = mmap.mmap(-1, fresh.nbytes, flags=mmap.MAP_PRIVATE)
    weakref.finalize(owner := memoryview(memory), _keep, memory).atexit = False
    result = fresh.new_empty(0).set_(
        torch.frombuffer(owner, dtype=torch.uint8).untyped_storage(), 0, fresh.shape, fresh.stride()
    )
    prefer_huge_pages(result)
    return result


def large_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return recycled(torch.empty(shape, dtype=dtype, device="cpu"))


class _Scratch(threading.local):
    """Working memory for the kernels that one Python thread starts."""

    size = address = 0

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.size:
            self._memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            self.size, self.address = nbytes, self._memory.data_ptr()
        return self.address


scratch = _Scratch()
