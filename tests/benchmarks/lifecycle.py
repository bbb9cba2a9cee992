"""Run one stage of a model's life in a new process, and print its times and memory as JSON."""

import json
import sys
import threading
import time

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
        return function(), max(seen) - seen[0]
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
    timed("save", fxcompress.save, small, folder)


def load_stage(folder):
    small = timed("load", fxcompress.load, folder)
    timed("first call", small, **INPUTS)
    timed("second call", small, **INPUTS)


def export_stage(folder):
    timed("export", fxcompress.export_onnx, fxcompress.load(folder), f"{folder}/model.onnx")


if __name__ == "__main__":
    {"compile": compile_stage, "load": load_stage, "export": export_stage}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(figures))
