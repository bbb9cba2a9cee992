"""Time a contender beside its peers, hold it to a target, and print one table at the end."""

import statistics
import time

import pytest
from rich.console import Console
from rich.table import Table

ROUNDS = 11
_rows = []


def _median_time(run, seconds):
    time.sleep(0.05)  # the other pool's threads spin for a while after their work
    run()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@pytest.fixture
def record(request):
    def record(figure, target="", met=True):
        _rows.append((request.node.name.removeprefix("test_"), figure, target, "" if met else "MISSED"))
        assert met, f"{figure}, and the target is {target}"

    return record


@pytest.fixture
def race(benchmark, record):
    """The speed-up is the median over rounds in which all take turns, so a change in load falls on all alike."""

    def race(ours, peers, target=None, seconds=0.04, rounds=ROUNDS):
        benchmark(ours)
        rounds = [[_median_time(run, seconds) for run in (ours, *peers.values())] for _ in range(rounds)]
        ratios = {name: statistics.median(times[at] / times[0] for times in rounds) for at, name in enumerate(peers, 1)}
        benchmark.extra_info["speed_ups"] = ratios
        milliseconds = 1e3 * statistics.median(times[0] for times in rounds)
        figure = ", ".join([f"{milliseconds:.3g} ms", *(f"{ratio:.2f}x {name}" for name, ratio in ratios.items())])
        record(figure, f"{target}x" if target else "", min(ratios.values()) >= (target or 0))

    return race


def pytest_terminal_summary(terminalreporter):
    table = Table("benchmark", "measured", "target", "", box=None)
    for row in _rows:
        table.add_row(*row)
    console = Console(width=180, markup=False)
    with console.capture() as captured:
        console.print(table)
    terminalreporter.write(captured.get())
