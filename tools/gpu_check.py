"""Check every CUDA op against its reference, time it beside its peers, and time a model. It needs no network.

With --small it runs tiny sizes. With --simulated it needs no GPU, and its times mean nothing.
"""

import argparse
import contextlib
import os
import sys
import time
import traceback
from pathlib import Path

from rich.console import Console
from rich.table import Table

_SECONDS = 420
"""No step starts later than this, so that the table is printed within 8 minutes."""


def run(small: bool, only: str) -> bool:
    """Whether all steps ran and gave right results. A missed speed target is shown, but is no failure."""
    import gpu_attention
    import gpu_optimizers
    import gpu_parts
    import gpu_pruning
    import gpu_quantizers
    import gpu_steps
    import torch

    table, passed = Table("step", "measured", "target", "", box=None), True
    deadline = time.monotonic() + _SECONDS
    sizes = gpu_steps.SMALL if small else gpu_steps.FULL
    families = gpu_attention, gpu_pruning, gpu_quantizers, gpu_parts, gpu_optimizers
    others = (step for family in families for step in family.steps(small))
    for name, step in (*gpu_steps.steps(sizes), *others):
        if only not in name:
            continue
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("not run, for lack of time")
            with torch.no_grad():
                figure, target, met = step()
            row = name, figure, target, "" if met else "MISSED"
        except Exception as error:  # the other steps are still worth having
            traceback.print_exc()
            row, passed = (name, f"{type(error).__name__}: {error}"[:100], "", "FAILED"), False
        print(*row, sep="  ", file=sys.stderr, flush=True)
        table.add_row(*row)
    print(gpu_steps.machine())
    Console(width=170, markup=False).print(table)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the steps whose names hold this text")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1]))  # so that a clone works without being installed
    with contextlib.ExitStack() as stack:
        if options.simulated:
            os.environ["TRITON_INTERPRET"] = "1"
            from simulated_gpu import simulated_gpu

            stack.enter_context(simulated_gpu())
        else:
            import torch

            if not torch.cuda.is_available():
                sys.exit("There is no CUDA GPU here. --simulated runs the steps without one.")
        sys.exit(0 if run(options.small or options.simulated, options.only) else 1)


if __name__ == "__main__":
    main()
