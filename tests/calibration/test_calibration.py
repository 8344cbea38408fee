"""Finding KV scales, and what they give on real weights."""

import json
import logging
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_mtp import LLM
from fastdeploy_mtp.calibration.fitting import (
    Recipe,
    Sample,
    fit_scales,
    round_trip,
    spread_over_positions,
)
from fastdeploy_mtp.config import FP8, INT8, KV_QUANT_TYPES
from fastdeploy_mtp.formats.kv_scales_file import SCALES_FORMAT
from fastdeploy_mtp.formats.trained_head import HeadCheckpoint, read_head_config
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.loader.mtp_heads import BUNDLED_HEADS
from fastdeploy_mtp.loader.scale_sources import BUNDLED_SCALES
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.worker.scoring import Comparison, score
from tests import tiny
from tests.support import CYCLE, InProcess, command, fixed_drafts, quick_only, run, write_scales

STORY = (
    "The ferry left at six, before the fog had lifted. Marta counted the crates twice, found one "
    "missing, and wrote to the harbour master: 'Order 4471 was for twelve crates of lemons, not "
    "eleven.' His answer came on Tuesday, with an apology and a small bag of oranges. "
)


def sample_of(kv):
    rows = np.arange(len(kv))
    return Sample(kv.astype(np.float32), rows % 50, rows % 2 == 0)


def test_the_margin_follows_the_measured_error():
    """Bounded values need no room, and a tail that the sample has barely seen needs some."""
    rng = np.random.default_rng(0)
    size = (400, 1, 1, 64)
    sample = sample_of(np.concatenate([rng.choice([-1, 0.3, 1], size), rng.laplace(size=size)], 1))
    margins = fit_scales(sample, Recipe(INT8)).steps * 254 / np.ptp(sample.kv, axis=0)
    assert margins[0].max() < 1.15 and margins[1].min() > 1.2


def test_the_first_token_and_constant_channels_are_stored_exactly():
    rng = np.random.default_rng(0)
    sample = sample_of(rng.normal(size=(400, 2, 2, 8)))
    sample.kv[..., 0], sample.kv[..., 1] = 0, 300
    missed = round_trip(sample.kv, fit_scales(sample, Recipe(INT8))) - sample.kv
    assert np.abs(missed[0]).max() < 1e-4 and np.abs(missed[..., :2]).max() < 1e-4


def test_scales_cover_positions_that_the_sample_never_reached():
    table = Rope(1e5).table(8192, 8)

    def keys_at(positions):
        cos, sin = np.split(table[positions], 2, axis=1)
        return np.hstack([cos - sin, cos + sin])[:, None, None].repeat(2, 1)

    sample = sample_of(keys_at(np.arange(4000) % 50))
    far = keys_at(np.arange(8192))
    near_only, spread = (
        np.abs(round_trip(far, fit_scales(each, Recipe(INT8))) - far)[:, 0].max()
        for each in (sample, spread_over_positions(sample, table))
    )
    assert near_only > 1 and spread < 0.02


def test_the_default_copes_with_large_key_biases(tmp_path):
    """As in Qwen2, a few slow channels of K carry biases a hundred times their spread."""
    model = tiny.write_model(tmp_path / "model", "qwen2")
    weights = load_file(model / "model.safetensors")
    for layer in range(2):
        weights[f"model.layers.{layer}.self_attn.k_proj.bias"][[7, 8, 16, 17]] = [150, -90, 60, 200]
    save_file(weights, model / "model.safetensors")
    default = write_scales(tmp_path / "a", model).loss
    no_zero_points = write_scales(tmp_path / "b", model, zero_points=False).loss
    per_head = write_scales(tmp_path / "c", model, per_channel=False).loss
    assert default < 0.002 and no_zero_points > 5 * default and per_head > 5 * default


