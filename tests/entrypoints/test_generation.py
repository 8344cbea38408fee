"""The LLM class on SmolLM2-135M-Instruct. Steps yield several tokens; users must not notice."""

import asyncio
import contextlib
import io
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from fastdeploy_mtp import LLM, InputError, SamplingParams
from tests.support import CYCLE, fixed_drafts, quick_only, run, stats
from tests.tiny import SMOLLM2, bidirectional_offsets

FIVE = 2531
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_the_bundled_head_is_found_and_continues_a_cycle():
    with LLM(SMOLLM2) as llm:
        result = run(llm, CYCLE, max_tokens=24)
    assert result.outputs.text == " three four five six one two" * 4
    assert result.metrics.tokens_per_step > 1.5


@pytest.mark.parametrize("drafts", quick_only(range(1, 6), every=3))
def test_ends_are_judged_token_by_token_and_drafts_shrink_at_the_context_limit(plain, drafts):
    with LLM(SMOLLM2, speculative_config=fixed_drafts(drafts), max_model_len=64) as llm:
        result = run(llm, CYCLE, stop_token_ids=[FIVE])
        assert (result.outputs.text, result.outputs.finish_reason) == (" three four", "stop")
        assert result.outputs.token_ids[2:] == [FIVE]
        assert 0 < result.metrics.num_accepted_tokens <= 2

        prompt = "one two three four five six " * 9 + "one two three four five six"
        for max_tokens in (4, 50, None):
            result = run(llm, prompt, max_tokens=max_tokens)
            assert len(result.prompt_token_ids) == 60
            assert result.outputs == run(plain, prompt, max_tokens=4).outputs
        with pytest.raises(InputError, match=r"64 tokens \(max_model_len\).*has 64 tokens"):
            run(llm, [5] * 64)


def test_counts_equal_the_cap(speculating):
    for cap in range(1, 13):
        result = run(speculating, CYCLE, max_tokens=cap, ignore_eos=True, logprobs=0)
        assert len(result.outputs.token_ids) == len(result.outputs.logprobs) == cap
        assert (result.metrics.num_output_tokens, result.outputs.finish_reason) == (cap, "length")
        assert result.metrics.num_accepted_tokens == cap - result.metrics.num_steps
    assert result.metrics.num_accepted_tokens > 0


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 1.5},
        {"presence_penalty": 1.5},
        {"repetition_penalty": 1.3},
        {"logit_bias": {FIVE: -100}},
        {"stop_token_ids": [FIVE], "min_tokens": 10},
        {"temperature": 2.0, "top_k": 3},
        {"temperature": 1.5, "top_p": 0.9},
        {"temperature": 2.0, "min_p": 0.02},
    ],
    ids=str,
)
def test_an_option_takes_effect_and_holds_at_every_draft_position(plain, speculating, options):
    common = {"max_tokens": 24, "logprobs": 3, "seed": 3}
    accepted, took_effect = 0, False
    for prompt in (CYCLE, "The cat sat on the mat. The"):
        result = run(speculating, prompt, **common, **options)
        assert result.outputs == run(plain, prompt, **common, **options).outputs
        without = run(plain, prompt, **common, temperature=options.get("temperature", 0))
        accepted += result.metrics.num_accepted_tokens
        took_effect |= result.outputs.token_ids != without.outputs.token_ids
    assert accepted and took_effect


def test_min_tokens_holds_off_eos_and_stop_strings(speculating):
    eager_to_end = {"logit_bias": {2: 100}, "max_tokens": 9}
    assert run(speculating, CYCLE, **eager_to_end).outputs.token_ids == [2]
    assert run(speculating, CYCLE, **eager_to_end, min_tokens=5).outputs.token_ids.index(2) == 5
    assert run(speculating, CYCLE, **eager_to_end, ignore_eos=True).outputs.token_ids == [2] * 9
    text = run(speculating, CYCLE, stop=" five", min_tokens=4).outputs.text
    assert text == " three four five six one two three four"


def test_a_stop_string_may_be_a_special_token(speculating):
    options = {"logit_bias": {1: 100}, "max_tokens": 3}
    silent = run(speculating, "a", **options).outputs
    stopped = run(speculating, "a", **options, stop="<|im_start|>").outputs
    assert (silent.text, silent.token_ids, silent.finish_reason) == ("", [1, 1, 1], "length")
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("", [1], "stop")


def test_randomness_belongs_to_the_choice(plain, speculating):
    seeded = SamplingParams(temperature=1, seed=42, max_tokens=24, n=2)
    unseeded = SamplingParams(temperature=1, max_tokens=24)
    alone = plain.generate("Once upon a time", seeded, use_tqdm=False)
    crowd = speculating.generate(["Once upon a time"] * 3, [unseeded, seeded, unseeded], False)
    assert [result.outputs for result in crowd[1:3]] == [result.outputs for result in alone]
    assert [result.outputs.index for result in crowd] == [0, 0, 1, 0]
    assert len({result.outputs.text for result in crowd}) == 4


@pytest.mark.parametrize("temperature", [0, 0.3, 0.7])
def test_sampling_lowers_acceptance_gradually(speculating, temperature):
    result = run(speculating, CYCLE, temperature=temperature, seed=0, max_tokens=40)
    assert result.metrics.tokens_per_step > 1.4


def test_an_arrival_is_served_while_another_request_keeps_drafting(speculating):
    with contextlib.closing(
        speculating.stream(CYCLE, SamplingParams(max_tokens=300, **GREEDY))
    ) as long:
        while (piece := next(long)).metrics.num_output_tokens < 10:
            pass
        assert run(speculating, "Hi", max_tokens=2).finished
        assert stats(speculating).running == 1
        steps = [piece.metrics, *(each.metrics for each in long)]
    assert all(a.num_draft_tokens < b.num_draft_tokens for a, b in pairwise(steps[:-1]))


