"""`fastdeploy-mtp serve`, through the openai client."""

import json
import re
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serving import read_metrics, serving
from tests.support import CYCLE, fixed_drafts, run

HI = [{"role": "user", "content": "Name three colours."}]
ENDLESS = {
    "prompt": CYCLE,
    "max_tokens": 8000,
    "temperature": 0,
    "extra_body": {"ignore_eos": True},
}


@pytest.fixture(scope="module")
def server():
    # One seat, so that a request that was not aborted would hold up the next.
    speculative = json.dumps(fixed_drafts(4))
    with serving("--speculative-config", speculative, "--max-num-seqs", "1") as handles:
        yield handles


@pytest.fixture
def client(server):
    return server[0]


def both_ways(create, text_of, **request):
    """The whole reply, once its stream has been found to agree."""
    request = {"model": "m", "temperature": 0, **request}
    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    for usage in (whole.usage, last.usage):
        usage.prompt_tokens_details = None  # The second request finds the first one's prefix.
        if re.search("guided_|response_format|tools", str(request)):
            # A grammar gets drafts only in the steps in which its masks come in time.
            usage.completion_tokens_details.accepted_prediction_tokens = None
            usage.completion_tokens_details.rejected_prediction_tokens = None
    assert last.usage == whole.usage
    for choice in whole.choices:
        pieces = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(map(text_of, pieces)) == text_of(choice)
        reasons = [piece.finish_reason for piece in pieces]
        assert reasons == [None] * (len(pieces) - 1) + [choice.finish_reason]
    return whole


def complete(client, **request):
    return both_ways(client.completions.create, lambda choice: choice.text, **request)


def chat(client, **request):
    def text_of(choice):
        return (choice.delta if hasattr(choice, "delta") else choice.message).content or ""

    return both_ways(client.chat.completions.create, text_of, **{"messages": HI, **request})


def test_health_and_models(server, client):
    assert httpx.get(f"{server[1]}/health").status_code == 200
    assert [model.id for model in client.models.list()] == ["m"]
    assert client.models.retrieve("m").max_model_len == 8192
    assert client.completions.create(model="default", prompt="a", max_tokens=1).model == "m"
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt="a")


def test_metrics_show_the_clip_rate():
    with serving("--kv-cache-quant-type", "int8") as (client, url, _):
        client.completions.create(model="m", prompt=CYCLE, max_tokens=4)
        values = read_metrics(url)
    written = values["kv_cache_values_total"]
    assert written >= 23 * 30 * 2 * 3 * 64
    clipped = values["kv_cache_clipped_values_total"]
    assert values["kv_cache_clip_rate"] == pytest.approx(clipped / written)


def test_chat_fits_the_clients_types(client):
    options = {"max_tokens": 12, "n": 2, "temperature": 0.7, "seed": 1, "top_logprobs": 2}
    reply = chat(client, **options, logprobs=True, extra_body={"min_tokens": 12})
    ChatCompletion.model_validate(reply.to_dict())
    assert reply.usage.completion_tokens == 24
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
    for choice in reply.choices:
        entries = choice.logprobs.content
        assert bytes(b for entry in entries for b in entry.bytes).decode() == choice.message.content
        assert {len(entry.top_logprobs) for entry in entries} == {2}

    chunks = list(client.chat.completions.create(model="m", messages=HI, max_tokens=5, stream=True))
    assert chunks[0].choices[0].delta.role == "assistant"
    for chunk in chunks:
        assert ChatCompletionChunk.model_validate(chunk.to_dict()).choices and chunk.usage is None


def test_the_client_joins_streamed_logprobs_of_several_choices(client):
    request = {"model": "m", "messages": HI, "n": 2, "logprobs": True, "seed": 1, "stop": "a"}
    with client.chat.completions.stream(**request) as stream:
        joined = stream.get_final_completion().choices
    whole = client.chat.completions.create(**request).choices
    assert [each.logprobs.content for each in joined] == [each.logprobs.content for each in whole]


@pytest.mark.parametrize("words", [9000, 900_000])
def test_a_prompt_that_is_too_long_has_openais_code_and_words(client, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="m", prompt="a " * words)
    assert refusal.value.code == "context_length_exceeded"
    assert refusal.value.body["message"].startswith(
        "This model's maximum context length is 8192 tokens"
    )


