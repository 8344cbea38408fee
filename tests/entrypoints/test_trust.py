"""The server's guards: keys, limits, careless clients and arbitrary input."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from fastdeploy_mtp import LLM, InputError
from tests import tiny
from tests.serving import health, read_metrics, serving
from tests.support import wait_until

JSON = {"content-type": "application/json"}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("thinker"), thinker=True)
    with serving("--max-concurrency", "3", "--client-timeout", "2", model=model) as handles:
        yield handles


@contextlib.contextmanager
def raw_post(url, body, declared=None):
    with socket.socket() as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        line.connect(("127.0.0.1", httpx.URL(url).port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        line.sendall(f"{head}Content-Length: {declared or len(body)}\r\n\r\n{body}".encode())
        yield line


def test_a_key_guards_every_route_but_health_and_the_page(tiny_model):
    env = {**os.environ, "FD_API_KEY": "first, other-key"}
    with serving("--metrics-port", "0", model=tiny_model, api_key="other-key", env=env) as handles:
        client, url, process = handles
        beside = "http://127.0.0.1:" + re.search(r"metrics on port (\d+)", process.start_log)[1]
        key = {"authorization": "Bearer first"}
        paths = httpx.get(f"{url}/openapi.json", headers=key).json()["paths"]
        for path in {*paths, "/openapi.json", "/health/", "/absent"} - {"/health"}:
            for headers in (
                {},
                {"authorization": "Bearer firs"},
                {"authorization": b"Bearer \xe9"},
            ):
                for method in ("GET", "POST"):
                    assert httpx.request(method, url + path, headers=headers).status_code == 401
        assert httpx.post(f"{url}/health").status_code == 401
        assert health(url) == httpx.get(url).status_code == 200
        assert httpx.get(f"{beside}/metrics").status_code == 401
        assert httpx.get(f"{beside}/metrics", headers=key).status_code == 200
        assert httpx.get(f"{beside}/v1/models", headers=key).status_code == 404
        assert client.completions.create(model="m", prompt="a private prompt").choices
        process.terminate()
        log = process.start_log + process.stderr.read()
    assert "private" not in log and "other-key" not in log


@pytest.mark.parametrize(
    "body,status,named",
    [
        ('{"prompt": "' + "a" * 9_000_000 + '"}', 413, "8 MiB"),
        ('{"prompt": "' + "a" * 4_000_000 + '"}', 400, "max_model_len"),
        ('{"prompt": [' + "1," * 600_000 + "1]}", 413, "values"),
        ('{"user": "\\\\", "prompt": ' + "[" * 100 + "]" * 100 + "}", 400, "nested"),
        ('{"prompt": "a"}'.encode("utf-16"), 400, "UTF-8"),
        ('{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (json.dumps({"prompt": ["a"] * 33, "n": 128}), 400, "at most 4096"),
        (json.dumps({"prompt": "a", "n": 128, "stop_token_ids": [1] * 9999}), 400, "too large"),
        (
            json.dumps({"prompt": ["a" * 400] * 2, "n": 128, "echo": True, "logprobs": 20}),
            400,
            "logprobs",
        ),
        ('{"prompt": ', 400, "JSON"),
        ('\ufeff{"prompt": "\\"' + "[" * 100 + '"}\r\n', 200, "choices"),
    ],
    ids=range(11),
)
def test_limits(server, body, status, named):
    response = httpx.post(f"{server[1]}/v1/completions", content=body, headers=JSON)
    assert (response.status_code, named in response.text) == (status, True)


def test_a_reply_that_repeats_its_request_is_valid_json(server):
    body = '{"input": "a", "max_output_tokens": 16, "metadata": {"a": 1e999, "b": NaN}}'
    response = httpx.post(f"{server[1]}/v1/responses", content=body, headers=JSON)
    assert response.json()["metadata"] == {"a": None, "b": None}


def test_a_body_with_no_stated_length_is_limited_too(server):
    parts = (b" " * 100_000 for _ in range(100))
    assert httpx.post(f"{server[1]}/tokenize", content=parts, headers=JSON).status_code == 413


def test_seats_are_limited_and_a_stalled_upload_loses_its_own(server):
    client, url, _ = server
    with contextlib.ExitStack() as stack:
        lines = [stack.enter_context(raw_post(url, "{", declared=99)) for _ in range(3)]
        assert health(url) == 200
        with pytest.raises(openai.RateLimitError, match="max-concurrency"):
            client.completions.create(model="m", prompt="a")
        assert all(b" 408 " in line.recv(100) for line in lines)
    assert client.completions.create(model="m", prompt="a").choices


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(server):
    client, url, _ = server
    body = {"prompt": ["a"] * 4, "n": 128, "max_tokens": 500, "logprobs": 20, "ignore_eos": True}
    before = read_metrics(url)["generation_tokens_total"]
    with raw_post(url, json.dumps(body | {"stream": True})):
        wait_until(lambda: read_metrics(url)["num_requests_running"])
        assert httpx.post(f"{url}/tokenize", json={"prompt": "a"}).status_code == 200
        assert client.completions.create(model="m", prompt="a").choices
        wait_until(lambda: not read_metrics(url)["gpu_cache_usage_perc"])
    assert read_metrics(url)["generation_tokens_total"] - before < 512 * 500 / 4


def test_a_large_reply_arrives_whole_and_loose_schemas_may_be_asked_for(server):
    reply = httpx.post(f"{server[1]}/detokenize", json={"tokens": [64] * 100_000})
    assert reply.json()["prompt"] == "a" * 100_000
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    loose = {"type": "json_schema", "json_schema": {"schema": schema, "strict": False}}
    reply = server[0].completions.create(
        model="m", prompt="a", extra_body={"response_format": loose}
    )
    assert reply.choices[0].text in ("[]", "[1]")


def test_the_server_splits_off_thoughts_unasked(server):
    request = {"model": "m", "messages": HI, "max_tokens": 20, "seed": 1}
    request["extra_body"] = {
        "chat_template_kwargs": {"begin_thought": True},
        "reasoning_max_tokens": 8,
        "bad_words_token_ids": [tiny.END_THINK, 258],
    }
    message = server[0].chat.completions.create(**request).choices[0].message
    deltas = [c.choices[0].delta for c in server[0].chat.completions.create(**request, stream=True)]
    assert message.reasoning_content and message.content and "</think>" not in message.content
    for field in ("reasoning_content", "content"):
        assert "".join(getattr(each, field, "") for each in deltas) == getattr(message, field)


def test_templates_run_in_a_sandbox(tiny_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ cycler.__init__.__globals__.os.mkdir(path) }}")
    with (
        LLM(tiny_model, chat_template=template) as llm,
        pytest.raises(InputError, match="unsafe"),
    ):
        llm.chat(HI, chat_template_kwargs={"path": str(tmp_path / "made")})
    assert not (tmp_path / "made").exists()
    template.write_text("fine\n{% if %}")
    with pytest.raises(InputError, match="line 2"):
        LLM(tiny_model, chat_template=template)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server[1]}/openapi.json"]
    flags = ["--checks", "not_a_server_error", "--max-examples", "40", "--seed", "1"]
    flags += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert health(server[1]) == 200 and read_metrics(server[1])["engine_restarts_total"] == 0
