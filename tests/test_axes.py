"""Axis analysis: a cut model must equal the masked one, and an axis that cannot shrink must say why."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, masked, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxcompress
from fxcompress import Plan, Prune
from fxcompress.graph.axes.factors import Axis, Factors, Mismatch


def pruned(model, *shape, unit="neurons", keep=0.5, **settings):
    step = Prune(unit=unit, keep=keep, **settings)
    return fxcompress.compile(model.eval(), step, example_inputs=torch.randn(shape))


def cut_groups(small):
    return {group.name: (len(group.kept), group.count) for group in small.report.pruned if group.removed}


def assert_equals_masked(model, small, *shape):
    x = torch.randn(shape)
    with masked(model, small.report), torch.no_grad():
        assert relative_error(small(x), model(x)) < 1e-5
    assert len(small.graphs) == 1


def between(function, made=32, read=32, **members):
    return Function(
        lambda self, x: self.down(function(self, self.up(x))), up=nn.Linear(8, made), down=nn.Linear(read, 8), **members
    )


@given(st.lists(st.integers(2, 4), min_size=2, max_size=4), st.data())
def test_joined_axes_agree_on_every_leaf_however_each_was_divided(sizes, data):
    factors, total = Factors(), torch.Size(sizes).numel()
    first, second = factors.product(*map(Axis, sizes)), Axis(total)
    if data.draw(st.booleans()):
        factors.split(second, data.draw(st.sampled_from([size for size in range(1, total) if total % size == 0])))
    else:
        factors.divide(second, data.draw(st.integers(0, total)))
    try:
        factors.join(first, second)
    except Mismatch:
        return
    leaves, others = ({leaf for leaf in factors.leaves(axis) if leaf.size > 1} for axis in (first, second))
    assert leaves == others
    assert all(torch.equal(factors.positions(first, leaf), factors.positions(second, leaf)) for leaf in leaves)
    shrunk = {leaf: leaf.size - 1 for leaf in leaves}
    kept = torch.stack(
        [torch.ones(total) > 0, *(factors.positions(first, leaf) < shrunk[leaf] for leaf in leaves)]
    ).all(0)
    assert factors.size_with(second, shrunk) == kept.sum()


THROUGH = {
    "gate in one matrix": between(lambda _, h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1], 64),
    "gate by slices": between(lambda _, h: h[..., :32].sigmoid() * h[..., -32:], 64),
    "gate by narrow": between(lambda _, h: h.narrow(-1, 0, 32) * h.narrow(-1, 32, 32), 64),
    "alternating gate": between(lambda _, h: h[..., ::2].tanh() * h[..., 1::2], 64),
    "glu": between(lambda _, h: F.glu(h), 64),
    "unbind": between(lambda _, h: torch.mul(*h.unflatten(-1, (2, 32)).unbind(-2)), 64),
    "stack": between(lambda _, h: torch.stack([h, h.relu()]).amax(0)),
    "scale and shift": between(
        lambda self, h: torch.addcmul(self.shift, h, self.gain), gain=torch.randn(32), shift=torch.randn(1, 1, 32)
    ),
    "in place": between(lambda _, h: F.hardswish(h.mul_(2), inplace=True)),
    "literal sizes": between(lambda _, h: h.view(-1, 32).t().relu().t().reshape(*h.shape[:2], 32)),
    "merged with the batch": between(
        lambda _, h: (y := h.transpose(1, 2).flatten(0, 1)).cumsum(1).view(y.shape[0] // 32, 32, -1).movedim(1, 2)
    ),
    "made in the graph": between(
        lambda _, h: torch.where(h > 0, h, torch.full((32,), 0.5)) + h.new_ones(1, 32) * torch.arange(32)
    ),
    "pooled and expanded": between(lambda _, h: h * h.mean(1).unsqueeze(1).expand(-1, h.shape[1], 32)),
    "shifted in time": between(lambda _, h: F.pad(h, (0, 0, 1, 0))[:, :-1] + h.roll(1, 1).flip(1)),
    "picked by index": between(lambda _, h: h[torch.arange(h.shape[0]), torch.zeros(h.shape[0], dtype=torch.long)]),
    "repeated": between(lambda _, h: h.repeat(1, 2, 1).repeat_interleave(2, 1)),
}


@pytest.mark.parametrize("name", THROUGH)
def test_neurons_are_followed_through(name):
    small = pruned(THROUGH[name], 2, 5, 8)
    assert cut_groups(small) == {"up": (16, 32)}
    assert_equals_masked(THROUGH[name], small, 3, 7, 8)


PINNED = {
    "softmax works along it": lambda _, h: h.softmax(-1),
    "cannot be followed through aten.fft_fft": lambda _, h: torch.fft.fft(h).real,
    "flip works along it": lambda _, h: h + h.flip(-1),
    "sum works along it": lambda _, h: h / h.exp().sum(-1, keepdim=True),
    "picks from it by index": lambda _, h: h * h[..., 3, None],
    "an input of the model": lambda self, h: h,
    "divided in two ways": lambda _, h: (
        torch.cat([h[..., :5], h[..., 5:]], -1) * h.view(*h.shape[:2], 8, 4).mT.flatten(2)
    ),
}


@pytest.mark.parametrize("reason", PINNED)
def test_a_pinned_axis_stays_and_the_report_gives_the_way_to_the_pin(reason):
    model = between(PINNED[reason])
    if "input" in reason:
        model = Function(lambda self, x: self.down(self.up(x) * x), up=nn.Linear(8, 8), down=nn.Linear(8, 8))
    small = pruned(model, 2, 5, 8)
    assert cut_groups(small) == {}
    assert small.report.pruned[0].name == "up"
    assert "(up > " in small.report.pruned[0].reason
    assert reason in small.report.pruned[0].reason or reason == "divided in two ways"
    assert_equals_masked(model, small, 3, 7, 8)


def test_a_buffer_that_the_model_writes_to_pins_its_axis():
    model = between(lambda self, h: h + self.total.add_(h.mean((0, 1))))
    model.register_buffer("total", torch.zeros(32))
    assert "the model writes to it" in pruned(model, 2, 5, 8).report.pruned[0].reason


MOVES = {
    "split": lambda h, at: h.unflatten(at, (2, -1)) if h.shape[at] % 2 == 0 else h,
    "merge": lambda h, at: h.flatten(at - 1, at) if at > 1 else h,
    "swap": lambda h, at: h.transpose(1, at),
    "halves": lambda h, at: torch.mul(*h.chunk(2, at)) if h.shape[at] % 2 == 0 else h,
    "turn": lambda h, at: torch.cat(h.split([1, h.shape[at] - 1], at)[::-1], at) if h.shape[at] > 1 else h,
    "twice": lambda h, at: torch.cat([h, h.sin()], at),
    "mix": lambda h, at: h.softmax(at),
    "copies": lambda h, at: h.repeat_interleave(2, at),
}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(sorted(MOVES)), st.integers(0, 3)), min_size=1, max_size=5))
def test_any_chain_of_moves_keeps_what_the_surviving_rows_compute(moves):
    def moved(_, h):
        for name, at in moves:
            h = MOVES[name](h, 1 + at % (h.ndim - 1))
        return h.flatten(1)

    model = between(moved, 24, moved(None, torch.empty(2, 24)).shape[1])
    small, x = pruned(model, 2, 8, multiple=1), torch.randn(3, 8)
    with torch.no_grad():
        # Whatever a removed row reaches must be gone, and all else must be as it was.
        rows = small.state_dict().get("graphs.0.up_weight_cut", model.up.weight)
        is_gone = ~(model.up.weight[:, None] == rows).all(2).any(1)
        hidden = moved(None, model.up(x).masked_fill(is_gone, torch.nan)).nan_to_num(0)
        assert relative_error(small(x), model.down(hidden)) < 1e-5


def test_concatenated_branches_are_cut_apart_and_added_ones_together():
    layers = {name: nn.Linear(8, 16) for name in ("left", "right", "skip")}
    model = Function(
        lambda self, x: self.down(torch.cat([self.left(x), self.right(x) + self.skip(x)], 1)),
        **layers,
        down=nn.Linear(32, 4),
    )
    small, x = pruned(model, 2, 8), torch.randn(3, 8)
    left, right = (group for group in small.report.pruned if group.removed)
    assert (left.names, right.names, left.readers) == (("left",), ("right", "skip"), ("down",))
    with torch.no_grad():
        model.down.weight[:, [*left.removed, *(16 + index for index in right.removed)]] = 0
        assert relative_error(small(x), model(x)) < 1e-5


def test_a_module_that_is_called_twice_and_a_tied_weight_shrink_as_one():
    def forward(self, x):
        return self.decode(self.step(self.step(self.encode(x)).tanh()) @ self.step.weight)

    model = Function(forward, encode=nn.Linear(8, 16), step=nn.Linear(16, 16), decode=nn.Linear(16, 4))
    small = pruned(model, 2, 8)
    assert [small.report[name].shape for name in ("encode", "step", "decode")] == [(8, 8), (8, 8), (4, 8)]
    with torch.no_grad():
        removed = list(small.report.pruned[0].removed)
        model.step.weight[removed] = model.step.weight[:, removed] = model.decode.weight[:, removed] = 0
        assert relative_error(small(x := torch.randn(3, 8)), model(x)) < 1e-5


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


CONVOLUTIONS = {
    "plain": [nn.Conv2d(16, 16, 3, padding="same", dilation=2), batch_norm(16), nn.PReLU(16), nn.MaxPool2d(2)],
    "grouped": [nn.Conv2d(16, 16, 3, groups=4), nn.ReLU()],
    "two groupings": [nn.Conv2d(16, 16, 3, groups=2), nn.Conv2d(16, 16, 1, groups=4), nn.Upsample(scale_factor=2)],
    "depthwise": [nn.Conv2d(16, 16, 3, groups=16), nn.InstanceNorm2d(16, affine=True)],
    "transposed": [nn.ConvTranspose2d(16, 16, 2, stride=2), nn.ConvTranspose2d(16, 16, 3, groups=2)],
    "padded by reflection": [nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")],
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_channels(name):
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)]
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *CONVOLUTIONS[name], *head)
    small = pruned(model, 2, 3, 8, 8, unit="channels")
    assert set(cut_groups(small).values()) == {(8, 16)}
    assert small.report.layers[-1].shape == (5, 32)
    assert_equals_masked(model, small, 3, 3, 8, 8)


def test_each_group_of_a_convolution_keeps_its_own_best_channels():
    model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.Conv1d(8, 4, 3, groups=2))
    with torch.no_grad():
        model[0].weight[[0, 1, 6, 7]] *= 100
    assert pruned(model, 2, 3, 9, unit="channels").report.pruned[0].kept == [0, 1, 6, 7]


def test_a_norm_across_the_units_is_cut_and_the_report_says_what_that_means():
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 4))
    small, x = pruned(model, 2, 8), torch.randn(3, 8)
    kept = small.report.pruned[0].kept
    hidden = F.layer_norm(model[0](x)[:, kept], [16])
    assert relative_error(small(x), F.linear(hidden, model[2].weight[:, kept], model[2].bias)) < 1e-5
    assert "a norm across them" in str(small.report)


def by_hand(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def by_bmm(q, k, v):
    batch, _, length, size = q.shape
    q, k, v = (each.reshape(batch * 4, length, size) for each in (q, k, v))
    return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v).view(batch, 4, length, size)


def with_slopes(q, k, v):
    slopes = 0.5 ** torch.arange(4.0)[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, slopes * torch.arange(q.shape[2]))


def with_expanded_mask(q, k, v):
    causal = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(q, k, v, causal.expand(1, 4, -1, -1))


FUSED = {
    "three, heads": lambda h: h.view(*h.shape[:2], 3, 4, 6).permute(2, 0, 3, 1, 4).unbind(),
    "heads, three": lambda h: h.view(*h.shape[:2], 4, 18).transpose(1, 2).chunk(3, -1),
    "split": lambda h: [each.unflatten(2, (4, 6)).transpose(1, 2) for each in h.split(24, 2)],
}


@pytest.mark.parametrize(
    ("fused", "attend", "keep"),
    [
        ("three, heads", by_hand, 0.5),
        ("heads, three", by_einsum, 0.75),
        ("split", by_bmm, 0.5),
        ("split", with_slopes, 0.25),
        ("three, heads", with_expanded_mask, 0.5),
    ],
)
def test_heads(fused, attend, keep):
    model = between(lambda _, h: attend(*FUSED[fused](h)).transpose(1, 2).flatten(2), 72, 24)
    small = pruned(model, 2, 5, 8, unit="heads", keep=keep)
    assert cut_groups(small) == {"up": (4 * keep, 4)}
    assert_equals_masked(model, small, 3, 7, 8)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_each_key_head_keeps_its_own_best_query_heads(is_repeated):
    def attend(_, h):
        q, k, v = h.unflatten(2, (-1, 4)).transpose(1, 2).split([6, 2, 2], 1)
        k, v = (each.repeat_interleave(3, 1) if is_repeated else each for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=not is_repeated).transpose(1, 2).flatten(2)

    model = between(attend, 40, 24)
    with torch.no_grad():
        model.down.weight.view(8, 6, 4)[:, [0, 5]] *= 100
    small = pruned(model, 2, 5, 8, unit="heads", keep=0.3)
    assert [group.kept for group in small.report.pruned] == [[0, 5]]
    assert_equals_masked(model, small, 3, 7, 8)


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_transformer(batch_first):
    model = nn.Transformer(32, 4, 1, 1, 64, batch_first=batch_first).eval()
    plan = Plan(Prune(unit="heads", keep=0.5), Prune(unit="neurons", keep=0.5))
    shapes = [(2, 5, 32), (2, 3, 32)] if batch_first else [(5, 2, 32), (3, 2, 32)]
    inputs = tuple(map(torch.randn, shapes))
    small = fxcompress.compile(model, plan, example_inputs=inputs)
    assert sorted(cut_groups(small).values()) == [(2, 4)] * 3 + [(32, 64)] * 2
    with torch.no_grad():
        for group in small.report.pruned:
            model.get_submodule(*group.readers).weight.view(32, group.count, -1)[:, group.removed] = 0
        assert relative_error(small(*inputs), model(*inputs)) < 1e-5
