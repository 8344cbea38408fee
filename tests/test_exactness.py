"""Whatever else happens, a request gets the bits of its plain solo run."""

import random

import msgspec
import pytest

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.ipc.messages import Request, Sampling
from tests import tiny
from tests.support import CYCLE, InProcess, fixed_drafts, run, set_costs, stats

SOLO = {"speculative_config": {"method": "none"}, "enable_prefix_caching": False, "num_threads": 1}
PRECISIONS = [{}, {"quantization": "wint8"}, {"quantization": "wint8", "kv_cache_quant_type": INT8}]


def random_request(rng, request_id, stems):
    """Prompts share stems, and a biased vocabulary lets even a random head be right."""
    prompt = rng.choice(stems)[: rng.randint(1, 140)] + rng.choices(range(5), k=rng.randint(0, 6))
    offsets = None
    if rng.random() < 0.3:
        blocks = [
            (a, a + 7) for a in (2, 13, 28, 124) if a + 7 <= len(prompt) and rng.random() < 0.8
        ]
        offsets = tiny.bidirectional_offsets(len(prompt), *blocks)
    max_tokens = rng.randint(1, 45)
    sampling = Sampling(
        max_tokens,
        temperature=rng.choice([0.0, 0.0, 0.8, 4.0]),
        top_p=rng.choice([1.0, 0.9]),
        top_k=rng.choice([0, 3]),
        min_p=rng.choice([0.0, 0.05]),
        presence_penalty=rng.choice([0.0, 1.0]),
        frequency_penalty=rng.choice([0.0, 0.2]),
        repetition_penalty=rng.choice([1.0, 1.3]),
        logit_bias=dict.fromkeys(rng.sample(range(5), rng.randint(1, 3)), 50.0),
        seed=rng.getrandbits(64),
        min_tokens=rng.randint(0, max_tokens),
        stop_token_ids=frozenset(rng.sample(range(5), rng.randint(0, 1))),
        num_logprobs=2,
        num_prompt_logprobs=1 if request_id % 5 == 0 else None,
        banned=[[0, 0, 0], [1, 2], [3]] if request_id % 4 == 0 else [],
    )
    return Request(request_id, prompt, sampling, offsets)


@pytest.mark.parametrize("seed,shape", [*enumerate(["chains", "chains", "trees", "trees"] * 3)])
def test_random_traffic_on_a_tight_pool(tiny_model, tiny_head, tiny_scales, device, seed, shape):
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
        set_costs(busy, free_rows=64)
        compact = busy.runner.target.compact
        busy.runner.target.compact = lambda *args: (moves.extend(args[1]), compact(*args))
    check_random_traffic(rng, requests, solo, busy)
    assert shape == "chains" or (busy.branched > 50 and len(moves) > 20)


def check_random_traffic(rng, requests, solo, busy):
    arrivals, aborted = requests[::-1], set()
    while arrivals or busy.scheduler.has_work:
        while arrivals and rng.random() < 0.15:
            busy.scheduler.add(arrivals.pop())
        plan = busy.step()
        if plan.runs and rng.random() < 0.02:
            aborted.add(victim := rng.choice(plan.runs).request_id)
            busy.scheduler.abort(victim)

    for request_id in range(len(requests)):
        count = len(busy.tokens(request_id)) if request_id in aborted else None
        assert busy.tokens(request_id) == solo.tokens(request_id)[:count]
        assert busy.logprobs(request_id) == solo.logprobs(request_id)[:count]
        for first in busy.deltas[request_id][:1]:
            assert first.prompt_logprobs == solo.deltas[request_id][0].prompt_logprobs
    final = busy.scheduler.stats()
    assert final.used_blocks == 0
    # Otherwise the run proves nothing.
    assert aborted and final.preemptions
    assert sum(map(busy.accepted, range(len(requests)))) > 100
    assert any(delta.num_cached_tokens for deltas in busy.deltas.values() for delta in deltas)


@pytest.mark.parametrize("kv_type", [None, INT8, FP8])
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
    set_costs(busy, free_rows=64)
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


@pytest.mark.parametrize("seed,precision", [*enumerate(PRECISIONS)])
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
