"""Each family, on a tiny model that transformers saved. See reference/record_families.py."""

import json
import random

import numpy as np
import pytest

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.backend import SampleSpec
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader import model_loader
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.quantization.settings import BF16
from fastdeploy_mtp.speculative.cost import PassCost
from fastdeploy_mtp.speculative.ranking import DraftRanker
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.training.run import train_head
from fastdeploy_mtp.worker.scoring import prefill
from tests import tiny
from tests.oracles import errors, head_errors, share_of_drafts_as_trained, tolerance
from tests.support import (
    InProcess,
    edit_json,
    fixed_drafts,
    quick_only,
    run,
    set_costs,
    write_rough_scales,
    write_scales,
)
from tests.traffic import SOLO, random_request

WITH_HEADS = ["deepseek_v3", "ernie4_5_moe", "glm4_moe", "mimo"]
FAMILIES = [*WITH_HEADS, "ernie4_5", "qwen3", "qwen3_moe", "smollm3"]
NEWER_WITH_HEADS = ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"]
OUTLIERS = ["gemma3_text-outliers", "gpt_oss-outliers", "qwen3_5_text-outliers"]
# Their exactness is tested in engine/test_cache_groups.py.
NEWER = ["gemma3", "gemma4", "gemma4_text-moe", "gpt_oss-mxfp4", "mistral", "qwen3_5"]
EVERY_MODEL = sorted(each.name for each in tiny.SAVED_MODELS.iterdir() if "paddle" not in each.name)


@pytest.fixture
def model(tmp_path, family):
    return tiny.copy_saved_model(tmp_path, family)


@pytest.mark.parametrize("family", EVERY_MODEL)
def test_logits(model, device, family):
    runner = InProcess(model, **device, speculative_config={"method": "none"}).runner
    by_row = errors(runner, np.load(model / "expected.npz"), "causal").max(1)
    has_experts = runner.target.model.config.has_experts
    # Rounding may change the last expert that a row picks.
    share = 0.95 if has_experts and "cpu_isa" in device else 1
    bound = 3 * tolerance(device)
    if share < 1 and family.startswith(("gpt_oss", "gemma4", "qwen3_5", "qwen3_next")):
        share = 0.5  # Their first layer has experts too, and all later rows see such a row.
    if "cpu_isa" in device and family.endswith("mxfp4"):
        bound += 0.015  # These products round their activations to 8 bits.
    assert np.quantile(by_row, share) < bound


@pytest.mark.parametrize("family", quick_only([*FAMILIES, *NEWER, *OUTLIERS], every=2))
def test_logits_in_wint8_with_c8(model, tmp_path, family):
    """Scales in the wrong channels would clip."""
    write_scales(scales := tmp_path / "scales.json", model, max_model_len=160)
    engine = InProcess(model, quantization="wint8", kv_cache_scales=scales, max_model_len=160)
    assert np.median(errors(engine.runner, np.load(model / "expected.npz"), "causal")) < (
        0.04 if family in FAMILIES else 0.06  # The others have more layers, or outliers.
    )
    assert engine.runner.backend.clipping().rate < 0.003


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe", "gemma4_text-moe"])
def test_each_part_takes_its_own_precision(model):
    mixed = {"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": "wint4"}
    engines = [InProcess(model, quantization=each) for each in ("wint8", mixed, "wint4")]
    assert "wint8 weights with wint4 experts" in engines[1].ready.summary
    sizes = [engine.runner.backend.weight_bytes for engine in engines]
    expected = np.load(model / "expected.npz")
    found = [np.median(errors(engine.runner, expected, "causal")) for engine in engines]
    assert sizes[0] > sizes[1] > sizes[2] and found[0] < found[1] < found[2] < 0.4


def draft_errors(model, **options):
    return head_errors(InProcess(model, **options, speculative_config=fixed_drafts(1)), model)


