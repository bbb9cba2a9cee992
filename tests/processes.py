"""Run a function on several ranks, each in a process of its own."""

import datetime
import multiprocessing

import torch
import torch.distributed as dist
import torch.multiprocessing

multiprocessing.set_forkserver_preload(["fxcompress", "torch._dynamo"])  # imported once, not once a rank


def _rank(rank, work, count, folder, seconds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=seconds), count, rank)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def started(work, count, folder, seconds=120):
    return torch.multiprocessing.start_processes(
        _rank, (work, count, folder, seconds), count, join=False, start_method="forkserver"
    )


def in_processes(work, count, folder, seconds=120):
    """What `work(rank)` returns for each. `seconds` is the collectives' time-out."""
    ranks = started(work, count, folder, seconds)
    while not ranks.join():
        pass
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]
