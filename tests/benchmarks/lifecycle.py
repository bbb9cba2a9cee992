"""Run one stage of a model's life in a new process, and print its times and memory as JSON."""

import functools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
import timeit
from pathlib import Path

import psutil
import torch

import fxcompress

INPUTS = {"input_ids": torch.arange(100, 132)[None], "attention_mask": torch.ones(1, 32, dtype=torch.long)}
figures = {}


def timed(name, function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    figures[name] = time.perf_counter() - start
    return result


def peak_growth(function):
    """How far resident memory rises above its starting point while a function runs."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        return function(), max(*seen, process.memory_info().rss) - seen[0]
    finally:
        done.set()


def compile_stage(folder, name, plan):
    from real_models import load_model

    model = load_model(name)
    size = sum(parameter.nbytes for parameter in model.parameters())
    for parameter in model.parameters():
        parameter.sum()  # a mapped file counts as memory only once it is read
    small, growth = peak_growth(lambda: timed("compile", fxcompress.compile, model, plan, example_inputs=INPUTS))
    figures["memory"] = (size + growth) / size
    timed("save", fxcompress.save, small, folder, generation=False)


def calibrate_stage(name, count):
    """Half of the neurons, from a stream of batches of 4 x 128 random tokens."""
    from real_models import load_model

    model, step = load_model(name), fxcompress.Prune(unit="neurons", keep=0.5)
    batches = (torch.randint(model.config.vocab_size, (4, 128)) for _ in range(int(count)))
    figures["memory"] = peak_growth(lambda: timed("compile", fxcompress.compile, model, step, calibration=batches))[1]


def load_stage(folder):
    small = timed("load", fxcompress.load, folder)
    timed("first call", small, **INPUTS)
    timed("second call", small, **INPUTS)


def export_stage(folder):
    timed("export", fxcompress.export_onnx, fxcompress.load(folder), f"{folder}/model.onnx")


def attend_stage(block, length):
    """Memory is the peak of the first call, with its inputs."""
    config = {"mode": "bigbird", "block": int(block), "num_random_blocks": 1}
    layout = fxcompress.Layout.from_config(config, heads=12, length=int(length))
    tensors = torch.randn(3, 1, 12, int(length), 64)
    attend = functools.partial(fxcompress.sparse_attention, *tensors, layout)
    growth = peak_growth(lambda: timed("first call", attend))[1]
    seconds = statistics.median(timeit.repeat(attend, number=1, repeat=21))
    figures.update(memory=tensors.nbytes + growth, seconds=seconds, blocks=layout.live_blocks)


def stage(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return json.loads(subprocess.check_output([sys.executable, __file__, *arguments], env=environment))


if __name__ == "__main__":
    globals()[f"{sys.argv[1]}_stage"](*sys.argv[2:])
    print(json.dumps(figures))