def test_a_final_message_can_be_continued(client):
    messages = [*HI, {"role": "assistant", "content": "The capital of France is"}]
    messages[0] = {"role": "user", "content": "What is the capital of France?"}
    reply = chat(
        client, messages=messages, max_tokens=1, extra_body={"continue_final_message": True}
    )
    assert reply.choices[0].message.content == " Paris"


def test_many_optional_properties_and_wide_bounds_give_valid_output(client):
    def answer(count):
        wide = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
        kinds = {f"p{at}": wide if at < 20 else {"type": "integer"} for at in range(count)}
        schema = {"type": "object", "properties": kinds}
        ask = [{"role": "user", "content": 'Write {"p1": 5}'}]
        return chat(client, messages=ask, max_tokens=60, extra_body={"guided_json": schema})

    assert json.loads(answer(1000).choices[0].message.content) == {"p1": 5}
    with pytest.raises(openai.BadRequestError, match="1,000 optional properties"):
        answer(1001)


def test_completions_equal_the_offline_class(client, plain):
    options = {"temperature": 0.9, "seed": 5, "max_tokens": 12, "logprobs": 1, "top_p": 0.9}
    extra = {"top_k": 20, "repetition_penalty": 1.1}
    prompts = ["Once upon a time", CYCLE]
    reply = complete(client, prompt=prompts, logit_bias={"28": -5}, extra_body=extra, **options)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = run(plain, prompt, logit_bias={28: -5}, **options, **extra).outputs
        assert choice.text == expected.text == "".join(choice.logprobs.tokens)
        assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]


def test_a_request_can_switch_speculation_off(client):
    def details(**extra):
        reply = client.completions.create(model="m", prompt=CYCLE, temperature=0, extra_body=extra)
        counts = reply.usage.completion_tokens_details
        return counts.accepted_prediction_tokens, counts.rejected_prediction_tokens

    assert details()[0] > 0 and details(speculative=False) == (0, 0)


def test_stop_strings_are_held_back_then_cut_or_released(client):
    reply = complete(client, prompt=CYCLE, stop="ur five s")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" three fo", "stop")
    assert reply.usage.completion_tokens == 4
    reply = complete(client, prompt=CYCLE, stop=[" five seven"], max_tokens=3)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" three four five", "length")
    assert chat(client, stop=" ").choices[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [14, 15, 16])
def test_no_broken_characters(client, max_tokens):
    text = complete(client, prompt="🦜 鹦鹉 " * 5 + "🦜", max_tokens=max_tokens).choices[0].text
    assert "鹦鹉" in text and "\ufffd" not in text


def test_nulls_are_absent_and_max_completion_tokens_wins(client):
    nulls = dict.fromkeys(["top_p", "stop", "seed", "n", "tools", "logprobs"])
    assert (
        chat(client, max_tokens=50, max_completion_tokens=5, **nulls).usage.completion_tokens == 5
    )


