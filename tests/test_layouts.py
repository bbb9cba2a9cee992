"""Layouts: what each pattern holds, at any length, and how it is shown."""

import json
import tracemalloc

import pytest
import torch
from helpers import shared_file
from hypothesis import given
from hypothesis import strategies as st

from fxcompress import Layout, Plan, PlanError, SparseAttention
from fxcompress.formats.block_index import Reach, Region, block_index
from fxcompress.formats.block_patterns import BlockPattern
from fxcompress.formats.block_spans import Sparsity


def rows(config, count, heads=1, head=0):
    blocks = Layout.from_config(config, heads=heads, length=16 * count).blocks()[head]
    return " ".join("".join(map(str, row)) for row in blocks.int().tolist())


def test_deepspeed_layouts_match_exactly():
    cases = json.loads(shared_file("reference/layouts.json").read_text())
    assert len(cases) == 30
    for case in cases:
        blocks = Layout.from_config(case["config"], heads=case["num_heads"], length=case["seq_len"]).blocks()
        assert [["".join(map(str, row)) for row in head] for head in blocks.int().tolist()] == case["layout"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"mode": "dense"}, "11 11"),
        ({"num_local_blocks": 2}, "11011 11011 01111 01111 01011"),
        ({"num_local_blocks": 2, "horizontal_global_attention": True}, "1101 1111 0111 1111"),
        ({"num_global_blocks": 2, "attention": "unidirectional"}, "10000 11000 11100 11110 00111"),
        (
            {"mode": "variable", "local_window_blocks": [1, 2], "global_block_indices": [4, 9]},
            "10001 01101 01101 00011 00011",
        ),
        ({"mode": "bigbird"}, "11111 11100 11110 10111 10011"),
        ({"mode": "bslongformer", "num_sliding_window_blocks": 1, "global_block_indices": [2]}, "1010 0110 1111 0011"),
        ({"mode": "local_sliding_window", "num_sliding_window_blocks": 2}, "1000 1100 0110 0011"),
        ({"mode": "lines", "columns": [[0]], "diagonals": [[0, 2]]}, "1010 1101 1010 1001"),
    ],
)
def test_each_mode(config, expected):
    assert rows(config, expected.count(" ") + 1) == expected


def test_heads_cycle_through_patterns():
    first, second = {"mode": "local_sliding_window"}, {"mode": "bigbird"}
    config = {"mode": "per_head", "patterns": [first, second]}
    assert [rows(config, 6, 3, head) for head in range(3)] == [rows(first, 6), rows(second, 6), rows(first, 6)]
    assert Layout.from_config(config | {"block": 32}, heads=4, length=64).pattern.patterns[1].block == 32


ONLY_RANDOM = {"mode": "variable", "local_window_blocks": [1], "global_block_indices": [], "num_random_blocks": 3}


def test_random_blocks_are_distinct_uniform_and_seeded():
    config = ONLY_RANDOM | {"different_layout_per_head": True}
    blocks = Layout.from_config(config, heads=400, length=16 * 20).blocks()
    assert set(blocks.sum(2).unique().tolist()) == {3, 4}
    shares = blocks.float().mean(0)[~torch.eye(20, dtype=torch.bool)]
    assert shares.mean() == pytest.approx(3 / 20, abs=0.005)
    assert shares.std() == pytest.approx((0.15 * 0.85 / 400) ** 0.5, rel=0.2)
    assert rows(ONLY_RANDOM, 9, 2, 1) == rows(ONLY_RANDOM, 9) != rows(ONLY_RANDOM | {"seed": 1}, 9)


def test_random_blocks_never_change_because_saved_modules_hold_only_the_seed():
    config = ONLY_RANDOM | {"seed": 7, "num_random_blocks": 2, "different_layout_per_head": True}
    assert rows(config, 6, 2, 1) == "100100 011000 001010 000111 010010 001001"


_SMALL = st.integers(1, 5)
PATTERNS = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["fixed", "variable", "bigbird", "bslongformer", "local_sliding_window"]),
        "attention": st.sampled_from(["bidirectional", "unidirectional"]),
        "different_layout_per_head": st.just(True),
        "num_local_blocks": st.sampled_from([4, 6]),
        "num_global_blocks": st.integers(1, 2),
        "num_different_global_patterns": st.integers(1, 2),
        "num_random_blocks": st.integers(0, 4),
        "local_window_blocks": st.lists(_SMALL, min_size=1, max_size=3),
        "global_block_indices": st.just([1, 6]),
        "global_block_end_indices": st.sampled_from([None, [4, 8]]),
        "num_sliding_window_blocks": _SMALL,
    }
)


