"""What clients put into earlier turns reaches the model, and never ends a conversation."""

import json

import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.client.prompts import PromptBuilder
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.server.completions.protocol import ChatRequest
from fastdeploy_mtp.entrypoints.server.messages.protocol import MessagesRequest
from fastdeploy_mtp.entrypoints.server.responses.protocol import ResponsesRequest
from fastdeploy_mtp.models.families import read_model_config
from tests import tiny

HI = {"role": "user", "content": "Hi"}
APIS = [ChatRequest, ResponsesRequest, MessagesRequest]


@pytest.fixture(scope="module")
def prompt(tmp_path_factory):
    """The text of a request's prompt, and its ignored fields."""
    folder = tiny.write_model(tmp_path_factory.mktemp("thinker"), thinker=True)
    builder = PromptBuilder(folder, read_model_config(folder), EngineConfig(str(folder)))

    def prompt(api, *turns):
        body = api.model_validate({"input" if api is ResponsesRequest else "messages": [*turns]})
        body.check_fields(ignored := IgnoredFields())
        return body.prompts(builder, ignored)[0].text, ignored.names

    return prompt


def result_turn(api, result):
    return {
        ChatRequest: {"role": "tool", "content": result},
        ResponsesRequest: {"type": "function_call_output", "output": result},
        MessagesRequest: {"role": "user", "content": [{"type": "tool_result", "content": result}]},
    }[api]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "result",
    [
        5,
        {"a": 1},
        {"type": "forecast", "degrees": 3},
        {"type": "post", "text": "Hello", "likes": 3},
        {"type": "file", "name": "a.txt"},
        {"type": ["a"]},
    ],
    ids=str,
)
def test_a_result_that_is_plain_json_is_shown_in_full(prompt, api, result):
    for given, shown in [(result, ""), (["Found:", result], "Found:\n")]:
        text, ignored = prompt(api, HI, result_turn(api, given))
        assert f"<s>tool\n{shown}{json.dumps(result)}</s>" in text and not ignored


@pytest.mark.parametrize("api", APIS)
def test_an_image_in_a_result_leaves_a_note(prompt, api):
    parts = [{"type": "text", "text": "Look:"}, {"type": "image", "source": {"data": "QUJD"}}]
    text, [ignored] = prompt(api, HI, result_turn(api, parts))
    assert "Look:\n[image left out" in text and "QUJD" not in text and ignored.endswith(".image")


def test_anthropics_documents_are_read_in_questions_and_in_results(prompt):
    def parts(text):
        return [{"type": "text", "text": text}]

    blocks = [
        {"type": "document", "title": "A", "source": {"type": "text", "data": "a"}},
        {"type": "document", "source": {"type": "content", "content": parts("b")}},
        {"type": "search_result", "title": "C", "source": "here", "content": parts("c")},
    ]
    failed = {"type": "tool_result", "is_error": True, "content": blocks}
    text, _ = prompt(MessagesRequest, {"role": "user", "content": [failed, *blocks]})
    assert "tool\nError:\nA\na\nb\nC\nc</s>\n<s>user\nA\na\nb\nC\nc</s>" in text


@pytest.mark.parametrize("api", APIS)
def test_no_note_is_put_into_the_models_own_turns(prompt, api):
    parts = [{"type": "server_tool_use"}, {"type": "text", "text": "Yes."}]
    text, [ignored] = prompt(api, HI, {"role": "assistant", "content": parts}, HI)
    assert "<s>assistant\nYes.</s>" in text and ignored.endswith(".server_tool_use")


@pytest.mark.parametrize("api", APIS)
def test_half_an_emoji_is_refused_only_in_the_question(prompt, api):
    cut = "a\ud83d"
    turns = [{"role": role, "content": cut} for role in ("system", "user", "assistant")]
    assert prompt(api, *turns, result_turn(api, cut))[0].count("a\N{REPLACEMENT CHARACTER}") == 4
    with pytest.raises(InputError, match="Unicode"):
        prompt(api, *turns[:2])


@pytest.mark.parametrize("api", APIS)
def test_a_question_whose_content_is_misspelt_is_refused(prompt, api):
    with pytest.raises(InputError, match="content"):
        prompt(api, {"role": "user", "contnet": "Hi"})


@pytest.mark.parametrize(
    "api,turn",
    [
        (ChatRequest, {"role": "assistant", "toolCalls": [{}]}),
        (ChatRequest, {"role": "assistant", "function_call": {}, "tool_calls": ""}),
        (ChatRequest, {"role": "assistant", "content": [{"type": "text", "text": None}]}),
        (ChatRequest, {"role": "tool", "tool_call_id": 1}),
        (ChatRequest, {"role": "tool", "toolCallId": "a"}),
        (ResponsesRequest, {"type": "hosted_call", "content": {"a": 1}, "role": "critic"}),
        (MessagesRequest, {"role": "assistant", "content": [{"type": "hosted", "source": [1]}]}),
    ],
    ids=range(7),
)
def test_oddities_in_an_earlier_turn_are_passed_over(prompt, api, turn):
    assert prompt(api, HI, turn, HI)[0].endswith("<s>user\nHi</s>\n<s>assistant\n")
