"""Workers that share each layer, over real gloo."""

import contextlib
import random
import time

import numpy as np
import pytest

from fastdeploy_mtp import LLM, EngineError, SamplingParams
from fastdeploy_mtp.config import INT8
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.models.sharding import Shard
from tests import tiny
from tests.oracles import errors, head_errors, tolerance
from tests.serving import child
from tests.support import InProcess, fixed_drafts, in_a_fresh_process, run, set_costs

PROMPT = random.Random(0).choices(range(256), k=40)
# These compute in fp32, so that the order of a sum changes little.
PLAIN, PORTABLE = {"cpu_isa": "plain"}, {"backend": "portable"}


def prompt_scores(llm, length=None):
    result = run(llm, PROMPT[:length], max_tokens=0, prompt_logprobs=0)
    return [each.logprob for each in result.prompt_logprobs[1:]]


def errors_against_transformers(model, options):
    expected, assistant = np.load(model / "expected.npz"), next(model.glob("assistant"), None)
    drafts = fixed_drafts(1, assistant) if "draft_logits" in expected else {}
    options = {"tensor_parallel_size": 2, "speculative_config": drafts} | options
    with contextlib.closing(InProcess(model, **options)) as engine:
        of_head = head_errors(engine, model) if drafts else 0
        return errors(engine.runner, expected, "causal"), of_head


@pytest.mark.parametrize(
    "family,options",
    [
        ("deepseek_v3", PLAIN),
        ("gemma4", PLAIN),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("qwen3_next", PORTABLE),
                ("glm4_moe", PORTABLE),
                ("qwen3_5", PLAIN | {"tensor_parallel_size": 3}),
                ("gemma4_text-moe", PORTABLE),
                ("gpt_oss-mxfp4", PORTABLE),
                ("mistral3", PLAIN),
                ("phi3", PLAIN),
            ]
        ),
    ],
)
def test_experts_and_a_native_head(tmp_path, family, options):
    model = tiny.copy_saved_model(tmp_path, family)
    of_target, of_head = in_a_fresh_process(errors_against_transformers, model, options)
    assert np.quantile(of_target.max(1), 0.95) < 3 * tolerance(options)
    assert np.median(of_head) < 0.03


def drafts_and_scores(model, options):
    with contextlib.closing(InProcess(model, **options)) as engine:
        set_costs(engine, free_tokens=64)
        sampling = Sampling(60, temperature=1.0, num_prompt_logprobs=0)
        engine.finish(Request(0, PROMPT, sampling))
        time.sleep(1)  # for the other workers' counts
        scores = [entry.logprob for entry in engine.deltas[0][0].prompt_logprobs]
        return engine.drafts[0], scores, engine.clipping(), engine.branched


@pytest.mark.slow
def test_with_stages_c8_and_a_trained_heads_trees(tiny_model, tiny_head, tiny_scales):
    options = {**PLAIN, "kv_cache_scales": tiny_scales[INT8]}
    options["speculative_config"] = {**fixed_drafts(5, tiny_head), "benchmark_mode": True}
    expected_drafts, expected_scores, expected_clipping, _ = drafts_and_scores(tiny_model, options)
    options |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    drafts, scores, clipping, branched = in_a_fresh_process(drafts_and_scores, tiny_model, options)
    np.testing.assert_allclose(scores, expected_scores, atol=0.03)
    # Each part of a head is rounded to 8 bits by itself, so a close call may go the other way.
    alike = sum(sorted(drafts[at]) == sorted(each) for at, each in expected_drafts.items())
    assert alike > 0.6 * len(drafts) and len(set(map(tuple, drafts.values()))) > 5 and branched
    assert clipping.written == pytest.approx(expected_clipping.written, rel=0.05)


@pytest.mark.slow
def test_three_ranks_are_exact_among_themselves(tmp_path):
    """Three terms can be added in more than one order. The ranks also outnumber the KV heads."""
    biases = {"attention_bias": True, "mlp_bias": True}
    model = tiny.write_model(tmp_path, **biases)
    options = {**PLAIN, "block_size": 16, "max_num_batched_tokens": 19}
    bias = dict.fromkeys([70, 71], 20.0)
    params = {"max_tokens": 20, "logprobs": 1, "seed": 1, "temperature": 0.5, "logit_bias": bias}
    prompts = [PROMPT[:length] for length in (40, 7, 33, 18)]
    with LLM(model, **options) as whole, LLM(model, **options, tensor_parallel_size=3) as split:
        np.testing.assert_allclose(prompt_scores(split), prompt_scores(whole), atol=5e-3)
        together = split.generate(prompts, SamplingParams(**params), use_tqdm=False)
        assert sum(each.metrics.num_accepted_tokens for each in together) > 10
        for prompt, result in zip(prompts, together, strict=True):
            split.reset_caches()
            alone = run(split, prompt, **params, speculative=False)
            assert alone.outputs.logprobs == result.outputs.logprobs


def test_a_silent_rank_is_noticed_from_inside_a_sum(tiny_model):
    with LLM(tiny_model, tensor_parallel_size=2, link_timeout=1) as llm:
        child(llm._engine.connection._engine.process, "distributed.remote_worker").suspend()
        with pytest.raises(EngineError, match="link from stage 0 to rank 1 of stage 0 was lost"):
            run(llm, PROMPT, max_tokens=5)


@pytest.mark.slow
def test_cuda_under_the_interpreter(tiny_model, tiny_head):
    """The ranks must gather the same rows, in the head's passes too."""
    small = {"max_num_batched_tokens": 4, "max_model_len": 16, "block_size": 16}
    small["speculative_config"] = fixed_drafts(2, tiny_head)
    scores = []
    for options in ({"backend": "cuda", "tensor_parallel_size": 2}, {}):
        with LLM(tiny_model, **small, **options) as llm:
            scores.append(prompt_scores(llm, 7))
            result = run(llm, PROMPT[:3], max_tokens=6, logit_bias={70: 50.0})
            assert result.metrics.num_accepted_tokens > 1
    np.testing.assert_allclose(*scores, atol=0.1)


@pytest.mark.parametrize("kv_heads,group", [(1, 7), (2, 3), (3, 3), (5, 3), (8, 1)])
def test_every_head_and_channel_is_held_once(kv_heads, group):
    for size in range(1, kv_heads * group + 1):
        shards = [Shard(rank, size) for rank in range(size)]
        heads = [shard.heads(kv_heads * group, kv_heads) for shard in shards]
        assert [query for each in heads for query in each.queries] == list(range(kv_heads * group))
        assert all({query // group for query in each.queries} == set(each.keys) for each in heads)
        for inner in (size, 100, 1536, 2570):
            parts = [range(inner)[shard.inner(inner)] for shard in shards]
            assert all(parts) and [channel for part in parts for channel in part] == list(
                range(inner)
            )
