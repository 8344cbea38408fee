"""What the host asks of a card, counted on one that computes nothing, for a 36-layer model."""

import subprocess
import sys
import types
from collections import Counter

import pytest

from fastdeploy_mtp.backend import Rendezvous
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.tensor_parallel import RankGroup
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.kv_pool import size_pools
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.rows import make_rows
from tests.support import InProcess, fixed_drafts

pytest.importorskip("triton", reason="Triton is not installed; it has wheels only for Linux")
from benchmarks.backends.shapes import NARROW
from benchmarks.backends.simulated_card import SimulatedCard, Times
from fastdeploy_mtp_backends.cuda import collectives, passes


@pytest.fixture
def card():
    with (card := SimulatedCard(Times())).taking_kernels():
        yield card


@pytest.fixture
def start(card, tmp_path, monkeypatch):
    def create(**options):
        backend = collectives.CollectiveCudaBackend(card, card)
        monkeypatch.setattr("fastdeploy_mtp.worker.worker.create_backend", lambda _: backend)
        return InProcess(NARROW.write(tmp_path), load_format="dummy", **options)

    checks = card.checks = []
    monkeypatch.setattr(passes.RecordedPass, "_check", lambda *case: checks.append(case))
    return create


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_step_waits_once(start, card, drafts, is_async):
    speculation = fixed_drafts(drafts) if drafts else {"method": "none"}
    engine = start(speculative_config=speculation, async_scheduling=is_async, max_num_seqs=32)
    for request_id in range(32):
        engine.add(Request(request_id, [1, 2, 3], Sampling(99, 0.8, top_p=0.9, num_logprobs=1)))
    for _ in range(5):
        card.calls.clear()
        engine.step()
    assert (card.calls["wait"], card.calls["graph"]) == (1, 1 + drafts)
    assert engine.deltas[0][-1].num_drafted == drafts


def test_the_warm_up_checks_every_size_with_drafts_and_requests_wait_for_no_check(start, card):
    engine = start(speculative_config=fixed_drafts(3))
    assert (engine.ready.options.max_num_seqs, engine.runner.limits.tokens) == (256, 2048)
    [head] = engine.runner.drafter.proposers
    for recorded, most in [(engine.runner.target._forward, 2048), (head._later_pass, 256)]:
        checked = {case[0] for case in recorded._checked}
        assert checked == set(passes.buckets_up_to(most))
    assert {(2048, True, True), (1, True, True)} <= head._first_pass._checked
    card.checks.clear()
    engine.finish(*(Request(i, [1] * (1 + 37 * i), Sampling(3 + i)) for i in range(20)))
    assert not card.checks


def load(tmp_path, backend, ranks=None, **options):
    config = EngineConfig(str(NARROW.write(tmp_path)), load_format="dummy", **options)
    (loader := ModelLoader(plan := LoadPlan(config), backend, ranks=ranks)).load()
    loader.allocate_caches(size_pools(plan, {0: loader.kv_capacity()}))
    return loader


def test_work_space_is_taken_before_the_pool_is_sized(card, tmp_path):
    backend = collectives.CollectiveCudaBackend(card, card)
    loader = load(tmp_path, backend, max_num_batched_tokens=8192)
    rows, before = make_rows(backend, loader.plan.limits), backend.buffer_bytes
    backend.record(lambda: loader.stack.forward(rows))
    assert backend.buffer_bytes == before


def test_a_tensor_parallel_pass_is_one_graph(card, tmp_path, monkeypatch):
    gathers = Counter()
    fake = {"join": id, "ordered_sum": id, "gather": lambda *rows: gathers.update([rows])}
    monkeypatch.setattr(collectives, "ranks", types.SimpleNamespace(**fake))
    monkeypatch.setattr(collectives, "_floats_of", lambda buffer, rows: rows)
    backend = collectives.CollectiveCudaBackend(card, card)
    (ranks := RankGroup(backend, Rendezvous(0, 2, "", "", 0), None)).join()
    loader = load(tmp_path, ranks.backend, ranks, tensor_parallel_size=2)
    rows = make_rows(backend, loader.plan.limits)
    forward = ranks.record(lambda: loader.stack.forward(rows))
    assert gathers[4, 8] == 2 * 36
    card.calls.clear()
    rows.count.write([3])
    forward()
    assert (card.calls["graph"], card.calls["wait"]) == (1, 0)


def test_a_cpu_only_torch_does_not_hide_the_gpu(tmp_path):
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as Space\n"
        "cuda, version = Space(is_available=lambda: False), Space(hip=None)"
    )
    program = """
from triton.backends.nvidia import driver
from fastdeploy_mtp_backends.cuda.device import launch_triton_on
driver._cuda_driver_is_active, driver.CudaUtils = lambda: True, object
launch_triton_on(7)
import triton
assert triton.runtime.driver.active.get_current_stream(0) == 7
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
