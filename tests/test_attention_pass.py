"""Finding attention, in each way that it is written."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, op_names, relative_error, token_mask
from torch import nn

import fxcompress
from fxcompress import Layout, Plan, PlanError, SparseAttention
from fxcompress.graph.nodes import base_of

HEADS, SIZE, LONGEST = 4, 8, 128
LOWEST = torch.finfo(torch.float32).min
CONFIG = {"mode": "fixed", "num_local_blocks": 2, "different_layout_per_head": True, "num_different_global_patterns": 2}
STEP = SparseAttention(**CONFIG)


def live_tokens(length, config=CONFIG):
    return token_mask(Layout.from_config(config, heads=HEADS, length=length))


def projected(attend, **members):
    """A layer around a function of (self, query, key, value, padding), where padding is 1 for real tokens."""

    def forward(self, x, padding):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        return attend(self, q, k, v, padding).transpose(1, 2).contiguous().view(*x.shape)

    model = Function(forward, qkv=nn.Linear(HEADS * SIZE, 3 * HEADS * SIZE))
    for name, tensor in members.items():
        model.register_buffer(name, tensor)
    return model


def inputs(length, batch=2):
    return torch.randn(batch, length, HEADS * SIZE), (
        torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    ).long()


def square_tensors(small):
    """The nodes that grow with the square of the length. A view of a stored mask takes no memory."""
    graph = small.graph_module.graph
    length = graph.find_nodes(op="placeholder")[0].meta["val"].shape[1].node.expr
    shapes = {node: getattr(node.meta.get("val"), "shape", ()) for node in graph.nodes}
    counts = {
        node: sum(getattr(size, "node", None) is not None and size.node.expr.has(length) for size in shape)
        for node, shape in shapes.items()
    }
    return [node for node, count in counts.items() if count > 1 and base_of(node).op != "get_attr"]


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(SIZE)


def ones(q, **options):
    return torch.ones(q.shape[2], q.shape[2], **options)


def positions(q):
    return torch.arange(q.shape[2])


def filled_in_place(self, q, k, v, padding):
    mask = torch.full((q.shape[2], q.shape[2]), LOWEST)
    mask.masked_fill_(positions(q) < (positions(q) + 1).view(-1, 1), 0)
    keys = 1.0 - padding[:, None, None, :].expand(-1, 1, q.shape[2], -1).float()
    weights = q @ k.mT
    weights *= SIZE**-0.5
    weights += mask[None, None] + keys.masked_fill(keys.bool(), LOWEST)
    return F.softmax(torch.max(weights, torch.tensor(LOWEST)), -1, dtype=torch.float32).type_as(v) @ v


def heads_in_the_batch(self, q, k, v, padding):
    batch, _, length, _ = q.shape
    q, k, v = (each.reshape(batch * HEADS, length, SIZE) for each in (q * SIZE**-0.5, k, v))
    weights = torch.bmm(q, k.transpose(1, 2)).view(batch, HEADS, length, length) + ((1 - padding) * -1e4)[:, None, None]
    weights = F.dropout(weights.view(-1, length, length).softmax(2), 0.1, self.training)
    return torch.bmm(weights, v).view(batch, HEADS, length, SIZE)


def by_einsum(self, q, k, v, padding):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    weights = torch.einsum("b i h d, b j h d -> b h i j", q, k) * q.shape[-1] ** -0.5
    weights = weights.masked_fill(~padding.bool()[:, None, None], -torch.finfo(q.dtype).max)
    weights = weights - weights.amax(-1, keepdim=True).detach()
    return torch.einsum("...hij,...jhd->...ihd", weights.softmax(-1), v).transpose(1, 2)


def transposed_tutorial_mask(q):
    mask = (torch.triu(ones(q)) == 1).transpose(0, 1)
    return mask.float().masked_fill(mask == 0, float("-inf")).masked_fill(mask == 1, 0.0)


def fused(mask, **options):
    return lambda self, q, k, v, padding: F.scaled_dot_product_attention(q, k, v, mask(self, q, padding), **options)


def by_hand(masked):
    return lambda self, q, k, v, padding: masked(self, scores(q, k), padding).softmax(-1) @ v


def stored(self, s):
    return self.triangle[:, :, : s.shape[2], : s.shape[2]]


def distances(q):
    return positions(q)[:, None] - positions(q)


CAUSAL, PADDING, BOTH = ("causal",), ("padding",), ("causal", "padding")
SPELLINGS = {
    "no mask": (fused(lambda *_: None), ()),
    "is_causal": (fused(lambda *_: None, is_causal=True), CAUSAL),
    "boolean padding": (fused(lambda self, q, padding: padding.bool()[:, None, None]), PADDING),
    "repeated padding": (fused(lambda self, q, p: (p != 0)[:, None, None].repeat(1, HEADS, q.shape[2], 1)), PADDING),
    "tril": (fused(lambda self, q, p: ones(q, dtype=torch.bool).tril() & (p == 1)[:, None, None]), BOTH),
    "not triu": (fused(lambda self, q, p: ~(ones(q).triu(1).bool() | (p == 0)[:, None, None])), BOTH),
    "product of masks": (fused(lambda self, q, p: (ones(q).tril() * p[:, None, None]).bool()), BOTH),
    "tutorial": (fused(lambda self, q, p: transposed_tutorial_mask(q)), CAUSAL),
    "logarithm": (fused(lambda self, q, p: ones(q).tril().log()), CAUSAL),
    "window": (fused(lambda self, q, p: (distances(q) >= 0) & (distances(q) < 20)), ("causal", "window")),
    "distance": (fused(lambda self, q, p: distances(q).abs() <= 20), ("window",)),
    "too far": (by_hand(lambda self, s, p: s.masked_fill(distances(s).abs() > 20, -1e9)), ("window",)),
    "both axes": (fused(lambda self, q, p: p.bool()[:, None, :, None] & p.bool()[:, None, None]), ("padding", "bias")),
    "stored": (by_hand(lambda self, s, p: s.masked_fill(stored(self, s) == 0, float("-inf"))), CAUSAL),
    "where": (by_hand(lambda self, s, p: torch.where(stored(self, s).bool(), s, torch.full([], LOWEST))), CAUSAL),
    "subtracted": (by_hand(lambda self, s, p: s - 1e9 * (1 - stored(self, s))), CAUSAL),
    "key slopes": (by_hand(lambda self, s, p: self.slopes * positions(s) + s), PADDING),
    "like the scores": (
        by_hand(lambda self, s, p: torch.where(torch.ones_like(s).tril() > 0, s, s.new_full([], -1e9))),
        CAUSAL,
    ),
    "as the scores": (
        by_hand(lambda self, s, p: s.masked_fill_((p == 0)[:, None, None].expand_as(s), LOWEST)),
        PADDING,
    ),
    "in place": (filled_in_place, BOTH),
    "heads in the batch": (heads_in_the_batch, PADDING),
    "einsum": (by_einsum, PADDING),
}
SQUARE_SPELLINGS = {
    "distance bias": (
        by_hand(lambda self, s, p: (s - self.slopes * distances(s)).masked_fill(distances(s) < 0, LOWEST)),
        ("causal", "bias"),
    ),
    "prefix": (fused(lambda self, q, p: (distances(q) >= 0) | (positions(q) < 5)), ("bias",)),
    "causal and other": (
        fused(lambda self, q, p: (distances(q) >= 0) & ((distances(q) % 3 == 0) | (positions(q) < 5))),
        ("causal", "bias"),
    ),
    "assigned": (fused(lambda self, q, p: assigned(q)), ("bias",)),
    "mild triangle": (fused(lambda self, q, p: ones(q).triu(1) * -3), ("bias",)),
}


def assigned(q):
    mask = ones(q, dtype=torch.bool).tril()
    mask[:, :2] = True
    return mask


class WithLayout(torch.overrides.TorchFunctionMode):
    """Applies a layout to an unedited model as a dense mask. A row with nothing but hidden keys gives zeros."""

    def __init__(self, config=CONFIG):
        super().__init__()
        self.config = config

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            q, k, v, mask = (*args, kwargs.get("attn_mask"))[:4]
            live = live_tokens(q.shape[2], self.config) & (ones(q).tril().bool() | (not kwargs.get("is_causal")))
            mask = (
                live
                if mask is None
                else live & mask
                if mask.dtype == torch.bool
                else torch.where(live, mask, -math.inf)
            )
            return func(q, k, v, mask, scale=kwargs.get("scale"))
        if func in (F.softmax, torch.Tensor.softmax):
            x = args[0].view(-1, HEADS, *args[0].shape[-2:])
            x = x.masked_fill(~live_tokens(x.shape[2], self.config), -math.inf)
            return (x.softmax(-1).nan_to_num() * (x.amax(-1, keepdim=True) > -9e3)).view(args[0].shape)
        return func(*args, **kwargs)


@pytest.mark.parametrize("spelling", [*SPELLINGS, *SQUARE_SPELLINGS])
def test_each_spelling_keeps_its_masks_at_any_length(spelling):
    attend, masks = (SPELLINGS | SQUARE_SPELLINGS)[spelling]
    triangle, slopes = torch.ones(1, 1, LONGEST, LONGEST).tril(), torch.linspace(0.01, 0.05, HEADS).view(-1, 1, 1)
    model = projected(attend, triangle=triangle, slopes=slopes).eval()
    small = fxcompress.compile(model, STEP, example_inputs=inputs(10))
    [entry] = small.report.attention
    assert (entry.masks, entry.reason) == (masks, None)
    assert bool(square_tensors(small)) == (spelling in SQUARE_SPELLINGS)
    for batch in (inputs(1, 1), inputs(37), inputs(100, 3)):
        with WithLayout():
            expected = model(*batch)
        assert relative_error(small(*batch), expected) < 1e-5
    assert len(small.graphs) == 1 or spelling == "assigned"
    assert relative_error(small(*batch), model(*batch)) > 1e-2


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention(need_weights, batch_first):
    def forward(self, x, padding, mask=None):
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1) if mask is None else mask
        x = x if batch_first else x.transpose(0, 1)
        return self.attention(x, x, x, padding == 0, need_weights, causal)[0]

    model = Function(forward, attention=nn.MultiheadAttention(HEADS * SIZE, HEADS, 0.1, batch_first=batch_first)).eval()
    small = fxcompress.compile(model, STEP, example_inputs=inputs(10))
    assert [(entry.name, entry.masks) for entry in small.report.attention] == [("attention", BOTH)]
    assert not square_tensors(small)
    batch = inputs(90, 3)
    assert relative_error(small(*batch), model(*batch, mask=~live_tokens(90).tril().repeat(3, 1, 1))) < 1e-5


def test_a_transformer_keeps_its_cross_attention_dense_unless_asked():
    model = nn.Transformer(HEADS * SIZE, HEADS, 1, 1, 16, batch_first=True).eval()
    batch = torch.randn(2, 70, HEADS * SIZE), torch.randn(2, 70, HEADS * SIZE)
    small = fxcompress.compile(model, STEP, example_inputs=batch)
    assert {entry.name: entry.reason for entry in small.report.attention} == {
        "encoder.layers.0.self_attn": None,
        "decoder.layers.0.self_attn": None,
        "decoder.layers.0.multihead_attn": "it is cross-attention, which needs cross=True",
    }
    assert "dense: it is cross-attention" in str(small.report)
    assert small.report.summary.endswith("2 of 3 attentions sparse")
    hidden = ~live_tokens(70).repeat(2, 1, 1)
    assert relative_error(small(*batch), model(*batch, src_mask=hidden, tgt_mask=hidden)) < 1e-5
    crossed = fxcompress.compile(model, SparseAttention(**CONFIG, cross=True), example_inputs=batch)
    assert relative_error(crossed(*batch), model(*batch, hidden, hidden, hidden)) < 1e-5


def test_queries_past_the_last_key_see_what_its_row_sees():
    model = Function(lambda self, x, memory: F.scaled_dot_product_attention(x, memory, memory))
    x, memory = torch.randn(1, HEADS, 100, SIZE), torch.randn(1, HEADS, 40, SIZE)
    config = {"mode": "local_sliding_window", "attention": "bidirectional"}
    small = fxcompress.compile(model, SparseAttention(**config, cross=True))
    mask = live_tokens(40, config)[:, torch.arange(100).clamp(max=39)]
    assert relative_error(small(x, memory), F.scaled_dot_product_attention(x, memory, memory, mask)) < 1e-5


def test_three_bare_inputs_are_self_attention_where_their_lengths_agree():
    model = Function(lambda self, q, k, v: F.scaled_dot_product_attention(q, k, v))
    q, k, v = torch.randn(3, 2, HEADS, 80, SIZE)
    small = fxcompress.compile(model, STEP, example_inputs=(q, k, v))
    assert relative_error(small(q, k, v), F.scaled_dot_product_attention(q, k, v, live_tokens(80))) < 1e-5
    assert relative_error(small(q[:, :, :50], k, v), model(q[:, :, :50], k, v)) < 1e-5
    assert [entry.layout is None for entry in small.report.attention] == [False, True]


@pytest.mark.parametrize("leading", [(), (3,), (2, 2, 3)])
def test_any_number_of_leading_axes(leading):
    model = Function(
        lambda self, x: (self.q(x) @ x.mT / self.temperature).softmax(-1) @ x,
        q=nn.Linear(SIZE, SIZE),
        temperature=torch.tensor(3.0),
    )
    x, config = torch.randn(*leading, 70, SIZE), {"mode": "bslongformer"}
    expected = F.scaled_dot_product_attention(model.q(x), x, x, live_tokens(70, config)[0], scale=1 / 3)
    assert relative_error(fxcompress.compile(model, SparseAttention(**config))(x), expected) < 1e-5


@pytest.mark.parametrize(
    "repeat",
    [lambda x: x.repeat_interleave(2, 1), lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2), None],
)
def test_shared_key_heads_are_not_copied(repeat):
    def attend(self, q, k, v, padding):
        k, v = (repeat(each[:, :2]) if repeat else each[:, :2] for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=not repeat)

    model, batch = projected(attend), inputs(50)
    small = fxcompress.compile(model, SparseAttention(mode="dense"), example_inputs=batch)
    assert not {"aten.repeat_interleave", "aten.expand"} & set(op_names(small))
    assert relative_error(small(*batch), model(*batch)) < 1e-5


def test_attention_over_the_pixels_of_a_feature_map():
    def forward(self, image):
        query, key, value = (each.flatten(2) for each in self.qkv(image).chunk(3, 1))
        return torch.bmm(torch.bmm(query.mT, key).softmax(2), value.mT)

    model, image = Function(forward, qkv=nn.Conv2d(3, 3 * SIZE, 1)), torch.randn(2, 3, 7, 9)
    small = fxcompress.compile(model, SparseAttention(mode="dense"))
    assert relative_error(small(image), model(image)) < 1e-5
    assert small.report.attention[0].layout


def test_a_length_that_depends_on_the_data():
    def forward(self, x, keeps):
        tokens = self.project(x)[keeps].view(-1, HEADS, SIZE).transpose(0, 1)
        torch._check(tokens.shape[1] > 1)
        return scores(tokens, tokens).softmax(-1) @ tokens

    model = Function(forward, project=nn.Linear(SIZE, HEADS * SIZE))
    batch = torch.randn(90, SIZE), torch.rand(90) > 0.2
    assert relative_error(fxcompress.compile(model, SparseAttention(mode="dense"))(*batch), model(*batch)) < 1e-5


def test_a_half_model_that_upcasts_its_scores():
    model = projected(lambda self, q, k, v, p: scores(q.float(), k.float()).softmax(-1).to(v.dtype) @ v).bfloat16()
    x, padding = inputs(50)
    found = fxcompress.compile(model, SparseAttention(mode="dense"))(x.bfloat16(), padding)
    assert found.dtype == torch.bfloat16
    assert relative_error(found, model(x.bfloat16(), padding)) < 1e-2


def written_later(self, q, k, v, padding):
    weights = scores(q, k).softmax(-1)
    q.mul_(2)
    return weights @ v + q


def fixed_cache(self, q, k, v, padding):
    cache = torch.zeros(q.shape[0], HEADS, LONGEST, SIZE).index_copy(2, positions(q) + padding[0, 0], k)
    return F.scaled_dot_product_attention(
        q, cache, cache, torch.arange(LONGEST) <= positions(q)[:, None] + padding[0, 0]
    )


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (by_hand(lambda self, s, p: s.tanh()), "aten.tanh between its scores and the softmax"),
        (lambda self, q, k, v, p: scores(q, k).softmax(-1).square() @ v, "between its softmax and the values"),
        (lambda self, q, k, v, p: scores(q, k).softmax(-2) @ v, "not over the keys"),
        (lambda self, q, k, v, p: (w := scores(q, k).softmax(-1)) @ v + w[..., :1], "uses its weights"),
        (lambda self, q, k, v, p: (w := scores(q, k).softmax(-1)) @ v + w.amax(-1, keepdim=True), "uses its weights"),
        (lambda self, q, k, v, p: (scores(q, k).double().softmax(-1) @ v.double()).float(), "float64"),
        (written_later, "in place"),
        (fixed_cache, "cache of fixed size"),
        (
            lambda self, q, k, v, p: torch.cond(
                p.sum() > 0,
                lambda x: F.scaled_dot_product_attention(x, x, x).contiguous(),
                torch.clone,
                (q.contiguous(),),
            ),
            "inside a branch",
        ),
    ],
)
@torch.no_grad()
def test_what_cannot_be_rewritten_is_unchanged_and_explained(attend, reason):
    model, batch = projected(attend), inputs(70)
    small = fxcompress.compile(model, STEP, example_inputs=batch)
    [entry] = small.report.attention
    assert entry.layout is None
    assert reason in entry.reason
    assert relative_error(small(*batch), model(*batch)) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        {"mode": "bigbird", "num_random_blocks": 2, "different_layout_per_head": True},
        {"mode": "fixed", "horizontal_global_attention": True, "num_global_blocks": 2},
        {"mode": "variable", "num_random_blocks": 1, "global_block_indices": [3], "global_block_end_indices": [6]},
    ],
)
def test_a_causal_result_does_not_depend_on_what_follows(config):
    model = projected(SPELLINGS["tril"][0])
    small, (x, padding) = fxcompress.compile(model, SparseAttention(**config)), inputs(200, 1)
    whole = small(x, padding)
    for length in (1, 16, 47, 65, 130, 199):
        torch.testing.assert_close(small(x[:, :length], padding[:, :length]), whole[:, :length], atol=1e-6, rtol=0)


def two_layers():
    first, second = (projected(SPELLINGS["no mask"][0]) for _ in range(2))
    return Function(lambda self, x, padding: self.second(self.first(x, padding), padding), first=first, second=second)


def test_each_layer_can_have_its_own_layout():
    plan = Plan(SparseAttention(mode="bigbird", include="first"), SparseAttention(mode="dense", exclude="first"))
    report = fxcompress.compile(two_layers(), plan, example_inputs=inputs(9)).report
    assert [entry.layout["mode"] for entry in report.attention] == ["bigbird", "dense"]
    report = fxcompress.compile(two_layers(), plan.steps[0], example_inputs=inputs(9)).report
    assert report.attention[1].reason == "the plan does not select it"


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan(STEP, STEP), "More than one sparse_attention step selects 'first'"),
        (SparseAttention(include="frist"), "'frist' matches nothing. Did you mean 'first'"),
        (
            SparseAttention(mode="lines", diagonals=[[0], [0, 1]]),
            "first: the layout has 2 heads, and the attention has 4",
        ),
        (SparseAttention(mode="fitted", mass=0.9), "needs data"),
        (SparseAttention(positions=100), "this model has none"),
    ],
)
def test_a_plan_that_does_not_fit_is_an_error(plan, message):
    with pytest.raises(PlanError, match=message):
        fxcompress.compile(two_layers(), plan, example_inputs=inputs(9))


def test_a_model_without_attention_is_an_error():
    gate = Function(lambda self, x: self.gate(x).softmax(-1) @ x.mT[:, :SIZE], gate=nn.Linear(SIZE, SIZE))
    with pytest.raises(PlanError, match="has no attention"):
        fxcompress.compile(gate, STEP, example_inputs=torch.randn(2, 9, SIZE))


def test_a_block_mask_serves_shorter_inputs_and_refuses_longer_ones():
    layout = Layout.from_function(
        lambda length: torch.eye(length // 16).roll(1, 1) + torch.eye(length // 16), block=16, length=64
    )
    model = projected(SPELLINGS["no mask"][0])
    small, batch = fxcompress.compile(model, SparseAttention(layout=layout)), inputs(40)
    with WithLayout(layout.config):
        expected = model(*batch)
    assert relative_error(small(*batch), expected) < 1e-5
    with pytest.raises(ValueError, match="longer than the 64 tokens"):
        small(*inputs(65))


class NanoGpt(nn.Module):
    def __init__(self, learned=True):
        super().__init__()
        self.block_size, self.tokens = 32, nn.Embedding(50, HEADS * SIZE)
        table = torch.randn(1, 32, HEADS * SIZE)
        self.register_parameter("table", nn.Parameter(table)) if learned else self.register_buffer("table", table)
        self.layer = projected(SPELLINGS["stored"][0], triangle=torch.ones(1, 1, 32, 32).tril())

    def forward(self, ids):
        assert ids.shape[1] <= self.block_size
        return self.layer(self.tokens(ids) + self.table[:, : ids.shape[1]], None)


def test_a_position_table_is_repeated_to_any_size_with_its_mask_and_limit():
    model, ids = NanoGpt(), torch.randint(50, (2, 75))
    small = fxcompress.compile(model, SparseAttention(**CONFIG, positions=75), example_inputs=ids)
    assert small.report.extended == ("table is repeated from 32 to 75 positions",)
    assert (model.block_size, model.table.shape[1]) == (32, 32)
    model.block_size, model.table.data = 75, model.table.repeat(1, 3, 1)
    model.layer.triangle = torch.ones(1, 1, 75, 75).tril()
    with WithLayout():
        expected = model(ids)
    assert relative_error(small(ids), expected) < 1e-5


def test_a_computed_table_is_not_repeated():
    with pytest.raises(PlanError, match="learned"):
        fxcompress.compile(
            NanoGpt(learned=False), SparseAttention(positions=75), example_inputs=torch.ones(2, 9).long()
        )