def test_threads_share_an_engine_and_state_follows_the_request(plain, speculating):
    cycle = run(plain, CYCLE, max_tokens=50)
    tokens = cycle.prompt_token_ids + cycle.outputs.token_ids
    jobs = [(tokens[:5], 8), (tokens[:20], 80), (tokens[:70], 30)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda job: run(speculating, job[0], max_tokens=job[1]), jobs))
    for (prompt, max_tokens), result in zip(jobs, results, strict=True):
        assert result.outputs == run(plain, prompt, max_tokens=max_tokens).outputs
    alone = run(speculating, tokens[:20], max_tokens=80)
    assert results[1].metrics.num_accepted_tokens == alone.metrics.num_accepted_tokens > 20


def test_preemption_changes_nothing_and_abandoned_requests_free_their_blocks(plain):
    prompts = [f"{word} {CYCLE[4:]}" for word in ("one", "two", "ten", "red")]
    params = SamplingParams(max_tokens=100, **GREEDY)
    options = {"block_size": 16, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 16}
    with LLM(SMOLLM2, speculative_config=fixed_drafts(4), **options) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        assert stats(llm).preemptions > 0
        assert all(result.metrics.num_accepted_tokens > 10 for result in results)

        # The first prompt decodes while the second is still being prefilled.
        stream = llm.stream(["Hi", list(range(100, 250))], SamplingParams(max_tokens=30, **GREEDY))
        next(stream)
        assert stats(llm).used_blocks > 9
        stream.close()
        assert stats(llm).used_blocks == 0
    expected = plain.generate(prompts, params, use_tqdm=False)
    assert [result.outputs for result in results] == [result.outputs for result in expected]


def test_prefix_hits_keep_acceptance_and_respect_salt_and_resets(speculating):
    system = {"role": "system", "content": "You count from one to ten, clearly and slowly. " * 18}
    params = SamplingParams(temperature=0, max_tokens=24)

    def ask(question):
        return speculating.chat([system, {"role": "user", "content": question}], params, False)[0]

    cold = ask("Count, please.")
    speculating.reset_caches()
    assert ask("What comes after six?").num_cached_tokens == 0
    warm = ask("Count, please.")
    assert warm.num_cached_tokens >= 192
    assert warm.outputs == cold.outputs
    assert warm.metrics.num_accepted_tokens == cold.metrics.num_accepted_tokens > 0
    salted = {"prompt_token_ids": cold.prompt_token_ids, "cache_salt": "another tenant"}
    assert run(speculating, salted, max_tokens=1).num_cached_tokens == 0


def test_a_bidirectional_block_under_speculation_and_the_prefix_cache(plain, speculating):
    tokens = run(plain, f"{CYCLE} three four five six {CYCLE}", max_tokens=1).prompt_token_ids
    offsets = bidirectional_offsets(len(tokens), (10, 20))
    prompt = {"prompt_token_ids": tokens, "attention_mask_offset": offsets}
    causal = run(speculating, tokens, max_tokens=12, logprobs=1)
    cold, warm = (run(speculating, prompt, max_tokens=12, logprobs=1) for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 32)
    assert cold.outputs == warm.outputs == run(plain, prompt, max_tokens=12, logprobs=1).outputs
    assert cold.outputs.logprobs != causal.outputs.logprobs
    assert warm.metrics.num_accepted_tokens > 0


@pytest.mark.parametrize(
    "prompt,options,named",
    [
        ("", {}, "prompt is empty"),
        ([5, 49152], {}, "token id in prompt"),
        ([5, 1.5], {}, "token id in prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "not valid Unicode"),
        ({"prompt": "a", "image": "b"}, {}, "'image' is not supported"),
        ({"prompt_token_ids": [5, 6], "attention_mask_offset": [1]}, {}, "1 entries for 2"),
        ({"prompt_token_ids": [5, 6], "attention_mask_offset": [0, 2]}, {}, "from 0 to 1"),
        ({"prompt_token_ids": [5, 6], "attention_mask_offset": [0, 0]}, {}, "from itself"),
        (
            {"prompt_token_ids": [5] * 513, "attention_mask_offset": [512] * 513},
            {},
            "max_num_batched_tokens",
        ),
        ("a", {"logit_bias": {49152: 1}}, "logit_bias"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("a", {"min_tokens": 9000}, "min_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.1}, "top_p"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"logprobs": True}, "logprobs"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": ["x"] * 65}, "stop takes up to 64"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_named_and_costs_nothing(speculating, prompt, options, named):
    with pytest.raises(InputError, match=named):
        speculating.generate(["fine", prompt], SamplingParams(**options), use_tqdm=False)
    assert stats(speculating).running == 0


def test_numpy_values_and_empty_batches(speculating):
    expected = run(speculating, [5, 6, 7], max_tokens=3, seed=-2, temperature=0.5)
    given = {"max_tokens": np.int64(3), "seed": np.int32(-2), "temperature": np.float32(0.5)}
    assert run(speculating, np.array([5, 6, 7]), **given).outputs == expected.outputs
    assert speculating.generate([], use_tqdm=False) == []


def test_it_works_in_a_notebook_and_shows_progress(speculating):
    async def cell():
        return speculating.generate([CYCLE] * 2, SamplingParams(temperature=0, max_tokens=2))

    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as bar,
    ):
        results = asyncio.run(cell())
    assert [result.outputs.text for result in results] == [" three four"] * 2
    assert "2/2" in bar.getvalue()