@pytest.mark.parametrize("family", WITH_HEADS + NEWER_WITH_HEADS)
def test_draft_logits(model, monkeypatch):
    assert np.median(draft_errors(model)) < 0.03
    monkeypatch.setattr(model_loader, "HEAD_PRECISION", BF16)
    assert draft_errors(model, backend="portable").max() < 3e-4


@pytest.mark.parametrize("family", quick_only(FAMILIES, every=3))
def test_exactness_with_speculation_c8_and_wint8(model, tmp_path, family):
    write_rough_scales(scales := tmp_path / "scales.json", model, max_model_len=200)
    common = {"quantization": "wint8", "kv_cache_scales": scales, "max_model_len": 200}
    rng = random.Random(family)
    stems = [rng.choices(range(256), k=140)]
    requests = [random_request(rng, request_id, stems) for request_id in range(40)]
    solo = InProcess(model, **common, **SOLO)
    busy = InProcess(
        model,
        **common,
        block_size=16,
        num_gpu_blocks_override=13,
        max_num_batched_tokens=45,
        num_threads=3,
    )
    set_costs(busy, free_tokens=64)
    busy.finish(*requests)
    for request in requests:
        solo.finish(request)
        assert busy.logprobs(request.request_id) == solo.logprobs(request.request_id)
    assert ("mtp" in busy.runner.drafter.names) == (family in WITH_HEADS)
    assert sum(map(busy.accepted, range(40))) > 50 and busy.scheduler.stats().preemptions


@pytest.mark.parametrize(
    "family", quick_only([*FAMILIES, "gemma3_text-outliers", "qwen3_5"], every=3)
)
def test_a_head_can_be_trained_and_takes_precedence(model, tmp_path, monkeypatch):
    train_head(EngineConfig(str(model)), output := tmp_path / "head", None, None, max_minutes=0.02)
    engine = InProcess(model, backend="portable", speculative_config=fixed_drafts(2, output))
    # Greedy text would soon loop, so only the drafts are greedy.
    monkeypatch.setattr(DraftRanker, "_by_column", lambda *_: SampleSpec())
    engine.finish(request := Request(0, [1, 2, 3], Sampling(40, temperature=4.0)))
    assert share_of_drafts_as_trained(engine, request, model, output) > 0.9


@pytest.mark.parametrize("family", ["deepseek_v3"])
def test_a_native_head_drafts_through_the_processes(model):
    """Only two tokens may follow each prefix, and transformers' head says which is drafted."""
    expected, hits = np.load(model / "expected.npz"), []
    token_ids, tokenizer = expected["token_ids"].tolist(), Tokenizer(model)
    with LLM(model, speculative_config=fixed_drafts(1)) as llm:
        for row in range(139):
            first, (best, *_, worse) = token_ids[row + 1], expected["draft_columns"][row].tolist()
            if first in (best, worse) or not (letter := tokenizer.decode([first])).isalnum():
                continue
            # The largest bias forces the first token, which the ban then keeps from repeating.
            params = {"logit_bias": {first: 100.0, best: 70.0, worse: 70.0}, "ignore_eos": True}
            params["bad_words"] = [2 * letter]
            result = run(llm, token_ids[: row + 1], max_tokens=3, **params)
            hits.append(result.outputs.token_ids[1] == best)
            assert (result.sources[1][1] == "mtp") == hits[-1]
    assert 5 < sum(hits) < len(hits) - 5


@pytest.mark.parametrize("family", ["deepseek_v3"])
def test_the_latent_is_all_that_is_cached(model):
    engine = InProcess(model, backend="portable", speculative_config={"method": "none"})
    assert engine.ready.kv_bytes == engine.ready.num_blocks * 64 * 2 * (18 + 8) * 4


