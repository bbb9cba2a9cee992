"""The loss of a small language model, and the bytes that cross the loopback device, beside DDP's hooks."""

import functools

import pytest
from language_training import METHODS, Run, Trainer
from processes import in_processes

PEERS = {"OnebitAdam": "AdamW", "ZeroOneAdam": "AdamW", "OnebitLamb": "LAMB"}


def _train(rank, method, run, steps):
    trainer = Trainer(method, run)
    trainer.train(run.warm_up + 2)
    sent = trainer.train(steps - run.warm_up - 2)[1]
    return trainer.held_out_loss(), sent


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def trained(method, ranks, run, steps):
        work = functools.partial(_train, method=method, run=run, steps=steps)
        return in_processes(work, ranks, tmp_path_factory.mktemp("ranks"))[0]

    return trained


@pytest.mark.parametrize("method", METHODS)
def test_loss_on_wikitext(method, trained, record):
    run, peer = Run(), PEERS.get(method.split(",")[0], "LAMB" if method == "LAMB" else "AdamW")
    loss, exact = (trained(each, 2, run, run.steps)[0] for each in (method, peer))
    has_target = method in PEERS
    record(f"{loss:.3f}, {loss / exact - 1:+.1%} on {peer}", "+2%" * has_target, loss <= 1.02 * exact or not has_target)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "method", [each for each in METHODS if not each.startswith(("LAMB", *map("{},".format, PEERS)))]
)
def test_bytes_after_the_warm_up(method, ranks, trained, record):
    """0/1 Adam still meets at every step here. All packets count, with their headers."""
    run = Run(warm_up=10)
    sent, exact = (trained(each, ranks, run, 50)[1] for each in (method, "AdamW"))
    has_target = method in PEERS
    record(f"{sent / 1e3:.0f} kB, {exact / sent:.1f}x fewer", "28x" * has_target, 28 * sent <= exact or not has_target)
