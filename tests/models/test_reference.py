"""Logits against those that tests/reference/record.py took from transformers in float32."""

import numpy as np
import pytest

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp_backends.cpu import available_isas
from tests import tiny
from tests.oracles import errors, recorded, tolerance
from tests.support import InProcess, fixed_drafts, run

NO_DRAFTS = {"method": "none"}
# AVX-512's bf16 activations can swap two tokens whose logits are 0.04 apart.
PRECISE_ISA = [each for each in available_isas() if each != "avx512"][-1]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_tiny_models(tmp_path, device, family):
    runner = InProcess(tiny.write_model(tmp_path, family), **device).runner
    for mask in ("causal", "blocks"):
        assert errors(runner, recorded(family), mask).max() < 3 * tolerance(device)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_tiny_models_in_wint8(tmp_path, device, family):
    runner = InProcess(tiny.write_model(tmp_path, family), quantization="wint8", **device).runner
    assert errors(runner, recorded(family), "causal").mean() < 0.06


def test_smollm2(device):
    runner = InProcess(tiny.SMOLLM2, speculative_config=NO_DRAFTS, **device).runner
    for mask in ("causal", "blocks"):
        error = errors(runner, recorded("smollm2"), mask)
        assert error.mean() < tolerance(device)
        assert error.max() < 30 * tolerance(device)


def test_smollm2_chats_as_in_transformers():
    reference = recorded("smollm2")
    messages = [{"role": "user", "content": str(reference["chat_text"])}]
    with LLM(tiny.SMOLLM2, cpu_isa=PRECISE_ISA, speculative_config=fixed_drafts(4)) as llm:
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=24), False)
    assert result.prompt_token_ids == reference["chat_prompt"].tolist()
    assert result.outputs.token_ids == reference["chat_answer"].tolist()
    assert result.metrics.num_accepted_tokens > 0


def test_transformers_answer_is_the_likeliest_within_rounding(plain):
    reference = recorded("smollm2")
    prompt = {
        "prompt_token_ids": [*reference["chat_prompt"].tolist(), *reference["chat_answer"].tolist()]
    }
    scored = run(plain, prompt, max_tokens=1, prompt_logprobs=1).prompt_logprobs[-24:]
    assert max(entry.top[0][1] - entry.logprob for entry in scored) < 0.05


def test_a_bidirectional_block_reaches_the_model_through_the_engine():
    reference = recorded("smollm2")
    prompt = {
        "prompt_token_ids": reference["token_ids"][:70],
        "attention_mask_offset": reference["offsets"][:70],
    }
    with LLM(tiny.SMOLLM2, cpu_isa=PRECISE_ISA, speculative_config=fixed_drafts(4)) as llm:
        top = run(llm, prompt, max_tokens=1, logprobs=3).outputs.logprobs[0].top
    assert [token for token, _ in top] == reference["blocks_columns"][69, :3].tolist()
    gaps = np.diff([logprob for _, logprob in top])
    np.testing.assert_allclose(gaps, np.diff(reference["blocks_logits"][69, :3]), atol=0.02)
