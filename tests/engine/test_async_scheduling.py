"""Steps that are planned, and launched, before the one ahead of them has been read."""

import random

import pytest
from msgspec.structs import replace

from fastdeploy_mtp.config import INT8
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.speculative import chain_drafter
from tests import tiny
from tests.backends.async_cpu import AsyncCpu
from tests.support import InProcess, fixed_drafts, set_costs
from tests.traffic import SOLO, check_random_traffic, random_request

TIGHT = {"block_size": 16, "num_gpu_blocks_override": 13, "max_num_batched_tokens": 40}


@pytest.fixture
def async_engine(monkeypatch):
    def create(model, **options):
        with monkeypatch.context() as patch:
            patch.setattr("fastdeploy_mtp.worker.worker.create_backend", AsyncCpu)
            return InProcess(model, **{"async_scheduling": True} | options)

    return create


def mostly_without_history(rng, count):
    """A request with penalties makes its steps wait, so only a few keep theirs."""
    stem = rng.choices(range(256), k=140)
    requests = [random_request(rng, i, [stem, [*stem[:18], 7, *stem[19:]]]) for i in range(count)]
    for request in requests:
        if request.request_id % 16:
            penalties = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
            request.sampling = replace(request.sampling, **penalties, banned=[[3]])
    return requests


def solo_runs(model, requests, **options):
    solo = InProcess(model, **options, **SOLO)
    for request in requests:
        solo.finish(request)
    return solo


@pytest.mark.parametrize("shape", ["chains", "chains and trees", "trees on the host"])
def test_random_traffic(async_engine, tiny_model, tiny_head, tiny_scales, monkeypatch, shape):
    monkeypatch.setattr(chain_drafter, "_MANY_STREAMS", 2)
    rng, common = random.Random(shape), {"kv_cache_scales": tiny_scales[INT8]}
    requests = mostly_without_history(rng, 80)
    drafts = fixed_drafts(3, tiny_head) if shape == "chains" else {"model": tiny_head}
    create = InProcess if shape == "trees on the host" else async_engine
    busy = create(tiny_model, **common, **TIGHT, speculative_config=drafts, async_scheduling=True)
    if shape != "chains":
        set_costs(busy, free_tokens=64)
    check_random_traffic(rng, requests, solo_runs(tiny_model, requests, **common), busy)
    assert shape == "trees on the host" or busy.runner.backend.num_shifted > 30
    assert shape == "chains" or busy.branched > 10


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "deepseek_v3"])
def test_states_windows_and_native_heads(async_engine, tmp_path, family):
    rng, model = random.Random(family), tiny.copy_saved_model(tmp_path, family)
    requests = mostly_without_history(rng, 40)
    for request in requests:
        request.attention_mask_offset = None
    speculation = {"method": "suffix"} if family == "gemma4" else fixed_drafts(2)
    busy = async_engine(model, **TIGHT, speculative_config=speculation)
    if family == "gemma4":  # Its steps overlap only while the drafter rests.
        set_costs(busy, free_tokens=64)
        busy.runner.drafter._credit._steps = -0.25
    check_random_traffic(rng, requests, solo_runs(model, requests), busy)


@pytest.mark.parametrize("is_async", [False, True])
def test_chains_on_the_device_are_the_heads_own(async_engine, tiny_model, tiny_head, is_async):
    """Wrong drafts would cost only acceptance, so every pass must have the host's own rows."""
    bias = dict.fromkeys(range(3), 30.0)
    requests = [
        Request(i, list(range(i, 5 + 10 * i)), Sampling(90, 2.0 * (i % 3), logit_bias=bias, seed=i))
        for i in range(6)
    ]
    options = {"speculative_config": fixed_drafts(3, tiny_head), "block_size": 16}

    def passes_of(engine):
        passes, target = [], engine.runner.target
        forward, buffers = target._forward, (target.rows.token_ids, target.rows.positions)
        target._forward = lambda: (passes.append([b.read(24).tolist() for b in buffers]), forward())
        engine.finish(*requests)
        return passes[:20]

    on_device = async_engine(tiny_model, **options, async_scheduling=is_async)
    assert passes_of(on_device) == passes_of(InProcess(tiny_model, **options))
    accepted = {len(delta.accepted) for i in range(6) for delta in on_device.deltas[i][:20]}
    assert accepted == {0, 1, 2, 3} and not on_device.drafts


def test_chain_steps_correct_the_costs_and_go_on_beside_a_request_with_penalties(
    async_engine, tiny_model, tiny_head
):
    engine = async_engine(tiny_model, speculative_config={"model": tiny_head})
    set_costs(engine, free_tokens=64)
    (costs := engine.runner.drafter.costs).learns = True
    sampling = Sampling(60, logit_bias={5: 99.0})
    requests = [Request(i, [i, 1], replace(sampling, presence_penalty=i == 0)) for i in range(12)]
    engine.finish(*requests)
    assert [engine.deltas[i][3].num_drafted > 0 for i in (0, 1)] == [False, True]
    assert costs._drift < 0.9  # They began at a second a step.


def test_a_chain_is_as_long_as_pays(async_engine, tiny_model, tiny_head):
    def drafts_in_a_late_step(bias):
        engine = async_engine(tiny_model, speculative_config={"model": tiny_head})
        set_costs(engine, free_tokens=40)
        sampling = Sampling(150, temperature=0.2, logit_bias=bias)
        engine.finish(*(Request(i, [i, 1], replace(sampling, seed=i)) for i in range(8)))
        return engine.deltas[0][15].num_drafted

    assert drafts_in_a_late_step({5: 99.0}) >= 4 > 2 >= drafts_in_a_late_step({})
