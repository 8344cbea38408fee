"""`fastdeploy-mtp serve`, through the openai client."""

import contextlib
import json
import re
import signal
import subprocess

import httpx
import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from tests.support import COMMAND, CYCLE, fixed_drafts, run, wait_until
from tests.tiny import SMOLLM2

HI = [{"role": "user", "content": "Name three colours."}]
ENDLESS = {
    "prompt": CYCLE,
    "max_tokens": 8000,
    "temperature": 0,
    "extra_body": {"ignore_eos": True},
}


@contextlib.contextmanager
def serving(*flags):
    command = [*COMMAND, "serve", "--model", SMOLLM2, "--port", "0", "--served-model-name", "m"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://127\S+", line)))
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                yield client, url, process
        finally:
            process.terminate()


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
        return (choice.delta if hasattr(choice, "delta") else choice.message).content

    return both_ways(client.chat.completions.create, text_of, **{"messages": HI, **request})


def test_health_and_models(server, client):
    assert httpx.get(f"{server[1]}/health").status_code == 200
    assert [model.id for model in client.models.list()] == ["m"]
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt="a")


def test_metrics_show_the_clip_rate():
    with serving("--kv-cache-quant-type", "int8") as (client, url, _):
        client.completions.create(model="m", prompt=CYCLE, max_tokens=4)
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    written = values["fastdeploy:kv_cache_values_total"]
    assert written >= 23 * 30 * 2 * 3 * 64
    clipped = values["fastdeploy:kv_cache_clipped_values_total"]
    assert values["fastdeploy:kv_cache_clip_rate"] == pytest.approx(clipped / written)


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
        ({"response_format": {"type": "json_object"}}, "response_format"),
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


def test_a_dead_worker_ends_streams_with_an_error_and_fails_health():
    with serving() as (client, url, process):
        stream = client.completions.create(model="m", **ENDLESS, stream=True)
        next(stream)
        psutil.Process(process.pid).children(recursive=True)[-1].kill()
        with pytest.raises(openai.APIError, match="worker process was killed"):
            list(stream)
        assert httpx.get(f"{url}/health").status_code == 503


def test_ctrl_c_with_a_stream_open_exits_after_a_bounded_drain():
    with serving() as (client, _, process):
        children = psutil.Process(process.pid).children(recursive=True)
        with client.completions.create(model="m", **ENDLESS, stream=True) as stream:
            next(stream)
            process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="engine was closed"):
                list(stream)
        process.wait(20)
        assert "Traceback" not in process.stderr.read()
        wait_until(lambda: not any(child.is_running() for child in children))
