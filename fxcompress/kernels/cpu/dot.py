"""The integer dot product: the one part of a kernel that differs between instruction sets.

Each 32-bit lane adds up four products of an unsigned weight code and a signed activation code, exactly.
"""

from typing import NamedTuple

from llvmlite import ir

from fxcompress.kernels.cpu.vector import I8, I16, I32, Value


class Operands(NamedTuple):
    weight_bits: int
    input_limit: int = 127
    has_headroom: bool = False
    """Whether the weights have it, and no input is negative."""
    has_small_pairs: bool = False
    """Whether the weights have them, and the inputs are unsigned."""


class Dot:
    """A chunk of at most 8 steps runs `start`, then `step` on what `prepare` made of each weight vector, `finish`."""

    is_quick = False
    """Whether a step's sum is ready in one cycle, so that one chain of sums keeps the processor busy."""

    def __init__(self, operands: Operands) -> None:
        self.offset = 128 if operands.weight_bits == 8 else 0
        """What `prepare` takes off each code, so that it fits a signed byte."""

    def prepare(self, codes: Value) -> tuple[Value, ...]:
        return ((codes.view(I8) ^ -self.offset).view(I32),)

    def start(self, total: Value) -> Value:
        return total

    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        raise NotImplementedError

    def finish(self, total: Value, partial: Value) -> Value:
        return partial


class _UnsignedDot(Dot):
    def __init__(self, operands: Operands) -> None:
        self.offset = 0


class VnniDot(_UnsignedDot):
    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * (partial.lanes or 0)}"
        return partial.code.intrinsic(name, partial.raw.type, partial, weights[0], inputs)


class ArmDot(Dot):
    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return partial.code.intrinsic(name, partial.raw.type, partial, weights[0].view(I8), inputs.view(I8))


def _multiply_pairs(unsigned: Value, signed: Value) -> Value:
    result = ir.VectorType(I16, 16)
    return signed.code.intrinsic("llvm.x86.avx2.pmadd.ub.sw", result, unsigned.view(I8), signed.view(I8))


def _widen_pairs(sums: Value) -> Value:
    return sums.code.intrinsic("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), sums, sums.code.constant(1, I16, 16))


def _in_order(sums: Value) -> Value:
    """No instruction, but it stops LLVM from reordering a chain of sums into more registers than exist."""
    signature = ir.FunctionType(sums.raw.type, [sums.raw.type])
    return Value(sums.code, sums.code.builder.asm(signature, "", "=x,0", [sums.raw], side_effect=True))


class Avx2NibbleDot(_UnsignedDot):
    """Sums a whole chunk in 16 bits: 8 steps of 2 products reach at most 16 * 15 * 127, or 16 * 255 * 7."""

    is_quick = True

    def start(self, total: Value) -> Value:
        return total.code.constant(0, I16, 16)

    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        return _in_order(partial + _multiply_pairs(weights[0], inputs))

    def finish(self, total: Value, partial: Value) -> Value:
        return total + _widen_pairs(partial)


class Avx2HeadroomDot(Avx2NibbleDot):
    """The inputs are the unsigned operand."""

    def __init__(self, operands: Operands) -> None:
        self.offset = 128

    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        return super().step(partial, (inputs,), weights[0])


class Avx2ByteDot(Dot):
    """Moves each weight's sign to the activation, so a pair reaches at most 2 * 128 * 127 and cannot saturate."""

    def prepare(self, codes: Value) -> tuple[Value, ...]:
        signed = super().prepare(codes)[0].view(I8)
        return signed, (signed < 0).where(signed * -1, signed)

    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        signed, magnitude = weights
        flipped = partial.code.intrinsic("llvm.x86.avx2.psign.b", signed.raw.type, inputs.view(I8), signed)
        return partial + _widen_pairs(_multiply_pairs(magnitude, flipped))


class Avx2SmallPairDot(Dot):
    """A pair reaches at most 255 * 128. That saves the third of the multiplier's work that goes to signs."""

    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        return _in_order(partial + _widen_pairs(_multiply_pairs(inputs, weights[0])))


def avx2_dot(operands: Operands) -> Dot:
    fits_16_bits = 16 * ((1 << operands.weight_bits) - 1) * operands.input_limit < 1 << 15
    wide = Avx2HeadroomDot if operands.has_headroom else Avx2SmallPairDot if operands.has_small_pairs else Avx2ByteDot
    return (Avx2NibbleDot if fits_16_bits else wide)(operands)


def _halves(values: Value, width: int) -> tuple[Value, Value]:
    """The signed low and high `width` bits of each lane."""
    return (values << width).shift_right_signed(width), values.shift_right_signed(width)


class PortableDot(Dot):
    """16-bit multiplies, which every vector unit has. A pair reaches at most 2 * 128 * 127."""

    def prepare(self, codes: Value) -> tuple[Value, ...]:
        return _halves(super().prepare(codes)[0].view(I16), 8)

    def step(self, partial: Value, weights: tuple[Value, ...], inputs: Value) -> Value:
        even, odd = _halves(inputs.view(I16), 8)
        low, high = _halves((weights[0] * even + weights[1] * odd).view(I32), 16)
        return partial + (low + high)
