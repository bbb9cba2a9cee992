"""A search's result as one HTML page. The template escapes everything that it is given."""

import base64
import functools
import html
import io
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from fxcompress.attention.layout import Layout
from fxcompress.report import Attention, human_bytes
from fxcompress.searching.costs import item_of
from fxcompress.searching.trials import Trial

if TYPE_CHECKING:
    from fxcompress.searching.found import Found

_WIDTH, _HEIGHT = 640, 260
_DRAWN_BLOCKS = 32


class _Dot(NamedTuple):
    number: int
    trial: Trial
    x: float
    y: float


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to at least `highest`."""
    power = 10 ** math.floor(math.log10(highest / 4))
    step = next(power * each for each in (1, 2, 5, 10) if 5 * power * each >= highest)
    return [step * at for at in range(math.ceil(highest / step) + 1)]


def _frontier(found: "Found") -> dict[str, Any]:
    """Gain against drop. A drop past the top of the chart lies on its edge."""
    first = found.trials[0]
    scored = [(at, each, each.drop) for at, each in enumerate(found.trials) if each.drop is not None]
    gains = [
        first.seconds / each.seconds if found.aim == "latency" else first.bytes / max(each.bytes, 1)
        for _, each, _ in scored
    ]
    drops = [drop for *_, drop in scored]
    reach = found.max_drop or max(filter(math.isfinite, drops)) or 1
    across, up = _ticks(max(gains) * 1.02 or 1), _ticks(min(max(*drops, 1.2 * reach), 4 * reach))
    if min(drops) < -up[1] / 10:
        up.insert(0, -up[1])

    def y_of(drop: float) -> float:
        return _HEIGHT * (up[-1] - min(max(drop, up[0]), up[-1])) / (up[-1] - up[0])

    dots = [
        _Dot(at, each, _WIDTH * gain / across[-1], y_of(drop))
        for (at, each, drop), gain in zip(scored, gains, strict=True)
    ]
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "dots": dots,
        "line": sorted((a for a in dots if not any(b.x > a.x and b.y >= a.y for b in dots)), key=lambda dot: dot.x),
        "budget": y_of(found.max_drop),
        "across": [(_WIDTH * each / across[-1], each) for each in across],
        "up": [(y_of(each), each) for each in up],
    }


def _layers(found: "Found") -> Iterator[dict[str, Any]]:
    for layer in found.model.report.layers:
        before, after = (times.get(item_of(layer), 0) for times in found.layer_seconds)
        yield {"layer": layer, "before": before, "after": after}


def _picture(attention: Attention) -> str:
    config: Any = attention.layout
    layout = Layout.from_config(config, heads=len(config.get("diagonals", [0])), length=config["block"] * _DRAWN_BLOCKS)
    layout.draw().save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("fxcompress.searching", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"bytes": human_bytes, "ms": lambda seconds: f"{seconds * 1e3:,.2f} ms", "picture": _picture}
    return environment.get_template("page.html")


def render(found: "Found") -> str:
    layers = list(_layers(found))
    return _template().render(
        found=found,
        report=found.model.report,
        chart=_frontier(found),
        layers=layers,
        slowest=max((max(each["before"], each["after"]) for each in layers), default=0) or 1,
        worst=max((each["layer"].error or 0 for each in layers), default=0) or 1,
    )


def framed(page: str) -> str:
    """For a notebook, whose own styles it must not touch."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:760px;border:0"></iframe>'
