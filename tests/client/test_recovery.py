"""The server's engine dies, hangs or is shut down under open requests."""

import os
import random
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from fastdeploy_mtp.client.open_requests import OpenRequests
from fastdeploy_mtp.ipc.messages import Delta, Request, Sampling
from fastdeploy_mtp.ipc.process import import_path
from tests.serving import child, health, read_metrics, serving
from tests.support import ROOT, is_gone, wait_until

# Slows each step, and ends the worker at the 30th token of a request with a certain seed.
FAULTS = """
import os, sys, time
if "fastdeploy_mtp.worker" in sys.orig_argv:
    from fastdeploy_mtp.worker.model_runner import ModelRunner
    finish = ModelRunner.finish
    def faulty(self, step):
        time.sleep(0.01)
        result = finish(self, step)
        if any(s.sampling.seed == 666 and len(s.token_ids) > 30 for s in self.sequences.values()):
            os.abort()
        return result
    ModelRunner.finish = faulty
"""
LONG = {"model": "m", "prompt": "abc", "max_tokens": 150, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def faulty(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(tmp_path), import_path()]),
            "TMPDIR": sockets,
        }
        yield lambda *flags: serving(*flags, model=tiny_model, env=env)
        wait_until(lambda: not list(Path(sockets).iterdir()))


def begin(client, seed=1, **options):
    stream = client.completions.create(**LONG | options, seed=seed, logprobs=0, stream=True)
    return stream, [next(stream)]


def logprobs(chunks):
    return [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]


def undisturbed(client, seed=1, **options):
    return logprobs([client.completions.create(**LONG | options, seed=seed, logprobs=0)])


def test_streams_go_on_with_the_same_tokens_after_deaths_and_hangs(faulty):
    guided = {"extra_body": {"guided_regex": "[a-f]{140}"}}
    faults = [("worker", signal.SIGKILL), ("engine", signal.SIGKILL)]
    faults += [("worker", signal.SIGSTOP), ("engine", signal.SIGSTOP)]
    with faulty("--step-timeout", "1.5", "--max-restarts", "4") as (client, url, process):
        expected = undisturbed(client), undisturbed(client, **guided)
        for role, fault in faults:
            old = [child(process, each) for each in ("engine", "worker")]
            streams = begin(client), begin(client, **guided)
            child(process, role).send_signal(fault)
            wait_until(lambda: health(url) == 503)
            assert undisturbed(client, max_tokens=5) == expected[0][:5]  # It waits for the restart.
            assert tuple(logprobs([*first, *rest]) for rest, first in streams) == expected
            assert health(url) == 200 and all(map(is_gone, old))
        assert read_metrics(url)["engine_restarts_total"] == 4

        stream, _ = begin(client)
        child(process, "worker").kill()
        with pytest.raises(openai.APIError, match="killed by signal 9, after 4 restarts"):
            list(stream)
        assert health(url) == 503


@pytest.mark.slow
def test_a_dead_or_silent_stage_is_handled_like_a_dead_worker(faulty):
    with faulty("-pp", "2", "--link-timeout", "1", "--max-restarts", "1") as (client, url, process):
        expected, streams = undisturbed(client), [begin(client), begin(client)]
        assert read_metrics(url)["pipeline_sent_bytes_total"] > 150 * 2 * 72 * 4
        (other := child(process, "distributed.remote_worker")).suspend()
        wait_until(lambda: health(url) == 503, 5)
        assert [logprobs([*first, *rest]) for rest, first in streams] == [expected] * 2
        assert is_gone(other)

        stream, _ = begin(client)
        child(process, "distributed.remote_worker").kill()
        with pytest.raises(
            openai.APIError, match=r"stage 1: the worker process was killed by signal 9"
        ):
            list(stream)


def test_a_request_that_kills_the_worker_twice_fails_alone(faulty):
    with faulty() as (client, url, _), ThreadPoolExecutor() as threads:
        expected = [undisturbed(client, seed) for seed in (1, 2)]
        before = begin(client, 1)
        poison = threads.submit(undisturbed, client, 666)
        after = begin(client, 2)
        with pytest.raises(openai.InternalServerError, match="failed twice"):
            poison.result()
        assert [logprobs([*first, *rest]) for rest, first in (before, after)] == expected
        metrics = read_metrics(url)
        assert (metrics["engine_restarts_total"], metrics["gpu_cache_usage_perc"]) == (2, 0)


