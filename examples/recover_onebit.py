"""Compress DistilBERT, and win its SST-2 accuracy back on several ranks that exchange one bit for each weight.

torchrun --nproc-per-node 2 examples/recover_onebit.py path/to/sst2
"""

import argparse
import itertools
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from distill_sst2 import MODEL, RECIPES, predictions, read, varied_batches
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fxcompress
from fxcompress.optim import OnebitAdam

WARM_UP_SHARE = 0.2


def imitation_loss(student, teacher):
    hidden = sum(F.mse_loss(*pair) for pair in zip(student.hidden_states[1:], teacher.hidden_states[1:], strict=True))
    return hidden + F.kl_div(student.logits.log_softmax(1), teacher.logits.softmax(1), reduction="batchmean")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with GLUE's train.tsv and dev.tsv")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--exact", action="store_true", help="never compress, for comparison")
    options = parser.parse_args()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    teacher = AutoModelForSequenceClassification.from_pretrained(MODEL).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    stream = varied_batches(read(options.data / "train.tsv")[0], tokenizer)
    batches = (
        {name: each.to(device) for name, each in batch.items()} | {"output_hidden_states": True} for batch in stream
    )

    random.seed(0)  # every rank must cut the same neurons
    student = fxcompress.training.prepare(teacher, RECIPES["neurons"].plan, calibration=itertools.islice(batches, 16))
    random.seed(1 + dist.get_rank())

    def show(name, module):
        sentences, labels = read(options.data / "dev.tsv")
        print(f"{name:12} {100 * (predictions(module.cpu(), sentences, tokenizer) == labels).float().mean():.2f}%")

    if dist.get_rank() == 0:
        show("compressed", fxcompress.training.convert(student))

    model, warm_up = DistributedDataParallel(student), max(int(WARM_UP_SHARE * options.steps), 2)
    optimizer = OnebitAdam(model.parameters(), 1e-4, freeze_step=warm_up, max_grad_norm=1, non_freeze=options.exact)
    optimizer.attach(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / options.steps))
    for batch in itertools.islice(batches, options.steps):
        with torch.no_grad():
            target = teacher(**batch)
        imitation_loss(model(**batch), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    dist.destroy_process_group()
    if os.environ["RANK"] == "0":
        show("recovered", fxcompress.training.convert(student))
        show("original", teacher)


if __name__ == "__main__":
    main()