@pytest.mark.parametrize("family", ["ernie4_5", "deepseek_v3"])
def test_stored_scales_list_channels_as_the_checkpoint_does(model, tmp_path, family):
    """One channel is given so coarse a step that it is stored as 0."""
    spec = read_model_config(model).layers[0].mixer.kv_cache
    heads, dim = spec.num_kv_heads, spec.head_dim
    channel, cached = {"ernie4_5": (1, 6), "deepseek_v3": (0, 8)}[family]
    steps = np.full((heads, dim), 0.05)
    steps[:, channel] = 1e6
    stem = "model.layers.{}.self_attn.cache{}_matmul.activation_scale"
    scales = {stem.format(i, part): steps.tolist() for i in range(2) for part in "kv"}
    (path := tmp_path / "scales.json").write_text(json.dumps(scales))
    runner = InProcess(model, kv_cache_scales=path, **SOLO, backend="portable").runner
    prefill(runner, list(range(20)))
    keys = runner.backend.read_kv(runner.target.model.stack.caches[0].blocks, np.arange(20))[:, 0]
    assert np.flatnonzero(~keys.any((0, 1))).tolist() == [cached]


def test_rows_that_wake_experts_keep_their_price():
    seconds = {1: 1.0, 4: 3.0, 8: 4.0, 16: 4.5}
    assert PassCost(seconds, 0, 16, is_convex=False).of_tokens(4) == 3
    assert PassCost(seconds, 0, 16).of_tokens(4) < 2


@pytest.mark.parametrize(
    "family,changes,named",
    [
        ("deepseek_v3", {"n_group": 3}, "8 experts cannot form 3 groups"),
        ("deepseek_v3", {"num_experts_per_tok": 5}, "cannot take 5 of 4"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"kv_lora_rank": "drop"}, "kv_lora_rank"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ("qwen3_moe", {"mlp_only_layers": []}, r"lack the tensor model\.layers\.0\.mlp\.gate\."),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers needs"),
        ("smollm3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("smollm3", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "layer_types needs"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "multiple of linear_num_key_heads"),
        ("qwen3_next", {"linear_key_head_dim": 12}, r"in_proj_qkvz\.weight .* expected 132"),
        ("gemma3_text-outliers", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text-moe", {"num_kv_shared_layers": 1}, "no cache to read"),
        ("gemma4_text-moe", {"top_k_experts": None}, "top_k_experts"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("phi3", {"rope_parameters": {"long_factor": [1.0]}}, "need 5 numbers each"),
        ("mistral", {"model_type": "mamba"}, "not supported, only .*Gemma4For.*GptOss.*Qwen3_5"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "'mistral4'.* not supported"),
        ("glm4_moe", {"use_qk_norm": False}, "k_norm.weight, which the model .* does not use"),
    ],
)
def test_wrong_configs_are_named(model, changes, named):
    edit_json(model / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        InProcess(model)


@pytest.mark.parametrize("family", ["phi3"])
def test_longrope_takes_its_factors_from_max_model_len(model):
    expected = dict(np.load(model / "expected.npz"))
    short, long = (
        InProcess(model, backend="portable", **options)
        for options in ({"max_model_len": 128}, {"num_gpu_blocks_override": 2})
    )
    expected["token_ids"] = expected["token_ids"][:100]
    assert errors(short.runner, expected, "short").max() < 3e-4
    assert errors(long.runner, expected, "short").max() > 0.1
    assert "longrope" not in short.ready.summary and "long factors" in long.ready.summary


@pytest.mark.parametrize("family", ["deepseek_v3"])
def test_kimi_k2_and_a_context_of_a_billion_load(model):
    edit_json(model / "config.json", model_type="kimi_k2", max_position_embeddings=10**9)
    engine = InProcess(model, num_gpu_blocks_override=64)
    assert engine.ready.max_model_len == 4096 and engine.runner.backend.buffer_bytes < 2**26


@pytest.mark.parametrize("family", ["mistral"])
def test_a_null_window_is_none_and_a_missing_one_is_the_default(model):
    for given, window in [(None, None), ("drop", 4096)]:
        edit_json(model / "config.json", sliding_window=given)
        assert read_model_config(model).window == window
