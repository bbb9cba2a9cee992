"""The compressed all-reduce, and whole runs, against DeepSpeed's results."""

import functools
import json

import numpy as np
import torch
import torch.distributed as dist
from helpers import shared_file
from onebit_models import AllReduce, Given, drawn, take_step, weights
from onebit_ranks import first_ranks, on_ranks
from processes import in_processes
from torch.nn.parallel import DistributedDataParallel

from fxcompress.optim import from_config
from fxcompress.optim.exchange import Exchange
from fxcompress.optim.layout import Layout
from fxcompress.optim.workers import Workers


def all_reduced(group, inputs):
    """After each call: the result, and this rank's errors as a worker and as a server."""
    size, workers = len(inputs[0]), Workers(group)
    exchange = Exchange(Layout([size], [1], workers.count, True), [size], torch.device("cpu"), workers)
    buffers = exchange.new_buffers()

    def decoded(lines):
        signs = torch.from_numpy(np.unpackbits(lines[:, 4:].numpy(), axis=1)) * 2.0 - 1
        return (signs[:, : len(buffers["server_values"])] * lines.view(torch.float32)[:, :1]).flatten()

    for each in inputs:
        x = each.clone()
        exchange.all_reduce(buffers, _read_x, (), {"x": exchange.rows.arrays([x])}, np.array([True]))
        assert torch.equal(x, each)
        worker_error = buffers["worker_values"] - decoded(buffers["worker_message"])
        yield (
            decoded(buffers["result"])[:size],
            worker_error,
            buffers["server_values"] - decoded(buffers["server_message"][None]),
        )


def _read_x(at):
    return at.x


def _check_the_reference(rank, reference):
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=0)
    for case in reference["allreduce"]:
        if group := first_ranks(case["world_size"]):
            results = all_reduced(group, [torch.tensor(call["inputs"][rank]) for call in case["calls"]])
            for call, (output, worker_error, server_error) in zip(case["calls"], results, strict=True):
                close(output, call["output"])
                close(worker_error, call["worker_error"][rank])
                close(server_error, call["server_error"][rank])
    for run in reference["trajectories"]:
        if group := first_ranks(run["world_size"]):
            model = DistributedDataParallel(Given(run["initial"]), process_group=group)
            run["optimizer"]["params"] |= {"bias_correction": False, "bucketing": "deepspeed"}
            optimizer = from_config(run["optimizer"], model)
            for step in run["steps"]:
                assert optimizer.wants_local_gradients() != step["dense_allreduce"]
                take_step(model, optimizer, step["grads"][rank])
                for found, expected in zip(weights(model), step["params"][rank], strict=True):
                    close(found, expected)
    return len(reference["allreduce"]), len(reference["trajectories"])


def test_deepspeeds_results(tmp_path):
    reference = json.loads(shared_file("reference/onebit.json").read_text())
    assert in_processes(functools.partial(_check_the_reference, reference=reference), 4, tmp_path) == [(4, 8)] * 4


@on_ranks(3)
def test_the_all_reduce_on_several_pieces(rank):
    inputs, reference = torch.stack(drawn([(3, 200_001)] * 2, 0)), AllReduce()
    for each, (output, *_) in zip(inputs, all_reduced(dist.group.WORLD, inputs[:, rank]), strict=True):
        assert torch.isclose(output, reference(each), atol=1e-5).float().mean() > 0.9999
