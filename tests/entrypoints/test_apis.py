"""The chat, Responses and Messages APIs, through OpenAI's and Anthropic's own clients.

The model is random. A guided choice of one text makes it write what a test needs.
"""

import itertools
import json
import signal

import anthropic
import httpx
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests import tiny
from tests.serving import child, serving

KEY = "secret"
HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
OPENAI_TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": CITY}]


def call_text(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ANSWER = f"<think>Hm.</think>Let me look.\n{call_text(city='Lima')}\n{call_text(city='Oslo')}"
PROMPT_AFTER_ANSWER = (
    "<s>user\nHi</s>\n<s>assistant\n<think>Hm.</think>Let me look."
    f"{call_text(city='Lima')}{call_text(city='Oslo')}</s>\n"
    "<s>tool\nSunny</s>\n<s>tool\nSnowy</s>\n<s>assistant\n"
)


class Place(pydantic.BaseModel):
    is_warm: bool


def saying(text, **fields):
    """The tags are spelt out, as their tokens would begin a free thought or call."""
    unwanted = dict.fromkeys(map(str, [tiny.THINK, tiny.CALL, tiny.LINE_BREAK]), -100)
    return {"guided_choice": [text], "logit_bias": unwanted, **fields}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    model = tiny.write_model(folder, thinker=True, max_position_embeddings=2048)
    flags = ["--api-key", KEY, "--block-size", "16", "--allowed-origins", '["https://a.example/"]']
    with serving(*flags, model=model, api_key=KEY) as handles:
        yield handles


@pytest.fixture
def gpt(server):
    return server[0]


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server[1], api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def post(server):
    def post(path, **body):
        return httpx.post(server[1] + path, json=body, headers={"x-api-key": KEY}, timeout=30)

    return post


def events_in(response):
    """Each has an `event:` line that repeats its type."""
    blocks = [each.split("\n") for each in response.text.split("\n\n") if each]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {each['type']}" for each in events]
    return events


def kinds(events):
    return [kind for kind, _ in itertools.groupby(each["type"] for each in events)]


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(each, *keys) for key, each in value.items() if key not in keys}
    return [without(each, *keys) for each in value] if isinstance(value, list) else value


def prompt_of(post, **chat):
    return post("/detokenize", tokens=post("/tokenize", **chat).json()["tokens"]).json()["prompt"]


def is_cached(post, prompt):
    """Whether a request just had this prompt, to within the last block."""
    usage = post("/v1/completions", prompt=prompt + "." * 20, max_tokens=1).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 20 - 16


def test_chat_streams_arguments_and_finishes_a_tool_round(gpt, post):
    request = {"model": "m", "messages": HI, "tools": CHAT_TOOLS}
    request["extra_body"] = saying(ANSWER, speculative=False)
    with gpt.chat.completions.stream(**request) as stream:
        pieces = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
        [choice] = stream.get_final_completion().choices
    assert len(pieces) > 20 and "".join(pieces) == '{"city": "Lima"}{"city": "Oslo"}'
    [whole] = gpt.chat.completions.create(**request).choices
    for each in (choice, whole):
        assert (each.finish_reason, each.message.content) == ("tool_calls", "Let me look.")
    results = zip(choice.message.tool_calls, ["Sunny", "Snowy"], strict=True)
    messages = [*HI, choice.message.model_dump()]
    messages += [{"role": "tool", "tool_call_id": c.id, "content": text} for c, text in results]
    assert prompt_of(post, messages=messages) == PROMPT_AFTER_ANSWER


def test_responses_stream_in_openais_types_and_equal_the_whole_reply(post):
    request = {"input": "Hi", "tools": OPENAI_TOOLS, **saying(ANSWER)}
    events = events_in(post("/v1/responses", **request, stream=True))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    order = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call * 2]
    assert kinds(events) == [f"response.{each}" for each in [*order, "completed"]]
    final, whole = events[-1]["response"], post("/v1/responses", **request).json()
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    varying = ("id", "call_id", "created_at", "cached_tokens")
    assert without(final, *varying) == without(whole, *varying)
    usage = Response.model_validate(whole).usage
    assert usage.input_tokens_details.cached_tokens > usage.input_tokens - 17
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (
        len(ANSWER) + 1,
        12,
    )


