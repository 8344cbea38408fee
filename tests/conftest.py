import os

import pytest

from fastdeploy_mtp import LLM
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import KV_QUANT_TYPES, EngineConfig
from fastdeploy_mtp_backends.cpu import ISAS, available_isas
from tests import support, tiny

# Triton reads this when it is imported. The cuda back end then needs no GPU.
os.environ["TRITON_INTERPRET"] = "1"
os.environ["FD_WEIGHT_CACHE_GB"] = "0"  # The tests leave nothing in the user's cache.
CORES = sorted(os.sched_getaffinity(0))
RACING_MODULES = ("test_exactness", "test_conformance")


@pytest.fixture(autouse=True, scope="module")
def own_cores(request):
    """Parallel runs share out the cores, as kernel threads would otherwise spin against each other.

    Tests that look for races between those threads keep all cores.
    """
    runs = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    run = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    is_racing = request.module.__name__.endswith(RACING_MODULES)
    os.sched_setaffinity(0, CORES if is_racing else CORES[run % runs :: runs] or CORES)


# The AVX-512 sets share nearly all their code, so the quick tests take only the best of them.
@pytest.fixture(
    params=[
        pytest.param(
            each, marks=[pytest.mark.slow] * ("512_" in each and each != available_isas()[-1])
        )
        for each in ["portable", *ISAS]
    ]
)
def device(request):
    """Engine options for each back end and instruction set."""
    if request.param == "portable":
        return {"backend": "portable"}
    if request.param not in available_isas():
        pytest.skip(f"this processor lacks {request.param}")
    return {"backend": "cpu", "cpu_isa": request.param}


@pytest.fixture
def backend(device):
    return create_backend(EngineConfig("unused", **device))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_head(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("head")
    support.write_random_head(folder, tiny_model)
    return folder


@pytest.fixture(scope="session")
def tiny_scales(tmp_path_factory, tiny_model, tiny_head):
    """A calibrated file for each 8-bit type."""
    folder = tmp_path_factory.mktemp("scales")
    speculative = support.fixed_drafts(1, tiny_head)
    for kv_type in KV_QUANT_TYPES:
        support.write_scales(folder / kv_type, tiny_model, kv_type, speculative_config=speculative)
    return {kv_type: folder / kv_type for kv_type in KV_QUANT_TYPES}


@pytest.fixture(scope="session")
def plain():
    with LLM(tiny.SMOLLM2, speculative_config={"method": "none"}) as llm:
        yield llm


@pytest.fixture(scope="session")
def speculating():
    with LLM(tiny.SMOLLM2, speculative_config=support.fixed_drafts(4), block_size=16) as llm:
        yield llm


@pytest.fixture
def unchecked(monkeypatch):
    """Checking a card's graphs would run every size twice."""
    monkeypatch.setattr("fastdeploy_mtp.worker.worker.run_every_size", lambda *_: None)
