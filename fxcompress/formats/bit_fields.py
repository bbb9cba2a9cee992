"""Where the bits of each code lie in the bytes of a packed row."""

import functools
from typing import NamedTuple

QUAD = 4
"""Consecutive codes that lie side by side, at the same place in each byte of a 32-bit word."""

CHUNK = 32
"""Columns that fill whole words at any width: as many words as a code has bits."""


class Field(NamedTuple):
    """`width` bits of a code, from its bit `place` up, which lie in a word's bytes from bit `start` up."""

    word: int
    start: int
    width: int
    place: int = 0


def planes(bits: int) -> list[tuple[int, int]]:
    """The width and place of each part of a code, in widths that divide a byte. A binary code is 0 or 2."""
    return {1: [(1, 1)], 3: [(2, 0), (1, 2)]}.get(bits, [(bits, 0)])


@functools.cache
def quad_fields(bits: int) -> list[list[Field]]:
    """For each quad of a chunk."""
    if bits == 3:  # most quads stay whole, which saves a third of the instructions that planes would take
        whole = [[Field(word, start, 3)] for word in range(3) for start in (0, 3)]
        return [*whole, *([Field(word, 6, 2), Field(2, 6 + word, 1, 2)] for word in range(2))]
    [(_, place)] = planes(bits)
    return [[Field(*divmod(quad * bits, 8), bits, place)] for quad in range(CHUNK // QUAD)]


def in_each_byte(field: Field) -> int:
    """A signed 32-bit mask of the field's bits, once they are in their place."""
    return ((((1 << field.width) - 1 << field.place) * 0x01010101) ^ 2**31) - 2**31
