"""The evaluation data in batches, and scores on it."""

import csv

import torch
import torch.nn.functional as F
from helpers import shared_file

FLOAT_SST2 = 91.06
"""DistilBERT's accuracy on dev."""


def sst2(tokenizer, split, count=None, is_sorted=True):
    """Padded batches of 32, by default with the shortest sentences first, and their labels."""
    with shared_file(f"data/sst2/{split}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
    rows.sort(key=lambda row: len(row["sentence"]) * is_sorted)
    texts = [[row["sentence"] for row in rows[start : start + 32]] for start in range(0, len(rows), 32)]
    batches = [dict(tokenizer(each, padding=True, return_tensors="pt")) for each in texts]
    return batches, torch.tensor([int(row["label"]) for row in rows])


@torch.no_grad()
def predictions(module, batches):
    return torch.cat([module(**batch).logits.argmax(-1) for batch in batches])


def percent_equal(found, expected):
    return 100 * (found == expected).float().mean().item()


def wikitext(tokenizer, count, start=0):
    """Windows of 512 tokens, from a character of the text on."""
    text = shared_file("data/wikitext2/valid.txt").read_text()[start : start + 3_700 * count]
    ids = tokenizer(text, return_tensors="pt").input_ids[0, : 512 * count].view(count, 1, 512)
    return [{"input_ids": window, "use_cache": False} for window in ids]


@torch.no_grad()
def perplexity(module, batches):
    losses = [F.cross_entropy(module(**batch).logits[0, :-1], batch["input_ids"][0, 1:]) for batch in batches]
    return torch.stack(losses).mean().exp().item()
