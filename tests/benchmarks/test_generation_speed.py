"""SmolLM2 through `generate`, beside llama.cpp, which takes minutes to build and so is optional."""

import time

import evaluation
import pytest
import real_models as zoo
import torch

import fxcompress
from fxcompress.kernels.cpu.jit import Kernel

NEW_TOKENS = 128


@pytest.fixture(scope="module")
def subject():
    model, tokenizer = zoo.load_model(zoo.SMOLLM2), zoo.load_tokenizer(zoo.SMOLLM2)
    [window] = evaluation.wikitext(tokenizer, 1)
    return model, fxcompress.compile(model, "int4", example_inputs=window), window["input_ids"]


@pytest.fixture(scope="module")
def llama_cpp(subject, tmp_path_factory):
    peer, path = pytest.importorskip("llama_cpp_peer"), tmp_path_factory.mktemp("gguf") / "model.gguf"
    peer.write_q4_0(subject[0], path)
    ways = {"llama.cpp": False, "with flash attention": True}
    return {name: peer.Llama(path, subject[0].config.vocab_size, flag) for name, flag in ways.items()}


def generating(small, prompt, count):
    return lambda: small.generate(prompt, max_new_tokens=count, do_sample=False, eos_token_id=None)


@pytest.mark.parametrize(
    ("length", "count", "target"),
    [(8, NEW_TOKENS, 2), (512, 1, 2), (512, NEW_TOKENS, None)],
    ids=["decode", "prefill", "both"],
)
def test_against_llama_cpp(race, subject, llama_cpp, length, count, target):
    _, small, text = subject
    prompt = text[:, :length]
    ours = generating(small, prompt, count)
    assert ours().shape == (1, length + count)
    others = {name: lambda peer=peer: peer.generate(prompt[0].tolist(), count) for name, peer in llama_cpp.items()}
    race(ours, others, target, rounds=5)


def test_share_of_python(record, subject, monkeypatch):
    _, small, text = subject
    run, native, shares, original = generating(small, text[:, :8], NEW_TOKENS), [], [], Kernel.run

    def timed(*arguments):
        start = time.perf_counter()
        original(*arguments)
        native.append(time.perf_counter() - start)

    run()
    monkeypatch.setattr(Kernel, "run", timed)
    for _ in range(7):
        native.clear()
        start = time.perf_counter()
        run()
        shares.append(1 - sum(native) / (time.perf_counter() - start))
    share = float(torch.tensor(shares).median())
    record(f"{share:.0%} of the time outside generated kernels", "20%", share <= 0.2)
