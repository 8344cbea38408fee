"""The server as its operator sees it: the log, the counts, connections and slow readers."""

import contextlib
import json
import queue
import resource
import socket
import threading
import time
from datetime import datetime

import httpx
import pytest

from tests.serving import read_metrics, serving
from tests.support import wait_until

FLAGS = ["--log-format", "json", "--root-path", "/llm", "--served-model-name", "m", "other"]
FLAGS += ["--header-timeout", "1", "--timeout-keep-alive", "3", "--step-timeout", "2"]
BODY = {"prompt": "my secret " * 12, "max_tokens": 9, "ignore_eos": True, "seed": 1}


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))


@pytest.fixture(scope="module")
def service(tiny_model):
    with serving(*FLAGS, model=tiny_model, preexec_fn=few_files) as (_, url, process):
        lines = queue.SimpleQueue()

        def read():
            with contextlib.suppress(ValueError):  # The pipe is closed in the end.
                for line in process.stderr:
                    lines.put(line)

        threading.Thread(target=read, daemon=True).start()
        yield url, lines


def line_of(lines, request_id):
    """Every line before it must be JSON too, and hold no request's text."""
    while True:
        line = lines.get(timeout=10)
        assert "secret" not in line
        if (entry := json.loads(line)).get("id") == request_id:
            return entry


def connect(url):
    return socket.create_connection((httpx.URL(url).host, httpx.URL(url).port), timeout=10)


def test_each_request_gets_an_id_a_line_and_a_count(service):
    url, lines = service
    route = "/v1/completions"
    httpx.post(url + route, json=BODY)
    reply = httpx.post(url + route, json=BODY, headers={"X-Request-Id": "mine-1"})
    entry = line_of(lines, reply.headers["X-Request-Id"])
    expected = {
        "id": "mine-1",
        "level": "INFO",
        "route": route,
        "status": 200,
        "prompt_tokens": 120,
    }
    assert entry.items() >= (expected | {"cached_tokens": 64, "output_tokens": 9}).items()
    assert 0 < entry["first_token_seconds"] <= entry["seconds"] and entry["tokens_per_second"]
    assert abs(datetime.fromisoformat(entry["time"]).timestamp() - time.time()) < 60

    for path, body, status in [(route, BODY | {"n": "secret"}, 400), ("/secret", {}, 404)]:
        reply = httpx.post(url + path, json=body, headers={"X-Request-Id": "a secret"})
        entry = line_of(lines, reply.headers["X-Request-Id"])
        assert (entry["status"], entry["level"]) == (status, "WARNING")
        assert entry.get("param") == ("n" if status == 400 else None)
    long = BODY | {"stream": True, "max_tokens": 380, "n": 16}
    with httpx.stream("POST", url + route, json=long) as reply:
        next(reply.iter_lines())
    assert line_of(lines, reply.headers["X-Request-Id"])["status"] == 499
    metrics = httpx.get(f"{url}/metrics").text
    for name, status, count in [(route, 200, 2), (route, 400, 1), ("unknown", 404, 1)]:
        assert f'http_requests_total{{route="{name}",status="{status}"}} {count}.0' in metrics


def test_routes_are_under_the_root_path_too_and_the_model_has_two_names(service):
    url, _ = service
    for base in (url, f"{url}/llm"):
        assert httpx.get(f"{base}/version").json()["version"][0].isdigit()
        assert [each["id"] for each in httpx.get(f"{base}/v1/models").json()["data"]] == [
            "m",
            "other",
        ]
    assert httpx.post(f"{url}/llm/v1/completions", json=BODY | {"model": "other"}).is_success
    assert httpx.get(f"{url}/llm").headers["location"] == "/llm/"


def test_more_silent_connections_than_files_cost_no_one_else(service):
    url, lines = service
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(httpx.Client(base_url=url))
        before = client.get("/health").extensions["network_stream"]
        silent = [stack.enter_context(connect(url)) for _ in range(600)]
        silent[-1].sendall(b"GET /health HTTP/1.1\r\n")
        assert client.get("/health").extensions["network_stream"] is before
        reply = httpx.post(f"{url}/v1/completions", json=BODY)
        assert line_of(lines, reply.headers["X-Request-Id"])["status"] == 200
        assert all(each.recv(1) == b"" for each in silent)


def test_a_connection_is_kept_between_requests_for_longer_than_headers_may_take(service):
    with connect(service[0]) as connection:
        for pause in (0, 1.5):
            time.sleep(pause)
            connection.sendall(b"HEAD /health HTTP/1.1\r\nHost: a\r\n\r\n")
            assert connection.recv(999).startswith(b"HTTP/1.1 200")
        connection.sendall(b"HEAD /he")
        started = time.monotonic()
        assert connection.recv(1) == b"" and time.monotonic() - started < 2.5


def test_a_slow_reader_pauses_its_request_and_misses_nothing(service):
    url, _ = service
    body = BODY | {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": 400}
    before = read_metrics(url)
    with httpx.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}) as reply:
        wait_until(
            lambda: read_metrics(url)["num_preemptions_total"] > before["num_preemptions_total"]
        )
        time.sleep(2.5)  # Waiting is no hang.
        paused = read_metrics(url)
        assert (paused["num_requests_running"], paused["num_requests_waiting"]) == (0, 32)
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    streamed = [e["choices"][0]["logprobs"] for e in events if e["choices"][0]["index"] == 0]
    [whole] = httpx.post(f"{url}/v1/completions", json=body | {"n": 1}).json()["choices"]
    assert [v for e in streamed for v in e["token_logprobs"]] == whole["logprobs"]["token_logprobs"]
    assert read_metrics(url)["engine_restarts_total"] == 0
