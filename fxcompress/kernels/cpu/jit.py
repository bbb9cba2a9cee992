"""Turn generated code into machine code, and run it on torch's own thread pool."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import Code

_engines: list[llvm.ExecutionEngine] = []
"""None is ever freed, not even the spare of two that threads made at once. Tables hold their bare addresses, and
the garbage collector might free an engine's context before the engine."""


def _optimized(code: Code, target: Target, triple: str) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in target.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)
    module = llvm.parse_assembly(str(code.module), llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The generators have already vectorized and unrolled, so LLVM's full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


def assembly(code: Code, target: Target, triple: str) -> str:
    """The code's assembly for any machine, such as "aarch64-linux-gnu"."""
    module, machine = _optimized(code, target, triple)
    return str(machine.emit_assembly(module))


@functools.cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface. A pool of our own would fight torch's for the cores."""
    libraries = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    path = next(path for path in libraries if path.suffix in (".so", ".dylib", ".dll"))
    function = ctypes.CDLL(str(path)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
    return function


def float_bits(number: float) -> int:
    """A float32 as a kernel's argument. `Value.as_float` reads it."""
    return ctypes.c_int32.from_buffer(ctypes.c_float(number)).value


class Kernel:
    """Machine code for this machine."""

    def __init__(self, code: Code, target: Target) -> None:
        _engines.append(engine := llvm.create_mcjit_compiler(*_optimized(code, target, llvm.get_process_triple())))
        engine.finalize_object()
        self.address = engine.get_function_address("kernel")
        self._parallel_for = _parallel_for()

    def run(self, tasks: int, arguments: bytes) -> None:
        """Run every task, without the GIL. `arguments` is an array of 64-bit integers."""
        if self._parallel_for(0, tasks, 1, self.address, arguments):
            raise RuntimeError("torch's thread pool could not run a kernel")
