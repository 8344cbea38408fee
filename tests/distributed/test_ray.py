"""A server on a two-node Ray cluster, which loses its link and then a node."""

import json
import shutil
import subprocess
import sys
import time

import pytest

from tests import tiny
from tests.distributed.ray_cluster import HOSTS, two_nodes
from tests.support import run, wait_until

PROMPT = "The history of the printing press begins"
# The server's port is in the first node's namespace, so its client must be there too.
CLIENT = """
import json, sys, urllib.request
url, headers = "http://127.0.0.1:8000/v1/completions", {"Content-Type": "application/json"}
request = urllib.request.Request(url, sys.argv[1].encode(), headers)
for line in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
    if line.startswith(b"data: {"):
        print(line[6:].decode().strip(), flush=True)
"""


def can_make_namespaces():
    return shutil.which("ip") and not subprocess.run(["unshare", "--net", "true"]).returncode


class Stream:
    def __init__(self, cluster, tokens):
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": tokens, "logprobs": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        command = [*cluster.inside(0), sys.executable, "-c", CLIENT, json.dumps(body)]
        self._client = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._first = self._client.stdout.readline()

    def finish(self):
        with self._client:
            *chunks, last = map(json.loads, [self._first, *self._client.stdout])
        scores = [x for each in chunks for x in each["choices"][0]["logprobs"]["token_logprobs"]]
        return scores, last


@pytest.mark.skipif(not can_make_namespaces(), reason="network namespaces need root and iproute2")
@pytest.mark.slow
def test_same_tokens_across_two_nodes_a_cut_link_and_a_killed_node(plain, tmp_path):
    result = run(plain, PROMPT, max_tokens=120, logprobs=0, ignore_eos=True)
    expected = [entry.logprob for entry in result.outputs.logprobs]
    flags = ["-pp", "2", "--distributed-executor-backend", "ray", "--link-timeout", "2"]
    log = tmp_path / "server.log"
    with two_nodes() as cluster, log.open("w") as output:
        command = [*cluster.inside(0), sys.executable, "-m", "fastdeploy_mtp", "serve", *flags]
        command += ["--model", tiny.SMOLLM2, "--max-restarts", "1"]
        server = subprocess.Popen(command, env=cluster.environment, stderr=output)
        wait_until(lambda: "http://127" in log.read_text() or server.poll() is not None, 120)
        assert f"on {HOSTS[0]} + {HOSTS[1]}" in log.read_text()

        stream = Stream(cluster, len(expected))
        cluster.set_link("down")
        wait_until(lambda: "Restart 1 of 1" in log.read_text(), 5)
        assert f"to stage 1 at tcp://{HOSTS[1]}" in log.read_text()
        cluster.set_link("up")
        scores, last = stream.finish()
        assert scores == expected
        assert last["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 20

        stream = Stream(cluster, 2000)
        cluster.kill(1)
        started = time.monotonic()
        scores, last = stream.finish()
        assert time.monotonic() - started < 5 and "stage 1" in last["error"]["message"]
        assert scores[: len(expected)] == expected[: len(scores)]
        server.terminate()
        server.wait(30)