@pytest.mark.parametrize(
    "body,named",
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"reasoning_max_tokens": 5}, "<think>"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"n": 129}, "n must be"),
        ({"stop": ["a"] * 65}, "stop takes"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a " * 9000}], "stream": True}, "max_model_len"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests_get_a_400_that_names_the_cause(server, body, named):
    response = httpx.post(
        f"{server[1]}/v1/chat/completions",
        content=json.dumps({"messages": HI, **body}),
        headers={"content-type": "application/json"},
    )
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_a_client_that_leaves_gives_up_its_seat(client):
    with client.completions.create(model="m", **ENDLESS, stream=True) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(model="m", **ENDLESS, timeout=0.5)
    assert client.completions.create(model="m", prompt="a", max_tokens=1, timeout=10).choices


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_even_after_a_prefix_hit(client, plain, max_tokens):
    text = "The quick brown fox jumps over the lazy dog. " * 8
    token_ids = run(plain, text, max_tokens=1).prompt_token_ids
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    client.completions.create(model="m", prompt=text, max_tokens=1)
    by_text = complete(client, prompt=text, **options)
    by_ids, short = complete(client, prompt=[token_ids, token_ids[:1]], **options).choices
    scored = by_ids.logprobs
    assert by_text.choices[0] == by_ids and by_text.usage.completion_tokens == max_tokens
    assert by_ids.text == "".join(scored.tokens) and by_ids.text.startswith(text)
    assert len(scored.tokens) == len(token_ids) + max_tokens
    assert scored.text_offset[:3] == [0, 3, 9]
    assert (
        scored.token_logprobs[0]
        is scored.top_logprobs[0]
        is short.logprobs.token_logprobs[0]
        is None
    )
    for count in (1, 40):
        [after] = run(
            plain, token_ids[:count], max_tokens=1, logprobs=1, logit_bias={token_ids[count]: 100}
        ).outputs.logprobs
        assert scored.token_logprobs[count] == after.logprob
        assert max(scored.top_logprobs[count].values()) == after.top[0][1]


def test_fastdeploys_fields(server, client):
    def post(path, **body):
        return httpx.post(server[1] + path, json=body).json()

    extra = {"return_token_ids": True, "request_id": "abc"}
    reply = chat(client, max_tokens=3, extra_body=extra)
    message = reply.choices[0].message
    assert reply.id == "chatcmpl-abc"
    assert message.prompt_token_ids == post("/tokenize", messages=HI)["tokens"]
    assert post("/detokenize", tokens=message.completion_token_ids)["prompt"] == message.content
    rendered = post("/detokenize", tokens=message.prompt_token_ids)["prompt"]
    assert post("/tokenize", prompt=rendered)["tokens"] == message.prompt_token_ids
    raw = [{"role": "user", "content": rendered}]
    for given in ({"disable_chat_template": True}, {"prompt_token_ids": message.prompt_token_ids}):
        same = chat(client, messages=raw, max_tokens=3, extra_body=given)
        assert same.choices[0].message.content == message.content

    def cycle(stop=None, **extra):
        return (
            complete(client, prompt=CYCLE, max_tokens=8, stop=stop, extra_body=extra)
            .choices[0]
            .text
        )

    assert cycle("ur five s", include_stop_str_in_output=True) == " three four five s"
    assert "five" not in cycle(bad_words=["five"]) == cycle(bad_words_token_ids=[2531])
    phrase = cycle(bad_words=["four five six"])
    assert phrase.startswith(" three four five") and "four five six" not in phrase


def test_metrics_count_what_usage_reports(server, client):
    before = read_metrics(server[1])
    usage = client.completions.create(model="m", prompt=CYCLE, temperature=0).usage
    after = read_metrics(server[1])
    grown = {name: after[name] - before[name] for name in after}
    drafts = usage.completion_tokens_details
    accepted = drafts.accepted_prediction_tokens
    assert grown["prompt_tokens_total"] == usage.prompt_tokens
    assert grown["generation_tokens_total"] == usage.completion_tokens
    assert grown["spec_decode_num_accepted_tokens_total"] == accepted > 0
    assert (
        grown["spec_decode_num_draft_tokens_total"] == accepted + drafts.rejected_prediction_tokens
    )
    assert grown["request_success_total"] == grown["time_to_first_token_seconds_count"] == 1
    parts = (grown[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert sum(parts) == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    assert 0 < after["spec_decode_draft_single_head_acceptance_rate_0"] <= 1


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    age: int = pydantic.Field(ge=0, le=120)
    mood: Literal["cheerful", "grumpy"]


def test_the_client_parses_structured_output(client):
    ask = [{"role": "user", "content": "Invent a person, as JSON."}]
    reply = client.chat.completions.parse(model="m", messages=ask, response_format=Person, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Person)
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens >= 8


def test_tool_calls_stream_and_go_back_into_the_chat(client):
    tools = [openai.pydantic_function_tool(Person, name="greet")]
    request = {"model": "m", "messages": HI, "tools": tools, "temperature": 0, "stop": "{"}
    named = {"type": "function", "function": {"name": "greet"}}
    reply = client.chat.completions.create(**request, tool_choice=named)
    [choice] = ChatCompletion.model_validate(reply.to_dict()).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    Person.model_validate_json(call.function.arguments)
    with client.chat.completions.stream(**request, tool_choice=named) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments and streamed.id != call.id

    result = {"role": "tool", "tool_call_id": call.id, "content": "Greeted."}
    request["messages"] = [*HI, choice.message, result]
    assert client.chat.completions.create(**request, max_tokens=2).usage.completion_tokens == 2
