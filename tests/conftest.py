import contextlib
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, and an idle thread that spins takes another's
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

from fxcompress.kernels.cpu import convolution, embedding, linear, pruned, targets

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or parameters.get("device") == "cuda":
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu(request, monkeypatch, tmp_path_factory):
    """The machine's GPU, or a simulated one whose capability is the fixture's parameter. Nothing is tuned on it."""
    pytest.importorskip("triton")
    from simulated_gpu import simulated_gpu

    from fxcompress.kernels.cuda import attention_work, tilings, tuning
    from fxcompress.kernels.cuda.linear import problem_of

    for cache in (tilings.gpu_of, problem_of, tuning.tiling_for, attention_work._work):
        cache.cache_clear()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
    with contextlib.nullcontext() if torch.cuda.is_available() else simulated_gpu(getattr(request, "param", (9, 0))):
        yield torch.device("cuda", 0)


@pytest.fixture(scope="module", params=[target.name for target in targets.runnable_targets()])
def target(request):
    def forget():
        for cache in (targets.host_target, linear._launch, convolution._launch, embedding._launch, pruned._launch):
            cache.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXCOMPRESS_CPU", request.param)
        forget()
        assert targets.host_target().name == request.param
        yield
    forget()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")
