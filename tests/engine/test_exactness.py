"""Whatever else happens, a request gets the bits of its plain solo run."""

import random

import msgspec
import pytest

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.ipc.messages import Request, Sampling
from tests import tiny
from tests.support import (
    CYCLE,
    InProcess,
    fixed_drafts,
    quick_only,
    run,
    set_costs,
    spy_on_moves,
    stats,
)
from tests.traffic import SOLO, check_random_traffic, random_request


# The quick seeds have every precision and type of cache, and both shapes.
@pytest.mark.parametrize("seed", quick_only(range(12), every=2))
def test_random_traffic_on_a_tight_pool(tiny_model, tiny_head, tiny_scales, device, seed):
    shape = "trees" if seed % 4 > 1 else "chains"
    if device["backend"] == "portable":
        pytest.skip("portable does not promise exactness")
    rng = random.Random(seed)
    common = {**device, "quantization": ["wint8", None, "wint4"][seed % 3]}
    common["kv_cache_scales"] = tiny_scales.get([None, INT8, FP8][seed // 4])
    stem = rng.choices(range(256), k=140)
    stems = [stem, [*stem[:16], 7, *stem[17:]], [*stem[:18], 7, *stem[19:]]]
    requests = [random_request(rng, request_id, stems) for request_id in range(80)]
    solo = InProcess(tiny_model, **common, **SOLO)
    for request in requests:
        solo.finish(request)

    trees = {"model": tiny_head, "suffix_cache_tokens": 300}
    busy = InProcess(
        tiny_model,
        **common,
        speculative_config=trees if shape == "trees" else fixed_drafts(1 + seed % 7, tiny_head),
        block_size=16,
        num_gpu_blocks_override=13,
        max_num_seqs=rng.choice([3, 8]),
        max_num_batched_tokens=[7, 19, 64][seed % 3],
        num_threads=rng.randint(2, 4),
    )
    moves = []
    if shape == "trees":
        set_costs(busy, free_tokens=64)
        moves = spy_on_moves(busy)
    check_random_traffic(rng, requests, solo, busy)
    assert shape == "chains" or (busy.branched > 50 and len(moves) > 20)


@pytest.mark.parametrize(
    "kv_type", [INT8, *(pytest.param(each, marks=pytest.mark.slow) for each in (None, FP8))]
)
def test_portable_speculates_to_the_same_tokens(tiny_model, tiny_head, tiny_scales, kv_type):
    common = {"backend": "portable", "kv_cache_scales": tiny_scales.get(kv_type)}
    rng = random.Random(0)
    requests = [random_request(rng, i, [rng.choices(range(256), k=60)]) for i in range(8)]
    solo = InProcess(tiny_model, **common, **SOLO)
    busy = InProcess(
        tiny_model,
        **common,
        speculative_config={"model": tiny_head},
        max_num_batched_tokens=40,
    )
    set_costs(busy, free_tokens=64)
    busy.finish(*requests)
    for request in requests:
        solo.finish(request)
        assert busy.tokens(request.request_id) == solo.tokens(request.request_id)
    assert sum(map(busy.accepted, range(8))) > 10 and busy.branched


def test_blocks_that_differ_only_after_a_kv_block_do_not_share_it(tiny_model):
    """The bidirectional block 10-20 lets the first KV block see token 19."""
    first = Request(0, list(range(50)), Sampling(3, num_logprobs=1))
    first.attention_mask_offset = tiny.bidirectional_offsets(50, (10, 20))
    changed = [*range(19), 99, *range(20, 50)]
    others = [
        msgspec.structs.replace(first, request_id=i, prompt_token_ids=changed) for i in (1, 2)
    ]
    engine = InProcess(tiny_model, block_size=16)
    for request in [first, *others]:
        engine.finish(request)
    assert [engine.deltas[i][0].num_cached_tokens for i in range(3)] == [0, 0, 48]
    assert engine.logprobs(2) == engine.logprobs(1)


@pytest.mark.parametrize(
    "seed,precision",
    [
        pytest.param(0, {}, marks=pytest.mark.slow),
        pytest.param(1, {"quantization": "wint8"}, marks=pytest.mark.slow),
        (2, {"quantization": "wint8", "kv_cache_quant_type": INT8}),
    ],
)
def test_random_traffic_through_the_processes(seed, precision):
    rng = random.Random(seed)
    story = "Once upon a time there was a miller who had three sons and a cat. " * 2
    jobs = [
        (
            rng.choice([CYCLE, story, story + "The eldest son", "def fibonacci(n):"]),
            {
                "temperature": rng.choice([0, 0.7]),
                "seed": rng.randrange(1000),
                "max_tokens": rng.randint(20, 60),
                "frequency_penalty": rng.choice([0, 0.3]),
                "logprobs": 2,
            },
        )
        for _ in range(12)
    ]
    with LLM(tiny.SMOLLM2, **precision, **SOLO) as llm:
        expected = [run(llm, prompt, **params).outputs for prompt, params in jobs]

    with LLM(
        tiny.SMOLLM2,
        **precision,
        speculative_config={} if seed else fixed_drafts(rng.randint(2, 5)),
        block_size=16,
        num_gpu_blocks_override=9,
        max_num_batched_tokens=rng.randint(12, 30),
    ) as llm:
        waiting = list(enumerate(jobs))
        streams, pieces, dropped = {}, {index: [] for index in range(12)}, {3, 8}
        while waiting or streams:
            if waiting and (not streams or rng.random() < 0.4):
                index, (prompt, params) = waiting.pop()
                streams[index] = llm.stream(prompt, SamplingParams(**params))
            index = rng.choice(list(streams))
            pieces[index].append(next(streams[index]))
            if pieces[index][-1].finished or (index in dropped and len(pieces[index]) == 3):
                streams.pop(index).close()
        assert stats(llm).used_blocks == 0

    for index, solo in enumerate(expected):
        logprobs = [entry for piece in pieces[index] for entry in piece.outputs.logprobs]
        assert logprobs == solo.logprobs[: len(logprobs) if index in dropped else None]
    assert sum(each[-1].metrics.num_accepted_tokens for each in pieces.values()) > 30
