"""Print a graph after each pass."""

import difflib
from collections.abc import Sequence

from torch.fx import GraphModule

from fxcompress.compiler import PASSES
from fxcompress.errors import FxcompressError, suggestion
from fxcompress.graph.listing import listing
from fxcompress.graph.nodes import module_of
from fxcompress.selection import require_matches


class PassPrinter:
    """A `watch` function for `compile`."""

    def __init__(self, passes: Sequence[str], modules: Sequence[str], diff: bool) -> None:
        for name in set(passes) - set(PASSES):
            raise FxcompressError(
                f"There is no pass {name!r}; there are {', '.join(PASSES)}.{suggestion(name, PASSES)}"
            )
        self._passes, self._modules, self._diff = passes or PASSES, modules, diff
        self._previous: dict[GraphModule, list[str]] = {}
        self._latest: list[str] = []

    def __call__(self, name: str, module: GraphModule) -> None:
        before = self._latest if name == "fuse" else self._previous.get(module)  # that pass works on a copy
        if before is None:
            require_matches(self._modules, {module_of(node) for node in module.graph.nodes}, "--module")
        lines = self._latest = self._previous[module] = listing(module.graph, self._modules)
        if name not in self._passes:
            return
        print(f"== {name}: {len(module.graph.nodes)} nodes" + ", no change" * (lines == before))
        if self._diff:
            changes = list(difflib.unified_diff(before or lines, lines, lineterm="", n=1))[2:]
            print(*changes, sep="\n")
        elif lines != before or len(self._passes) == 1:
            print(*lines, sep="\n")
