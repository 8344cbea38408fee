"""Scripts that were written for vLLM."""

import json

import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.vllm import LLM, SamplingParams, TokensPrompt
from fastdeploy_mtp.vllm.sampling_params import StructuredOutputsParams
from tests import tiny

PROMPTS = ["My dog is called", "The capital of France is"]


@pytest.fixture(scope="module")
def llm():
    others = {"dtype": "auto", "trust_remote_code": True, "enforce_eager": True, "swap_space": 4}
    return LLM(
        model=tiny.SMOLLM2,
        **others,
        max_model_len="1K",
        generation_config="vllm",
        override_generation_config={"temperature": 0, "max_new_tokens": 5},
    )


def test_a_result_holds_all_of_a_prompts_choices(llm):
    outputs = llm.generate(PROMPTS, SamplingParams(n=3, top_p=0.95, ignore_eos=True, logprobs=2))
    assert [each.prompt for each in outputs] == PROMPTS and outputs[1].request_id == "1"
    assert [each.index for each in outputs[0].outputs] == [0, 1, 2]
    assert len({each.text for each in outputs[0].outputs}) == 3
    choice = outputs[1].outputs[0]
    assert (len(choice.token_ids), choice.finish_reason) == (16, "length")
    chosen = [step[token] for step, token in zip(choice.logprobs, choice.token_ids, strict=True)]
    assert choice.cumulative_logprob == sum(each.logprob for each in chosen) < 0
    assert "".join(each.decoded_token for each in chosen) == choice.text
    assert all({1, 2} <= {each.rank for each in step.values()} for step in choice.logprobs)


def test_the_tokenizers_template_gives_what_chat_gives(llm):
    tokenizer, chats = llm.get_tokenizer(), [[{"role": "user", "content": p}] for p in PROMPTS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    by_text, by_chat = llm.generate(texts), llm.chat(chats, use_tqdm=False)
    assert [each.outputs for each in by_text] == [each.outputs for each in by_chat]
    assert len(by_chat[0].outputs[0].token_ids) == 5  # the overridden default
    assert tokenizer(texts).input_ids == [each.prompt_token_ids for each in by_chat]
    assert tokenizer.decode(by_chat[0].prompt_token_ids) == texts[0]
    cut = tokenizer(texts[0], truncation=True, max_length=3, return_tensors=None)
    assert cut == {"input_ids": by_chat[0].prompt_token_ids[:3], "attention_mask": [1, 1, 1]}
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<|im_end|>", 2)


def test_stops_truncation_and_structured_outputs(llm):
    [paris] = (tokenizer := llm.get_tokenizer()).encode(" Paris")
    schema = {
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    options = [
        {"stop_token_ids": [paris], "prompt_logprobs": 0},
        {"truncate_prompt_tokens": 2, "detokenize": False},
        {
            "structured_outputs": StructuredOutputsParams(
                disable_any_whitespace=True, json={"type": "object", **schema}
            )
        },
    ]
    prompt = TokensPrompt(prompt_token_ids=tokenizer.encode(PROMPTS[1]))
    stopped, cut, guided = llm.generate(
        [prompt] * 3, [SamplingParams(temperature=0, **o) for o in options]
    )
    assert stopped.outputs[0].stop_reason == paris and stopped.prompt_logprobs[0] is None
    assert (cut.prompt_token_ids, cut.outputs[0].text) == (prompt["prompt_token_ids"][-2:], "")
    assert list(json.loads(guided.outputs[0].text)) == ["a"]


def test_errors_name_the_prompt_or_the_option(llm):
    chats = [[{"role": "user", "content": "word " * (2000 if i == 36 else 1)}] for i in range(50)]
    with pytest.raises(InputError, match=r"^This model's maximum context .* at index 36"):
        llm.chat(chats)
    with pytest.raises(InputError, match=r"is empty .* at index 1"):
        llm.generate(["a", ""])
    with pytest.raises(InputError, match="lora_request is not supported; give the adapter"):
        llm.generate("a", lora_request=object())
