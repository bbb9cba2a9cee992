"""The kernel that runs other kernels, from a table.

Threads take tickets, one for each task in the table's order, and wait only for the phases before their own. So any
number of threads finishes the table, and none waits for one that has not started.

An entry is `HEADER`, then a number and a slot for each argument. The argument is the sum of the number and of what the
call put in that slot. A kernel's first argument is the scratch memory of the thread that runs it.
"""

import ctypes
import functools
import struct
import sys

from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.vector import I64, Code, Pointer, Value, Variable

HEADER = ("kernel", "first", "end", "phase", "count", "prelude", "prelude_at", "ahead", "ahead_slot", "ahead_step")
"""Its tickets, the first ticket of its phase, its arguments, a kernel that each task runs first with the
arguments from `prelude_at` on, and where each task will start to read from memory."""

MOST_ARGUMENTS = 256
_ARGUMENTS = ("table", "tickets", "counters", "scratch", "scratch_bytes", "give_way")
_Counters = ctypes.c_int64 * 32
_FINISHED = 16
"""The second counter is in a cache line of its own."""
_SPINS = 2048
"""After that, the thread that is waited for may need this core."""
_NEXT_ENTRY_WORDS = 128
_LEAST_AHEAD, _MOST_AHEAD = 2 << 10, 32 << 10


def _wait(code: Code, target: Target, finished: Pointer, phase: Value, ahead: Value, give_way: Value) -> None:
    """Memory is idle meanwhile, so the task's weights are fetched."""
    spins = Variable(code.index(0))
    with code.repeat(lambda: (finished.acquire() < phase) | ((ahead > 0) & (spins.value * 256 < _LEAST_AHEAD))):
        is_fetching = (ahead > 0) & (spins.value * 256 < _MOST_AHEAD)
        with code.when(is_fetching):
            for line in range(0, 256, 64):
                code.pointer(ahead + spins.value * 256 + line, I64).prefetch(level=2)
        if target.architecture == "x86_64":
            with code.when(~is_fetching):
                code.pause()
        with code.when(spins.value > _SPINS):
            code.call(give_way)
        spins.value += 1


def generate_runner(target: Target) -> Code:
    code = Code()
    given, slots = code.arguments(_ARGUMENTS), code.argument_block + len(_ARGUMENTS)
    table, counters = (code.pointer(given[name], I64) for name in ("table", "counters"))
    arguments, position = code.stack(I64, MOST_ARGUMENTS), Variable(code.index(0))

    def field(name: str) -> Value:
        return (table + position.value + HEADER.index(name)).load()

    with code.tasks() as thread, code.claims(counters, given["tickets"], code.index(1)) as ticket:
        with code.repeat(lambda: ticket >= field("end")):
            position.value += field("count") * 2 + len(HEADER)
        pairs, task = table + position.value + len(HEADER), ticket - field("first")
        with code.loop(0, field("count")) as at:
            (arguments + at + 1).store((pairs + at * 2).load() + (slots + (pairs + at * 2 + 1).load()).load())
        for first in (arguments, arguments + field("prelude_at")):
            first.store(given["scratch"] + thread * given["scratch_bytes"])
        for word in range(0, _NEXT_ENTRY_WORDS, 8):
            (pairs + field("count") * 2 + word).prefetch(level=1)
        ahead = field("ahead") + (slots + field("ahead_slot")).load() + task * field("ahead_step")
        _wait(code, target, counters + _FINISHED, field("phase"), ahead, given["give_way"])
        with code.when(field("prelude") > 0):
            code.call(field("prelude"), code.index(0), code.index(1), arguments + field("prelude_at"))
        code.call(field("kernel"), task, task + 1, arguments)
        (counters + _FINISHED).fetch_add(code.index(1), "release")
    return code


@functools.cache
def _runner() -> tuple[Kernel, int]:
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    return Kernel(generate_runner(host_target()), host_target()), ctypes.cast(give_way, ctypes.c_void_p).value or 0


def run_table(table: int, tickets: int, threads: int, scratch: int, scratch_bytes: int, slots: list[int]) -> None:
    (kernel, give_way), counters = _runner(), _Counters()
    header = table, tickets, ctypes.addressof(counters), scratch, scratch_bytes, give_way
    kernel.run(threads, struct.pack(f"{len(header) + len(slots)}q", *header, *slots))