def test_calibrate_reports_the_loss_and_its_file_serves(tiny_model, tiny_head, tmp_path):
    lines = [f"Tell me about {word}." * (1 + 40 * (i == 2)) for i, word in enumerate(STORY.split())]
    (tmp_path / "prompts.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    output, speculative = tmp_path / "new" / "scales.json", fixed_drafts(2, str(tiny_head))
    flags = ["--prompts", tmp_path / "prompts.txt", "--speculative-config", json.dumps(speculative)]
    done = command("calibrate", "--model", tiny_model, "--output", output, *flags)
    assert 0 < float(re.search(r"perplexity\): ([\d.]+)%, limit 1%", done.stdout)[1]) < 0.1
    assert list(output.parent.iterdir()) == [output]
    with LLM(tiny_model, kv_cache_scales=output, speculative_config=speculative) as llm:
        biased = {"logit_bias": {1: 100}, "max_tokens": 10}
        assert run(llm, "Tell me", **biased).metrics.num_accepted_tokens > 0
        assert llm.kv_cache_stats().quant_type == INT8

    before = output.read_bytes()
    flags = ["--kv-cache-quant-type", FP8, "--granularity", "head", "--max-loss", "0.0001"]
    failed = command("calibrate", "--model", tiny_model, "--output", output, *flags)
    assert failed.returncode == 1 and "above --max-loss" in failed.stderr
    assert "same likeliest token" in failed.stdout and output.read_bytes() == before


def test_calibrate_refuses_at_once_what_cannot_work(tiny_model, tmp_path):
    def refusal(output, *flags):
        done = command("calibrate", "--model", tiny_model, "--output", output, *flags)
        assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
        return done.stderr

    (tmp_path / "one.txt").write_text("Hi\nHi\n")
    assert "2 different prompts" in refusal(tmp_path / "x", "--prompts", tmp_path / "one.txt")
    assert "another --output" in refusal(tiny_model / "config.json")
    assert "at least 128" in refusal(tmp_path / "x", "--max-model-len", "20")
    assert "no KV settings" in refusal(tmp_path / "x", "--quantization", '{"has_zero_point": true}')
    assert "cannot write" in refusal(tmp_path / "one.txt" / "x")


def test_every_bundled_head_has_bundled_scales_of_both_types():
    heads = list(BUNDLED_HEADS.iterdir())
    assert len(heads) == 2
    for head in heads:
        for kv_type in KV_QUANT_TYPES:
            scales = SCALES_FORMAT.read(BUNDLED_SCALES / f"{head.name}.{kv_type}.json")
            assert scales.base_fingerprint == read_head_config(head).base_fingerprint
            assert scales.head_fingerprint == HeadCheckpoint.open(head).fingerprint()


def test_the_bundled_scales_keep_the_model():
    text = Tokenizer(locate(tiny.SMOLLM2)).encode(STORY + CYCLE)
    reference = list(score(InProcess(tiny.SMOLLM2).runner, text))
    for kv_type, limit in ((INT8, 0.004), (FP8, 0.02)):
        runner, comparison = (
            InProcess(tiny.SMOLLM2, kv_cache_quant_type=kv_type).runner,
            Comparison(),
        )
        comparison.add(text, reference, score(runner, text))
        assert 0 < comparison.divergence < limit


@pytest.mark.parametrize("kv_type", quick_only(KV_QUANT_TYPES, every=2))
def test_the_flag_alone_halves_the_cache_and_keeps_the_drafts(speculating, kv_type, caplog):
    prompt = STORY * 2 + "The ferry left"
    expected, wide = run(speculating, prompt, max_tokens=40), speculating.kv_cache_stats()
    with (
        caplog.at_level(logging.INFO, "fastdeploy_mtp"),
        LLM(tiny.SMOLLM2, kv_cache_quant_type=kv_type, speculative_config=fixed_drafts(4)) as llm,
    ):
        assert llm.kv_cache_stats().values_written == 0
        result, narrow = run(llm, prompt, max_tokens=40), llm.kv_cache_stats()
    assert result.outputs.text == expected.outputs.text
    assert result.metrics.num_accepted_tokens >= 0.85 * expected.metrics.num_accepted_tokens > 10
    assert wide.num_bytes / wide.num_tokens == 2 * narrow.num_bytes / narrow.num_tokens
    assert wide.values_written == 0 and narrow.values_written > 0 and narrow.clip_rate < 1e-3
    memory = r"weights 2\d\d MiB, buffers \d+ MiB, KV pool [\d,]+ MiB for [\d,]+ tokens"
    assert re.search(memory, caplog.text)


@pytest.mark.slow
def test_traffic_outside_the_calibration_shows_in_the_rate_and_the_log(tmp_path, caplog):
    contents = json.loads((BUNDLED_SCALES / "SmolLM2-135M-Instruct.int8.json").read_text())
    for key, values in contents["scales"].items():
        if key.endswith("cachev_matmul.activation_scale"):
            contents["scales"][key] = (np.array(values) / 3).tolist()
    (tmp_path / "narrow.json").write_text(json.dumps(contents))
    options = {"quantization": "wint8", "kv_cache_scales": tmp_path / "narrow.json"}
    with LLM(tiny.SMOLLM2, **options) as llm:
        for salt in "abc":
            run(llm, {"prompt": STORY * 10, "cache_salt": salt}, max_tokens=1)
        assert llm.kv_cache_stats().clip_rate > 0.01
    assert caplog.text.count("calibrate --prompts") == 1


def test_buffers_follow_the_step_and_not_sequences_times_context(tiny_model, tiny_head):
    def buffer_bytes(sequences, context, rows=64):
        limits = {"max_model_len": context, "max_num_batched_tokens": rows}
        speculative = fixed_drafts(4, tiny_head)
        engine = InProcess(
            tiny_model, max_num_seqs=sequences, speculative_config=speculative, **limits
        )
        assert engine.runner.target.model.hidden.array.shape[0] == rows
        return engine.runner.backend.buffer_bytes

    both, longer, wider, base = (buffer_bytes(s, c) for s in (60, 6) for c in (512, 51))
    # Only the block tables do, at four bytes for a block of 64 tokens.
    assert both - longer - wider + base == 4 * (60 - 6) * (8 - 1)
