"""Workers that share each layer, over real gloo."""

import random

import numpy as np
import pytest

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import INT8
from fastdeploy_mtp.models.config import LayerShape
from fastdeploy_mtp.models.sharding import Shard
from tests import tiny
from tests.support import fixed_drafts, run, wait_until

PROMPT = random.Random(0).choices(range(256), k=40)
# These compute in fp32, so that the order of a sum changes little.
PLAIN, PORTABLE = {"cpu_isa": "plain"}, {"backend": "portable"}


def answer(llm, **params):
    """The bias leaves the head a choice that it sometimes gets right."""
    bias = dict.fromkeys([70, 71], 20.0)
    params = {"max_tokens": 30, "logprobs": 0, "prompt_logprobs": 0, "logit_bias": bias, **params}
    result = run(llm, PROMPT, **params)
    scores = [each.logprob for each in [*result.prompt_logprobs[1:], *result.outputs.logprobs]]
    return scores, result.metrics.num_accepted_tokens


def assert_alike(split, whole, tolerance):
    (ours, accepted), (expected, expected_accepted) = split, whole
    np.testing.assert_allclose(ours, expected, atol=tolerance)
    # Verification would hide a head whose parts were wrong.
    assert accepted == expected_accepted > 3


@pytest.mark.parametrize(
    "family,options", [("deepseek_v3", PLAIN), ("glm4_moe", PORTABLE)], ids=["latent", "biases"]
)
def test_experts_and_a_native_head(tmp_path, family, options):
    options = {**options, "speculative_config": fixed_drafts(3)}
    model = tiny.copy_saved_model(tmp_path, family)
    with LLM(model, **options) as whole, LLM(model, **options, tensor_parallel_size=2) as split:
        assert_alike(answer(split), answer(whole), 5e-3)


def test_with_stages_c8_and_a_trained_head(tiny_model, tiny_head, tiny_scales):
    options = {**PLAIN, "speculative_config": fixed_drafts(3, tiny_head)}
    options["kv_cache_scales"] = tiny_scales[INT8]
    with (
        LLM(tiny_model, **options) as whole,
        LLM(tiny_model, **options, tensor_parallel_size=2, pipeline_parallel_size=2) as split,
    ):
        assert_alike(answer(split), answer(whole), 0.03)
        expected = whole.kv_cache_stats()
        assert split.kv_cache_stats().num_bytes == expected.num_bytes
        wait_until(
            lambda: (
                run(split, [1], max_tokens=1)
                and split.kv_cache_stats().values_written >= expected.values_written
            )
        )


def test_three_ranks_are_exact_among_themselves(tmp_path):
    """Three terms can be added in more than one order. The ranks also outnumber the KV heads."""
    biases = {"attention_bias": True, "mlp_bias": True}
    model = tiny.write_model(tmp_path, **biases)
    options = {**PLAIN, "block_size": 16, "max_num_batched_tokens": 19}
    bias = dict.fromkeys([70, 71], 20.0)
    params = {"max_tokens": 20, "logprobs": 1, "seed": 1, "temperature": 0.5, "logit_bias": bias}
    prompts = [PROMPT[:length] for length in (40, 7, 33, 18)]
    with LLM(model, **options) as whole, LLM(model, **options, tensor_parallel_size=3) as split:
        np.testing.assert_allclose(answer(split)[0], answer(whole)[0], atol=5e-3)
        together = split.generate(prompts, SamplingParams(**params), use_tqdm=False)
        assert sum(each.metrics.num_accepted_tokens for each in together) > 10
        for prompt, result in zip(prompts, together, strict=True):
            split.reset_caches()
            alone = run(split, prompt, **params, speculative=False)
            assert alone.outputs.logprobs == result.outputs.logprobs


def test_cuda_under_the_interpreter(tiny_model):
    small = {"max_num_batched_tokens": 4, "max_model_len": 16, "block_size": 16}
    small["speculative_config"] = {"method": "none"}
    scores = []
    for options in ({"backend": "cuda", "tensor_parallel_size": 2}, {}):
        with LLM(tiny_model, **small, **options) as llm:
            result = run(llm, PROMPT[:7], max_tokens=0, prompt_logprobs=0)
            scores.append([each.logprob for each in result.prompt_logprobs[1:]])
    np.testing.assert_allclose(*scores, atol=0.1)


@pytest.mark.parametrize("kv_heads,group", [(1, 7), (2, 3), (3, 3), (5, 3), (8, 1)])
def test_every_head_and_channel_is_held_once(kv_heads, group):
    shape = LayerShape(8, 8, kv_heads * group, kv_heads, 8)
    for size in range(1, kv_heads * group + 1):
        shards = [Shard(rank, size) for rank in range(size)]
        heads = [shard.heads(shape) for shard in shards]
        assert [query for each in heads for query in each.queries] == list(range(kv_heads * group))
        assert all({query // group for query in each.queries} == set(each.keys) for each in heads)
        for inner in (size, 100, 1536, 2570):
            parts = [range(inner)[shard.inner(inner)] for shard in shards]
            assert all(parts) and [channel for part in parts for channel in part] == list(
                range(inner)
            )