def test_openais_client_finishes_a_tool_round_over_responses(gpt, post):
    with gpt.responses.stream(
        model="m", input="Hi", tools=OPENAI_TOOLS, extra_body=saying(ANSWER)
    ) as stream:
        first = stream.get_final_response()
    assert first.output_text == "Let me look."
    outputs = ["Sunny", [{"type": "input_text", "text": "Snowy"}]]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(first.output[2:], outputs, strict=True)
    ]
    second = gpt.responses.create(
        model="m", input=[*HI, *first.output, *results], extra_body=saying("Mixed.")
    )
    assert (second.status, second.output_text) == ("completed", "Mixed.")
    assert is_cached(post, PROMPT_AFTER_ANSWER)


def test_responses_take_what_codex_sends(post):
    patch = {"type": "custom", "name": "patch", "format": {"type": "text"}}
    group = {"type": "namespace", "name": "sky", "description": "", "tools": OPENAI_TOOLS}
    request = {
        "tools": [patch, group, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
    }
    answer = call_text("patch", input="+ a\n") + call_text("sky.weather", city="Oslo")
    response = post("/v1/responses", **request, input="Hi", **saying(answer))
    assert response.headers["x-ignored-fields"] == "tools.web_search"
    custom, function = Response.model_validate(response.json()).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+ a\n")
    assert (function.namespace, function.name) == ("sky", "weather")

    image = {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_image"}]}
    items = [*HI, {"type": "web_search_call"}, *response.json()["output"], image]
    assert post("/v1/responses", input=items, max_output_tokens=1).json()["status"] == "incomplete"
    turn = f"<s>assistant\n{answer}</s>\n<s>tool\n[input_image left out"
    assert is_cached(post, f"<s>user\nHi</s>\n{turn}")


def test_responses_can_drop_old_turns_to_fit(post):
    old = [{"role": role, "content": "a" * 900} for role in ["user", "assistant"] * 2]
    request = {"instructions": "Be brief.", "input": [*old, *HI], "max_output_tokens": 5}
    assert post("/v1/responses", **request).json()["error"]["code"] == "context_length_exceeded"
    shortened = post("/v1/responses", **request, truncation="auto").json()
    kept = [{"role": "system", "content": "Be brief."}, *old[2:], *HI]
    assert shortened["usage"]["input_tokens"] == post("/tokenize", messages=kept).json()["count"]


def test_responses_errors(gpt, post):
    with pytest.raises(openai.BadRequestError, match="whole conversation") as refusal:
        gpt.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    *_, failed = events_in(post("/v1/responses", input="a" * 3000, stream=True))
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(gpt.responses.create(model="m", input="a" * 3000, stream=True))
    dead_end = saying("abc", bad_words=["b"], stream=True)
    *_, failed = events_in(post("/v1/responses", input="Hi", **dead_end))
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "invalid_prompt",
    )
    *_, error = events_in(post("/v1/messages", messages=HI, **dead_end))
    assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")


def test_messages_stream_in_anthropics_types_and_equal_the_whole_reply(claude, post):
    request = {"messages": HI, "tools": ANTHROPIC_TOOLS, "max_tokens": 32_000}
    events = events_in(post("/v1/messages?beta=true", **request, **saying(ANSWER), stream=True))
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block * 4, "message_delta", "message_stop"]

    with claude.messages.stream(model="m", **request, extra_body=saying(ANSWER)) as stream:
        streamed = stream.get_final_message()
    whole = Message.model_validate(post("/v1/messages", **request, **saying(ANSWER)).json())
    assert without(streamed.to_dict(exclude_none=True), "id") == without(
        whole.to_dict(exclude_none=True), "id"
    )
    thought, text, *calls = whole.content
    assert (thought.thinking, text.text, whole.stop_reason) == ("Hm.", "Let me look.", "tool_use")
    assert [each.input for each in calls] == [{"city": "Lima"}, {"city": "Oslo"}]
    counted = claude.messages.count_tokens(model="m", messages=HI, tools=ANTHROPIC_TOOLS)
    assert whole.usage.input_tokens + whole.usage.cache_read_input_tokens == counted.input_tokens
    assert whole.usage.input_tokens <= 16


