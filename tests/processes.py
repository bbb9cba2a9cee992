"""Run a function on several ranks, each in a process of its own."""

import datetime

import torch
import torch.distributed as dist
import torch.multiprocessing


def _rank(rank, work, count, folder):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, count, rank)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def in_processes(work, count, folder):
    """What `work(rank)` returns for each."""
    torch.multiprocessing.spawn(_rank, (work, count, folder), count)
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]
