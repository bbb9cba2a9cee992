"""Print the seconds of a training step for each method, on two ranks whose link has so many megabits a second.

It slows the loopback device, so it refuses to run outside a network namespace of its own.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from language_training import Run, Trainer
from processes import in_processes

METHODS = "AdamW", "fp16 hook", "PowerSGD, rank 1", "PowerSGD, rank 4", "OnebitAdam", "OnebitLamb", "ZeroOneAdam"
RUN = Run(words=8000, width=384, layers=4, warm_up=3)
"""10M parameters, and 256 tokens for each rank."""


def take_turns(rank):
    trainers = {method: Trainer(method, RUN) for method in METHODS}
    for each in trainers.values():
        each.train(RUN.warm_up + 2)
    rounds = [{method: each.train(2)[0] for method, each in trainers.items()} for _ in range(5)]
    return {method: statistics.median(each[method] for each in rounds) for method in METHODS}


if __name__ == "__main__":
    if any(each.isup for each in psutil.net_if_stats().values()):
        sys.exit("Run this under `unshare --map-root-user --net`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if megabits := int(sys.argv[1]):
        # Both directions pass through the one queue.
        limit = f"tc qdisc add dev lo root tbf rate {2 * megabits}mbit burst {max(megabits // 4, 128)}kb latency 200ms"
        subprocess.run(limit.split(), check=True)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(in_processes(take_turns, 2, Path(folder))[0]))