@given(PATTERNS, st.integers(1, 20))
def test_every_query_sees_itself_and_a_unidirectional_one_never_sees_ahead(config, count):
    layout = Layout.from_config(config, heads=3, length=160).at(16 * count - 5)
    blocks = layout.blocks()
    assert blocks.shape == (3, count, count)
    assert blocks.diagonal(dim1=1, dim2=2).all()
    assert config["attention"] == "bidirectional" or not blocks.triu(1).any()
    assert layout.live_blocks == blocks.sum()
    assert torch.equal(Layout.from_mask(blocks, block=16).blocks(), blocks)
    assert Layout.from_config(json.loads(json.dumps(layout.config)), heads=3, length=160).config == layout.config


@given(PATTERNS, st.integers(1, 19))
def test_causal_rows_do_not_depend_on_the_length(config, count):
    def live(blocks):
        text = str(Sparsity(BlockPattern(**config), "causal"))
        index = block_index(text, 2, Region.of(16, 16, 16 * blocks, 16 * blocks, Reach()))
        return {place for place in zip(*index.coordinates(), strict=True) if place[1] < count}

    assert live(count) == live(20)


def test_a_long_layout_takes_memory_for_its_live_blocks_only():
    tracemalloc.start()
    layout = Layout.from_config({"mode": "bigbird", "num_random_blocks": 3}, heads=16, length=128 << 10)
    text, (_, peak) = str(layout), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < layout.count**2 // 8
    assert len(text.splitlines()) == 66
    assert set(text.splitlines()[2]) == {"+"}


def test_text_and_picture(tmp_path):
    config = {"num_local_blocks": 2, "different_layout_per_head": True, "num_different_global_patterns": 2}
    layout = Layout.from_config(config, heads=4, length=60)
    assert str(layout).split("\n") == [
        "Layout(fixed, 4 heads, 60 tokens in blocks of 16, 75.0% dense)",
        *("heads 0, 2", "##.#", "##.#", ".###", ".###", "heads 1, 3", "###.", "###.", "#.##", "#.##"),
    ]
    picture = layout.draw()
    cells = [[picture.getpixel((head * 528 + 72 + 128 * column, 72)) < 128 for column in range(4)] for head in (0, 1)]
    assert cells == layout.blocks()[:2, 0].tolist()
    assert layout._repr_png_().startswith(b"\x89PNG")