def test_anthropics_client_finishes_a_tool_round(claude, post):
    request = {"model": "m", "max_tokens": 500}
    first = claude.messages.create(
        **request, messages=HI, tools=ANTHROPIC_TOOLS, extra_body=saying(ANSWER)
    )
    outputs = ["Sunny", [{"type": "text", "text": "Snowy", "cache_control": {"type": "ephemeral"}}]]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": output}
        for call, output in zip(first.content[2:], outputs, strict=True)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = claude.messages.create(
        **request,
        system=[{"type": "text", "text": "x-anthropic-billing-header: cch=123"}],
        messages=HI + turns,
        stop_sequences=["ed"],
        extra_body=saying("Mixed.", cache_salt="round"),
    )
    assert second.content[0].text == "Mix"
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", "ed")
    assert is_cached(
        lambda path, **body: post(path, **body, cache_salt="round"), PROMPT_AFTER_ANSWER
    )


def test_anthropics_tool_runner_does_without_a_stored_thread(claude):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        asked.append(city)
        return "Sunny"

    request = {"model": "m", "max_tokens": 99, "messages": HI, "tools": [weather]}
    extra = saying(call_text(city="Lima"))
    first, second = claude.beta.messages.tool_runner(**request, max_iterations=2, extra_body=extra)
    assert asked[0] == "Lima" and second.usage.cache_read_input_tokens > first.usage.input_tokens


def test_a_final_assistant_message_is_a_prefill(claude, post):
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    count = claude.messages.count_tokens(model="m", messages=messages).input_tokens
    assert count == post("/tokenize", messages=HI).json()["count"] + len("It is")


def test_messages_errors(server, claude):
    request = {"model": "m", "max_tokens": 5, "messages": HI}
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    too_long = [{"role": "user", "content": "a" * 3000}]
    for client, changes, kind, words in [
        (claude.with_options(api_key="wrong"), {}, "authentication_error", "x-api-key"),
        (claude, {"model": "other"}, "not_found_error", "other"),
        (claude, {"messages": image}, "invalid_request_error", "image"),
        (claude, {"messages": [{"role": "tool"}]}, "invalid_request_error", "messages.role"),
        (
            claude,
            {"messages": too_long},
            "invalid_request_error",
            "too long: 3019 tokens > 2047 max",
        ),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
            client.messages.create(**request | changes)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)


def test_forced_calls_and_output_formats_hold_in_both_apis(gpt, claude):
    quiet = {"extra_body": {"reasoning_effort": "none"}, "model": "m"}
    named = {"type": "function", "name": "weather"}
    [call] = gpt.responses.create(**quiet, input="Hi", tools=OPENAI_TOOLS, tool_choice=named).output
    assert json.loads(call.arguments)["city"] in ("Lima", "Oslo")
    assert isinstance(
        gpt.responses.parse(**quiet, input="Hi", text_format=Place).output_parsed, Place
    )

    quiet |= {"messages": HI, "max_tokens": 200}
    once = {"type": "any", "disable_parallel_tool_use": True}
    [use] = claude.messages.create(**quiet, tools=ANTHROPIC_TOOLS, tool_choice=once).content
    assert use.input["city"] in ("Lima", "Oslo")
    assert isinstance(claude.messages.parse(**quiet, output_format=Place).parsed_output, Place)


