"""Put launches into phases, give their results a place in one arena, and write the runner's table."""

import array
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.quantized import round_up
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.native.runner import MOST_ARGUMENTS

ARENA = 1
"""The slot of the arena's address. Slot 0 holds zero."""

_ALIGNMENT = 128
_MOST_HOISTED = 2
"""Phases that a launch may move ahead by. Further, the results of all of a graph's branches would be held at once."""


class Slot(NamedTuple):
    """A number that each call gives."""

    position: int


@dataclass(eq=False, slots=True)
class Memory:
    slot: int
    nbytes: int = 0
    offset: int = 0
    written: int = -1
    last_read: int = -1


class Buffer(NamedTuple):
    """A tensor that does not exist yet."""

    view: Tensor
    """On the meta device."""
    memory: Memory
    loose: int = 0
    """If each call gives the strides of its first three axes, and then its length: the first of those slots."""

    def strides(self) -> Sequence[int | Slot]:
        return [*(Slot(self.loose + axis) for axis in range(3)), 1] if self.loose else broadcast_strides(self.view)

    def length(self, axis: int) -> int | Slot:
        return Slot(self.loose + 3) if self.loose else self.view.shape[axis]


def broadcast_strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


Argument = int | Slot | Buffer | None


class Prelude(NamedTuple):
    """Work so short that each task of a launch does it for itself, in its scratch, sooner than wait for a phase."""

    kernel: Kernel
    arguments: Sequence[Argument]
    scratch_bytes: int


class _Launch(NamedTuple):
    phase: int
    kernel: Kernel
    tasks: int
    arguments: Sequence[Argument]
    ahead: tuple[Buffer | None, int]
    prelude: tuple[int, int]


def _encoded(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, Buffer):
        view, memory = argument.view, argument.memory
        return memory.offset + int(view.storage_offset()) * view.itemsize, memory.slot
    return (0, argument.position) if isinstance(argument, Slot) else (argument or 0, 0)


class Schedule:
    """Takes launches in order, until `finish`."""

    def __init__(self) -> None:
        self.threads, self.scratch_bytes, self._last_phase = torch.get_num_threads(), 0, 0
        self._launches: list[_Launch] = []
        self._temporaries: list[Memory] = []
        self._equal: list[tuple[int, int]] = [(0, 0)]

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        view = torch.empty(shape, dtype=dtype, device="meta")
        self._temporaries.append(Memory(ARENA, round_up(view.nbytes + 1, _ALIGNMENT)))
        return Buffer(view, self._temporaries[-1])

    def require_equal(self, first: int | Slot, second: int | Slot) -> None:
        """Two lengths, of which both or neither may differ from call to call."""
        if isinstance(first, Slot) and isinstance(second, Slot):
            self._equal.append((first.position, second.position))
        elif first != second:
            raise ValueError("the keys, values and mask of an attention must have the same length")

    def launch(
        self,
        kernel: Kernel,
        tasks: int,
        result: Buffer,
        arguments: Sequence[Argument],
        scratch_bytes: int = 0,
        ahead: tuple[Buffer | None, int] = (None, 0),
        prelude: Prelude | None = None,
    ) -> None:
        """`ahead` is what the first task will stream from memory, and the bytes from there to the next task's start."""
        first = (prelude.kernel.address, len(arguments) + 1) if prelude else (0, 0)
        if prelude:
            arguments, scratch_bytes = [*arguments, 0, *prelude.arguments], max(scratch_bytes, prelude.scratch_bytes)
        assert len(arguments) < MOST_ARGUMENTS, "the runner keeps them on its stack"
        used = [each.memory for each in arguments if isinstance(each, Buffer)]
        phase = max(0, self._last_phase - _MOST_HOISTED, *(memory.written + 1 for memory in used))
        for memory in used:
            memory.last_read = max(memory.last_read, phase)
        result.memory.written, self._last_phase = phase, max(self._last_phase, phase)
        self.scratch_bytes = max(self.scratch_bytes, round_up(scratch_bytes, _ALIGNMENT))
        if tasks:
            self._launches.append(_Launch(phase, kernel, tasks, arguments, ahead, first))

    def _place_temporaries(self) -> int:
        """Each goes in the first gap among those that are still to be read."""
        held: list[Memory] = []
        for memory in sorted(self._temporaries, key=operator.attrgetter("written")):
            held = sorted(
                (each for each in held if each.last_read >= memory.written), key=operator.attrgetter("offset")
            )
            for other in held:
                if memory.offset + memory.nbytes <= other.offset:
                    break
                memory.offset = other.offset + other.nbytes
            held.append(memory)
        return max((memory.offset + memory.nbytes for memory in self._temporaries), default=0)

    def finish(self) -> None:
        self.arena_bytes, self.tickets, self.table = self._place_temporaries(), 0, array.array("q")
        phase_starts: dict[int, int] = {}
        for phase, kernel, tasks, arguments, (ahead, step), prelude in sorted(
            self._launches, key=operator.attrgetter("phase")
        ):
            first, self.tickets = self.tickets, self.tickets + tasks
            header = kernel.address, first, self.tickets, phase_starts.setdefault(phase, first), len(arguments)
            self.table.extend([*header, *prelude, *_encoded(ahead), step])
            for each in arguments:
                self.table.extend((each, 0) if type(each) is int else _encoded(each))
        self.threads = min(self.threads, max((launch.tasks for launch in self._launches), default=1))
        self.firsts, self.seconds = (operator.itemgetter(*side) for side in zip(*self._equal, strict=True))
        del self._launches, self._temporaries
