"""Train a small GPT-2 on WikiText-2 from scratch, on several ranks, with each way of exchanging gradients."""

import collections
import functools
import time
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from helpers import shared_file
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

from fxcompress.optim import OnebitAdam, OnebitLamb, ZeroOneAdam

HELD_OUT = 0.1
DECAY = 0.01


class Run(NamedTuple):
    words: int = 4000
    width: int = 128
    layers: int = 2
    length: int = 32
    batch: int = 8
    steps: int = 1000
    warm_up: int = 200
    lr: float = 2e-3


def adamw(model, run):
    return torch.optim.AdamW(model.parameters(), run.lr, weight_decay=DECAY, fused=True)


def with_fp16_hook(model, run):
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return adamw(model, run)


def with_power_sgd(rank, model, run):
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=run.warm_up, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return adamw(model, run)


def one_bit_adam(model, run, **options):
    return OnebitAdam(model.parameters(), run.lr, weight_decay=DECAY, freeze_step=run.warm_up, **options).attach(model)


def lamb(model, run, **options):
    return OnebitLamb(model.parameters(), 5 * run.lr, weight_decay=DECAY, freeze_step=run.warm_up, **options).attach(
        model
    )


def zero_one_adam(model, run, **options):
    """Its default intervals are meant for runs a hundred times as long."""
    schedule = {"var_freeze_step": run.warm_up, "var_update_scaler": max(run.warm_up // 2, 1)}
    schedule |= {"local_step_scaler": run.steps // 4, "local_step_clipper": 4}
    return ZeroOneAdam(model.parameters(), run.lr, weight_decay=DECAY, **schedule | options).attach(model)


METHODS = {
    "AdamW": adamw,
    "fp16 hook": with_fp16_hook,
    **{f"PowerSGD, rank {rank}": functools.partial(with_power_sgd, rank) for rank in (1, 4)},
    "OnebitAdam": one_bit_adam,
    "OnebitAdam, DeepSpeed's buckets": functools.partial(one_bit_adam, bucketing="deepspeed"),
    "ZeroOneAdam": zero_one_adam,
    "ZeroOneAdam, DeepSpeed's buckets": functools.partial(zero_one_adam, bucketing="deepspeed"),
    "ZeroOneAdam, var_update_scaler 16": functools.partial(zero_one_adam, var_update_scaler=16),
    "LAMB": functools.partial(lamb, non_freeze=True),
    "OnebitLamb": lamb,
    "OnebitLamb, DeepSpeed's buckets": functools.partial(lamb, bucketing="deepspeed"),
}


def windows(run):
    """For training, and held out. Rare words all become word 0."""
    words = shared_file("data/wikitext2/valid.txt").read_text("utf-8").split()
    numbers = {word: at for at, (word, _) in enumerate(collections.Counter(words).most_common(run.words - 1), 1)}
    rows = torch.tensor([numbers.get(word, 0) for word in words]).unfold(0, run.length, run.length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows.tensor_split([int(len(rows) * (1 - HELD_OUT))])


def loopback_bytes():
    dist.barrier()
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


class Trainer:
    def __init__(self, method, run):
        torch.manual_seed(0)
        sizes = {"n_embd": run.width, "n_layer": run.layers, "n_head": run.width // 64, "n_positions": 2 * run.length}
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = GPT2Config(
            vocab_size=run.words, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **no_dropout
        )
        # With several buckets, PowerSGD's callbacks wait for one another on gloo's threads, and hang.
        buckets = {"bucket_cap_mb": 1000} if "PowerSGD" in method else {}
        self.model, self._run = DistributedDataParallel(GPT2LMHeadModel(config), **buckets), run
        self.optimizer = METHODS[method](self.model, run)
        rising = max(run.warm_up // 2, 1)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / rising, 1 - 0.95 * step / run.steps)
        )
        self._training, self._held_out = windows(run)
        self._generator = torch.Generator().manual_seed(dist.get_rank())

    def _loss(self, model, rows):
        return torch.nn.functional.cross_entropy(model(rows).logits[:, :-1].flatten(0, 1), rows[:, 1:].flatten())

    def train(self, steps):
        """Seconds and bytes for one step."""
        sent, start = loopback_bytes(), time.perf_counter()
        for _ in range(steps):
            rows = self._training[torch.randint(len(self._training), (self._run.batch,), generator=self._generator)]
            self._loss(self.model, rows).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._schedule.step()
        sent = loopback_bytes() - sent
        return (time.perf_counter() - start) / steps, sent / steps

    @torch.no_grad()
    def held_out_loss(self):
        if isinstance(self.optimizer, ZeroOneAdam):
            self.optimizer.synchronize()
        return float(self._loss(self.model.module, self._held_out))