def test_a_function_is_asked_for_each_length():
    def last_block(length):
        return (torch.arange(length // 32) == length // 32 - 1).expand(2, length // 32, -1)

    layout = Layout.from_function(last_block, block=32, length=100)
    assert (layout.heads, layout.length) == (2, 100)
    assert torch.equal(layout.blocks(), last_block(128))
    assert torch.equal(layout.at(200).blocks(), last_block(224))


def _sample(length, heads):
    """Head 0 looks at the first token, and head 1 at the token two blocks before."""
    keys = torch.eye(length, 256)
    queries = torch.stack([keys[[0] * length], keys[(torch.arange(length) - 32).clamp(min=0)]])[:heads]
    return 400 * queries[None], keys.expand(1, heads, -1, -1)


@pytest.mark.parametrize("target", [{"mass": 0.99}, {"density": 0.26}])
def test_a_fitted_layout_finds_what_each_head_looks_at(target):
    layout = Layout.fit((_sample(length, 2) for length in (100, 128)), block=16, is_causal=True, **target)
    assert (layout.heads, layout.length) == (2, 128)
    assert layout.density <= target.get("density", 0.3)
    longer = layout.at(1024).blocks()
    assert longer[0, :, 0].all()
    assert longer[1].diagonal(-2).all()
    assert not longer.triu(1).any()
    assert longer.float().mean() < 0.05


def test_fitting_reaches_far_blocks_on_any_device(device):
    query, key = torch.ones(1, 2, 8), torch.zeros(1, 1100, 8).index_fill(1, torch.tensor(1090), 9)
    assert Layout.fit([(query.to(device), key.to(device))], block=16, mass=0.9).blocks()[0, 0].nonzero().tolist() == [
        [0],
        [68],
    ]


@given(st.floats(0.2, 1), st.integers(1, 90))
def test_a_fitted_layout_keeps_its_share_of_the_mass(mass, length):
    query, key = torch.randn(2, 2, 3, length, 8)
    keeps = torch.arange(length) < torch.tensor([length, (length + 1) // 2]).view(2, 1, 1, 1)
    blocks = Layout.fit([(query, key, keeps)], block=16, mass=mass, scale=2).blocks()
    live = blocks.repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :length, :length]
    weights = (2 * query @ key.mT).masked_fill(~keeps, -torch.inf).softmax(3) * keeps.mT
    assert ((weights * live).sum((0, 2, 3)) >= (mass - 1e-5) * weights.sum((0, 2, 3))).all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mode": "bigbrid"}, "mode: Input should be 'dense'"),
        ({"num_local_block": 2}, "Did you mean 'num_local_blocks'"),
        ({"mode": "bslongformer", "attention": "causal"}, "'bidirectional' or 'unidirectional'"),
        ({"num_global_blocks": 3}, "must divide"),
        ({"num_different_global_patterns": 2}, "needs different_layout_per_head"),
        ({"num_different_global_patterns": 5, "different_layout_per_head": True}, "at most 4"),
        ({"horizontal_global_attention": True, "attention": "unidirectional"}, "needs bidirectional"),
        ({"mode": "variable", "global_block_end_indices": [0]}, "an end above each"),
        ({"mode": "variable", "global_block_end_indices": [1, 2]}, "an end above each"),
        ({"mode": "bigbird", "num_sliding_window_blocks": 5}, "only 4 blocks"),
        ({"mode": "bigbird", "num_random_blocks": 5}, "only 4 blocks"),
        ({"mode": "bigbird", "num_global_blocks": 5}, "only 4 blocks"),
        ({"mode": "per_head"}, "at least one pattern"),
        ({"mode": "per_head", "patterns": [{"block": 32}]}, "blocks of 16 too"),
        ({"mode": "per_head", "patterns": [{"mod": "dense"}]}, "Did you mean 'mode'"),
        ({"mode": "per_head", "patterns": [{"patterns": [{}]}]}, "patterns of their own"),
        ({"mode": "custom"}, "spans needs"),
        ({"mode": "lines"}, "diagonals needs"),
        ("bigbird", "is a mapping"),
    ],
)
def test_a_bad_config_is_explained(config, message):
    with pytest.raises(PlanError, match=message):
        Layout.from_config(config, heads=2, length=64)


def test_keys_of_other_modes_are_ignored():
    others = {"num_global_blocks": 3, "horizontal_global_attention": True, "num_random_blocks": 99}
    assert rows({"mode": "local_sliding_window", **others}, 4) == rows({"mode": "local_sliding_window"}, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout.from_mask(torch.ones(2, 3), block=16), "blocks, blocks"),
        (lambda: Layout.from_mask([[0, -torch.inf], [0, 0]], block=16), "only ones"),
        (lambda: Layout.from_mask(torch.ones(2, 3, 3), block=16, heads=3), "has 2 heads"),
        (lambda: Layout.from_mask([[1]], block=16).at(17), "longer than the 16 tokens"),
        (lambda: Layout.from_function(lambda length: torch.eye(length), block=16, length=32), "32 blocks, not 2"),
        (lambda: Layout.from_config({}, heads=0, length=16), "1 to 4096 heads"),
        (lambda: Layout.fit([], block=16, mass=0.5), "no attention"),
        (lambda: Layout.fit([], block=16), "one of density and mass"),
        (lambda: Layout.fit([torch.zeros(2, 9000, 1)], block=16, mass=0.5), "at most 8192 tokens"),
        (lambda: SparseAttention(block=24), "multiple of 16"),
        (lambda: SparseAttention(density=0.1), "other modes take neither"),
        (lambda: SparseAttention(layout={"mode": "dense"}), "takes a fxcompress.Layout"),
    ],
)
def test_other_mistakes_are_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_steps_survive_as_data():
    mask = Layout.from_mask(torch.rand(2, 5, 5) > 0.5, block=32)
    per_head = SparseAttention(mode="per_head", block=32, patterns=[{"mode": "dense"}, {"mode": "bigbird"}])
    plan = Plan(SparseAttention(layout=mask, cross=True), SparseAttention(mode="fitted", density=0.1), per_head)
    assert Plan.parse(json.loads(json.dumps(plan.to_dict()))) == plan
