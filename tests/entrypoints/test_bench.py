"""`fastdeploy-mtp bench`. Counts and arithmetic are tested, and no speed."""

import json

import pytest

from fastdeploy_mtp.entrypoints.bench.http_client import Timing
from fastdeploy_mtp.entrypoints.bench.serve import summarize
from tests.serving import read_metrics, serving
from tests.support import command


@pytest.fixture
def bench(tmp_path):
    prompts = [{"prompt": "ab" * 20 + str(n), "category": ["even", "odd"][n % 2]} for n in range(6)]
    (tmp_path / "p.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, prompts)))
    shared = ["--prompts", "p.jsonl", "--max-tokens", "40", "--ignore-eos", "--repeat", "2"]

    def run(name, *flags):
        done = command("bench", name, *shared, "--output", "out.json", *flags, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout, json.loads((tmp_path / "out.json").read_text())

    return run


def test_latencies_are_per_token_not_per_chunk():
    timings = [Timing([0.1, 0.3, 0.5], 0.5, 7, 5), Timing([], 9.0, error="refused")]
    results = summarize(timings, 2.0, [99.5])
    assert (results["completed"], results["failed"], results["output_throughput"]) == (1, 1, 2.5)
    expected = {"mean_ttft_ms": 100, "mean_tpot_ms": 100, "mean_itl_ms": 100, "p99.5_itl_ms": 200}
    assert {key: results[key] for key in expected} == pytest.approx(expected)


def test_serve(bench, tiny_model):
    with serving(model=tiny_model) as (_, url, _):
        for flags in (["--max-concurrency", "3"], ["--request-rate", "50", "--backend", "openai"]):
            _, results = bench("serve", "--base-url", f"{url}/v1", *flags)
            assert (results["completed"], results["total_output_tokens"]) == (6, 240)
            assert len(results["rounds"]) == 2 and results["p99_e2el_ms"] > results["mean_ttft_ms"]
        metrics = read_metrics(url)
        assert metrics["request_success_total"] == 2 * (1 + 12)
        assert metrics["spec_decode_num_accepted_tokens_total"] > 0
        refused = command("bench", "serve", "--base-url", url, "--model", "other")
        assert refused.returncode == 1 and "HTTP 404" in refused.stderr
    assert "cannot list the models" in command("bench", "serve", "--base-url", url).stderr


def test_speculation(bench, tiny_model, tmp_path):
    table, results = bench("speculation", "--model", tiny_model, "--plot", "gain.png")
    assert [line.split()[0] for line in table.splitlines()[1:4]] == ["even", "odd", "all"]
    overall = results["categories"]["all"]
    assert overall["answers"] == 12 and overall["outputs_equal"] and overall["tokens_per_step"] > 1
    assert (tmp_path / "gain.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_throughput(bench, tiny_model):
    _, results = bench("throughput", "--model", tiny_model, "--num-prompts", "9")
    assert results["total_output_tokens"] == 360
    assert all(each["output_throughput"] == 360 / each["duration"] for each in results["rounds"])
