"""A field is honoured, or refused, or ignored and named. None is dropped in silence."""

import json
import uuid
from pathlib import Path

import httpx
import pydantic
import pytest

from tests import tiny
from tests.serving import serving

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}
A, B, PAD = 64, 65, 256


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("thinker"), thinker=True)


@pytest.fixture(scope="module")
def server(model):
    with serving(model=model) as handles:
        yield handles


def post(server, path="/v1/chat/completions", **fields):
    body = {"max_tokens": 8, "temperature": 0, **ROUTES[path], **fields}
    return httpx.post(server[1] + path, json=body, timeout=30)


def message(server, **fields):
    """Of a request whose every field has its effect."""
    response = post(server, **fields, return_token_ids=True)
    assert response.status_code == 200 and "x-ignored-fields" not in response.headers, response.text
    return response.json()["choices"][0]["message"]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_fields_without_effect_are_named_in_a_header(server, path, stream):
    fields = {"store": True, "keep_alive": "5m", "prompt_cache_retention": "24h", "top_a": 0.1}
    fields |= {"promptCacheKey": "a", "a\r\nb: é": 1}
    labels = {"user": "a", "metadata": {"n": 1}, "service_tier": "auto", "best_of": 1}
    response = post(server, path, **fields, **labels, stream=stream)
    assert response.status_code == 200
    assert response.headers["x-ignored-fields"].split(", ") == [
        *list(fields)[:-1],
        "a%0D%0Ab%3A%20%C3%A9",
    ]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "fields,words",
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"maxTokens": 1}, "did you mean 'max_tokens'"),
        ({"sotp": "a"}, "did you mean 'stop'"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
        ({"best_of": 2}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"allowed_token_ids": [A], "bad_words": ["a"]}, "allowed_token_ids"),
        ({f"x{at}": 1 for at in range(300)}, "over 256"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_near_misses_and_effects_that_cannot_be_given_are_refused(server, path, fields, words):
    response = post(server, path, **fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
TOOL = {"type": "function", "function": {"name": "a", "parameters": UNIQUE}}
NESTED_FORMAT = {"type": "json_schema", "json_schema": {"schema": UNIQUE}}


@pytest.mark.parametrize(
    "path,fields,words",
    [
        ("/v1/chat/completions", {"tools": [{"function": {"name": "a", "paramters": {}}}]}, "mean"),
        ("/v1/chat/completions", {"tools": [TOOL | {"strict": True}]}, "uniqueItems"),
        ("/v1/completions", {"response_format": NESTED_FORMAT | {"strict": True}}, "uniqueItems"),
        ("/v1/messages", {"tools": [TOOL]}, "input_schema"),
        ("/v1/responses", {"tools": [TOOL]}, "beside type"),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}, "chat/completions"),
    ],
    ids=range(6),
)
def test_a_misspelt_or_misplaced_part_of_a_tool_or_format_is_not_lost(server, path, fields, words):
    assert words in post(server, path, **fields).json()["error"]["message"]


def test_inner_fields_without_effect_are_not_dropped_in_silence(server):
    tools = [TOOL | {"cache_control": {}, "colour": "red"}]
    assert post(server, tools=tools).headers["x-ignored-fields"] == "tools.colour"
    response = post(server, "/v1/responses", include=["reasoning.encrypted_content", "a.b"])
    assert response.headers["x-ignored-fields"] == "include.a.b"
    response = httpx.post(
        f"{server[1]}/tokenize", json={"prompt": "ab", "truncate_prompt_tokens": 1}
    )
    assert "truncate_prompt_tokens" in response.json()["error"]["message"]


def test_an_ignored_field_is_logged_once_and_strict_requests_refuse_it(model, tiny_model):
    with serving("--speculative-config", '{"method": "none"}', model=tiny_model) as server:
        fields = {"verbosity": "low", "reasoning_effort": "high", "prediction": {"content": "a"}}
        for _ in range(2):
            response = post(server, **fields, messages=[HI[0] | {"mood": "calm"}])
            names = response.headers["x-ignored-fields"].split(", ")
            assert sorted(names) == sorted([*fields, "messages.mood"])
        server[2].terminate()
        log = server[2].stderr.read()
    assert [log.count(name) for name in names] == [1] * 4 and "calm" not in log

    kwargs = ["--default-chat-template-kwargs", '{"enable_thinking": true}']
    with serving("--strict-requests", *kwargs, model=model) as server:
        for path in ROUTES:
            assert "keep_alive" in post(server, path, keep_alive=1).json()["error"]["message"]
        assert message(server, store=False, user="a", allowed_token_ids=[A])["reasoning_content"]


def test_other_servers_names_and_special_values_are_honoured(server):
    plain = message(server)
    assert message(server, stop=[""], priority=-3, n_predict=8) == plain
    assert plain != message(server, repeat_penalty=9) == message(server, repetition_penalty=9)
    assert (
        message(server, structured_outputs={"choice": ["ab"]}, reasoning_effort="none")["content"]
        == "ab"
    )
    endless = post(server, max_tokens=-1, ignore_eos=True).json()
    assert endless["usage"]["total_tokens"] == 512
    texts = {message(server, seed=-1, temperature=9)["content"] for _ in range(3)}
    assert len(texts) == 3


