"""Launch the kernels of `quantize`, `dequantize` and `fake_quantize`."""

import functools
import struct

import torch

from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.cpu.groupwise_kernel import ARGUMENTS, GroupwiseKernel
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.memory import recycled
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.vector import Code
from fxcompress.kernels.groupwise_call import PIECE, Backend, Job, Tensors

_pack_arguments = struct.Struct(f"{len(ARGUMENTS)}Q").pack


@functools.cache
def _kernel(target: Target, job: Job, lanes: int, is_ragged: bool) -> Kernel:
    return Kernel(GroupwiseKernel(job, lanes, is_ragged, Code(target.converts_halves)).code, target)


def _run(job: Job, tensors: Tensors, groups: int, size: int) -> None:
    lanes = next((lanes for lanes in (32, 16, 8) if size % lanes == 0), 16)
    tasks = min(torch.get_num_threads(), ceil_div(groups * size, PIECE))
    addresses = (0 if each is None else each.data_ptr() for each in tensors)
    arguments = _pack_arguments(*addresses, groups, size, PIECE if job.is_given else size, tasks)
    _kernel(host_target(), job, lanes, size % lanes != 0).run(tasks, arguments)


_backend = Backend(_run, lambda _: torch.get_num_threads(), recycled)
quantize, dequantize, fake_quantize = _backend.quantize, _backend.dequantize, _backend.fake_quantize
