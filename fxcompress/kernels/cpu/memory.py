"""Memory for kernels."""

import ctypes
import mmap
import sys
import threading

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


class _Scratch(threading.local):
    """Working memory for the kernels that one Python thread starts."""

    size = 0

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.size:
            self._memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            self.size, self.address = nbytes, self._memory.data_ptr()
        return self.address


scratch = _Scratch()