def test_what_apps_for_other_servers_send_is_not_taken_for_a_mistake(server):
    blanks = {"grammar": "", "logit_bias": [], "reasoning_format": "auto", "return_tokens": False}
    numbers = {"max_tokens": None, "num_predict": 8.0, "min_new_tokens": 1, "top_k": 40.0}
    assert message(server, **blanks, **numbers) == message(server)
    response = post(server, repetition_penalty_range=64, reasoning_format="raw")
    assert response.headers["x-ignored-fields"] == "repetition_penalty_range, reasoning_format"
    assert "top_k" in post(server, top_k=40.5).json()["error"]["message"]


def test_token_level_fields_are_honoured(server):
    some = message(server, allowed_token_ids=[A, B], temperature=50, max_tokens=40, seed=1)
    assert set(some["content"]) == {"a", "b"}
    padding = {"allowed_token_ids": [PAD], "max_tokens": 2}
    assert message(server, **padding)["content"] == ""
    assert message(server, **padding, skip_special_tokens=False)["content"] == "<pad><pad>"
    whole = message(server)["prompt_token_ids"]
    assert message(server, truncate_prompt_tokens=5)["prompt_token_ids"] == whole[-5:]
    assert (
        message(server, truncate_prompt_tokens=5, truncation_side="right")["prompt_token_ids"]
        == whole[:5]
    )
    long = [{"role": "user", "content": "a" * 30_000}]
    assert len(message(server, messages=long, truncate_prompt_tokens=-1)["prompt_token_ids"]) == 504
    named = post(server, "/v1/completions", **padding, logprobs=0, return_tokens_as_token_ids=True)
    assert named.json()["choices"][0]["logprobs"]["tokens"] == [f"token_id:{PAD}"] * 2


@pytest.mark.parametrize(
    "fields,thought",
    [
        ({}, None),
        ({"enable_thinking": True}, "a" * 8),
        ({"reasoning_effort": "high"}, "a" * 8),
        ({"reasoning": {"max_tokens": 3}}, "aaa"),
        ({"thinking": {"type": "adaptive"}, "thinking_token_budget": 2}, "aa"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"begin_thought": True}}, None),
        ({"enable_thinking": True, "include_reasoning": False}, None),
    ],
)
def test_thought_can_be_asked_for_in_any_clients_words(server, fields, thought):
    assert message(server, **fields, allowed_token_ids=[A]).get("reasoning_content") == thought


def test_a_prediction_gives_drafts(server):
    def complete(**fields):
        letters = {"allowed_token_ids": list(range(A, A + 26)), "temperature": 50, "seed": 1}
        reply = post(server, "/v1/completions", **letters, max_tokens=100, **fields).json()
        drafts = reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]
        return reply["choices"][0]["text"], drafts

    text, unaided = complete()
    parts = [{"type": "text", "text": each} for each in (text[:50], text[50:])]
    same, aided = complete(prediction={"type": "content", "content": parts})
    assert same == text and unaided < 10 and aided > 50


def test_stop_strings_cut_only_the_answer(server):
    thinking = {"enable_thinking": True, "reasoning_max_tokens": 5, "allowed_token_ids": [A]}
    reply = message(server, **thinking, stop="aa", include_stop_str_in_output=True, max_tokens=20)
    assert (reply["reasoning_content"], reply["content"]) == ("aaaaa", "aa")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_but_not_the_prompt(server, mode):
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
    request = {"tools": tools, "logit_bias": {tiny.CALL: 100}, "max_tokens": 90, "temperature": 9}
    replies = [message(server, **request, tool_choice=choice, seed=seed) for seed in range(6)]
    assert {call["function"]["name"] for each in replies for call in each["tool_calls"]} == {
        "b",
        "c",
    }
    assert replies[0]["prompt_token_ids"] == message(server, tools=tools)["prompt_token_ids"]


class Upload(pydantic.BaseModel):
    id: pydantic.UUID4 = uuid.UUID(int=0)
    path: Path = Path()


@pytest.mark.parametrize(
    "keyword,inner",
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}),
        ("pattern", {"type": "string", "pattern": "^(?!a)"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("format", Upload.model_json_schema()),
    ],
)
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(server, keyword, inner):
    schema = {"type": "array", "prefixItems": [{"const": 1}, inner], "minItems": 1}

    def ask(**strictness):
        described = {"type": "json_schema", "json_schema": {"schema": schema, **strictness}}
        return post(
            server, "/v1/completions", response_format=described, logit_bias={60: 100}
        ).json()

    assert json.loads(ask()["choices"][0]["text"]) == [1]
    refusal = ask(strict=True)["error"]["message"]
    assert keyword in refusal and '"strict": false' in refusal
