"""Formats whose tags are special tokens, from a chat through a random model to its answer."""

import json
from unittest import mock

import jsonschema

from fastdeploy_mtp import LLM, GuidedDecodingParams, SamplingParams
from fastdeploy_mtp.chat.tools import function_tool
from tests import tiny
from tests.chat.test_formats import BOUNDED
from tests.chat.test_templates import GEMMA4, GPT_OSS, HI

PAINT = function_tool("paint", "", BOUNDED)
FORCED = {"tools": [PAINT], "tool_choice": PAINT}
YES = GuidedDecodingParams(choice=["yes"])


def write_model(folder, tags, also_eos=()):
    """Returns the ids of the tags."""
    ids = {tag: tiny.VOCAB_SIZE + at for at, tag in enumerate(tags)}
    sizes = {"vocab_size": tiny.VOCAB_SIZE + len(tags), "max_position_embeddings": 2048}
    with mock.patch.object(tiny, "VOCAB_SIZE", sizes["vocab_size"]):
        tiny.write_model(folder, **sizes, eos_token_id=[258, *map(ids.get, also_eos)])
    path = tiny.write_tokenizer(folder, added=tags) / "tokenizer.json"
    path.write_text(path.read_text().replace('"special": false', '"special": true'))
    return ids


def chat(llm, options=None, **params):
    params = SamplingParams(**{"seed": 1, "temperature": 3, "max_tokens": 400, "n": 4, **params})
    return [each.outputs for each in llm.chat(HI, params, use_tqdm=False, **options or {})]


def check_calls(answers):
    for answer in answers:
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call.arguments), BOUNDED)


def test_gemma4(tmp_path):
    tags = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
    ids = write_model(tmp_path, tags)
    thinks = {"logit_bias": {ids["<|channel>"]: 100}, "reasoning_max_tokens": 8}
    with LLM(tmp_path, chat_template=GEMMA4, reasoning_parser="auto") as llm:
        called = chat(llm, FORCED, **thinks)
        answered = chat(llm, guided_decoding=YES, **thinks)
        [stopped] = chat(llm, logit_bias={ids["<|tool_response>"]: 100}, n=1)
    check_calls(called)
    assert all(each.reasoning_content for each in called + answered)
    assert {each.text for each in answered} == {"yes"}
    assert (stopped.finish_reason, len(stopped.token_ids)) == ("stop", 1)


def test_gpt_oss(tmp_path):
    names = ["start", "end", "channel", "constrain", "message", "call", "return"]
    ids = write_model(tmp_path, [f"<|{each}|>" for each in names], also_eos=["<|end|>"])
    letter_a = 64
    thinks = {ids["<|channel|>"]: 50, letter_a: 12, ids["<|end|>"]: 12, ids["<|call|>"]: 50}
    with LLM(tmp_path, chat_template=GPT_OSS) as llm:
        called = chat(llm, FORCED | {"tool_choice": "required"}, logit_bias=thinks)
        answered = chat(llm, guided_decoding=YES, logit_bias=thinks)
    check_calls(called)
    assert {each.token_ids[-1] for each in called} == {ids["<|call|>"]}
    assert {each.text for each in answered} == {"yes"}
    assert any(each.reasoning_content for each in called + answered)
