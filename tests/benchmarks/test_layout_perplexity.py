"""What each layout costs SmolLM2 at 4,096 tokens, with no training."""

import pytest
import real_models as zoo
import torch
import torch.nn.functional as F
from helpers import shared_file

import fxcompress

LENGTH, SCORED, CALIBRATED = 4096, 4, 2
PLANS = {
    "dense": {"mode": "dense"},
    "fixed": {"mode": "fixed"},
    "variable": {"mode": "variable", "local_window_blocks": [8]},
    "local, 9": {"mode": "local_sliding_window", "num_sliding_window_blocks": 9},
    "bigbird, 3 and 1 random": {"mode": "bigbird", "num_random_blocks": 1},
    "bslongformer, 3": {"mode": "bslongformer"},
    "bslongformer, 9": {"mode": "bslongformer", "num_sliding_window_blocks": 9},
    "bslongformer, 25": {"mode": "bslongformer", "num_sliding_window_blocks": 25},
    "fitted, density 0.09": {"mode": "fitted", "density": 0.09},
    "fitted, density 0.2": {"mode": "fitted", "density": 0.2},
    "fitted, mass 0.9": {"mode": "fitted", "mass": 0.9},
    "fitted, mass 0.97": {"mode": "fitted", "mass": 0.97},
}


@pytest.fixture(scope="module")
def subject():
    text = shared_file("data/wikitext2/valid.txt").read_text()[:200_000]
    ids = zoo.load_tokenizer(zoo.SMOLLM2)(text, return_tensors="pt").input_ids[0]
    return zoo.load_model(zoo.SMOLLM2), ids[: LENGTH * (SCORED + CALIBRATED)].view(-1, 1, LENGTH)


@pytest.mark.parametrize("name", PLANS)
def test_perplexity(record, subject, name):
    model, windows = subject
    step, batches = (
        fxcompress.SparseAttention(block=64, **PLANS[name]),
        [{"input_ids": ids, "use_cache": False} for ids in windows],
    )
    calibration = batches[SCORED:] if step.is_fitted else None
    small = fxcompress.compile(model, step, example_inputs=batches[0], calibration=calibration)
    losses = [F.cross_entropy(small(**batch).logits[0, :-1], batch["input_ids"][0, 1:]) for batch in batches[:SCORED]]
    configs = [entry.layout | {"attention": "unidirectional"} for entry in small.report.attention]
    blocks = [fxcompress.Layout.from_config(config, heads=9, length=LENGTH).blocks().tril() for config in configs]
    perplexity = torch.stack(losses).mean().exp()
    record(f"{perplexity:.2f}, {torch.stack(blocks).float().mean():.1%} dense", met=bool(perplexity.isfinite()))
