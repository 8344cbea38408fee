"""SmolVLM's real weights against transformers. See reference/record_smolvlm.py."""

import numpy as np
import pytest

from fastdeploy_mtp import LLM, SamplingParams
from tests.oracles import recorded
from tests.smolvlm_chats import ONE_TILE, SMOLVLM, chat_of, questions

NEAR_TIE = 0.15  # between the two best logprobs; AVX-512 rounds activations to bf16


def check_answer(llm, name):
    expected, (images, question, _) = recorded("smolvlm"), questions()[name]
    params = SamplingParams(temperature=0, max_tokens=32, logprobs=0)
    [result] = llm.chat(chat_of(images, question), params, use_tqdm=False)
    assert result.prompt_token_ids == expected[f"{name} prompt"].tolist()
    tokens = zip(result.outputs.token_ids, expected[f"{name} answer"], strict=False)
    errors, pairs = [], zip(result.outputs.logprobs, expected[f"{name} logprobs"], strict=False)
    for (ours, theirs), (own, (best, second)) in zip(tokens, pairs, strict=True):
        if ours != theirs:
            assert best - second < NEAR_TIE
            break
        errors.append(abs(own.logprob - best))
    print(
        f"{name}: {len(errors)} of {len(expected[f'{name} answer'])} equal, {np.mean(errors):.4f}"
    )
    assert np.mean(errors) < 0.03


def test_one_tile():
    with LLM(SMOLVLM, mm_processor_kwargs=ONE_TILE) as llm:
        check_answer(llm, "one tile")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_varied_images_at_full_size():
    with LLM(SMOLVLM) as llm:
        for name, (_, _, settings) in questions().items():
            if not settings:
                check_answer(llm, name)
