"""Images in a busy engine: exactness, the encoder's cache, and streams that go on meanwhile."""

import random

import pytest

from fastdeploy_mtp.engine import encoder_cache_manager
from fastdeploy_mtp.ipc.messages import Sampling
from fastdeploy_mtp.worker import encoder_runner
from tests.image_requests import image_request
from tests.pictures import copy_image_model, picture
from tests.support import InProcess, in_a_fresh_process, set_costs, write_rough_scales
from tests.traffic import SOLO, check_random_traffic, random_request

TEXT = random.Random(0).choices(range(128), k=60)
SHORT = Sampling(3, num_logprobs=1)


@pytest.fixture
def model(tmp_path, family):
    return copy_image_model(tmp_path, family)


@pytest.fixture
def one_piece_a_step(monkeypatch):
    monkeypatch.setattr(encoder_runner, "_SECONDS_A_STEP", 0)


def random_image_requests(model, rng, count):
    """Their pictures have two shapes, so that prompts differ in nothing but their pixels."""
    pictures = [picture(*size, seed) for seed, size in enumerate([(30, 9)] * 3 + [(9, 30)] * 2)]
    requests = []
    for number in range(count):
        parts = [TEXT[: rng.choice([14, 15, 20])]]
        for _ in range(rng.choice([0, 1, 1, 2])):
            parts += [rng.choice(pictures), TEXT[: rng.choice([0, 11])]]
        sampling = random_request(rng, number, [TEXT]).sampling
        requests.append(image_request(model, number, parts, sampling))
    return requests


@pytest.mark.parametrize(
    "family,has_c8,split",
    [
        ("idefics3", True, {}),
        ("qwen3_5", True, {}),
        ("gemma3", False, {}),
        ("gemma4-bidirectional", False, {}),
        ("qwen3_vl", False, {"pipeline_parallel_size": 3}),
        pytest.param("qwen3_5", False, {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_exactness_in_random_traffic(model, tmp_path, monkeypatch, family, has_c8, split):
    monkeypatch.setattr(encoder_cache_manager, "CACHED_TOKENS", 10)
    monkeypatch.setattr(encoder_runner, "_SECONDS_A_STEP", 0.002)
    rng, common = random.Random(family), {"quantization": "wint8", "max_model_len": 270}
    if has_c8:
        write_rough_scales(scales := tmp_path / "scales.json", model, max_model_len=200)
        common["kv_cache_scales"] = scales
    requests, solo = random_image_requests(model, rng, 60), InProcess(model, **common, **SOLO)
    for request in requests:
        solo.finish(request)
    blocks = 3 + max(len(each.prompt_token_ids) for each in requests) // 16 + 1
    sizes = {"block_size": 16, "num_gpu_blocks_override": blocks, "max_num_batched_tokens": 75}
    busy = InProcess(model, **common, **sizes, **split, num_threads=1 if split else 3)
    try:
        set_costs(busy, free_tokens=64)
        check_random_traffic(rng, requests, solo, busy)
        held = busy.runner.encoder._embeddings.keys()
        assert held == busy.scheduler._encoder_cache._encoded.keys()
        assert len(held) < busy.scheduler.stats().encoded_images
    finally:
        busy.close()


def answer(model, ranks):
    engine = InProcess(model, tensor_parallel_size=ranks, num_threads=1)
    try:
        set_costs(engine, free_tokens=64)
        parts = TEXT[:5], picture(30, 9), TEXT[:9]
        engine.finish(image_request(model, 0, parts, Sampling(12, num_logprobs=0)))
        return engine.tokens(0), engine.drafts[0], [each.logprob for each in engine.logprobs(0)]
    finally:
        engine.close()


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_vl", marks=pytest.mark.slow)])
def test_tensor_parallel_ranks_agree_with_one_worker(model):
    alone, split = answer(model, 1), in_a_fresh_process(answer, model, 2)
    assert split[0] == alone[0] and split[2] == pytest.approx(alone[2], abs=0.02)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_second_question_skips_the_encoder_and_hits_the_prefix_cache(model):
    engine = InProcess(model, block_size=16)

    def ask(number, seed, question, salt=""):
        parts = TEXT[:9], picture(37, 23, seed), TEXT[:30], [question]
        engine.finish(image_request(model, number, parts, SHORT, salt))
        return engine.scheduler.stats().encoded_images, engine.deltas[number][0].num_cached_tokens

    assert ask(0, 0, 1) == (1, 0)
    encoded, cached = ask(1, 0, 2)
    assert encoded == 1 and cached >= 48
    assert ask(2, 1, 1) == (2, 0) and engine.logprobs(2) != engine.logprobs(0)
    assert ask(3, 0, 1, salt="another user") == (3, 0)


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_other_requests_go_on_while_an_image_is_encoded(model, one_piece_a_step):
    engine = InProcess(model, max_num_batched_tokens=32)
    engine.add(image_request(model, 0, [TEXT, picture(37, 23)], SHORT))
    engine.add(image_request(model, 1, [TEXT[::-1]], Sampling(20)))
    while not engine.deltas[0]:
        engine.step()
    assert len(engine.tokens(1)) == 20


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_choices_that_wait_for_an_image_share_it_and_keep_no_text_out(model, one_piece_a_step):
    engine = InProcess(model, max_num_seqs=2, max_num_batched_tokens=32, block_size=16)
    for number in range(4):
        engine.add(image_request(model, number, [picture(37, 23), TEXT], SHORT))
    engine.add(image_request(model, 9, [TEXT[:5]], Sampling(1)))
    engine.step()
    assert engine.tokens(9) and engine.scheduler.stepping == [0]  # A crash now is its image's.
    engine.finish()
    assert all(engine.deltas[number][0].num_cached_tokens >= 64 for number in (1, 2, 3))


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_a_request_goes_on_the_same_in_a_new_engine(model):
    request = image_request(model, 0, [TEXT[:9], picture(37, 23)], Sampling(9, num_logprobs=1))
    (first := InProcess(model)).finish(request)
    (second := InProcess(model)).add(request, first.tokens(0)[:4])
    second.finish()
    assert second.logprobs(0) == first.logprobs(0)[4:]


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_an_aborted_request_stops_its_encoding(model, one_piece_a_step):
    engine, fresh = InProcess(model), InProcess(model)
    engine.add(image_request(model, 0, [picture(37, 23)], SHORT))
    engine.step()
    engine.abort(0)
    engine.finish()
    assert not engine.runner.encoder._under_way and not engine.runner.encoder._embeddings
    for each in (engine, fresh):
        each.finish(image_request(model, 1, [picture(37, 23)], SHORT))
    assert engine.logprobs(1) == fresh.logprobs(1)


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_buffers_for_images_do_not_grow_with_sequences_or_context(model):
    def extra(**options):
        engines = (InProcess(model, **options, limit_mm_per_prompt={"image": n}) for n in (1, 0))
        with_images, without = (each.runner.backend.buffer_bytes for each in engines)
        return with_images - without

    assert extra(max_num_seqs=64, max_model_len=512) <= extra(max_num_seqs=1, max_model_len=64)