def test_each_apis_thinking_budget_holds(gpt, claude):
    endless = {"allowed_token_ids": [64]}  # "a"
    thinking = {"type": "enabled", "budget_tokens": 7}
    request = {"model": "m", "messages": HI, "max_tokens": 10, "extra_body": endless}
    thought, text = claude.messages.create(**request, thinking=thinking).content
    assert (thought.thinking, text.text) == ("a" * 7, "aa")
    [text] = claude.messages.create(**request, thinking=thinking | {"display": "omitted"}).content
    assert text.text == "aa" and claude.messages.create(**request).content[0].text == "a" * 10
    response = gpt.responses.create(
        model="m",
        input="Hi",
        reasoning={"effort": "minimal"},
        max_output_tokens=260,
        extra_body=endless,
    )
    assert (response.output[0].content[0].text, response.output_text) == ("a" * 256, "aaa")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_call_that_is_cut_off_is_text_and_ends_no_conversation(gpt, claude, post):
    cut = call_text(city="Lima")[:-18]
    extra = {"model": "m", "extra_body": saying(call_text(city="Lima"), max_tokens=len(cut))}
    [whole] = gpt.chat.completions.create(**extra, messages=HI, tools=CHAT_TOOLS).choices
    assert (whole.message.content, whole.message.tool_calls, whole.finish_reason) == (
        cut,
        None,
        "length",
    )
    assert [
        each.type for each in gpt.responses.create(**extra, input="Hi", tools=OPENAI_TOOLS).output
    ] == ["message"]
    [text] = claude.messages.create(
        **extra, messages=HI, tools=ANTHROPIC_TOOLS, max_tokens=9
    ).content
    assert text.text == cut

    *_, last = gpt.responses.create(**extra, input="Hi", tools=OPENAI_TOOLS, stream=True)
    broken, _ = last.response.output
    assert (broken.status, broken.arguments, last.response.output_text) == (
        "incomplete",
        '{"city": "Li',
        cut,
    )
    assert gpt.responses.create(**extra, input=[*HI, *last.response.output, *HI]).output_text == cut


def test_streams_stay_alive_while_nothing_is_computed(server):
    _, url, process = server
    worker = child(process, "worker")
    cases = [  # with the lines that must come while the worker is stopped, and the last event
        ("/v1/chat/completions", {"messages": HI}, [": keep-alive"], "[DONE]"),
        ("/v1/responses", {"input": "Hi"}, ["event: response.in_progress"] * 2, "completed"),
        ("/v1/messages", {"messages": HI}, ["event: message_start", "event: ping"], "message_stop"),
    ]
    with httpx.Client(base_url=url, headers={"x-api-key": KEY}, timeout=30) as client:

        def begin(path, body):
            request = client.build_request("POST", path, json=body | saying("Done", stream=True))
            return client.send(request, stream=True).iter_lines()

        worker.send_signal(signal.SIGSTOP)
        try:
            streams = [begin(path, body) for path, body, _, _ in cases]
            for lines, (_, _, signs, _) in zip(streams, cases, strict=True):
                assert all(sign in lines for sign in signs)
        finally:
            worker.send_signal(signal.SIGCONT)
        for lines, (*_, end) in zip(streams, cases, strict=True):
            assert end in [each for each in lines if each][-1]


@pytest.mark.parametrize(
    "origin,is_allowed",
    [
        ("http://localhost:3000", True),
        ("http://127.0.0.1", True),
        ("https://[::1]:8443", True),
        ("https://a.example", True),
        ("https://b.example", False),
        ("http://localhost.b.example", False),
        ("null", False),
    ],
)
def test_only_loopback_and_listed_origins_may_call(server, origin, is_allowed):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    preflight = httpx.options(f"{server[1]}/v1/messages", headers={"origin": origin, **asking})
    refused = httpx.post(f"{server[1]}/v1/messages", headers={"origin": origin})
    assert (preflight.status_code, refused.status_code) == (200 if is_allowed else 400, 401)
    for response in (preflight, refused):
        assert response.headers.get("access-control-allow-origin") == (
            origin if is_allowed else None
        )
