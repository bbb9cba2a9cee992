"""Leave weights out of linear layers, and store the rest for the pruned linear op."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress import kernels
from fxcompress.algorithms.budgets import share_of, shared_counts
from fxcompress.algorithms.thinning import Quota, best_mask, offer_of, sparse_gpt, wanda_scores
from fxcompress.errors import PlanError
from fxcompress.formats.pruned import (
    FLOAT,
    MOST_COLUMNS,
    SparseFormat,
    compress,
    expand,
    format_for,
    from_panels,
    to_panels,
)
from fxcompress.formats.quantized import ceil_div, in_groups
from fxcompress.formats.tiles import PANEL
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constant, Constants, View, covers
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import arguments, fake
from fxcompress.graph.patterns import OpCall, call, constant, var
from fxcompress.graph.rewrite import rewrite, rule
from fxcompress.graph.signature import dtype_name
from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.passes.ledger import Ledger, Thinning, only_step
from fxcompress.passes.pruning.sites import Site, find_sites, measure, weigh
from fxcompress.report import Pruned
from fxcompress.selection import require_matches
from fxcompress.steps import LEARNED_SCORES, Prune

aten = torch.ops.aten


class _Thinned(NamedTuple):
    key: str
    shift: Tensor | None
    format: SparseFormat | None = None
    """None where the weight is stored with its zeros."""
    indices: str = ""


def _obstacle(site: Site) -> str | None:
    weight = site.constants.tensors[site.view.key]
    if site.geometry.kernel:
        return "convolutions have no sparse kernel: prune their channels"
    if site.obstacle or weight.dtype not in FLOAT_TYPES:
        return site.obstacle or f"{weight.dtype} has no sparse kernels"
    if min(site.view.shape) < PANEL:
        return f"it has fewer than {PANEL} rows or columns, so nothing would be gained"
    if any(
        bias is not None and fake(bias).shape != site.view.shape[:1]
        for bias in (arguments(each)["bias"] for each in site.calls)
    ):
        return "its bias is not one value for each output"
    return None if all(bound.isfinite() for bound in site.view.of(weight).aminmax()) else "it holds NaN or infinity"


def _weight_error(old: Tensor, new: Tensor) -> float:
    return float((old - new).norm() / old.norm().clamp(min=1e-30))


class Thinner:
    def __init__(self, steps: Sequence[Prune], ledger: Ledger, in_pieces: bool = False) -> None:
        self._steps, self._ledger, self._constants = steps, ledger, ledger.constants
        self._thinned: dict[View, _Thinned] = {}
        self._in_pieces, self._seen = in_pieces, set[View]()

    def _check_selection(self, sites: Sequence[Site]) -> None:
        known = self._constants.names.values() if self._in_pieces else [site.names for site in sites]
        if not known:
            raise PlanError("The plan prunes weights, but this call of the model has no layer with a constant weight.")
        patterns = (pattern for step in self._steps for pattern in step.include)
        require_matches(patterns, [name for names in known for name in names], "prune step's include")

    def _select(self, sites: Sequence[Site]) -> dict[Site, Prune]:
        self._check_selection(sites)
        steps = {}
        for site in (site for site in sites if site.view not in self._seen):
            step = only_step([step for step in self._steps if step.selects(site.names)], site.name, "prune")
            if step and (reason := _obstacle(site)):
                count = torch.Size(site.view.shape).numel()
                self._ledger.entries.append(Pruned(names=(site.name,), unit=step.unit, count=count, reason=reason))
            elif step:
                steps[site] = step
        return steps

    def decide(self, data: Calibration) -> None:
        found = list(dict.fromkeys(find_sites(data.graphs, self._ledger).values()))
        steps = self._select(found)
        weigh([site for site, step in steps.items() if step.weighs_layers], data)
        measure([site for site, step in steps.items() if step.uses_data], data)
        quotas: dict[Site, Quota] = {}
        for step in self._steps:
            sites = [site for site in steps if steps[site] is step]
            quotas.update(zip(sites, _quotas(step, sites, data.device), strict=True))
        for site in data.track(steps, "Pruning weights"):
            self._thin(site, steps[site], quotas[site], data.device)
            site.moments = None
        self._seen.update(site.view for site in found)
        by_key: dict[str, dict[View, _Thinned]] = defaultdict(dict)
        for view, thinned in self._thinned.items():
            by_key[view.key][view] = thinned
        for key, parts in by_key.items():
            if covers(parts, shape := self._constants.tensors[key].shape):
                self._ledger.restorers[key] = functools.partial(_restore, self._constants, parts, shape)

    def _thin(self, site: Site, step: Prune, quota: Quota, device: torch.device) -> None:
        [old], shift = site.matrices(device), None
        method = "magnitude" if site.moments is None else step.score
        method = ("sparsegpt" if step.refit else "wanda") if method == "auto" else method
        if self._ledger.settled:
            new, mask, method = (
                old,
                old != 0,
                f"{step.method if step.method in LEARNED_SCORES else 'a mask'} in training",
            )
        elif site.moments and method == "sparsegpt":
            new, mask = sparse_gpt(old, site.moments.hessian(0, site.takes_shift), quota)
            shift = site.shift(old[None], new[None]) if site.takes_shift else None
        else:
            mask = best_mask(wanda_scores(old, site.moments.hessian(0, False)) if site.moments else old.square(), quota)
            new = old * mask
        height, width = quota.block
        unit = f"{height}x{width} blocks" if step.unit == "blocks" else "weights"
        share = step.unit if step.window else f"{int(mask.sum()) / mask.numel():.1%} of the {unit}"
        error = site.error(old[None], new[None], shift is not None) if site.moments else _weight_error(old, new)
        self._store(site, step, new, mask, shift, {"pruning": f"{share} kept by {method}", "error": error})

    def _store(
        self, site: Site, step: Prune, new: Tensor, mask: Tensor, shift: Tensor | None, note: dict[str, Any]
    ) -> None:
        key, constants = site.view.key, self._constants
        dtype, is_tiled = constants.tensors[key].dtype, step.is_tiled
        # Cutting neurons out of a weight that was trained with N:M moves its windows.
        window = step.window if step.window and in_groups(mask, step.window[1]).sum(2).max() <= step.window[0] else None
        format = format_for(mask, is_tiled, window) if is_tiled or mask.shape[1] <= MOST_COLUMNS else None
        if format is None or (step.storage == "auto" and format.float_bytes(dtype) >= new.numel() * dtype.itemsize):
            why = "it would be no smaller compressed" if format else f"it has more than {MOST_COLUMNS} columns"
            thinned = _Thinned(constants.derive(key, new.to(dtype), "masked"), shift)
            note["pruning"] += f", stored dense since {why}"
        else:
            values, indices = compress(new.to(dtype), mask, format)
            values_key = constants.derive(key, to_panels(values), "kept")
            thinned = _Thinned(values_key, shift, format, constants.add(indices.cpu(), f"{key}_indices"))
            note |= {"sparsity": str(format), "dtype": dtype_name(dtype)}
            self._ledger.thinnings[values_key] = Thinning(step.storage == "compressed", note["error"])
        self._thinned[site.view] = thinned
        self._ledger.note(thinned.key, key, site.view.shape, **note)

    def apply(self, graph: Captured) -> None:
        tensors, editor = self._constants.tensors, Editor(graph.module, self._constants)
        for layer, site in find_sites([graph], self._ledger).items():
            if site.view in self._thinned and (shift := self._thinned[site.view].shift) is not None:
                self._ledger.shift_bias(editor, layer, shift)

        @rule(
            call(aten.linear, var("x"), constant("weight").where(lambda each: each.view in self._thinned), var("bias"))
        )
        def prune_weights(x: Node, weight: Constant, bias: Any) -> OpCall:
            key, _, format, indices = self._thinned[weight.view]
            if format is None:
                return call(aten.linear, x, tensors[key], bias)
            return call(kernels.pruned_linear, x, tensors[key], tensors[indices], bias, str(format), FLOAT, FLOAT)

        rewrite(graph.module, [prune_weights], self._constants)


def own_quota(step: Prune, columns: int) -> Quota:
    """For a layer that keeps the step's share by itself."""
    if step.window:
        return Quota(*step.window)
    return Quota(share_of(ceil_div(columns, step.unit_shape[1]), step.share), None, step.unit_shape)


def _quotas(step: Prune, sites: Sequence[Site], device: torch.device) -> list[Quota]:
    block = step.unit_shape
    if step.budget == "layer":
        return [own_quota(step, site.view.shape[1]) for site in sites]

    def scores(site: Site) -> Tensor:
        weight = site.matrices(device)
        if site.moments is None:
            return weight[0].square()
        return wanda_scores(site.weighed(weight)[0], site.moments.hessian(0, step.refit))

    offers = [offer_of(scores(site), block) for site in sites]
    return [Quota(count, None, block) for count in shared_counts(offers, step.share)]


def _restore(constants: Constants, parts: dict[View, _Thinned], shape: torch.Size) -> Tensor:
    whole = torch.empty(shape, dtype=constants.tensors[next(iter(parts)).key].dtype)
    for view, (key, _, format, indices) in parts.items():
        stored = constants.value(key).detach()
        view.of(whole).copy_(
            expand(from_panels(stored, format.rows), constants.value(indices), format) if format else stored
        )
    return whole
