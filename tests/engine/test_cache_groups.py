"""Recurrent states and sliding windows: exactness, prefix hits, and the memory that they hold."""

import random

import msgspec
import pytest

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import DRIVER, KVCapacity, Request, Sampling
from fastdeploy_mtp.loader.kv_pool import size_pools
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.worker import worker
from tests import tiny
from tests.support import (
    InProcess,
    edit_json,
    fixed_drafts,
    set_costs,
    spy_on_moves,
    write_rough_scales,
)
from tests.traffic import SOLO, check_random_traffic, random_request

TEXT = random.Random(0).choices(range(256), k=400)


@pytest.fixture
def model(tmp_path, family):
    return tiny.copy_saved_model(tmp_path, family)


@pytest.mark.parametrize(
    "family,quantization,has_c8",
    [
        ("qwen3_5", None, False),
        ("qwen3_5_moe_text", "wint8", True),
        ("qwen3_next", "wint4", False),
        ("gemma3", "wint4", True),
        ("gemma4", "wint8", True),
        ("gemma4_text-moe", None, False),
        ("gpt_oss-mxfp4", None, True),
        ("mistral", "wint8", False),
        ("mistral3", None, False),
        ("phi3", None, False),
    ],
)
def test_exactness_in_random_traffic(model, tmp_path, monkeypatch, family, quantization, has_c8):
    rng, common = random.Random(family), {"quantization": quantization, "max_model_len": 200}
    if has_c8:
        write_rough_scales(scales := tmp_path / "scales.json", model, max_model_len=200)
        common["kv_cache_scales"] = scales
    stem = rng.choices(range(256), k=140)
    stems = [stem, [*stem[:16], 7, *stem[17:]], [*stem[:50], 7, *stem[51:]]]
    requests = [random_request(rng, request_id, stems) for request_id in range(80)]
    solo = InProcess(model, **common, **SOLO)
    for request in requests:
        solo.finish(request)

    def tight(*arguments):
        pools = size_pools(*arguments)
        return msgspec.structs.replace(pools, window_blocks=9, states=min(6, pools.states))

    monkeypatch.setattr(worker, "size_pools", tight)
    busy = InProcess(
        model,
        **common,
        speculative_config={"model": next(model.glob("assistant"), None)},
        block_size=16,
        num_gpu_blocks_override=13,
        max_num_batched_tokens=45,
        num_threads=3,
    )
    set_costs(busy, free_tokens=64)
    moves = spy_on_moves(busy)
    check_random_traffic(rng, requests, solo, busy)
    assert busy.branched and moves
    assert not any(group.pool.num_used for group in busy.scheduler.kv_cache.groups)


def cached(engine, request_id):
    return engine.deltas[request_id][0].num_cached_tokens


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_second_turn_goes_on_from_the_first_prompt(model):
    """The template drops the last tokens of the first prompt, as Qwen's drops an open thought."""
    engine = InProcess(model, block_size=16)
    engine.finish(Request(0, [*TEXT[:200], 1, 2], Sampling(60)))
    second = [*TEXT[:200], *engine.tokens(0), *TEXT[200:240]]
    engine.finish(Request(1, second, Sampling(5)))
    engine.finish(Request(2, [*second, *engine.tokens(1), 3], Sampling(5)))
    assert cached(engine, 1) == 192 and cached(engine, 2) >= 288


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_long_prompt_leaves_other_chats_their_last_window(model):
    engine = InProcess(model, block_size=16, max_num_seqs=2, max_num_batched_tokens=16)
    assert 16 * engine.ready.pools.window_blocks < len(TEXT) < 16 * engine.ready.pools.blocks
    for index, prompt in enumerate([TEXT[300:], TEXT, [*TEXT[300:], 1]]):
        engine.finish(Request(index, prompt, Sampling(2)))
    assert cached(engine, 2) == 96


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_a_shared_system_prompt_gets_a_snapshot_where_the_chats_part(model):
    engine = InProcess(model, block_size=16)
    for index in range(3):
        engine.finish(Request(index, TEXT[:100] + [index] * 50, Sampling(2)))
    assert [cached(engine, index) for index in range(3)] == [0, 0, 96]


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_choices_that_arrive_together_compute_their_prompt_once(model):
    engine = InProcess(model, block_size=16, max_num_batched_tokens=128)
    engine.finish(*(Request(index, TEXT[:300], Sampling(2)) for index in range(4)))
    assert [cached(engine, index) for index in range(4)] == [0, 288, 288, 288]


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_a_request_holds_one_state_however_many_drafts_it_has(model):
    engine = InProcess(model, speculative_config=fixed_drafts(15))
    engine.add(Request(0, TEXT[:20], Sampling(80, logit_bias={1: 50.0})))
    held = set()
    while engine.has_work:
        engine.step()
        held.add(engine.scheduler.kv_cache.groups[-1].pool.num_used)
    assert held == {0, 1} and engine.accepted(0) > 60


@pytest.mark.parametrize("family", ["mistral"])
def test_at_ten_windows_a_layer_holds_about_one(model):
    edit_json(model / "config.json", sliding_window=48)
    engine = InProcess(model, block_size=16, max_num_batched_tokens=32)
    engine.add(Request(0, TEXT, Sampling(100)))
    held = []
    while engine.has_work:
        engine.step()
        held.append(16 * engine.scheduler.kv_cache.groups[-1].pool.num_used)
    assert max(held) <= 48 + 32 + 16 and 48 <= max(held[-10:]) <= 48 + 32


def pools_for(model, available, *item_bytes, **options):
    options |= {"gpu_memory_utilization": 1.0, "max_num_batched_tokens": 64}
    plan = LoadPlan(EngineConfig(str(model), **options))
    return size_pools(plan, {DRIVER: KVCapacity(available, *item_bytes)})


def test_pools_share_the_memory_and_leave_what_they_cannot_use(tmp_path):
    hybrid, windowed = (tiny.copy_saved_model(tmp_path, name) for name in ("qwen3_5", "mistral"))
    pools = pools_for(hybrid, 2000, 10, 0, 100)
    assert (pools.blocks, pools.states) == (100, 10)
    pools = pools_for(hybrid, 2000, 10, 0, 900)
    assert (pools.blocks, pools.states) == (20, 2)
    # With a window in every layer, room for one window serves the whole context.
    assert pools_for(windowed, 30, 0, 10).blocks * 64 >= 512
    assert pools_for(windowed, 20, 0, 10).blocks == 2


def test_a_context_that_was_asked_for_comes_before_equal_shares(tmp_path):
    hybrid, windowed = (tiny.copy_saved_model(tmp_path, name) for name in ("qwen3_5", "gpt_oss"))
    pools = pools_for(windowed, 120, 10, 10, max_model_len=512)
    assert (pools.blocks, pools.window_blocks) == (8, 4)
    pools = pools_for(hybrid, 120, 10, 0, 10, max_model_len=512)
    assert (pools.blocks, pools.states) == (8, 4)
    # Not the default context, nor one that cannot fit anyway.
    assert pools_for(hybrid, 120, 10, 0, 10).states == 6
    assert pools_for(hybrid, 80, 10, 0, 10, max_model_len=512).states == 4
