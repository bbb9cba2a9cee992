"""Tell self-attention from cross-attention, and find where the queries stand among the keys."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcompress.graph.nodes import ancestors, arguments, fake, op_of, operands, writes
from fxcompress.graph.prediction import Size, fake_of, is_one, same_size
from fxcompress.passes.attention.ramps import Limit
from fxcompress.passes.attention.sites import Site, Unsupported

aten = torch.ops.aten

_UPDATES = (aten.index_copy, aten.index_put, aten.slice_scatter, aten.scatter)


class Standing(NamedTuple):
    is_cross: bool
    offset: Size
    """The position of the first query among the keys."""
    is_causal: bool


def tightest(site: Site, sign: int) -> Size | None:
    limits = [term.most for term in site.terms if isinstance(term, Limit) and term.sign == sign]
    while len(limits) > 1:
        limits.append(torch.sym_min(limits.pop(), limits.pop()))
    return limits[0] if limits else None


def _appends(node: Node, queries: Size, keys: Size) -> bool:
    """Whether this joins the new tokens to the end of a cache."""
    if op_of(node) not in (aten.cat, aten.concat):
        return False
    axis = arguments(node)["dim"]
    last = fake(operands(node)[0][-1]).shape
    return len(last) == fake(node).ndim and same_size(fake(node).shape[axis], keys) and same_size(last[axis], queries)


def standing_of(site: Site, earlier: Collection[Node]) -> Standing:
    """`earlier` holds the results of the attentions before this one."""
    queries, keys, highest = fake_of(site.query).shape[-2], fake_of(site.key).shape[-2], tightest(site, 1)
    query, key, value = (
        {each for each in ancestors(node) if each.op == "placeholder" or each in earlier} for node in site.sources
    )
    making_keys = ancestors(site.sources[1], stop=lambda node: op_of(node) == aten.linear or node in earlier)
    is_cached = not same_size(queries, keys) and any(_appends(node, queries, keys) for node in making_keys)
    if same_size(queries, keys) and (query <= key or highest is not None):
        offset: Size = 0
    elif is_cached and (query <= key or highest is not None):
        offset = keys - queries
    elif highest is not None and statically_known_true(highest >= 0):
        offset = highest
    elif query <= key and any(writes(node) or op_of(node) in _UPDATES for node in making_keys):
        raise Unsupported("its keys are in a cache of fixed size, so the graph does not show where the queries stand")
    else:
        # Three separate inputs say nothing of where they came from. The test of their lengths becomes a guard.
        is_bare = key.isdisjoint(value) and not any(node in earlier for node in query)
        return Standing(not ((is_bare or query <= key) and queries == keys), 0, False)
    # A model leaves out the causal mask for one new token, which sees all that is in the cache.
    is_causal = is_cached and is_one(queries) if highest is None else statically_known_true(highest <= offset)
    return Standing(False, offset, is_causal)
