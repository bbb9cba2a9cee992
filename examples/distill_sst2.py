"""Compress DistilBERT, distil it on SST-2's training sentences without their labels, and score it on dev.

python examples/distill_sst2.py ternary path/to/sst2
"""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fxcompress
from fxcompress import KeepLayers, Plan, Prune, Quantize
from fxcompress.training import Losses

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS_PER_BATCH = 384
REPLACED_SHARE = 0.15


class Recipe(NamedTuple):
    plan: Plan
    steps: int
    learning_rate: float
    losses: Losses = Losses(attention=0.1)


def few_levels(kind):
    """Two small layers that every answer depends on keep 4 bits."""
    small = ["position_embeddings", "classifier"]
    return Plan(Quantize(type=kind, exclude=small), Quantize(bits=4, include=small))


SOFT_LOGITS_AND_ATTENTION = Losses(output=0.2, attention=0.1, temperature=4)
SOFT_LOGITS = Losses(output=0.2, attention=0, temperature=4)
RECIPES = {
    "neurons": Recipe(Plan(Prune(unit="neurons", keep=0.25), Quantize(bits=4, group=32, symmetric=False)), 600, 1e-4),
    "layers": Recipe(Plan(KeepLayers(layers=[0, 2, 4]), Quantize(bits=8)), 2400, 1.5e-4, SOFT_LOGITS),
    "ternary": Recipe(few_levels("ternary"), 1000, 2e-4, SOFT_LOGITS_AND_ATTENTION),
    "binary": Recipe(few_levels("binary"), 1200, 3e-4, SOFT_LOGITS_AND_ATTENTION),
}


def read(path):
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["sentence"] for row in rows], torch.tensor([int(row["label"]) for row in rows])


def varied_batches(sentences, tokenizer):
    """Stretches of the sentences, with some tokens replaced. The teacher knows the sentences themselves by heart."""
    encoded = tokenizer(sentences, add_special_tokens=False).input_ids
    seen = sorted({token for each in encoded for token in each})
    while True:
        length = min(len(random.choice(encoded)), 40)
        long_enough = [each for each in encoded if len(each) >= length]
        rows = []
        for tokens in random.choices(long_enough, k=TOKENS_PER_BATCH // (length + 2)):
            start, share = random.randint(0, len(tokens) - length), random.choice([0, REPLACED_SHARE])
            stretch = [random.choice(seen) if random.random() < share else each for each in tokens[start:][:length]]
            rows.append([tokenizer.cls_token_id, *stretch, tokenizer.sep_token_id])
        yield {"input_ids": torch.tensor(rows), "attention_mask": torch.ones(len(rows), length + 2, dtype=torch.long)}


@torch.no_grad()
def predictions(module, sentences, tokenizer):
    batches = (
        tokenizer(sentences[at : at + 16], padding=True, return_tensors="pt") for at in range(0, len(sentences), 16)
    )
    return torch.cat([module(batch.input_ids, batch.attention_mask).logits.argmax(1) for batch in batches])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("data", type=Path, help="the folder with GLUE's train.tsv and dev.tsv")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    plan, steps, rate, losses = RECIPES[options.recipe]
    random.seed(0)
    torch.manual_seed(0)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    batches = varied_batches(read(options.data / "train.tsv")[0], tokenizer)

    start = time.monotonic()
    small = fxcompress.training.distill(
        model, plan, batches, steps=options.steps or steps, learning_rate=rate, losses=losses
    )
    minutes = (time.monotonic() - start) / 60

    with tempfile.TemporaryDirectory() as folder:
        fxcompress.save(small, folder)
        saved_bytes, loaded = sum(path.stat().st_size for path in Path(folder).iterdir()), fxcompress.load(folder)
    sentences, labels = read(options.data / "dev.tsv")
    before, after = (predictions(each, sentences, tokenizer) for each in (model, loaded))
    scores = [
        100 * float((first == second).float().mean())
        for first, second in ((before, labels), (after, labels), (after, before))
    ]
    print("Accuracy {:.2f} -> {:.2f}, and {:.1f}% of the answers are the same".format(*scores))
    ratio = small.report.original_bytes / saved_bytes
    print(f"Saved in {saved_bytes / 1e6:.2f} MB, {ratio:.1f}x smaller, after {minutes:.1f} minutes")


if __name__ == "__main__":
    main()
