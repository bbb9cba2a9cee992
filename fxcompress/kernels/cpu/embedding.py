"""The embedding kernel: gather rows of a packed weight as floats."""

import ctypes
import functools
import struct

import torch
from torch import Tensor

from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import WeightFormat, ceil_div
from fxcompress.formats.tiles import LINE
from fxcompress.kernels.checks import check_embedding
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.vector import I8, I32, I64, Code, Value
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS, PackedWeight, WeightCoding, weight_arguments

_ARGUMENTS = ("indices", "weight", "out", "stray", "tokens", *WEIGHT_ARGUMENTS)
_pack_arguments = struct.Struct(f"{len(_ARGUMENTS)}Q").pack
_TASK_TOKENS = 8


def generate_embedding(coding: WeightCoding, dtype: torch.dtype) -> Code:
    code, lanes = Code(), coding.chunk
    arguments = code.arguments(_ARGUMENTS)
    weight, out = PackedWeight(code, coding, arguments), Floats(code, arguments["out"], dtype)
    gathered = code.stack(I32, lanes // 4)

    def dequantize(token: Value, row: Value, column: Value, count: Value | None) -> None:
        first = weight.codes(row) + weight.line_offset(column)
        for position, quad in enumerate(weight.quads(lambda line: (first + line * LINE).cast(I32).load(), lanes)):
            (gathered + position).store(quad)
        values = weight.dequantized(gathered.cast(I8).load(lanes).to(I32), *weight.grid(row, column, None))
        if coding.balanced:
            values *= weight.gain.load(column, lanes)
        out.store(token * weight.columns + column, values, count)

    with code.tasks() as task:
        first_token = task * _TASK_TOKENS
        with code.loop(first_token, arguments["tokens"].min(first_token + _TASK_TOKENS)) as token:
            index = (code.pointer(arguments["indices"], I64) + token).load()
            with code.when((index < 0) | (index >= weight.rows)):
                code.pointer(arguments["stray"], I64).store(code.index(1))
            row = index.max(0).min(weight.rows - 1)
            code.for_vectors(weight.columns, lanes, functools.partial(dequantize, token, row))
    return code


@functools.cache
def _kernel(target: Target, coding: WeightCoding, dtype: torch.dtype) -> Kernel:
    return Kernel(generate_embedding(coding, dtype), target)


@functools.lru_cache(maxsize=1024)
def _launch(format_text: str, dtype: torch.dtype) -> tuple[Kernel, WeightFormat, list[int]]:
    format = WeightFormat.parse(format_text)
    return _kernel(host_target(), WeightCoding.of(format), dtype), format, weight_arguments(format)


def quantized_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    check_embedding(indices, dtype)
    kernel, parsed, sizes = _launch(format, dtype)
    check_packed(weight, parsed, weight.device)
    indices, weight = indices.long().contiguous(), weight.contiguous()
    out = weight.new_empty((*indices.shape, parsed.columns), dtype=dtype)
    stray, tokens = ctypes.c_int64(), indices.numel()
    addresses = indices.data_ptr(), weight.data_ptr(), out.data_ptr(), ctypes.addressof(stray)
    kernel.run(ceil_div(tokens, _TASK_TOKENS), _pack_arguments(*addresses, tokens, *sizes))
    if stray.value:
        index = int(indices[(indices < 0) | (indices >= parsed.rows)][0])
        raise IndexError(f"index {index} is out of range for an embedding of {parsed.rows} rows")
    return out
