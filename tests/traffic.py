"""Random requests, and the check that a busy engine gives each the bits of its solo run."""

from fastdeploy_mtp.ipc.messages import Request, Sampling
from tests import tiny

SOLO = {"speculative_config": {"method": "none"}, "enable_prefix_caching": False, "num_threads": 1}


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
        allowed=bytes([0b1011111] + [255] * 35) if request_id % 7 == 0 else None,
        prediction=[0, 1, 1, 0, 2, 4, 4] * 3 if request_id % 3 == 0 else [],
        priority=request_id % 3,
        banned=[[0, 0, 0], [1, 2], [3]] if request_id % 4 == 0 else [],
    )
    return Request(request_id, prompt, sampling, offsets)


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
