"""The result of a search."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch

from fxcompress.export.files import publish, staging
from fxcompress.graph.calls import Batch
from fxcompress.module import CompiledModule
from fxcompress.plan import Plan
from fxcompress.report import human_bytes
from fxcompress.searching import page
from fxcompress.searching.bench import Bench, Listings
from fxcompress.searching.costs import Costs, seconds_by_item
from fxcompress.searching.dials import Aim
from fxcompress.searching.trials import Trial


def _why_nothing(bench: Bench, measure: str) -> str:
    compressed = [each for each in bench.trials[1:] if each.drop is not None]
    if any(each.fits(bench.max_drop) for each in compressed):
        return (
            f"No plan within the budget has a lower {bench.aim} than the float model, so this is the lossless compile."
        )
    nearest = min(compressed, key=lambda each: (each.drop or 0) + each.margin, default=None)
    why = f": {nearest.name} drops {nearest.drop:.3g}, with {nearest.margin:.3g} more for noise" if nearest else ""
    more = " More calibration data would lower that noise." * bool(
        nearest and measure == "agreement" and nearest.margin > bench.max_drop / 2
    )
    return f"No plan was found within a drop of {bench.max_drop:g}{why}. This is the lossless compile.{more}"


@dataclasses.dataclass(frozen=True, repr=False)
class Found:
    model: CompiledModule
    best: Trial
    trials: tuple[Trial, ...]
    """In order. The first is the float model's lossless compile."""
    notes: tuple[str, ...]
    """What could not be tried, and why."""
    max_drop: float
    aim: Aim
    measure: str
    """"score" or "agreement"."""
    machine: str
    graphs: Listings
    """After each pass."""
    layer_seconds: tuple[Costs, Costs]
    """Before and after."""

    @classmethod
    def of(cls, bench: Bench, notes: Sequence[str], measure: str) -> Self:
        best, module = bench.trials[bench.best], bench.modules[bench.best]
        batch: Batch = bench.timed[0]
        before, after = (seconds_by_item(bench.modules[at], batch, bench.trials[at].seconds) for at in (0, bench.best))
        threads = f", {torch.get_num_threads()} threads" * (module.device.type == "cpu")
        return cls(
            module,
            best,
            tuple(bench.trials),
            (*([] if best.plan.steps else [_why_nothing(bench, measure)]), *notes),
            bench.max_drop,
            bench.aim,
            measure,
            f"{module.device.type} ({module.report.kernels}){threads}",
            bench.listings[bench.best],
            (before, after),
        )

    @property
    def plan(self) -> Plan:
        """`compile` with the same data gives much the same module, unless `best.is_distilled`."""
        return self.best.plan

    def html(self) -> str:
        """One page that needs no other file and no script."""
        return page.render(self)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        if (file := Path(path)).exists() and not file.is_file():  # a pipe or a device must not be replaced
            file.write_text(self.html(), "utf-8")
            return
        with staging((file := file.resolve()).parent) as stage:
            (stage / file.name).write_text(self.html(), "utf-8")
            publish(stage / file.name, file)

    def _repr_html_(self) -> str:
        return page.framed(self.html())

    def __repr__(self) -> str:
        old, new = self.trials[0], self.best
        ratio = old.bytes / max(new.bytes, 1)
        lines = (
            f"Plan       {new.name}",
            f"Size       {human_bytes(old.bytes)} -> {human_bytes(new.bytes)} ({ratio:.2f}x smaller)",
            f"Speed      {old.seconds * 1e3:.2f} ms -> {new.seconds * 1e3:.2f} ms "
            f"({old.seconds / new.seconds:.2f}x the speed) on {self.machine}",
            f"{self.measure.capitalize():10} {old.score:.4g} -> {new.score:.4g}, of {len(self.trials) - 1} plans tried",
        )
        return "\n".join([*lines, *self.notes])