@pytest.mark.parametrize(
    "flag,value,message,healthy",
    [
        ("--max-restarts", "0", "worker process was killed", False),
        ("--restart-timeout", "0.3", "did not restart within 0.3 s", True),
    ],
)
def test_requests_fail_clearly_when_there_is_no_restart_in_time(
    faulty, flag, value, message, healthy
):
    with faulty(flag, value) as (client, url, process):
        stream, _ = begin(client)
        child(process, "worker").kill()
        with pytest.raises(openai.APIError, match=message):
            list(stream)
        with pytest.raises(openai.InternalServerError):
            undisturbed(client)
        wait_until(lambda: health(url) == (200 if healthy else 503), 60)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_for_a_bounded_time(faulty, how):
    with faulty("--timeout-graceful-shutdown", "2") as (client, _, process):
        children = psutil.Process(process.pid).children(recursive=True)
        (long, _), (short, first) = begin(client, max_tokens=500), begin(client, max_tokens=20)
        process.send_signal(how)
        assert len(logprobs([*first, *short])) == 20
        with pytest.raises(openai.APIError, match="server is shutting down"):
            list(long)
        process.wait(20)
        assert "Traceback" not in process.stderr.read()
        assert all(map(is_gone, children))


def test_even_a_stopped_worker_dies_with_a_killed_server(faulty):
    with faulty() as (_, _, process):
        children = psutil.Process(process.pid).children(recursive=True)
        child(process, "worker").suspend()
        process.kill()
        wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize("seed", range(30))
def test_replay_delivers_each_token_once_and_blames_only_the_poisoned(seed):
    """A model of the engine, in which token n of a request is n."""
    rng, requests, running = random.Random(seed), OpenRequests(tokens_per_step=3), {}
    lengths = [rng.randint(1, 30) for _ in range(12)]
    fatal = {each: rng.randrange(lengths[each]) for each in rng.sample(range(12), 2)}
    waiting, seen, blamed, left, crashes = list(range(12)), [], [], set(), 0

    def send(admissions):
        for each in admissions:
            assert each.request.request_id not in running
            running[each.request.request_id] = len(each.output_token_ids), each.request.sampling

    while waiting or requests:
        if waiting and rng.random() < 0.4:
            new = waiting.pop()
            send(requests.add([Request(new, [0], Sampling(lengths[new]))], seen.append))
        if rng.random() < 0.03 and requests.remove([leaver := rng.randrange(12)]):
            left.add(leaver)
            running.pop(leaver, None)
        step = {
            each: range(done, min(done + rng.randint(1, 3), sampling.max_tokens))
            for each, (done, sampling) in running.items()
        }
        if any(fatal.get(each) in tokens for each, tokens in step.items()):
            crashes, running = crashes + 1, {}
            if (culprit := requests.note_crash(list(step))) is not None:
                blamed += requests.remove([culprit])
            step = {}
        for each, tokens in step.items():
            sampling = running.pop(each)[1]
            reason = "length" if tokens.stop == sampling.max_tokens else None
            running |= {} if reason else {each: (tokens.stop, sampling)}
            requests.deliver(Delta(each, list(tokens), None, 0, [], 0, reason))
        send(requests.resume())

    assert set(fatal) - left == set(blamed) and crashes <= 4
    for each in set(range(12)) - left - set(fatal):
        deltas = [delta for delta in seen if delta.request_id == each]
        assert [token for delta in deltas for token in delta.token_ids] == list(
            range(lengths[each])
        )
        assert [delta.finish_reason for delta in deltas if delta.finish_reason] == ["length"]


def test_kills_from_outside_blame_only_a_request_that_never_gets_further():
    requests = OpenRequests(tokens_per_step=3)
    requests.add([Request(each, [0], Sampling(999)) for each in range(5)], lambda _: None)
    for _ in range(10):
        assert requests.note_crash(range(5), was_killed=True) is None
        assert len(requests.resume()) == 5  # No one waits for trials.
        for each in range(5):
            requests.deliver(Delta(each, [0] * 6, None, 0, [], 0, None))
    requests.remove(range(1, 5))
    assert [requests.note_crash([0], was_killed=True) for _ in range(5)] == [None] * 4 + [0]


@pytest.mark.slow
def test_a_short_soak(tiny_model):
    flags = ["--model", tiny_model, "--requests", "600", "--kills", "2", "--max-growth", "inf"]
    soak = [sys.executable, "-m", "benchmarks.entrypoints.soak", *flags]
    done = subprocess.run(soak, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
