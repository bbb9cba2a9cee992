"""Arithmetic on two 16-bit floats in one 32-bit register.

Triton's own float16 arithmetic goes value by value, and takes over twice the instructions to dequantize a weight.
Each function here is one PTX instruction, which every GPU from sm_80 on has.
"""

import triton
import triton.language as tl


@triton.jit
def _instruction(text: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(text, "=r,r,r,r", [a, b, c], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def both(bits: tl.constexpr) -> tl.tensor:
    """A constant 16-bit pattern in both halves. A cast here would hide from Triton that it is constant."""
    return tl.full((), ((bits * 0x10001) ^ 2**31) - 2**31, tl.int32)


@triton.jit
def mask_and_set(value: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """(value & mask) | bits."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", value, mask, bits)


@triton.jit
def pick_bytes(value: tl.tensor, order: tl.constexpr, filler: tl.constexpr = 0) -> tl.tensor:
    """Each hex digit of `order` picks one of the value's bytes. 4 and 5 pick those of the filler."""
    return _instruction("prmt.b32 $0, $1, $2, $3;", value, both(filler), tl.full((), order, tl.int32))


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        return _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        return _instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    minus_one: tl.constexpr = 0xBF80 if dtype == tl.bfloat16 else 0xBC00
    return _multiply_add(b, both(minus_one), a, dtype)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _multiply_add(a, b, both(0x8000), dtype)


@triton.jit
def twice(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 values, each rounded and put in both halves."""
    text: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(text, "=r,f", [values], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def as_floats(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Adds a last axis of 2. Nothing moves where the result goes to a tensor core."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
