"""Finding attention, in each way that it is written."""

import pytest
import torch
import torch.nn.functional as F
from attention_spellings import (
    BOTH,
    HEADS,
    LONGEST,
    SIZE,
    SPELLINGS,
    SQUARE_SPELLINGS,
    by_hand,
    inputs,
    positions,
    projected,
    scores,
)
from helpers import Function, WithLayout, op_names, relative_error, token_mask
from torch import nn

import fxcompress
from fxcompress import Layout, Plan, PlanError, SparseAttention
from fxcompress.graph.nodes import base_of

CONFIG = {"mode": "fixed", "num_local_blocks": 2, "different_layout_per_head": True, "num_different_global_patterns": 2}
STEP = SparseAttention(**CONFIG)


def live_tokens(length, config=CONFIG):
    return token_mask(Layout.from_config(config, heads=HEADS, length=length))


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
        with WithLayout(CONFIG):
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
    with WithLayout(CONFIG):
        expected = model(ids)
    assert relative_error(small(ids), expected) < 1e-5


def test_a_computed_table_is_not_repeated():
    with pytest.raises(PlanError, match="learned"):
        fxcompress.compile(
            NanoGpt(learned=False), SparseAttention(positions=75), example_inputs=torch.ones(2, 9).long()
        )
